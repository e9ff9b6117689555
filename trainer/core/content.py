"""Hashes data by its content, so that the hash stays the same when the data's files are moved."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128  # several times as fast as SHA-256, which matters as data is hashed at every start

SAMPLED_ROWS = 8  # how many rows of a lazy dataset are hashed
PIECE = 2**22  # an array is hashed this many elements at a time, to bound the size of the copies
MAX_DEPTH = 12
MAX_PATH = 500  # characters; a longer string is not tested for being a path
_NUMBERS = {int, float, bool, complex, type(None)}


def is_in_memory(rows: Any) -> bool:
    """Whether `rows` is a plain list, tuple or array. A subclass does not count, since it may load rows lazily."""
    return type(rows) in (list, tuple, Tensor, np.ndarray)


def is_data(value: Any) -> bool:
    """Whether `value` is a number, container or array, which `digest` hashes by content and not by attributes."""
    containers = Mapping | list | tuple | set | frozenset | range | bytes | bytearray | np.generic
    return type(value) in _NUMBERS or isinstance(value, containers) or is_array(value)


def fingerprint(rows: Any) -> str:
    """Hashes all the rows if they are in memory. Otherwise it hashes their count and a few evenly spaced rows."""
    if is_in_memory(rows):
        return digest(rows)
    indices = np.unique(np.linspace(0, len(rows) - 1, SAMPLED_ROWS, dtype=int))
    return digest([len(rows), [digest(rows[int(index)]) for index in indices]])


def digest(value: Any) -> str:
    """Hashes numbers, strings, arrays and tables, however nested. Of a path, only the last component is hashed."""
    hasher = xxh3_128()
    seen: dict[int, Any] = {}  # the objects already visited, since references may form a cycle
    is_folder = cache(os.path.isdir)

    def add(item: Any, depth: int) -> None:
        if type(item) in _NUMBERS or isinstance(item, np.generic | range):
            hasher.update(f"{item},".encode())
        elif isinstance(item, str | os.PathLike):
            folder, _, name = str(item).rpartition("/")
            hasher.update(repr(name if 0 < len(folder) < MAX_PATH and is_folder(folder) else str(item)).encode())
        elif isinstance(item, bytes | bytearray):
            hasher.update(xxh3_128(item).digest())
        elif isinstance(item, list | tuple) and _NUMBERS.issuperset(map(type, item)):
            hasher.update(repr(list(item)).encode())
        elif isinstance(item, Tensor | np.ndarray) and item.dtype != object:
            _add_array(item, hasher.update)
        elif depth < MAX_DEPTH and (is_data(item) or id(item) not in seen):
            if not is_data(item):
                seen[id(item)] = item
            hasher.update(b"[")
            for part in _parts(item):
                add(part, depth + 1)
            hasher.update(b"]")

    add(value, 0)
    return hasher.hexdigest()


def is_array(value: Any) -> bool:
    """Whether `value` is an array, table or image. A memmap is excluded, as hashing it would read its whole file."""
    converts = hasattr(type(value), "to_numpy") or hasattr(type(value), "__array_interface__")
    return (converts or isinstance(value, Tensor)) and not isinstance(value, np.memmap | np.generic)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, Mapping):
        return (part for pair in item.items() for part in pair)
    if isinstance(item, set | frozenset):
        return sorted(map(digest, item))
    if isinstance(item, np.ndarray):  # only arrays of dtype object get here
        return item.flat
    if is_array(item):
        return [np.asarray(item)]
    return [] if callable(item) else [getattr(item, "__dict__", None)]


def _add_array(array: Tensor | np.ndarray, update: Callable[[Any], None]) -> None:
    update(f"{array.dtype}{tuple(array.shape)}".encode())
    if isinstance(array, Tensor) and array.layout != torch.strided:
        sparse = array.to_sparse_coo().coalesce()
        return update(digest([sparse.indices(), sparse.values()]).encode())
    size = math.prod(array.shape)
    pieces = [array]
    if size > PIECE:
        rows = max(1, PIECE * len(array) // size)
        pieces = [array[start : start + rows] for start in range(0, len(array), rows)]
    for piece in pieces:
        if isinstance(piece, np.ndarray):
            update(piece.tobytes())
        elif not piece.is_meta:  # NumPy has no bf16 or fp8, so small floats are viewed as integers
            if piece.is_floating_point() and piece.itemsize < 4:
                piece = piece.view(torch.int16 if piece.itemsize == 2 else torch.uint8)
            update(piece.numpy(force=True).tobytes())
