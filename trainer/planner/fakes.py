"""torch's fake tensors, with a simpler cache that halves the time of a plan. torch's own allows for symbolic shapes."""

from typing import Any

import torch
from torch import Tensor

from trainer.planner import compat
from trainer.planner.compat import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

CPU = torch.device("cpu")
_VIEWS = {"alias", "detach", "expand", "permute", "select", "slice", "split", "split_with_sizes", "squeeze", "t"}
_VIEWS |= {"transpose", "unbind", "unsqueeze", "view", "_unsafe_view"}
_IN_PLACE = "in place"
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unusual(Exception):
    """Raised for an argument that this cache does not know, so that torch handles the operation."""


class QuickFakes(FakeTensorMode):
    """Runs views directly, and answers any other operation with the shapes that torch gave for the same arguments."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._results: dict[Any, Any] = {}

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            if func.namespace != "aten" or not (args and isinstance(args[0], Tensor)):
                raise _Unusual
            key = func, _form(args), _form(list(kwargs.items()))
        except _Unusual:
            return super().dispatch(func, types, args, kwargs)
        if func.overloadpacket.__name__ in _VIEWS:
            with in_kernel_invocation_manager(self):
                views = func(*args, **kwargs)
            return self._fake(views) if isinstance(views, Tensor) else list(map(self._fake, views))
        if (known := self._results.get(key)) is _IN_PLACE:
            return args[0]
        if known:
            with in_kernel_invocation_manager(self):
                return self._fake(torch.empty_strided(*known[:2], dtype=known[2], device="meta"))
        result = super().dispatch(func, types, args, kwargs)
        self._results[key] = _to_remember(func, args, result)
        return result

    def _fake(self, meta: Tensor) -> FakeTensor:
        return meta if isinstance(meta, FakeTensor) else FakeTensor(self, meta, CPU)


def _to_remember(func: Any, args: Any, result: Any) -> Any:
    """What to cache: the form of a new tensor, or that the operation works in place. None caches nothing."""
    if func.is_view:
        return None
    if compat.mutates(func):
        return _IN_PLACE if result is args[0] and torch.Tag.inplace_view not in func.tags else None
    if not _is_ordinary(result) or any(
        a.untyped_storage() is result.untyped_storage() for a in args if _is_ordinary(a)
    ):
        return None
    return _form(result) if result.untyped_storage().nbytes() == result.nbytes else None


def _is_ordinary(value: Any) -> bool:
    is_fake = type(value) is FakeTensor and value.constant is None and value.fake_device == CPU
    return is_fake and value.layout == torch.strided and not value.is_complex()


def _form(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    if _is_ordinary(value):
        return value.shape, value.stride(), value.dtype
    raise _Unusual
