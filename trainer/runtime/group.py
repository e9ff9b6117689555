"""The group of ranks that `fit` uses: joined under any launcher, tested as it starts, and watched for a hang."""

import itertools
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from trainer.core.errors import TrainerError
from trainer.core.group import Group
from trainer.runtime import compat, rendezvous, reports
from trainer.runtime.watchdog import StallWatchdog

T = TypeVar("T")
_keys = itertools.count()  # every rank draws the same keys in the same order, over all the runs of a process


def started_as_rank() -> bool:
    """Whether a launcher started this process. It also translates Slurm's variables into torchrun's."""
    env = os.environ
    # A batch script's own shell has SLURM_NTASKS too, but only srun starts that many.
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1" if env.get("ENVIRONMENT") == "BATCH" else env.get("SLURM_NTASKS"))
    if "RANK" not in env and "SLURM_PROCID" in env and int(tasks or 1) > 1:
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env.get("SLURM_LOCALID", "0"), WORLD_SIZE=str(tasks))
        nodes = env.get("SLURM_STEP_NODELIST", env.get("SLURM_JOB_NODELIST", "127.0.0.1"))
        env.setdefault("MASTER_ADDR", re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0])
        env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    return "RANK" in env and "WORLD_SIZE" in env


class WatchedGroup(Group):
    """A Group that also runs under Slurm, and that waits for the first rank as long as it makes progress."""

    def __init__(self, device_type: str, timeout_s: float) -> None:
        started_as_rank()
        super().__init__(device_type, timeout_s)
        self._share_threads()

    def _connect(self) -> None:
        if self.size > 1:
            start_s = rendezvous.start_seconds(self.timeout_s, self.size)
            if dist.is_initialized():
                rendezvous.rejoin(self.collective_timeout)
            else:
                rendezvous.connect(self.device, self._key(), self.collective_timeout, start_s)
            self._cpu_group = rendezvous.cpu_group(self._key(), self.collective_timeout, start_s)
        self.store: Any = compat.default_store() if self.size > 1 else dist.HashStore()
        self.watchdog = StallWatchdog(dist.PrefixStore(self._key(), self.store), self.rank, self.size, self.timeout_s)

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` once. Every rank gets its result or its error, however long it takes."""
        if self.size == 1:
            with self.watchdog.long_task():
                return work()
        key = self._key()
        if self.rank == 0:
            try:
                with self.watchdog.long_task():
                    result = work()
            except TrainerError as error:
                self.store.set(key, pickle.dumps(error))
                raise
            self.store.set(key, pickle.dumps(result))
            return result
        self._await(key)
        result = pickle.loads(self.store.get(key))
        if isinstance(result, TrainerError):
            result.relayed = True
            raise result
        return result

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """One rank of each machine runs the block, and fills the caches; then the others run it."""
        key = f"{self._key()}/{self.hosts[self.rank]}"
        if not self.is_local_main:
            self._await(key)
        try:
            with self.watchdog.long_task():
                yield
        except TrainerError as error:
            error.relayed = not self.is_local_main and self.store.get(key) == b"failed"
            self.store.set(key, "failed")
            raise
        self.store.compare_set(key, "", "done")
        self.gather(None)  # Wait here, over gloo: in NCCL, a faster machine would time out during another's download.

    def _key(self) -> str:
        return f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_keys)}"

    def _await(self, key: str) -> None:
        self.watchdog.heartbeat()  # move ahead, so that the watchdog blames the awaited rank for a stall
        while not self.store.check([key]):  # a blocking wait would lock the watchdog out of the store
            if reports.any_failure():  # torchrun would wait half a minute before it killed this rank
                raise TrainerError("Another rank failed.")
            time.sleep(0.02)
        self.watchdog.heartbeat(-1)

    def _share_threads(self) -> None:
        """Ranks that may run on the same CPUs divide them. Slurm may have bound each rank to its own."""
        own = os.sched_getaffinity(0)
        allowed = zip(self.hosts, self.gather(own), strict=True)
        sharers = sum(host == self.hosts[self.rank] and bool(cpus & own) for host, cpus in allowed)
        threads = os.environ.get("OMP_NUM_THREADS")
        # torchrun's default of one thread would starve an optimizer on the CPU.
        by_torchrun = threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ and not reports.supervised()
        if self.local_size > 1 and (threads is None or by_torchrun):
            cores = psutil.cpu_count(logical=False) or 1
            torch.set_num_threads(max(1, min(len(own) // sharers, cores // self.local_size)))
