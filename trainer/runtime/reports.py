"""How ranks tell the launcher why they ended, so that a failure is shown once however many ranks meet it.

They write small files into a folder of the launcher's.
"""

import json
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainer.core import secrets, terminal
from trainer.core.errors import CommunicationError, GpuOutOfMemory, Stopped, TrainerError

FOLDER = "TRAINER_REPORTS"  # the variable in which the launcher names that folder
FAILED = "TRAINER_FAILED_SETTINGS"  # and the one in which it lists the settings that ran out of memory
OOM_RETRIES = 3


class Failure(NamedTuple):
    message: str
    status: int
    lost_contact: bool = False  # this failure is only a sign that another rank has died


def supervised() -> bool:
    return FOLDER in os.environ


def post_failure(failure: Failure) -> None:
    """Only the first failure is shown: the later ones are its consequences."""
    own = _post(f"failure-{os.environ.get('RANK')}", failure._replace(message=secrets.scrub(failure.message)))
    if not own:
        return terminal.fail(failure.message)
    with suppress(FileExistsError):
        own.with_name("failure").hardlink_to(own)


def post_out_of_memory(settings: dict[str, Any]) -> None:
    """Tells the launcher under which settings a GPU ran out of memory."""
    _post("out-of-memory", settings)


def post_kill_message(rank: int, message: str) -> None:
    """Leaves a message for the launcher to show if this rank is killed."""
    _post(f"kill-message-{rank}", message)


def failed_settings() -> list[dict[str, Any]]:
    """The settings that ran out of memory in this run's earlier attempts, oldest first."""
    return json.loads(os.environ.get(FAILED, "[]"))


def any_failure() -> bool:
    """In a rank: whether one of the launcher's ranks has failed."""
    return supervised() and Path(os.environ[FOLDER], "failure").exists()


def explain(exit_codes: dict[int, int], folder: Path, signals: list[int]) -> TrainerError:
    """Tells the launcher why the ranks ended, given the `signals` it received. Some ended only because another did."""
    posted = {path.name: path for path in folder.iterdir()}
    failure = Failure(*_read(posted["failure"])) if "failure" in posted else None
    silent = [rank for rank in exit_codes if f"failure-{rank}" not in posted]
    if failure and failure.status == GpuOutOfMemory.status and "out-of-memory" in posted and not signals:
        return GpuOutOfMemory(failure.message, _read(posted["out-of-memory"]))
    if failure and not (failure.lost_contact and (silent or signals)):
        error = (CommunicationError if failure.status == CommunicationError.status else TrainerError)(failure.message)
        error.status = failure.status
        return error
    if signals:
        return Stopped("Stopped at once. Run the same command to go on from the last checkpoint.", signals[0])

    def order_of_death(rank: int) -> tuple[bool, float]:
        note = posted.get(f"kill-message-{rank}")
        return exit_codes[rank] == -signal.SIGTERM, note.stat().st_mtime if note else 0.0

    rank = min(silent or exit_codes, key=order_of_death)
    if (code := exit_codes[rank]) > 0:
        return TrainerError(f"rank {rank} exited with status {code}.")
    note = posted.get(f"kill-message-{rank}") if code == -signal.SIGKILL else None
    return TrainerError(f"rank {rank} was killed by {signal.Signals(-code).name}. {_read(note) if note else ''}")


def _post(name: str, value: Any) -> Path | None:
    """Writes a report atomically, since the rank may be killed. It returns None with no launcher, or a full disk."""
    if supervised():
        with suppress(OSError):
            draft = Path(os.environ[FOLDER], f"{name}.{os.getpid()}-{threading.get_ident()}")
            draft.write_text(json.dumps(value))
            return draft.replace(draft.with_name(name))
    return None


def _read(path: Path) -> Any:
    return json.loads(path.read_text())
