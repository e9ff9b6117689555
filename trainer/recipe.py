"""A recipe and its overrides -> a checked Config."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.core import secrets
from trainer.core.errors import BadInput, nearest
from trainer.planner.layouts import check_recipe
from trainer.tasks.built_in import BUILT_IN
from trainer.tasks.keys import is_hub_id, text_suffix
from trainer.utils import files
from trainer.utils.schema import flatten, merge

Recipe = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]

SOURCE_KEYS = {"data.train", "data.eval"}  # a path, a mapping with a path, or a list of those
SOURCE_PATHS = {f"{key}.path" for key in SOURCE_KEYS}
CLASS_KEYS = {"task", "train.optimizer"}  # they may be file.py:Class
# Keys that may name a file. Like TEXT_KEYS, they stay text on the command line: `output=007` is a folder.
INPUT_KEYS = {"model.name", "model.tokenizer", "model.adapter", "model.chat_template", "hardware.card", "deepspeed"}
INPUT_KEYS |= SOURCE_KEYS | SOURCE_PATHS | CLASS_KEYS
TEXT_KEYS = {"output", "wandb.project", "wandb.entity", "wandb.name", "model.name", "model.revision", "data.train"}
TEXT_KEYS |= SOURCE_PATHS | {"data.train.revision", "data.eval.revision", "resume_from"}


def load(recipe: Recipe, overrides: Overrides = ()) -> Config:
    """`recipe` is a YAML file, a shipped recipe's name or a mapping; `overrides`, `key=value` texts or a mapping."""
    if isinstance(recipe, Config):
        recipe = recipe.model_dump(exclude_unset=True)
    if isinstance(recipe, Mapping):
        name, values = "fit", _tidy(recipe, Path.cwd())
    else:
        path = _find(recipe)
        name, values = path.stem, _tidy(files.read_yaml(path), path.absolute().parent)
    for override in [overrides] if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        values = _overridden(values, override)
    if isinstance(values.get("deepspeed"), str):
        values["deepspeed"] = files.read_json(Path(values["deepspeed"]))
    secrets.remember(values)
    config = Config.parse({"output": f"runs/{name}"} | values)
    check_recipe(config)
    return config.model_copy(update={"output": str(Path(config.output).expanduser()), **_task_keys(config)})


def resolved(config: Config) -> dict[str, Any]:
    """Every key with its value, as a recipe that is safe to store and to send."""
    values = config.model_dump()
    for section in ("hardware", "plan"):
        values[section] = {key: "auto" if value is None else value for key, value in values[section].items()}
    return secrets.mask(json.loads(json.dumps(values, default=repr)))


def _find(recipe: str | os.PathLike[str]) -> Path:
    path, known = Path(recipe).expanduser(), files.shipped("recipes")
    if path.is_file():
        return path
    if str(recipe) in known:
        return known[str(recipe)]
    hint = nearest(path.stem, known)
    raise BadInput(f"There is no recipe {recipe}.{hint} Name a YAML file, or one of {', '.join(known)}.")


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise BadInput(f"{override} is not an override. Write key=value, as in train.lr=1e-5.")
    is_text = key.lower() in TEXT_KEYS or (key.lower() in INPUT_KEYS and "/" in text and text[0] != "{")
    if key.lower() in SOURCE_KEYS and text[:1] + text[-1:] in ("[]", "{}"):
        is_text = False
    try:
        return {key: text if is_text and text != "null" else files.parse_yaml(text, override)}
    except BadInput:
        if secrets.is_secret(key, text):  # a password need not be valid YAML
            return {key: text}
        raise


def _overridden(values: dict[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """`data.train={path: b}` replaces the recipe's source, and `data.train.split=test` changes one of its keys."""
    data = values.get("data", {})
    for typed, value in override.items():
        key = str(typed).strip().lower()
        for split in ("train", "eval") if isinstance(data, dict) else ():
            if key == f"data.{split}" and isinstance(value, Mapping) and "path" in value:
                data.pop(split, None)
            elif key.startswith(f"data.{split}.") and isinstance(old := data.get(split), str | list):
                sources = [old] if isinstance(old, str) else old
                if len(sources) != 1:
                    raise BadInput(f"{typed} cannot be set, since data.{split} is a list. Set the whole list.")
                data[split] = sources[0] if isinstance(sources[0], dict) else {"path": sources[0]}
    return merge(values, _tidy(override, Path.cwd()))


def _tidy(values: Mapping[Any, Any], folder: Path, prefix: str = "") -> dict[str, Any]:
    """Lower-cases keys, nests dotted ones, and makes inputs relative to `folder`."""
    tidy: dict[str, Any] = {}
    for typed, value in values.items():
        key = typed
        if not re.match(r"(model|data)\..", prefix):  # deeper than that, a mapping is a task's own value
            key, *inner = str(typed).strip().split(".")
            for name in reversed(inner):
                value = {name: value}
        # The keys below `deepspeed`, and a user's own task's, are not ours to respell.
        if prefix in ("", "train.", "hardware.", "plan.", "wandb."):
            key = key.lower()
        if value is None and f"{prefix}{key}" == "deepspeed":
            value = {}
        if isinstance(value, Mapping):
            value = _tidy(value, folder, f"{prefix}{key}.")
        elif isinstance(value, str | os.PathLike):
            value = _locate(f"{prefix}{key}".lower(), str(value), folder)
        elif isinstance(value, list | tuple) and f"{prefix}{key}".lower() in SOURCE_KEYS:
            value = [_listed_source(f"{prefix}{key}".lower(), source, folder) for source in value]
        elif value is None and not prefix:
            continue  # a section with every line commented out
        if twice := flatten(tidy).keys() & flatten({key: value}).keys():
            raise BadInput(f"{prefix}{min(twice)} is set twice. Keep one.")
        tidy = merge(tidy, {key: value})
    return tidy


def _listed_source(key: str, source: Any, folder: Path) -> Any:
    if isinstance(source, Mapping):
        return _tidy(source, folder, f"{key}.")
    if not isinstance(source, str | os.PathLike):
        return source
    located = _locate(key, str(source), folder)
    is_there = Path(located).exists() or glob.glob(located, recursive=True)  # noqa: PTH207
    return located if is_there or text_suffix(Path(located)) else source  # a user's own task may list other things


def _locate(key: str, value: str, folder: Path) -> str:
    """`value` as an absolute path, if it names an input on this machine."""
    if key in CLASS_KEYS:
        file, colon, name = value.rpartition(":")
        return f"{folder / file}:{name}" if colon and file.endswith(".py") else value
    if key == "resume_from":  # or it is relative to the working directory, as `output` is
        path = folder / Path(value).expanduser()
        return os.path.normpath(path) if value and path.exists() else value
    own_path = key.startswith(("model.", "data.")) and value.startswith(("./", "../"))
    reserved = key == "hardware.card" and not value.endswith((".yaml", ".yml"))
    if not (key in INPUT_KEYS or own_path) or reserved or not value or "://" in value:
        return value
    path = folder / Path(value).expanduser()
    if path.exists():
        return os.path.normpath(path)
    if glob.has_magic(value) and not is_hub_id(value):
        return str(Path(glob.escape(str(folder))) / Path(value).expanduser())
    return value if is_hub_id(value) and key not in ("deepspeed", "hardware.card") else os.path.normpath(path)


def _task_keys(config: Config) -> dict[str, Any]:
    """For a built-in task, its name and its `model` and `data`, checked and with their defaults."""
    if config.task is None or ":" in config.task:
        return {}
    name = config.task.lower()
    if name not in BUILT_IN:
        raise BadInput(
            f"task is {config.task}, which is not known: there is no trainer/tasks/{name}/.{nearest(name, BUILT_IN)} "
            f"It can be {', '.join([*BUILT_IN, 'file.py:Class'])} or package.module:Class."
        )
    keys: dict[str, Any] = {"task": name}
    for section, schema in (("model", BUILT_IN[name].model), ("data", BUILT_IN[name].data)):
        values = {key.lower(): value for key, value in getattr(config, section).items()}
        keys[section] = schema.parse(values, section).model_dump()
    return keys
