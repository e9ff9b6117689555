"""Planning runs a user's code on fake and meta tensors. This removes any that the code kept, as in a cache.

A forked child would keep nothing, but it cannot run autograd or CUDA once its parent has.
"""

import functools
import gc
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from trainer.core.compat import FakeTensor
from trainer.core.torch_utils import random_state_kept

LARGE = 256  # a container with more items holds data, and is not looked into
_CACHE = type(functools.cache(len))
_CODE = (type, ModuleType, FunctionType, FrameType)  # not followed, since everything is reachable through them
_LIBRARIES = tuple(sysconfig.get_paths()[place] for place in ("stdlib", "purelib", "platlib"))


@contextmanager
def leaving_nothing(task: Any, classes: Iterable[type] = ()) -> Iterator[None]:
    """Undoes what the block leaves in `task`, in the user's modules, and in the modules that define `classes`.

    A namespace or container that gains a fake or meta tensor is restored, and such a cache is emptied.
    """
    imported = set(sys.modules)
    watched = {name for name in imported if _is_users(name)}
    watched |= {cls.__module__ for cls in (type(task), *classes) if not cls.__module__.startswith("torch.")}
    holders = list(_holders([task, *(vars(sys.modules[name]) for name in watched & imported)], watched))
    with ExitStack() as undo, random_state_kept(holders):
        for holder in holders:
            if (contents := _contents(holder)) is not None:
                undo.callback(_put_back, holder, contents)
        undo.callback(lambda: _forget_modules(set(sys.modules) - imported))
        yield


def _is_users(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    outside = isinstance(file, str) and not file.startswith(_LIBRARIES) and "-packages/" not in file
    return name == "__main__" or (outside and name.partition(".")[0] not in ("trainer", "torch"))


def _holders(roots: list[Any], watched: set[str]) -> Iterator[Any]:
    """All that can be reached from `roots` without entering a library's own objects."""
    seen, waiting = set(), list(roots)
    while waiting:
        value = waiting.pop()
        kind = type(value)  # isinstance would make a lazy proxy load its object
        if kind in (str, int, float, bool) or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, dict | list | tuple | set | deque):
            if len(value) > LARGE and not any(value is root for root in roots):
                continue
            waiting += dict.values(value) if issubclass(kind, dict) else value
        elif issubclass(kind, type) or kind is FunctionType:
            if value.__module__ not in watched:
                continue
            waiting += _own_parts(value) if kind is FunctionType else [*vars(value).values(), *value.__bases__]
        elif kind in (CellType, staticmethod, classmethod, property, functools.partial):
            waiting += gc.get_referents(value)
        elif kind.__module__ in watched or issubclass(kind, nn.Module) or kind.__name__.endswith("Namespace"):
            waiting += [kind, getattr(value, "__dict__", None)]
        yield value


def _own_parts(function: Any) -> list[Any]:
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]


def _contents(holder: Any) -> dict[Any, Any] | None:
    kind = type(holder)
    if issubclass(kind, type):
        return dict(vars(holder))
    if issubclass(kind, dict):
        return dict(dict.items(holder))
    if issubclass(kind, list | set | deque):
        return dict(enumerate(holder))
    if kind is CellType:
        return dict(enumerate(gc.get_referents(holder)))
    if issubclass(kind, Tensor) and holder.requires_grad and holder.is_leaf:
        return {"grad": holder.grad}
    return {} if kind is _CACHE else None


def _put_back(holder: Any, before: dict[Any, Any]) -> None:
    if type(holder) is _CACHE:
        if _lacks_values(gc.get_referents(holder)):
            holder.cache_clear()
        return
    now = _contents(holder) or {}
    changed = [key for key, value in now.items() if key not in before or before[key] is not value]
    if not _lacks_values(now[key] for key in changed):
        return
    if isinstance(holder, list | set | deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())
    elif isinstance(holder, CellType):
        holder.cell_contents = before.get(0)
    else:
        put, remove = (operator.setitem, operator.delitem) if isinstance(holder, dict) else (setattr, delattr)
        for key in changed:
            put(holder, key, before[key]) if key in before else remove(holder, key)


def _forget_modules(names: set[str]) -> None:
    """Unloads the user's modules that were first imported while planning and hold fake or meta tensors."""
    for name in filter(_is_users, names):
        own = vars(sys.modules[name]).values()
        classes = [dict(vars(value)) for value in own if issubclass(type(value), type) and value.__module__ == name]
        if _lacks_values([*own, *classes]):
            parent, _, child = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
            del sys.modules[name]


def _lacks_values(values: Iterable[Any]) -> bool:
    """Whether there is a fake or meta tensor among `values`, or inside them."""
    seen, waiting = {}, list(values)
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if issubclass(kind, Tensor):
            if issubclass(kind, FakeTensor) or value.is_meta:
                return True
        elif id(value) not in seen and not issubclass(kind, _CODE):
            seen[id(value)] = value
            waiting += gc.get_referents(value)
    return False
