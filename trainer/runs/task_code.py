"""Digests of a task's own code and of the values that it uses, so that a run can name what was edited."""

import ast
import importlib.util
import inspect
import linecache
import os
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from trainer.core import content, secrets
from trainer.core.task import Task
from trainer.utils import files

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
MAX_ITEMS = 100  # a longer container is data, and is not searched for code, files or secrets
VERSIONS = {"transformers_version", "peft_version"}  # keys of a library's config that are not compared


class TaskCode:
    """Starts at the task's class, and follows each name that its code uses through the user's own modules.

    A library's code is not read. Nor is the rest of the user's file, which may hold the call of `fit` and its keys.
    """

    def __init__(self, task: Task, optimizer: Any = None) -> None:
        self.source: dict[str, str] = {}  # a digest of each function and class, without comments and layout
        self.values: dict[str, str] = {}  # a digest of each constant and attribute that they use
        self.files: dict[str, list[Path]] = {}  # the files, and folders of weights, that those values name
        self._package = type(task).__module__.partition(".")[0]  # the user's own, even if it is installed
        # The names that the code uses. An object's other attributes cannot change the result, so they do not count.
        self._names = {name for name, member in vars(Task).items() if inspect.isfunction(member)}
        self._objects: list[tuple[str, Any]] = [("task", task)]
        self._seen: dict[Any, Any] = {id(task): task}
        self._describe("task", [type(task), optimizer])
        known = 0
        while known < len(self._names):  # an attribute can bring more code, and so more names
            known = len(self._names)
            for label, holder in self._objects:
                for name in sorted(self._names & getattr(holder, "__dict__", {}).keys()):
                    if not name.startswith("__"):
                        self._add(f"{label}.{name}", vars(holder)[name])

    def _add(self, name: str, value: Any) -> None:
        if self._is_new((name, id(value)), value) and not secrets.is_secret(name, value):
            with suppress(Exception):  # a value that cannot be read is no reason to stop a run
                self.values[name] = content.digest([self.values.get(name), self._describe(name, value)])

    def _describe(self, name: str, value: Any) -> Any:
        """Plain data that stands for `value` in a digest. A path is left out, so that the project can move."""
        if isinstance(value, str | os.PathLike):
            if found := files.files_named(value):
                self.files.setdefault(name, []).append(Path(value).absolute())
            return "a place" if found or files.is_folder(value) else secrets.scrub(str(value))
        if isinstance(value, Mapping | list | tuple) and len(value) <= MAX_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            return {key: self._describe(name, item) for key, item in items if not secrets.is_secret(key, item)}
        if isinstance(value, Enum | slice | torch.dtype):
            return repr(value)
        if isinstance(value, nn.Module):
            self._add(
                f"{name} (weights)", list(value.parameters())
            )  # the weights get their own digest, since training changes them
            return [repr(value), *(self._name(f"{name}.{n}".rstrip("."), m) for n, m in value.named_modules())]
        if isinstance(value, partial):
            return self._describe(name, (value.func, value.args, value.keywords))
        if content.is_data(value):
            return value
        return self._name(name, _unwrapped(value))

    def _name(self, name: str, value: Any) -> str:
        """The name of a function, a class or an object's class. If it is the user's own, its code is digested too."""
        kind = value if isinstance(value, FunctionType | type | ModuleType) else type(value)
        module = kind.__name__ if isinstance(kind, ModuleType) else kind.__module__ or ""
        if module.partition(".")[0] == "trainer":
            return "trainer"  # our own names may change between releases
        is_own = self._is_own(module, getattr(sys.modules.get(module), "__file__", None))
        if self._is_new(id(value), value):
            if is_own and isinstance(value, FunctionType):
                self._add_function(value)
            elif is_own and isinstance(value, type):
                self._add_class(value)
            elif is_own or isinstance(value, Namespace | SimpleNamespace):
                self._objects.append((name, value))
                self._name(name, type(value))
            elif is_dataclass(type(value)):  # a library's config
                for key in vars(value).keys() - VERSIONS:
                    if not key.startswith("_"):
                        self._add(f"{name}.{key}", vars(value)[key])
        return "a module" if isinstance(value, ModuleType) and is_own else getattr(value, "__name__", kind.__name__)

    def _add_class(self, kind: type) -> None:
        members = {k: v for k, v in vars(kind).items() if inspect.isfunction(v) or not k.startswith(("__", "_abc_"))}
        self.source[kind.__name__] = content.digest([sorted(members), self._describe("", kind.__bases__)])
        for name, member in members.items():
            self._add(f"{kind.__name__}.{name}", member)

    def _add_function(self, function: FunctionType) -> None:
        label, codes = function.__qualname__.rpartition("<locals>.")[2], list(_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        constants = [value for code in codes for value in code.co_consts if not isinstance(value, CodeType)]
        tree = _syntax_tree(function)
        text = ast.unparse(tree) if tree else [[code.co_code for code in codes], sorted(names), constants]
        self.source[label] = content.digest([self.source.get(label), secrets.mask(text)])
        self._names |= names

        used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                used[name] = cell.cell_contents
        used |= {text: text for text in constants if isinstance(text, str) and files.files_named(text)}
        used |= self._own_imports(tree) if tree else {}
        used[f"the defaults of {label}"] = function.__defaults__, function.__kwdefaults__
        for name in sorted(used):
            if not name.startswith("__"):
                self._add(name, used[name])

    def _own_imports(self, tree: ast.AST) -> dict[str, ModuleType]:
        """The user's modules that a function imports as it runs."""
        names = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
        names += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        modules = {}
        for name in filter(None, names):
            with suppress(ImportError, ValueError):  # the function will raise this itself when it runs
                if (spec := importlib.util.find_spec(name.partition(".")[0])) and self._is_own(name, spec.origin):
                    modules[name] = importlib.import_module(name)
        return modules

    def _is_own(self, module: str, file: str | None) -> bool:
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and package != self._package:
            return False
        return package in (self._package, "__main__", "") or bool(file and not file.startswith(LIBRARIES))

    def _is_new(self, key: Any, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value  # kept alive, or another object could take its id
        return is_new


def _unwrapped(value: Any) -> Any:
    """The function inside a method, a property or a decorator."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return _unwrapped(value.__func__)
    if isinstance(value, property | cached_property):
        return _unwrapped(value.fget if isinstance(value, property) else value.func)
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return _unwrapped(wrapped) if inspect.isfunction(wrapped) else value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _syntax_tree(function: FunctionType) -> ast.AST | None:
    """The function's AST, without docstrings. None for a lambda or REPL code, which are compared by bytecode."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:  # inspect.getsource would search every module for a notebook's cell
        source = "".join(inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (SyntaxError, TokenError):
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for node in functions:
        node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return functions[0] if functions else None
