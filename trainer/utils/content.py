"""Digests of data, by its content and wherever it lies."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128  # several times as fast as SHA-256, for data that is read at every start

SAMPLED_ROWS = 16  # of each split of a lazy dataset
PIECE = 2**22  # elements of an array that are copied at once
MAX_DEPTH = 12
_NUMBERS = {int, float, bool, complex, type(None)}


def is_in_memory(rows: Any) -> bool:
    """A subclass may read its rows from anywhere."""
    return type(rows) in (list, tuple, Tensor, np.ndarray)


def fingerprint(rows: Any) -> str:
    """Of all the rows if they are in memory, and else of their number and a few that are evenly spaced."""
    if is_in_memory(rows):
        return digest(rows)
    indices = np.unique(np.linspace(0, len(rows) - 1, SAMPLED_ROWS, dtype=int))
    return digest([len(rows), [digest(rows[int(index)]) for index in indices]])


def digest(value: Any, describe: Callable[[Any], Any] | None = None) -> str:
    """Of numbers, texts, arrays and tables, in any containers.

    An absolute path counts by its last name. Any other object counts by `describe(object)`, or by its attributes.
    """
    hasher, seen = xxh3_128(), {}

    def attributes(item: Any) -> Any:
        is_new = id(item) not in seen and not callable(item)
        seen[id(item)] = item
        return getattr(item, "__dict__", None) if is_new else None

    def add(item: Any, depth: int) -> None:
        if type(item) in _NUMBERS or isinstance(item, np.generic | range):
            hasher.update(f"{item},".encode())
        elif isinstance(item, str | os.PathLike):
            hasher.update(repr(_without_folder(os.fspath(item))).encode())
        elif isinstance(item, bytes | bytearray):
            hasher.update(xxh3_128(item).digest())
        elif isinstance(item, list | tuple) and _NUMBERS.issuperset(map(type, item)):
            hasher.update(repr(list(item)).encode())
        elif isinstance(item, Tensor | np.ndarray) and item.dtype != object:
            _add_array(item, hasher.update)
        elif depth < MAX_DEPTH:
            parts = item if isinstance(item, list | tuple) else _parts(item, describe or attributes)
            hasher.update(b"[")
            for part in parts:
                add(part, depth + 1)
            hasher.update(b"]")

    add(value, 0)
    return hasher.hexdigest()


def of_file(path: Path) -> str:
    """A file is read once in a process, unless it changes."""
    status = path.stat()
    return _of_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(4096)
def _of_file(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()  # type: ignore[arg-type]


def _parts(item: Any, describe: Callable[[Any], Any]) -> Any:
    if isinstance(item, Mapping):
        return (part for pair in item.items() for part in pair)
    if isinstance(item, set | frozenset):
        return sorted(digest(member, describe) for member in item)
    if isinstance(item, np.ndarray):  # of objects
        return item.flat
    if hasattr(type(item), "to_numpy") or hasattr(type(item), "__array_interface__"):  # a table or an image
        return [np.asarray(item)]
    return [describe(item)]


def _add_array(array: Tensor | np.ndarray, update: Callable[[Any], None]) -> None:
    update(f"{array.dtype}{tuple(array.shape)}".encode())
    if isinstance(array, Tensor) and array.layout != torch.strided:
        sparse = array.to_sparse_coo().coalesce()
        return update(digest([sparse.indices(), sparse.values()]).encode())
    array = array if array.ndim else array[None]
    rows = max(1, PIECE * len(array) // max(1, int(np.prod(array.shape))))
    for start in range(0, len(array), rows):
        piece = array[start : start + rows]
        if isinstance(piece, np.ndarray):
            update(piece.tobytes())
        elif not piece.is_meta:
            piece = piece.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            update(piece.view(-1).view(torch.uint8).numpy())


def _without_folder(text: Any) -> Any:
    if isinstance(text, str) and text.startswith("/"):
        folder, _, name = text.rpartition("/")
        return name if os.path.isdir(folder) else text  # noqa: PTH112  (Path.is_dir raises on a long text)
    return text
