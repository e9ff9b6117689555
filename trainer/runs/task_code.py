"""Hashes a task's source code and the values that it uses, so that a resume can tell what the user has edited."""

import ast
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from trainer.core import content, secrets
from trainer.core.task import Task
from trainer.utils import files

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
MAX_ITEMS = 100  # a list or dict longer than this counts as data, and is not searched for code, files or secrets
WRAPPED_IN = {MethodType: "__func__", classmethod: "__func__", property: "fget", cached_property: "func"}


class TaskCode:
    """Hashes the user's functions, classes and values that are reachable, by name, from the task's class.

    Library code is skipped. So is the rest of the user's file, where the call of `fit` may change between resumes.
    """

    def __init__(self, task: Task, optimizer: Any = None) -> None:
        self.source: dict[str, str] = {}  # a digest of each function and class, ignoring comments and formatting
        self.values: dict[str, str] = {}  # a digest of each constant and attribute
        self.files: dict[str, list[Path]] = {}  # the files that those constants and attributes name
        self.unread: list[str] = []  # functions with no source, such as those typed at Python's prompt
        self._package = type(task).__module__.partition(".")[0]  # counts as the user's code, even in site-packages
        self._seen: dict[Any, Any] = {id(task): task}  # keeps each object alive, so that its id is not reused

        # Hash only the attributes that the code names. One may lead to more code, so repeat until no new name appears.
        self._objects: list[tuple[str, Any]] = [("task", task)]
        self._mentioned = {name for name, member in vars(Task).items() if inspect.isfunction(member)}
        self._describe("task", [type(task), optimizer])
        known = 0
        while known < len(self._mentioned):
            known = len(self._mentioned)
            for owner, holder in self._objects:
                for name in sorted(self._mentioned & getattr(holder, "__dict__", {}).keys()):
                    self._add(f"{owner}.{name}", vars(holder)[name])

    def _add(self, name: str, value: Any) -> None:
        if self._is_new((name, id(value)), value) and not secrets.is_secret(name, value):
            with suppress(Exception):  # skip a value that cannot be hashed, rather than stop the run
                self.values[name] = content.digest([self.values.get(name), self._describe(name, value)])

    def _describe(self, name: str, value: Any) -> Any:
        """Converts `value` to plain data for hashing. Paths are left out, so that a moved project still resumes."""
        if isinstance(value, str | os.PathLike):
            if files.files_named(value):
                self.files.setdefault(name, []).append(Path(value).absolute())
            return "a path" if files.files_named(value) or files.is_folder(value) else secrets.scrub(str(value))
        if isinstance(value, Mapping | list | tuple) and len(value) <= MAX_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            return {key: self._describe(name, item) for key, item in items if not secrets.is_secret(key, item)}
        if isinstance(value, Enum | slice | torch.dtype):
            return repr(value)
        if isinstance(value, partial):
            return self._describe(name, (value.func, value.args, value.keywords))
        if isinstance(value, nn.Module):
            self._add(f"{name} (weights)", list(value.parameters()))  # a separate hash, as training changes them
            for path, layer in value.named_modules(prefix=name):
                self._follow(path, layer)
            return repr(value)
        return value if content.is_data(value) else self._follow(name, value)

    def _follow(self, name: str, value: Any) -> str:
        """Returns the name of `value` or of its class. If it is the user's own code, this also hashes its source."""
        if type(value) in WRAPPED_IN:
            value = getattr(value, WRAPPED_IN[type(value)])
        if callable(value):
            value = inspect.unwrap(value)
        kind = value if isinstance(value, FunctionType | type | ModuleType) else type(value)
        module = kind.__name__ if isinstance(kind, ModuleType) else kind.__module__ or ""
        if module.partition(".")[0] == "trainer":
            return "trainer"  # the trainer's class names may change between releases, so leave them out
        is_own = self._is_own(module, getattr(sys.modules.get(module), "__file__", None))
        if self._is_new(id(value), value):
            if is_own and isinstance(value, FunctionType):
                self._read_function(value)
            elif is_own and isinstance(value, type):
                self._read_class(value)
            elif is_own or isinstance(value, Namespace | SimpleNamespace):
                self._objects.append((name, value))
                self._follow(name, type(value))
            elif is_dataclass(type(value)):  # a library's config
                for key, setting in vars(value).items():
                    if not key.startswith("_") and key not in ("transformers_version", "peft_version"):
                        self._add(f"{name}.{key}", setting)
        return getattr(value, "__name__", kind.__name__)

    def _read_class(self, kind: type) -> None:
        members = {k: v for k, v in vars(kind).items() if inspect.isfunction(v) or not k.startswith(("__", "_abc_"))}
        self.source[kind.__name__] = content.digest([sorted(members), self._describe("", kind.__bases__)])
        for name, member in members.items():
            self._add(f"{kind.__name__}.{name}", member)

    def _read_function(self, function: FunctionType) -> None:
        label = function.__qualname__.rpartition("<locals>.")[2]
        try:
            text = inspect.getsource(function)
            module = ast.parse(f"if True:\n{text}" if text[0].isspace() else text)  # `if` makes indented code valid
        except (OSError, SyntaxError):
            if not function.__name__.startswith("__"):  # do not warn of the methods that a dataclass generates
                self.unread.append(label)
            return
        tree = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.Lambda))
        if isinstance(tree, ast.FunctionDef) and ast.get_docstring(tree):
            del tree.body[0]
        self.source[label] = content.digest([self.source.get(label), secrets.mask(ast.unparse(tree))])

        outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        local |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name) if name in outer and name not in local and not name.startswith("__"):
                    self._add(name, outer[name])
                case ast.Attribute(attr=name) if not name.startswith("__"):
                    self._mentioned.add(name)
                case ast.Constant(value=str(text)) if files.files_named(text):
                    self._add(text, text)
                case ast.Import(names=[ast.alias(name=name), *_]) | ast.ImportFrom(module=str(name), level=0):
                    self._mentioned |= {alias.name for alias in node.names}
                    self._read_import(name)

    def _read_import(self, name: str) -> None:
        with suppress(ImportError, ValueError):  # a bad import fails later, when the task's function runs
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and self._is_own(name, spec.origin if spec.has_location else None):
                self._add(name, importlib.import_module(name))

    def _is_own(self, module: str, file: str | None) -> bool:
        is_outside_libraries = file is not None and not file.startswith(LIBRARIES)
        return is_outside_libraries or module.partition(".")[0] in (self._package, "__main__", "")

    def _is_new(self, key: Any, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new
