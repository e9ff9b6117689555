"""Loads a recipe, applies its overrides, and validates the result as a Config."""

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
from trainer.tasks.keys import is_hub_id, matches, text_suffix
from trainer.utils import files
from trainer.utils.schema import flatten, merge

Recipe = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]

SOURCE_KEYS = {"data.train", "data.eval"}  # each holds a path, a mapping with a path, or a list of those
# The keys that may hold a path. In a recipe it is relative to the recipe's folder.
PATH_KEYS = {
    "task", "train.optimizer", "hardware.card", "deepspeed", "resume_from",
    "model.name", "model.tokenizer", "model.adapter", "model.chat_template",
    "data.train", "data.train.path", "data.eval", "data.eval.path",
}  # fmt: skip
# On the command line these are not read as YAML, so that `output=007` is a folder and not the number 7.
TEXT_KEYS = {
    "output", "resume_from", "wandb.project", "wandb.entity", "wandb.name", "model.name", "model.revision",
    "data.train", "data.train.path", "data.train.revision", "data.eval.path", "data.eval.revision",
}  # fmt: skip


def load(recipe: Recipe, overrides: Overrides = ()) -> Config:
    """Loads a YAML file, a shipped recipe or a mapping, and applies `overrides`: `key=value` strings or a mapping."""
    if isinstance(recipe, Config):
        recipe = recipe.model_dump(exclude_unset=True)
    if isinstance(recipe, Mapping):
        name, values = "fit", _with_paths(_nested(recipe), Path.cwd())
    else:
        path = _find(recipe)
        name, values = path.stem, _with_paths(_nested(files.read_yaml(path)), path.absolute().parent)
    for override in [overrides] if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        values = _overridden(values, override)
    if isinstance(values.get("deepspeed"), str):
        values["deepspeed"] = files.read_json(Path(values["deepspeed"]))
    secrets.remember(values)
    config = Config.parse({"output": f"runs/{name}"} | values)
    check_recipe(config)
    return config.model_copy(update={"output": str(Path(config.output).expanduser()), **_task_keys(config)})


def resolved(config: Config) -> dict[str, Any]:
    """Returns the config as a plain recipe, with defaults filled in and secrets masked, to store or send to wandb."""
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
    may_be_path = key.lower() in PATH_KEYS
    is_text = key.lower() in TEXT_KEYS or (may_be_path and "/" in text)
    is_collection = may_be_path and text[:1] + text[-1:] in ("[]", "{}")
    if is_text and not is_collection and text != "null":
        return {key: text}
    try:
        return {key: files.parse_yaml(text, override)}
    except BadInput:
        if secrets.is_secret(key, text):  # a password need not be valid YAML
            return {key: text}
        raise


def _overridden(values: dict[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Applies an override. `data.train={path: b}` replaces the source, but `data.train.split=test` edits one key."""
    data = values.get("data", {})
    for split in ("train", "eval") if isinstance(data, dict) else ():
        for typed, value in override.items():
            key, old = str(typed).strip().lower(), data.get(split)
            if key == f"data.{split}" and isinstance(value, Mapping) and "path" in value:
                data.pop(split, None)
            elif key.startswith(f"data.{split}.") and isinstance(old, str | list):
                sources = [old] if isinstance(old, str) else old
                if len(sources) != 1:
                    raise BadInput(f"{typed} cannot be set, since data.{split} is a list. Set the whole list.")
                data[split] = sources[0] if isinstance(sources[0], dict) else {"path": sources[0]}
    return merge(values, _with_paths(_nested(override), Path.cwd()))


def _nested(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Expands dotted keys into nested dicts, and lower-cases the trainer's own keys."""
    if re.match(r"(model|data)\..", prefix):  # leave dots and case alone inside the value of a task's key
        return dict(values)
    nested: dict[str, Any] = {}
    for typed, value in values.items():
        key, *inner = str(typed).strip().split(".")
        for name in reversed(inner):
            value = {name: value}
        if prefix in ("", "train.", "hardware.", "plan.", "wandb."):  # other sections' keys are case-sensitive
            key = key.lower()
        if value is None and not prefix:
            if key != "deepspeed":
                continue  # a section with every line commented out
            value = {}  # `deepspeed=null` clears the recipe's DeepSpeed config
        if isinstance(value, Mapping):
            value = _nested(value, f"{prefix}{key}.")
        if twice := flatten(nested).keys() & flatten({key: value}).keys():
            raise BadInput(f"{prefix}{min(twice)} is set twice. Keep one.")
        nested = merge(nested, {key: value})
    return nested


def _with_paths(value: Any, folder: Path, key: str = "") -> Any:
    """Returns `value` with each path in it made absolute. A relative path is resolved against `folder`."""
    if isinstance(value, Mapping):
        return {name: _with_paths(inner, folder, f"{key}.{name}".lstrip(".").lower()) for name, inner in value.items()}
    if isinstance(value, str | os.PathLike):
        return _locate(key, str(value), folder)
    if not (isinstance(value, list | tuple) and key in SOURCE_KEYS):
        return value
    sources = []
    for source in value:
        located = _with_paths(source, folder, key)
        # A user's task may list strings that are not paths. Those stay as they are.
        is_other_text = isinstance(source, str) and not (matches(located) or text_suffix(Path(located)))
        sources.append(source if is_other_text else located)
    return sources


def _locate(key: str, value: str, folder: Path) -> str:
    """Returns `value` as an absolute path if it names a local input, and otherwise unchanged."""
    if key in ("task", "train.optimizer"):
        file, _, name = value.rpartition(":")
        return f"{folder / file}:{name}" if file.endswith(".py") else value
    if key == "hardware.card" and not value.endswith((".yaml", ".yml")):
        return value
    is_tasks_path = key.startswith(("model.", "data.")) and value.startswith(("./", "../"))
    if not (key in PATH_KEYS or is_tasks_path) or not value or "://" in value:
        return value
    path = folder / Path(value).expanduser()
    if not path.exists():
        if key == "resume_from" or is_hub_id(value):  # resume_from may be relative to the working directory
            return value
        if glob.has_magic(value):
            return str(Path(glob.escape(str(folder))) / Path(value).expanduser())
    return os.path.normpath(path)


def _task_keys(config: Config) -> dict[str, Any]:
    """Returns a built-in task's name and validated `model` and `data` keys, with defaults; {} for any other task."""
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
