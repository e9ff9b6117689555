"""Joins the ranks into a process group, and proves within a time limit that they can talk."""

import atexit
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainer.core.errors import BadInput, CommunicationError
from trainer.core.group import disconnect
from trainer.runtime import compat

PROBE_SECONDS = 20
NCCL_ADVICE = (
    "Check, in order: NCCL_P2P_DISABLE=1; the size of /dev/shm (docker --shm-size=8g); NCCL_SOCKET_IFNAME, "
    "GLOO_SOCKET_IFNAME and the firewall; NCCL_IB_DISABLE=1; IOMMU and ACS in a VM. NCCL_DEBUG=INFO shows where it "
    "stops."
)
GLOO_ADVICE = "Set GLOO_SOCKET_IFNAME to the network interface by which the machines reach each other."
SLOW_ADVICE = "If it was only slow, raise hardware.timeout_s."
_own_groups: list[Any] = []  # default groups that were made here, and not by the caller of `fit`
_cpu_groups: dict[Any, Any] = {}  # one gloo group for each default group; both outlive a run


def start_seconds(timeout_s: float, size: int) -> float:
    """How long a backend may take to start, which grows with the number of ranks that it connects."""
    return max(PROBE_SECONDS, timeout_s / 15 + 5 * size)


def connect(device: torch.device, key: str, timeout: timedelta, start_s: float) -> None:
    """Makes the default process group. `key` is a unique prefix in the launcher's store."""
    gpu = _start_gpu(device) if device.type == "cuda" else ""  # this can take minutes, so before any clock starts
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(key, store)

    def exchange(name: str, value: str = "") -> list[bytes]:
        store.set(f"{name}/{rank}", value)
        return [store.get(f"{name}/{other}") for other in range(size)]

    def start() -> None:
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        # NCCL starts in its first call. That returns before any data moves, which is where a bad link hangs.
        dist.broadcast(torch.zeros(1, device=device), src=0)
        exchange("started")

    _require_own_gpus(exchange("gpu", gpu))
    _within(start_s, start, device, f"starting the process group on rank {rank}", f"{NCCL_ADVICE} {SLOW_ADVICE}")
    _within(PROBE_SECONDS, lambda: _check_sum(device), device, f"a test all-reduce on rank {rank}", NCCL_ADVICE)
    _own_groups.append(dist.group.WORLD)
    atexit.register(_disconnect)


def _disconnect() -> None:
    _own_groups.clear()
    _cpu_groups.clear()
    disconnect()


def rejoin(timeout: timedelta) -> None:
    """An earlier run's default group takes this run's timeout. The caller's own is left as it is."""
    if (world := dist.group.WORLD) and world in _own_groups:
        world.set_timeout(timeout)


def cpu_group(key: str, timeout: timedelta, start_s: float) -> Any:
    """A gloo group beside the default one, so that small messages take no GPU memory."""
    world, rank, cpu = dist.group.WORLD, dist.get_rank(), torch.device("cpu")

    def start() -> None:
        group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # the watchdog limits these waits
        _check_sum(cpu, group)
        _cpu_groups[world] = group

    if world not in _cpu_groups:
        store = compat.default_store()  # if the caller of `fit` made the default group, the ranks may arrive far apart
        store.set(f"{key}/{rank}", "")
        store.wait([f"{key}/{other}" for other in range(dist.get_world_size())], timeout)
        _within(start_s, start, cpu, f"a test of gloo on rank {rank}", f"{GLOO_ADVICE} {SLOW_ADVICE}")
    return _cpu_groups[world]


def _start_gpu(device: torch.device) -> str:
    """Starts CUDA, and names the GPU by UUID. An index is ambiguous: Slurm can show each rank its GPU as number 0."""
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


class _WrongSum(RuntimeError):
    """Broken peer-to-peer can return wrong values."""


def _check_sum(device: torch.device, group: Any = None) -> None:
    values = torch.full([2**18], dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values, dist.ReduceOp.SUM, group)
    if not values.eq(sum(range(dist.get_world_size() + 1))).all():
        raise _WrongSum


def _within(seconds: float, work: Callable[[], None], device: torch.device, what: str, advice: str) -> None:
    """Runs `work` in a thread, since nothing can interrupt a collective that hangs."""
    outcome = f"did not end within {seconds:.0f} seconds"

    def run() -> None:
        nonlocal outcome
        try:
            torch.get_device_module(device).set_device(device)
            work()
            outcome = ""
        except _WrongSum:
            outcome = "gave a wrong sum"
        except Exception as error:  # NCCL names its cause last, before the C++ stack
            outcome = f"failed ({' '.join(str(error).partition('Exception raised from')[0].split())})"

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if outcome:
        raise CommunicationError(f"The ranks cannot talk: {what} {outcome}.\n{advice}")
