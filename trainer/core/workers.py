"""Makes batches with torch's DataLoader: ahead of time in forked worker processes, or on demand if there are none."""

import atexit
import ctypes
import gc
import multiprocessing
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Generator
from torch.utils.data import DataLoader, Dataset

from trainer.core.errors import TrainerError
from trainer.core.group import Group
from trainer.core.torch_utils import map_tensors, pinned

BATCHES_AHEAD = 2  # batches that each worker prefetches
PR_SET_PDEATHSIG = 1


class Workers:
    """Forks `count` processes that call `make_batch(job)`. They end at `close`, or when Python exits."""

    def __init__(
        self, make_batch: Callable[[Any], Any], count: int, group: Group, init: Callable[[int], None], seed: int
    ) -> None:
        if multiprocessing.current_process().daemon:  # a worker of a multiprocessing.Pool may not have children
            count = 0
        self._init, self._sampler = init, _Sampler(jobs=iter(()), pin=False)
        self._timeout = 0.8 * group.timeout_s if count else 0  # to name a hung worker before the watchdog fires
        pack: Callable[[Any], Any] = _pickled if count else lambda result: result
        self._loader = DataLoader(
            _Batches(make_batch),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=pack,
            num_workers=count,
            pin_memory=group.device.type == "cuda",
            timeout=self._timeout,
            worker_init_fn=self._start_worker,
            generator=Generator().manual_seed(seed * group.size + group.rank),  # for get_worker_info().seed
            multiprocessing_context="fork" if count else None,
            prefetch_factor=BATCHES_AHEAD if count else None,
            persistent_workers=count > 0,
        )
        others = set(multiprocessing.active_children())
        self._results: Any = iter(self._loader)
        self._processes = set(multiprocessing.active_children()) - others
        if self._processes:
            atexit.register(self.close)  # else Python hangs at exit, since the workers ignore its SIGTERM

    def submit(self, jobs: Iterator[Any], pin: bool) -> None:
        """Replaces any earlier jobs with `jobs`. `take` returns their batches in order, pinned if `pin` is true."""
        self._sampler.jobs, self._sampler.pin = jobs, pin
        self._results = iter(self._loader)

    def works_on(self, jobs: Iterator[Any]) -> bool:
        return self._sampler.jobs is jobs

    def take(self) -> Any:
        self.require_alive()
        started = time.monotonic()
        try:
            result = next(self._results)
        except (RuntimeError, OSError, EOFError):
            waited = time.monotonic() - started
            for process in self._processes:
                process.join(0.2)  # a dying worker may be the cause, so give it time to exit
            self.require_alive()
            if 0 < self._timeout <= waited:
                raise TrainerError(
                    f"A data worker hangs: it gave no batch for {self._timeout:g} seconds. Raise hardware.timeout_s "
                    "if it was only slow, or set hardware.workers=0 to see where it waits."
                ) from None
            raise
        if result.error:
            raise result.error
        return result.batch

    def require_alive(self) -> None:
        if codes := [process.exitcode for process in self._processes if process.exitcode is not None]:
            code = codes[0]
            fate = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            if code == -signal.SIGKILL:
                cure = "Host RAM may have run out: lower hardware.workers."
            else:
                cure = "Set hardware.workers=0 to see where it fails."
            raise TrainerError(f"A data worker {fate}. {cure}") from None

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, RuntimeError):  # when a worker dies, torch raises this from a signal handler
                self.require_alive()
        finally:
            self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._processes:
            self._results._shutdown_workers()  # private: torch itself stops workers only on garbage collection
        for process in self._processes:
            process.kill()  # a hung worker is still alive, since workers ignore SIGTERM
            process.join()

    def _start_worker(self, number: int) -> None:
        # Ctrl-C and Slurm signal every process. Ignore both, since the run needs its workers until it has saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Have Linux kill this worker if the main process dies. An orphan would keep holding the run folder's lock.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.freeze()  # garbage collection would write to, and so copy, the pages shared with the parent process
        self._init(number)


@dataclass
class _Result:
    batch: Any = None
    pin: bool = False
    # Errors are returned, not raised, since torch would add a traceback to a raised error's message.
    error: TrainerError | None = None

    def pin_memory(self) -> "_Result":
        """Pins the batch, so that its copy to the GPU overlaps computation. torch's pinning thread calls this."""
        return _Result(map_tensors(self.batch, pinned)) if self.pin else self


@dataclass
class _Sampler:
    """Yields the current jobs. torch iterates it again at each `iter(loader)`, so they can change."""

    jobs: Iterator[Any]
    pin: bool

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        return ((job, self.pin) for job in self.jobs)


@dataclass
class _Batches(Dataset[_Result]):
    make_batch: Callable[[Any], Any]

    def __getitem__(self, request: tuple[Any, bool]) -> _Result:
        job, pin = request
        try:
            return _Result(self.make_batch(job), pin)
        except TrainerError as error:
            return _Result(error=error)


@dataclass
class _Pickled:
    """Wraps bytes that are already pickled. Unpickling the wrapper gives the original object."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _pickled(result: _Result) -> _Pickled:
    """Pickles a result in the worker. If the queue's thread did it, a failure would lose the batch and hang the run."""
    try:
        return _Pickled(bytes(ForkingPickler.dumps(result)))  # tensors are passed through shared memory
    except RuntimeError:  # /dev/shm is full (a container has only 64 MB by default), so send the tensors as bytes
        return _Pickled(pickle.dumps(result))
