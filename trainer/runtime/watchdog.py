"""Ends a run in which a rank has stalled, and says which rank, and where."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed import distributed_c10d

from trainer.core.errors import TrainerError
from trainer.core.group import Watchdog
from trainer.runtime import reports

GRACE_SECONDS = 4  # the stalled rank has this long to report its own stack, before another rank reports it
# A rank is busy if `_effort` or `_received` grows by more than this between two polls, about a second apart.
BUSY_EFFORT, BUSY_BYTES = 0.1, 10**6  # BUSY_BYTES is above the traffic of the ranks' own messages


class StallWatchdog(Watchdog):
    """Ends the run if no rank makes progress. All ranks do the same steps, so the one furthest behind is to blame."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.store, self.rank, self.size, self.timeout_s = store, rank, size, timeout_s
        self._beats = 0
        self._in_long_task = False
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        # Do not watch a single process with no launcher: it may be a notebook, or be stopped in a debugger.
        if size > 1 or reports.supervised():
            self._thread.start()

    def heartbeat(self) -> None:
        self._beats += 1

    @contextmanager
    def long_task(self) -> Iterator[None]:
        """Marks slow work, such as tokenizing or exporting, which never times out while it computes or downloads."""
        before, self._in_long_task = self._in_long_task, True
        try:
            yield
        finally:
            self._in_long_task = before

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def _watch(self) -> None:
        seen, last_change = None, time.monotonic()
        with suppress(dist.DistError):  # the store is gone: the run is ending, or `_exchange`'s timer will end it
            for busy_polls in self._polls():
                states = self._exchange(f"{self._beats + collectives_started()} {busy_polls}")
                progress = [int(state.split()[0]) for state in states]
                all_loading = not self.training and len(set(progress)) == 1
                if states != seen or all_loading:
                    seen, last_change = states, time.monotonic()
                stalled = progress.index(min(progress))
                allowed = self.timeout_s if stalled == self.rank else self.timeout_s + GRACE_SECONDS
                if time.monotonic() - last_change > allowed:
                    place = "Its stack" if stalled == self.rank else f"It does not answer. Rank {self.rank} is at"
                    self._end_run(f"rank {stalled} stalled: nothing moved", place)

    def _polls(self) -> Iterator[int]:
        """Yields, about once a second, how many polls so far found this rank busy with a long task or a download."""
        effort, received, busy_polls = _effort(), _received(), 0
        while not self._stopped.wait(min(1.0, self.timeout_s / 4)):
            works = _effort() - effort > BUSY_EFFORT
            downloads = _received() - received > BUSY_BYTES  # a download takes little CPU time, and seldom writes
            effort, received = _effort(), _received()
            if (self._in_long_task and (works or downloads)) or (downloads and not self.training):
                busy_polls += 1
            yield busy_polls

    def _exchange(self, state: str) -> list[bytes]:
        """Posts this rank's state and returns every rank's. A timer ends the run if the store's machine is lost."""
        lost = ("the first machine has not answered", f"Rank {self.rank} is at")
        alarm = threading.Timer(self.timeout_s + GRACE_SECONDS, self._end_run, lost)
        alarm.start()  # the timer inherits this thread's daemon flag, so it cannot delay the process's exit
        self.store.set(str(self.rank), state)
        keys = [str(rank) for rank in range(self.size)]
        states = [self.store.get(key) if self.store.check([key]) else b"0 0" for key in keys]
        alarm.cancel()
        return states

    def _end_run(self, what: str, place: str) -> None:
        if self._stopped.is_set():
            return
        stack = "".join(traceback.format_stack(sys._current_frames()[self._watched]))
        message = (
            f"{what} for {self.timeout_s:g} seconds (hardware.timeout_s). "
            f"Raise that key if it was only slow. {place}:\n{stack}"
        )
        reports.exit_with(TrainerError(message))  # exit directly: an exception cannot reach the stuck main thread


def collectives_started() -> int:
    """Counts the collectives started in all groups. This shows progress even where no Python runs, as in backward."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def _effort() -> float:
    """Returns a counter of this process's activity, which grows by 1 per CPU second and per megabyte written."""
    return time.process_time() + psutil.Process().io_counters().write_chars / 1e6


def _received() -> int:
    """Returns the total bytes that this machine has received from the network."""
    return sum(counts.bytes_recv for name, counts in psutil.net_io_counters(pernic=True).items() if name != "lo")
