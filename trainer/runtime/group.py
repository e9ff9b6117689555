"""Starts the process group for `fit` under any launcher, tests the ranks' communication, and watches for hangs."""

import atexit
import itertools
import os
import re
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from trainer.core.errors import BadInput, CommunicationError
from trainer.core.group import Group, disconnect
from trainer.runtime.watchdog import StallWatchdog

PROBE_SECONDS = 20  # the time limit for a test all-reduce
NCCL_ADVICE = (
    "Check, in order: NCCL_P2P_DISABLE=1; the size of /dev/shm (docker --shm-size=8g); NCCL_SOCKET_IFNAME, "
    "GLOO_SOCKET_IFNAME and the firewall; NCCL_IB_DISABLE=1; IOMMU and ACS in a VM. NCCL_DEBUG=INFO shows where it "
    "stops."
)
GLOO_ADVICE = "Set GLOO_SOCKET_IFNAME to the network interface by which the machines reach each other."
SLOW_ADVICE = "If it was only slow, raise hardware.timeout_s."

# Process groups outlive a run, so that a later run in the same process can reuse them.
_own_groups: list[Any] = []  # default groups that were made here, and not by the caller of `fit`
_cpu_groups: dict[Any, Any] = {}  # for each default group, the gloo group that does its CPU collectives
_runs = itertools.count()


def started_as_rank() -> bool:
    """Whether a launcher started this process. It also translates Slurm's variables into torchrun's."""
    env = os.environ
    # An sbatch script has SLURM_NTASKS set too, but runs as one process. Only srun starts that many tasks.
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1" if env.get("ENVIRONMENT") == "BATCH" else env.get("SLURM_NTASKS"))
    if "RANK" not in env and "SLURM_PROCID" in env and int(tasks or 1) > 1:
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env.get("SLURM_LOCALID", "0"), WORLD_SIZE=str(tasks))
        nodes = env.get("SLURM_STEP_NODELIST", env.get("SLURM_JOB_NODELIST", "127.0.0.1"))
        first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[03-06],cpu1 gives gpu03
        env.setdefault("MASTER_ADDR", first_node)
        env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    return "RANK" in env and "WORLD_SIZE" in env


class WatchedGroup(Group):
    """A Group that also supports Slurm, tests its communication within a time limit, and has a stall watchdog."""

    def __init__(self, device_type: str, timeout_s: float) -> None:
        started_as_rank()
        super().__init__(device_type, timeout_s)
        self._divide_threads()

    def _connect(self) -> None:
        # The launcher's store outlives both a run and a torchrun restart, so each run uses its own key prefix.
        prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
        store: dist.Store = dist.HashStore()
        if self.size > 1:
            if not dist.is_initialized():
                self._start_default_group(prefix)
            world: Any = dist.group.WORLD
            if world in _own_groups:  # an earlier run may have made it, with another timeout
                world.set_timeout(self.collective_timeout)
            store = dist.PrefixStore(prefix, distributed_c10d._get_default_store())
            if world not in _cpu_groups:
                _cpu_groups[world] = self._start_cpu_group(store)
            self._cpu_group = _cpu_groups[world]
        self.watchdog = StallWatchdog(store, self.rank, self.size, self.timeout_s)

    @property
    def _start_seconds(self) -> float:
        """How long a backend may take to start, which grows with the number of ranks that it connects."""
        return max(PROBE_SECONDS, self.timeout_s / 15 + 5 * self.size)

    def _start_default_group(self, prefix: str) -> None:
        gpu = _start_gpu(self.device)  # this can take minutes, so it comes before any time limit starts
        timeout = self.collective_timeout
        store = dist.PrefixStore(prefix, next(dist.rendezvous("env://", timeout=timeout))[0])
        _require_own_gpus(self._meet(store, "gpu", gpu))

        def start() -> None:
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
            # NCCL connects at its first collective, so run one now. A bad link hangs only later, in `_check_sum`.
            dist.broadcast(torch.zeros(1, device=self.device), src=0)
            self._meet(store, "started")

        self._within(self._start_seconds, start, "starting the process group", f"{NCCL_ADVICE} {SLOW_ADVICE}")
        self._within(PROBE_SECONDS, lambda: _check_sum(self.device), "a test all-reduce", NCCL_ADVICE)
        _own_groups.append(dist.group.WORLD)
        atexit.register(_disconnect)

    def _start_cpu_group(self, store: dist.Store) -> Any:
        def start() -> Any:
            group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # the watchdog detects hangs instead
            _check_sum(torch.device("cpu"), group)
            return group

        self._meet(store, "gloo")  # a barrier before the time limit starts: the ranks may have called `fit` far apart
        return self._within(self._start_seconds, start, "a test of gloo", f"{GLOO_ADVICE} {SLOW_ADVICE}")

    def _meet(self, store: dist.Store, name: str, value: str = "") -> list[bytes]:
        """Gathers every rank's `value` through the store. It waits for all ranks, so it is also a barrier."""
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], value)
        store.wait(keys, self.collective_timeout)
        return [store.get(key) for key in keys]

    def _within(self, seconds: float, work: Callable[[], Any], what: str, advice: str) -> Any:
        """Runs `work` with a time limit. It uses a thread, since nothing can interrupt a collective that hangs."""
        results, fault = [], f"did not end within {seconds:.0f} seconds"

        def run() -> None:
            nonlocal fault
            try:
                torch.get_device_module(self.device).set_device(self.device)
                results.append(work())
            except CommunicationError as error:
                fault = str(error)
            except Exception as error:  # keep all of NCCL's message, whose cause comes last, but drop the C++ stack
                fault = f"failed ({' '.join(str(error).partition('Exception raised from')[0].split())})"

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if not results:
            raise CommunicationError(f"The ranks cannot talk: {what} on rank {self.rank} {fault}.\n{advice}")
        return results[0]

    def _divide_threads(self) -> None:
        """Sets torch's thread count so that ranks on the same CPUs split them. Slurm may bind each rank to its own."""
        own = os.sched_getaffinity(0)
        allowed = zip(self.hosts, self.gather(own), strict=True)
        rivals = sum(host == self.hosts[self.rank] and bool(cpus & own) for host, cpus in allowed)
        threads = os.environ.get("OMP_NUM_THREADS")
        # Override torchrun's default of OMP_NUM_THREADS=1, which would make an optimizer on the CPU slow.
        set_by_torchrun = threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ
        if self.local_size > 1 and (threads is None or set_by_torchrun):
            cores = psutil.cpu_count(logical=False) or 1
            torch.set_num_threads(max(1, min(len(own) // rivals, cores // self.local_size)))


def _disconnect() -> None:
    _own_groups.clear()
    _cpu_groups.clear()
    disconnect()


def _start_gpu(device: torch.device) -> str:
    """Starts CUDA, and returns the GPU's UUID and host. An index would not do: under Slurm, every rank's can be 0."""
    if device.type != "cuda":
        return ""
    torch.cuda.synchronize(device)
    return f"GPU-{torch.cuda.get_device_properties(device).uuid} of {socket.gethostname()}"


def _require_own_gpus(gpus: list[bytes]) -> None:
    for rank, gpu in enumerate(gpus):
        if gpu and gpus.index(gpu) != rank:
            raise BadInput(
                f"Ranks {gpus.index(gpu)} and {rank} would share {gpu.decode()}, and NCCL needs a GPU for each. Start "
                "no more ranks on a machine than it has visible GPUs (--nproc-per-node, --ntasks-per-node), and "
                "check CUDA_VISIBLE_DEVICES."
            )


def _check_sum(device: torch.device, group: Any = None) -> None:
    """Checks the result of a test all-reduce, since broken peer-to-peer can return wrong values with no error."""
    values = torch.full([2**18], dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values, dist.ReduceOp.SUM, group)
    if not values.eq(sum(range(dist.get_world_size() + 1))).all():
        raise CommunicationError("gave a wrong sum")
