"""Reads the YAML and JSON that users write, within limits, and finds the files that ship with the package."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hjson
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from trainer.errors import BadInput

MAX_BYTES = 64 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000  # counted with YAML's aliases expanded


def shipped(folder: str) -> dict[str, Path]:
    """The YAML files of `recipes` or `configs` by name: inside an installed package, or beside a checkout's."""
    package = Path(__file__).parent
    home = package / folder if (package / folder).is_dir() else package.parent / folder
    return {path.stem: path for path in sorted(home.glob("*.yaml"))}


def read_yaml(path: Path) -> dict[str, Any]:
    return _mapping(parse_yaml(_read(path), str(path)), path)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a DeepSpeed JSON as DeepSpeed does: with hjson, which allows comments and trailing commas."""
    try:
        return _mapping(hjson.loads(_read(path), object_pairs_hook=_unique_keys), path)
    except (ValueError, IndexError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as JSON: {error}") from None


def parse_yaml(text: str, origin: str) -> Any:
    try:
        reader = YAML(typ="safe", pure=True)
        reader.max_depth = MAX_DEPTH + 1
        _count(reader.compose(text), origin)
        return reader.load(text)
    except (RecursionError, MaxDepthExceededError):
        raise BadInput(f"{origin} is nested more than {MAX_DEPTH} levels deep.") from None
    except (YAMLError, ValueError, TypeError) as error:  # the last two for a date or a key that cannot be built
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = str(getattr(error, "problem", error)).replace("'\\t'", "'\\t' (a tab; indent with spaces)")
        raise BadInput(f"{place} is not valid YAML: {problem}.") from None


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` laid over `base`, section by section. An empty section clears the one below it."""
    merged = dict(base)
    for key, value in over.items():
        both = value and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def redact(value: Any) -> Any:
    """`value` without tokens, keys and passwords, for whatever is stored or sent."""
    if isinstance(value, dict):
        return {key: "***" if _is_secret(key, item) else redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"\bhf_\w{30,}|(?<=://)[^/@\s]+(?=@)|(?<=token=)[^&\s]+", "***", value)
    return value


def _is_secret(key: Any, value: Any) -> bool:
    names = r"(.*_)?((hf|hub|api|auth|access)_?(token|key)|secret(_key)?|password)|token"
    return isinstance(value, str) and bool(re.fullmatch(names, str(key), re.IGNORECASE))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a file of settings.")
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not in the UTF-8 encoding. Save it as UTF-8.") from None


def _mapping(value: Any, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{path} should hold keys with their values, as in `key: value`.")
    return value


def _unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} stands twice")
        mapping[key] = value
    return mapping


def _count(node: Node, origin: str, depth: int = 0) -> int:
    """The values under `node`, counted before any is built, so that an alias bomb costs nothing."""
    if depth > MAX_DEPTH:
        raise RecursionError
    children = node.value if isinstance(node, SequenceNode) else []
    if isinstance(node, MappingNode):
        children = [child for pair in node.value for child in pair]
    total = 1
    for child in children:
        total += _count(child, origin, depth + 1)
        if total > MAX_VALUES:
            raise BadInput(f"{origin} holds more than {MAX_VALUES:,} values, with its aliases expanded.")
    return total
