"""Small helpers that need no torch: nested values, patches that last for one block, and importing by name."""

import dataclasses
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.core.errors import BadInput


def leaves(value: Any) -> Iterator[Any]:
    """Yields the leaf values of nested mappings, lists, tuples and dataclasses."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute inside a `with` block. It fails if the attribute is missing, as after a library's rename."""
    before, inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables for one block; None removes one. What the block itself changes is undone too."""

    def become(wanted: Mapping[str, str | None]) -> None:
        for name in os.environ.keys() | wanted.keys():
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif value != os.environ.get(name):
                os.environ[name] = value

    before = dict(os.environ)
    become({**before, **values})
    try:
        yield
    finally:
        become(before)


@contextmanager
def deepspeed_hidden() -> Iterator[None]:
    """Keeps Accelerate from importing DeepSpeed, as it does whenever it or transformers unwraps a model."""
    if "deepspeed" in sys.modules:
        yield
        return
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # None makes an import of it fail
    try:
        yield
    finally:
        del sys.modules["deepspeed"]


def swap(owner: Any, name: str, value: Any) -> Any:
    """Replaces an attribute permanently, and returns the old value. It fails if the attribute does not exist."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    return before


def import_place(place: str, key: str) -> ModuleType:
    """Imports `place`, which is `package.module` or `file.py`. `key` is the recipe key that named it."""
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise BadInput(f"{key}: {place} cannot be imported: {error}. Check its spelling, or install it.") from None
    path = Path(place)
    spec = importlib.util.spec_from_file_location(f"trainer_{key.rpartition('.')[2]}_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise BadInput(f"{key}: {path} does not exist. In a recipe, the path is relative to the recipe.")
    sys.path.append(str(path.parent))  # so that the user's file can import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
