"""Ends a run in which a rank has stalled, and says which rank, and where."""

import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch.distributed as dist

from trainer.core.group import Watchdog
from trainer.runtime import compat, reports

GRACE_SECONDS = 4  # the stalled rank has this long to report its own stack, before another rank reports it
# Between two polls, about a second apart, a busy rank's `_effort` or `_received` grows by at least this much.
BUSY_EFFORT, BUSY_BYTES = 0.1, 10**6  # the ranks' own messages take fewer bytes


class StallWatchdog(Watchdog):
    """Ranks do the same things in the same order, so when none moves, the one that has done least is stuck."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.store, self.rank, self.size, self.timeout_s = store, rank, size, timeout_s
        self.training = False  # before training, ranks with equal progress may all just be loading
        self._beats = 0
        self._in_long_task = False
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        # Do not watch a single process with no launcher: it may be a notebook, or be stopped in a debugger.
        if size > 1 or reports.supervised():
            self._thread.start()

    def heartbeat(self, count: int = 1) -> None:
        self._beats += count

    @contextmanager
    def long_task(self) -> Iterator[None]:
        """Downloading, tokenizing and exporting may take any time, as long as the process is busy or data arrives."""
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
        seen, since, effort, received, busy_ticks = None, time.monotonic(), _effort(), _received(), 0
        with suppress(dist.DistError):  # the store is gone: the run is ending, or `_exchange`'s timer will end it
            while not self._stopped.wait(min(1.0, self.timeout_s / 4)):
                before, effort = effort, _effort()
                busy_ticks += self._in_long_task and effort - before > BUSY_EFFORT
                before, received = received, _received()  # a download takes little CPU time, and seldom writes
                busy_ticks += (self._in_long_task or not self.training) and received - before > BUSY_BYTES
                states = self._exchange(f"{self._beats + compat.collectives_started()} {busy_ticks}")
                progress = [int(state.split()[0]) for state in states]
                if states != seen or not (self.training or len(set(progress)) > 1):
                    seen, since = states, time.monotonic()
                stalled = progress.index(min(progress))
                if time.monotonic() - since > self.timeout_s + (stalled != self.rank) * GRACE_SECONDS:
                    place = "Its stack" if stalled == self.rank else f"It does not answer. Rank {self.rank} is at"
                    self._end_run(f"rank {stalled} stalled: nothing moved", place)

    def _exchange(self, state: str) -> list[bytes]:
        """Every rank's state. The store is on the first machine, and a call to one that is lost may never return."""
        lost = ("the first machine has not answered", f"Rank {self.rank} is at")
        alarm = threading.Timer(self.timeout_s + GRACE_SECONDS, self._end_run, lost)
        alarm.start()  # it is a daemon thread, since this one is
        self.store.set(str(self.rank), state)
        keys = [str(rank) for rank in range(self.size)]
        states = [self.store.get(key) if self.store.check([key]) else b"0 0" for key in keys]
        alarm.cancel()
        return states

    def _end_run(self, what: str, place: str) -> None:
        if self._stopped.is_set():
            return
        stack = "".join(traceback.format_stack(compat.current_frame(self._watched)))
        message = (
            f"{what} for {self.timeout_s:g} seconds (hardware.timeout_s). "
            f"Raise that key if it was only slow. {place}:\n{stack}"
        )
        reports.post_failure(reports.Failure(message, status=1))
        os._exit(1)  # the main thread is stuck where no exception can reach it


def _effort() -> float:
    """Grows by 1 with each second of CPU time, and with each megabyte written."""
    return time.process_time() + psutil.Process().io_counters().write_chars / 1e6


def _received() -> int:
    """The bytes that this machine has taken in from the network."""
    return sum(counts.bytes_recv for name, counts in psutil.net_io_counters(pernic=True).items() if name != "lo")
