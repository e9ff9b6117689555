"""Failures that are explained in a message, with no traceback."""

import difflib
import signal
from collections.abc import Iterable

from trainer.core import secrets


class TrainerError(Exception):
    """An error whose message gives the cause and the fix. `status` is the command's exit status."""

    status = 1
    relayed = False  # true if the error came from another rank, which is then the only one to print it

    def __init__(self, message: str = "") -> None:
        super().__init__(secrets.scrub(str(message)))


class BadInput(TrainerError, ValueError):
    """A bad recipe, file or setting."""

    status = 2


class DoesNotFit(TrainerError):
    """The run needs more memory or disk than there is."""

    status = 3


class GpuOutOfMemory(DoesNotFit):
    """A GPU ran out of memory (OOM) under `settings`. The launcher then retries with a plan that needs less."""

    def __init__(self, message: str, settings: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.settings = settings or {}


class CommunicationError(TrainerError):
    """The first all-reduce failed. The launcher recognizes the exit status, and retries with NCCL's P2P off."""

    status = 4


class Stopped(TrainerError):
    """A signal ended the run early."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def nearest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice closest to `word`, or an empty string if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
