"""All output goes through here, so that users' text is shown and never interpreted."""

import logging
import os
import re
import sys
import warnings

from rich.console import Console
from rich.text import Text

from trainer.utils import secrets

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
VERBOSITY_VARIABLES = {
    "transformers": "TRANSFORMERS_VERBOSITY",
    "datasets": "DATASETS_VERBOSITY",
}  # not the hub's client, whose warnings show that a download waits for a rate limit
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
    """Keeps the libraries' chatter out of the terminal, unless TRAINER_VERBOSE is set."""
    if os.environ.get("TRAINER_VERBOSE"):
        return
    # A library reads its variables as it is imported. One that is already imported is told directly.
    for library, variable in VERBOSITY_VARIABLES.items():
        if variable not in os.environ and logging.getLogger(library).level == logging.WARNING:
            logging.getLogger(library).setLevel(logging.ERROR)
        os.environ.setdefault(variable, "error")
    if "HF_DATASETS_DISABLE_PROGRESS_BARS" not in os.environ and "datasets" in sys.modules:
        sys.modules["datasets"].disable_progress_bars()
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "error")
    warnings.filterwarnings("ignore", module=r"(torch|deepspeed|accelerate|peft|transformers)\b")
    for name in SILENCED_LOGGERS:
        logging.getLogger(name).disabled = True


def _first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
