"""Host memory that the kernel cannot take back: anonymous, shared and pinned pages, but not mapped files."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from trainer.runtime import reports

_RESIDENT = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+)")
_PROPORTIONAL = re.compile(rb"Pss_(?:Anon|Shmem):\s+(\d+)")


def resident() -> int:
    """This process's bytes. It is read many times a second, so the file stays open."""
    return _total(_RESIDENT, os.pread(_status_file(os.getpid()), 2**16, 0))


def held_by_helpers(with_launcher: bool) -> int:
    """The bytes of this process's children, such as wandb's, and of the launcher, with shared pages once."""
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    if with_launcher and reports.supervised():
        pids.append(os.getppid())
    # `resident` counts in full the pages that this process shares with forked workers, so their part is taken off.
    shared = max(0, resident() - _proportional(os.getpid())) if pids else 0
    return max(0, sum(map(_proportional, pids)) - shared)


def held_by_run() -> int:
    """The bytes of this process, or under the launcher, of all the run's processes on this machine."""
    top = psutil.Process(os.getppid() if reports.supervised() else None)
    return sum(_proportional(process.pid) for process in (top, *top.children(recursive=True)))


def _proportional(pid: int) -> int:
    with suppress(OSError):  # it has just ended
        return _total(_PROPORTIONAL, Path(f"/proc/{pid}/smaps_rollup").read_bytes())
    return 0


@cache
def _status_file(pid: int) -> int:
    return os.open(f"/proc/{pid}/status", os.O_RDONLY)


def _total(fields: re.Pattern[bytes], text: bytes) -> int:
    return 1024 * sum(map(int, fields.findall(text)))
