"""How ranks tell the launcher why they ended, so that a failure is shown once however many ranks meet it."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer import terminal

FOLDER = "TRAINER_REPORTS"  # the variable in which the launcher names a folder for them


def supervised() -> bool:
    return FOLDER in os.environ


class Failure(NamedTuple):
    message: str
    status: int
    lost_contact: bool = False  # it is what a rank sees when another has died


def post_failure(failure: Failure) -> None:
    """Only the first failure is shown: the later ones are its consequences."""
    if not supervised():
        terminal.fail(failure.message)
        return
    own = Path(os.environ[FOLDER], f"failure-{os.environ['RANK']}")
    try:
        with own.open("x") as file:
            json.dump(failure, file)
        own.with_name("failure").hardlink_to(own)
    except FileExistsError:
        pass
    except OSError:  # the disk is full
        terminal.fail(failure.message)


def read_failure(folder: Path) -> Failure | None:
    path = folder / "failure"
    return Failure(*json.loads(path.read_text())) if path.exists() else None


def has_spoken(folder: Path, rank: int) -> bool:
    return (folder / f"failure-{rank}").exists()


def post_last_words(rank: int, message: str) -> None:
    """What to show if this rank is killed, and can say nothing more."""
    if supervised():
        with suppress(OSError):
            draft = Path(os.environ[FOLDER], f"last-words-{rank}.{threading.get_ident()}")
            draft.write_text(message)
            draft.replace(draft.with_suffix(""))


def read_last_words(folder: Path, rank: int) -> str:
    path = folder / f"last-words-{rank}"
    return path.read_text() if path.exists() else ""


def last_heard(folder: Path, rank: int) -> float:
    path = folder / f"last-words-{rank}"
    return path.stat().st_mtime if path.exists() else 0.0
