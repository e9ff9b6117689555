"""Builds the skeleton (the model with shapes but no weights), and undoes what planning leaves in the user's objects."""

import copy
import functools
import gc
import operator
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from trainer.core.errors import BadInput
from trainer.core.task import Task
from trainer.core.torch_utils import random_state_kept, seed_everything
from trainer.planner.kernels import storage_id
from trainer.tasks.quantized import is_quantized

LARGE = 256  # a container with more items than this is taken to be data, and is not searched
CACHE = type(functools.cache(len))
LIBRARIES = tuple(sysconfig.get_paths()[place] for place in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class Skeleton:
    model: nn.Module
    task: Task  # a copy of the task, with any attributes that building the model set on it
    built_bytes: int  # the host RAM taken by the weights that build_model creates


def build_skeleton(task: Task, seed: int) -> Skeleton:
    is_default = getattr(task.build_skeleton, "__func__", None) is Task.build_skeleton
    # Ignore an inherited `build_skeleton` if a subclass overrides `build_model`, since it describes the parent's model.
    nearest = next(vars(cls) for cls in type(task).__mro__ if {"build_model", "build_skeleton"} & vars(cls).keys())
    is_inherited = not is_default and "build_skeleton" not in {*nearest, *vars(task)}
    with undoing_fake_tensors(task):
        seed_everything(seed)
        model = build_on_meta(task) if is_default or is_inherited else task.build_skeleton()
        _require_trainable(model)
        _refuse_shared_memory(model)
        planned = copy.copy(task)
        if not task.maps_weights:
            return Skeleton(model, planned, sum(p.nbytes for p in model.parameters() if not is_quantized(p)))
        # Memory-mapped weights take no RAM, so count only the parameters that a subclass of the task adds, as fp32.
        mapped = task.build_skeleton() if is_inherited else model
        added = Counter(p.numel() for p in model.parameters()) - Counter(p.numel() for p in mapped.parameters())
        return Skeleton(model, planned, 4 * sum(added.elements()) + task.loading_bytes())


def build_on_meta(task: Task) -> nn.Module:
    """Runs `build_model` on the meta device or, if it needs the weights' values, with real weights."""
    attempt = copy.copy(task)
    try:
        with undoing_fake_tensors(task, modules=filter(_is_users, list(sys.modules))):
            model = Task.build_skeleton(attempt)
    except Exception:  # if the error is a real bug, the call below raises it again
        return task.build_model()
    vars(task).update(vars(attempt))
    return model


def _require_trainable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise BadInput("Task.build_model must return a torch.nn.Module with a parameter to train.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise BadInput(
                f"Task.build_model returned a model with a lazy module: {name} has no shape yet. "
                "Call the model once on an example before you return it, or give the layer its input size."
            )


def _refuse_shared_memory(model: nn.Module) -> None:
    """Refuses a trained weight that overlaps another tensor in memory. Disjoint views of one storage are fine."""
    by_storage: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.layout == torch.strided and tensor.numel():
            by_storage[storage_id(tensor.untyped_storage())][name] = tensor
    for tensors in (group for group in by_storage.values() if len(group) > 1):
        names = sorted(tensors, key=lambda name: not tensors[name].requires_grad)
        size = max(tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in tensors.values())
        owners = torch.full([size], -1, dtype=torch.int16)  # per element, the trained tensor that uses it, or -1
        for number, name in enumerate(names):
            tensor = tensors[name]
            place = owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if (owner := int(place.max())) >= 0:
                raise BadInput(
                    f"The model's {names[owner]} and {name} are two tensors on the same memory, and every engine would "
                    "give each its own copy. To tie them, use one Parameter in both places, as in "
                    "`b.weight = a.weight`. Otherwise .clone() one."
                )
            if tensor.requires_grad:
                place.fill_(number)


def copy_model(model: nn.Module, like: Callable[[Tensor], Tensor]) -> Any:
    """Deep-copies `model`, with `like(tensor)` for each parameter, buffer and tensor attribute. Ties are kept."""
    values = [value for module in model.modules() for value in vars(module).values()]
    plain = [value for value in values if isinstance(value, Tensor)]
    replacements: dict[int, Any] = {id(each): like(each) for each in (*model.parameters(), *model.buffers(), *plain)}
    # Replace each module's dozen empty hook dicts directly, since deep-copying them would take most of a trace's time.
    replacements |= {id(value): type(value)() for value in values if type(value) in (OrderedDict, set) and not value}
    return copy.deepcopy(model, replacements)


# Models cache tensors, such as masks and position tables. Any cached while planning are fake, and must be removed.
# A forked process would need no cleanup, but it cannot run autograd once its parent has done so on a GPU.


@contextmanager
def undoing_fake_tensors(task: Task, modules: Iterable[str] = ()) -> Iterator[None]:
    """On exit, restores the random generators, and any object that gained a fake or meta tensor inside the block.

    It watches the task, the task's module, `modules`, and every object in the user's code that is reachable from them.
    """
    homes = {type(task).__module__, *modules}
    imported = set(sys.modules)
    roots = [task, *map(sys.modules.get, homes)]
    holders = list(_reachable(roots, enters=functools.cache(lambda module: module in homes or _is_users(module))))
    snapshots = [(holder, contents) for holder in holders if (contents := _contents(holder)) is not None]
    try:
        with random_state_kept(holders):
            yield
    finally:
        for holder, contents in snapshots:
            _restore(holder, contents)
        for holder in holders:
            if type(holder) is CACHE and _lacks_values([holder]):
                holder.cache_clear()
        # A module first imported in the block may hold fake tensors as constants. If so, unload it to force a reimport.
        for name in filter(_is_users, set(sys.modules) - imported):
            if _lacks_values(_reachable([sys.modules[name]], enters={name}.__contains__)):
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
                del sys.modules[name]


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    is_outside_libraries = isinstance(file, str) and not file.startswith(LIBRARIES) and "-packages/" not in file
    return module == "__main__" or (is_outside_libraries and module.partition(".")[0] not in ("trainer", "torch"))


def _reachable(roots: Iterable[Any], enters: Callable[[str], bool]) -> Iterator[Any]:
    """Yields all objects reachable from `roots`. Code and instances are searched only if `enters(their module)`."""
    seen, waiting = {}, list(roots)
    while waiting:
        value = waiting.pop()
        kind = type(value)  # isinstance would make a lazy proxy load its object
        if kind in (str, int, float, bool) or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, dict | list | tuple | set | deque):
            if len(value) > LARGE:
                continue
            waiting += dict.values(value) if issubclass(kind, dict) else value
        elif kind in (ModuleType, FunctionType) or issubclass(kind, type):
            module = value.__name__ if kind is ModuleType else value.__module__
            if not enters(module):
                continue
            waiting += [sys.modules.get(module), *vars(value).values(), *getattr(value, "__bases__", ())]
            if kind is FunctionType:  # a hand-written cache may live in a default argument or a closure variable
                waiting += [value.__defaults__, value.__kwdefaults__]
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # raised by a closure cell that is still empty
                        waiting.append(cell.cell_contents)
        elif kind in (staticmethod, classmethod):
            waiting.append(value.__func__)
        elif issubclass(kind, nn.Module) or kind.__name__.endswith("Namespace") or enters(kind.__module__):
            waiting += [kind, getattr(value, "__dict__", None)]
        yield value


def _contents(holder: Any) -> dict[Any, Any] | None:
    """Returns a shallow snapshot of `holder`, by key, index or attribute name. None for a type that is not restored."""
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(dict.items(holder))
    if issubclass(kind, list | set | deque):
        return dict(enumerate(holder))
    if issubclass(kind, type | ModuleType):
        return dict(vars(holder))
    if issubclass(kind, Tensor) and holder.requires_grad and holder.is_leaf:
        return {"grad": holder.grad}
    return None


def _restore(holder: Any, before: dict[Any, Any]) -> None:
    """Undoes all changes to `holder` if any added a fake or meta tensor, as the others may mark that one as cached."""
    now = _contents(holder) or {}
    changed = [key for key, value in now.items() if key not in before or before[key] is not value]
    if not _lacks_values([now[key] for key in changed]):
        return
    if isinstance(holder, list | set | deque):
        holder.clear()
        refill = holder.update if isinstance(holder, set) else holder.extend
        refill(before.values())
    else:
        put, remove = (operator.setitem, operator.delitem) if isinstance(holder, dict) else (setattr, delattr)
        for key in changed:
            if key in before:
                put(holder, key, before[key])
            else:
                remove(holder, key)


def _lacks_values(values: Iterable[Any]) -> bool:
    """Whether there is a fake or meta tensor among `values`, or inside them."""
    seen, waiting = {}, list(values)
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if issubclass(kind, Tensor):
            if issubclass(kind, FakeTensor) or value.is_meta:
                return True
        elif id(value) not in seen and not issubclass(kind, type | ModuleType | FunctionType | FrameType):
            seen[id(value)] = value
            waiting += gc.get_referents(value)  # the only way to see the results inside a functools cache
    return False
