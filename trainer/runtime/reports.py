"""How ranks tell the launcher why they ended, so that a failure is shown once however many ranks meet it.

They write small files into a folder of the launcher's.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from trainer.core import terminal
from trainer.core.errors import GpuOutOfMemory, TrainerError

FOLDER = "TRAINER_REPORTS"  # the variable in which the launcher names that folder
FAILED = "TRAINER_FAILED_SETTINGS"  # and the one in which it lists the settings that ran out of memory
OOM_RETRIES = 3
STOPPED_AT_ONCE = "Stopped at once. Run the same command to go on from the last checkpoint."


def supervised() -> bool:
    """Whether this process is a rank of our own launcher."""
    return FOLDER in os.environ


def failed_settings() -> list[dict[str, Any]]:
    """The settings that ran out of memory in this run's earlier attempts, oldest first."""
    return json.loads(os.environ.get(FAILED, "[]"))


def exit_with(error: TrainerError) -> NoReturn:
    """Ends this rank at once. A clean exit would wait for collectives that will never end."""
    settings = error.settings if isinstance(error, GpuOutOfMemory) else None
    report = {"time": time.monotonic(), "message": str(error), "status": error.status, "settings": settings}
    if not _post("failure", report):
        terminal.fail(str(error))
    sys.stdout.flush()
    os._exit(error.status)


def post_kill_message(message: str) -> None:
    """Leaves a message for the launcher to show if this rank is killed."""
    _post("kill-message", message)


def has_failure(folder: Path, rank: int) -> bool:
    return (folder / f"{rank}.failure").exists()


def first_failure(folder: Path) -> TrainerError:
    """The failure that was reported first. The later ones are its consequences."""
    reports = [json.loads(path.read_text()) for path in folder.glob("*.failure")]
    first = min(reports, key=lambda report: report["time"])
    if first["settings"]:
        return GpuOutOfMemory(first["message"], first["settings"])
    error = TrainerError(first["message"])
    error.status = first["status"]
    return error


def unreported_end(folder: Path, rank: int, exit_code: int) -> TrainerError:
    """The error for a rank that had no chance to report one."""
    if exit_code > 0:
        return TrainerError(f"rank {rank} exited with status {exit_code}.")
    message, note = f"rank {rank} was killed by {signal.Signals(-exit_code).name}.", folder / f"{rank}.kill-message"
    if exit_code == -signal.SIGKILL and note.exists():
        message += f" {json.loads(note.read_text())}"
    return TrainerError(message)


def _post(kind: str, value: Any) -> bool:
    """Writes a report atomically, since the rank may be killed. It fails with no launcher, or on a full disk."""
    if not supervised():
        return False
    draft = Path(os.environ[FOLDER], f"draft-{threading.get_native_id()}")
    try:
        draft.write_text(json.dumps(value))
        draft.replace(draft.with_name(f"{os.environ['RANK']}.{kind}"))
    except OSError:
        return False
    return True
