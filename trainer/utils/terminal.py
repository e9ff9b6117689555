"""All output goes through here, so that users' text is shown and never interpreted."""

import logging
import os
import re
import warnings

from rich.console import Console
from rich.text import Text

from trainer.utils import secrets

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SILENCED_LOGGERS = ("DeepSpeed", "torch._subclasses.fake_tensor", "torch.distributed.elastic.multiprocessing.api")


def plain(text: str, style: str = "") -> Text:
    """`text` with its control characters spelt out, and the recipe's secrets masked."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], secrets.hide_known(text)), style)


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def say(text: str | Text) -> None:
    """Prints on the first rank alone."""
    if _first_rank():
        console.print(plain(text) if isinstance(text, str) else text, soft_wrap=True)


def warn(text: str, every_rank: bool = False) -> None:
    if every_rank or _first_rank():
        _errors.print(plain("warning: ", "yellow") + plain(secrets.scrub(text)), soft_wrap=True)


def fail(text: str) -> None:
    _errors.print(plain("error: ", "bold red") + plain(secrets.scrub(text)), soft_wrap=True)


def quiet_libraries() -> None:
    """Hides what the libraries say about the trainer's own calls, unless TRAINER_VERBOSE is set."""
    if not os.environ.get("TRAINER_VERBOSE"):
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "error")
        warnings.filterwarnings("ignore", module=r"(deepspeed|accelerate|torch\.distributed|torch\._subclasses)\b")
        for name in SILENCED_LOGGERS:
            logging.getLogger(name).disabled = True


def quiet_model_libraries() -> None:
    """For a command, before they are imported. Not when it trains a user's task, whose mistakes they may report."""
    if not os.environ.get("TRAINER_VERBOSE"):
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("DATASETS_VERBOSITY", "error")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        warnings.filterwarnings("ignore", module=r"(torch|peft|transformers)\b")


def _first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
