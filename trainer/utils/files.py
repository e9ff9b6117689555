"""Reads users' YAML and JSON within size limits, hashes files, and finds the YAML files shipped with the package."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any

import hjson
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from xxhash import xxh3_128  # several times as fast as SHA-256, for data that is read at every start

from trainer.core.errors import BadInput, first_line

MAX_BYTES = 64 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000  # counted with YAML's aliases expanded

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
DATA_SUFFIXES = {".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".npy", ".npz", ".bin", ".tar", ".gz"}
MAX_READ_FILES = 100  # beyond this many files, hash only names and sizes, since reading them would slow every start


def shipped(folder: str) -> dict[str, Path]:
    """Returns the shipped YAML files in "recipes" or "configs" by name, from an installed package or a checkout."""
    package = Path(__file__).parents[1]
    home = package / folder if (package / folder).is_dir() else package.parent / folder
    return {path.stem: path for path in sorted(home.glob("*.yaml"))}


def read_yaml(path: Path) -> dict[str, Any]:
    return _mapping(parse_yaml(_read(path), str(path)), path)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a DeepSpeed JSON as DeepSpeed does: with hjson, which allows comments and trailing commas."""
    try:
        return _mapping(hjson.loads(_read(path), object_pairs_hook=unique_keys), path)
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
    except (YAMLError, ValueError, TypeError) as error:  # a bad date is a ValueError, a bad key a TypeError
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = str(getattr(error, "problem", error)).replace("'\\t'", "'\\t' (a tab; indent with spaces)")
        problem = problem.partition(" with value ")[0]  # cut a duplicate key's value, which may be a password
        raise BadInput(f"{place} is not valid YAML: {problem}.") from None


class RepeatedKey(ValueError):
    pass


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise RepeatedKey(f"{key} appears twice")
        mapping[key] = value
    return mapping


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an OSError or a decoding error into a BadInput that names the file."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or first_line(error)}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not in the UTF-8 encoding. Save it as UTF-8.") from None


def _read(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a file of settings.")
        return raw.decode("utf-8-sig")


def _mapping(value: Any, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{path} should hold keys with their values, as in `key: value`.")
    return value


def _count(node: Node, origin: str, depth: int = 0) -> int:
    """Counts the values under `node` before any is built, so that a YAML alias bomb is refused cheaply."""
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


def is_folder(text: Any) -> bool:
    """Whether `text` is the path of a folder. A string needs a slash, so that a plain word like "train" never is."""
    is_path = isinstance(text, os.PathLike) or (isinstance(text, str) and "/" in text[1:])
    return is_path and os.path.isdir(text)  # noqa: PTH112  (Path.is_dir raises on a long text)


def files_named(text: Any, suffixes: set[str] = WEIGHT_SUFFIXES) -> list[Path]:
    """Returns the file that `text` names, or its files with `suffixes` if it names a folder. Other values give []."""
    with suppress(OSError, ValueError, TypeError):
        path = Path(text)
        if path.is_file():
            return [path.absolute()]
        if is_folder(text):
            return sorted(file.absolute() for file in path.iterdir() if file.suffix in suffixes and file.is_file())
    return []


def digests_of(paths: list[Path]) -> list[str]:
    if len(paths) > MAX_READ_FILES:
        return [f"{path.name} {path.stat().st_size}" for path in paths]
    return list(map(digest_of, paths))


def digest_of(path: Path) -> str:
    """Hashes a file's content. The hash is cached until the file's size or timestamps change."""
    status = path.stat()
    return _digest_of(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(4096)
def _digest_of(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()
