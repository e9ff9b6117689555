"""The columns of a row, or the keys of a turn, as the types that they should be."""

import json
import re
from contextlib import suppress
from typing import Any

from trainer.core.compat import tree_map_only


class BadRow(ValueError):
    """A row that cannot be used. The reader adds the file and the line to the message."""


class Numeral(str):
    """A number in JSON, as it was typed: the answer 1.50 must not become 1.5."""

    __slots__ = ()


# Options for a JSON decoder. pandas writes NaN for a missing value.
AS_TYPED: dict[str, Any] = {
    "parse_int": Numeral,
    "parse_float": Numeral,
    "parse_constant": lambda name: None if name == "NaN" else Numeral(name),
}


class Columns:
    """A row's columns, found in any letter case. It remembers which were read, to warn of the unused ones."""

    def __init__(self, typed: Any, what: str = "it") -> None:
        if not isinstance(typed, dict):
            raise BadRow(f"{what} is not an object with named columns")
        self.values: dict[str, Any] = {}
        self._read: set[str] = set()
        for spelt, value in typed.items():
            name = spelt.strip(' \t"').lower()
            if name and None not in (value, self.values.get(name)):
                raise BadRow(f"{what} has the column {name} twice")
            self.values[name] = self.values.get(name) if value is None else value

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def find(self, *names: str) -> str | None:
        """The first of `names` that is not null."""
        return next((name for name in names if self.values.get(name) is not None), None)

    def filled(self, *names: str) -> str | None:
        """The first of `names` that is neither null nor empty."""
        return next((name for name in names if not _is_empty(self.values.get(name))), None)

    def unread(self) -> list[str]:
        return [name for name in self.values if name not in self._read and self.filled(name) is not None]

    def take(self, name: str) -> Any:
        self._read.add(name)
        return self.values.get(name)

    def text(self, name: str) -> str:
        return as_text(self.take(name), name)

    def items(self, name: str) -> list[Any]:
        value = parsed(self.take(name))
        if not isinstance(value, list):
            raise BadRow(f"its {name} should be a list")
        return value

    def whole_numbers(self, name: str) -> list[int]:
        values = self.items(name)
        try:
            return [int(value) if isinstance(value, bool) else int(str(value).removesuffix(".0")) for value in values]
        except ValueError:
            raise BadRow(f"its {name} should be whole numbers") from None


def as_text(value: Any, name: str) -> str:
    if value is None or isinstance(value, list | dict):
        raise BadRow(f"its {name} is {'missing or null' if value is None else 'nested'}, but should be text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise BadRow(f"its {name} holds half of a surrogate pair, which is not text")
    return text


def parsed(value: Any) -> Any:
    """A structure may come as JSON in a string, as it must in a CSV's cell."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, **AS_TYPED)
    return value


def with_numbers(value: Any) -> Any:
    """Turns each Numeral back into a number, for a structure that a template prints as JSON."""
    return tree_map_only(Numeral, json.loads, value)


def _is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else value in (None, [], {})
