"""Prints all output, so that markup and control characters in a user's text are shown and never interpreted."""

import os
import re

from rich.console import Console
from rich.text import Text

from trainer.core import secrets

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    """Returns `text` with its control characters escaped, and the recipe's secrets masked."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], secrets.hide_known(text)), style)


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def per_second(rate: float, plural: str) -> str:
    decimals = 0 if rate > 10 else 2
    return f"{rate:,.{decimals}f} {plural}/s"


def say(text: str | Text) -> None:
    """Prints on rank 0 only."""
    if _first_rank():
        console.print(plain(text) if isinstance(text, str) else text, soft_wrap=True)


def warn(text: str, every_rank: bool = False) -> None:
    if every_rank or _first_rank():
        _errors.print(plain("warning: ", "yellow") + plain(secrets.scrub(text)), soft_wrap=True)


def fail(text: str) -> None:
    _errors.print(plain("error: ", "bold red") + plain(secrets.scrub(text)), soft_wrap=True)


def _first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
