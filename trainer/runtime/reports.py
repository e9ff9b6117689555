"""Lets ranks tell the launcher why they ended, so that a failure is shown only once, however many ranks hit it.

Each rank writes small report files into a folder that the launcher provides.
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

FOLDER = "TRAINER_REPORTS"  # the environment variable that holds the path of that folder
FAILED = "TRAINER_FAILED_SETTINGS"  # the environment variable that lists the settings that ran out of memory
OOM_RETRIES = 3
STOPPED_AT_ONCE = "Stopped at once. Run the same command to go on from the last checkpoint."


def supervised() -> bool:
    """Whether this process is a rank of our own launcher."""
    return FOLDER in os.environ


def failed_settings() -> list[dict[str, Any]]:
    """The settings that ran out of memory in this run's earlier attempts, oldest first."""
    return json.loads(os.environ.get(FAILED, "[]"))


def exit_with(error: TrainerError) -> NoReturn:
    """Reports `error` and ends this rank at once, since a clean exit would wait on collectives that never finish."""
    settings = error.settings if isinstance(error, GpuOutOfMemory) else None
    # The launcher shows the report with the lowest "order": a rank's own error before one relayed from another rank.
    order = error.relayed, time.monotonic()
    report = {"order": order, "message": str(error), "status": error.status, "settings": settings}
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
    """Returns the failure that was reported first, since the later ones are usually its consequences."""
    reports = [json.loads(path.read_text()) for path in folder.glob("*.failure")]
    first = min(reports, key=lambda report: report["order"])
    if first["settings"]:
        return GpuOutOfMemory(first["message"], first["settings"])
    error = TrainerError(first["message"])
    error.status = first["status"]
    return error


def unreported_end(folder: Path, rank: int, exit_code: int) -> TrainerError:
    """Builds the error for a rank that died without reporting one, from its exit code or signal."""
    if exit_code > 0:
        return TrainerError(f"rank {rank} exited with status {exit_code}.")
    names = {number.value: number.name for number in signal.Signals}
    message = f"rank {rank} was killed by {names.get(-exit_code, f'signal {-exit_code}')}."
    note = folder / f"{rank}.kill-message"
    if exit_code == -signal.SIGKILL and note.exists():
        message += f" {json.loads(note.read_text())}"
    return TrainerError(message)


def _post(kind: str, value: Any) -> bool:
    """Writes a report atomically, since the rank may be killed. Returns False with no launcher, or on a full disk."""
    if not supervised():
        return False
    draft = Path(os.environ[FOLDER], f"draft-{threading.get_native_id()}")
    try:
        draft.write_text(json.dumps(value))
        draft.replace(draft.with_name(f"{os.environ['RANK']}.{kind}"))
    except OSError:
        return False
    return True
