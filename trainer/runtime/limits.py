"""Finds how much GPU memory, host RAM and disk a run may use, and measures the host RAM that it holds."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import torch

from trainer.config import Config
from trainer.core.config import GIB
from trainer.core.errors import BadInput
from trainer.runtime import reports
from trainer.runtime.cards import Card, ask_driver, count_gpus, find_card

_RESIDENT = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+)")
_PROPORTIONAL = re.compile(rb"Pss_(?:Anon|Shmem):\s+(\d+)")


@dataclass(frozen=True)
class Machine:
    """The limits, in GiB, of one GPU, one machine's RAM and the run folder's disk."""

    card: Card
    count: int
    machines: int
    device_gib: float
    host_gib: float
    disk_gib: float | None

    @property
    def ranks_per_machine(self) -> int:
        return math.ceil(self.count / self.machines)


def describe_machine(config: Config) -> Machine:
    """Returns the machine to plan for: the recipe's `hardware` keys, with the rest detected on this machine."""
    hardware, card = config.hardware, find_card(config.hardware)
    count = count_gpus(hardware, card)
    here = not card.is_gpu or torch.cuda.device_count() > 0
    device_gib = card.memory_gib
    if card.is_gpu and hardware.card is None:
        device_gib = free_gpu_gib(card, count)
    return Machine(
        card=card,
        count=count,
        machines=hardware.machines or 1,
        device_gib=(hardware.device_gib or device_gib) if card.is_gpu else 0.0,
        host_gib=hardware.host_gib or free_host_gib(),
        disk_gib=hardware.disk_gib or (free_disk_gib(Path(config.output)) if here else None),
    )


def running_machine(config: Config, count: int, machines: int) -> Machine:
    """Returns the machine of a run that has started. The recipe's memory limits are capped at what is really free."""
    if config.hardware.count not in (None, count):
        raise BadInput(
            f"hardware.count is {config.hardware.count}, but {count} processes were started. `fit` starts none "
            "itself: use launch.sh or torchrun, or set hardware.count=auto."
        )
    started = config.hardware.model_copy(update={"count": count, "machines": machines})
    machine = describe_machine(config.model_copy(update={"hardware": started}))
    if machine.card.is_gpu:
        machine = replace(machine, device_gib=min(machine.device_gib, free_gpu_gib(machine.card, count)))
    return replace(machine, host_gib=min(machine.host_gib, free_host_gib()))


def free_gpu_gib(card: Card, count: int) -> float:
    """Returns the fullest GPU's free GiB. It asks nvidia-smi, since torch would create a CUDA context on each GPU."""
    rooms = []
    for index in range(min(count, torch.cuda.device_count())):
        # Subtract this run's own memory and CUDA context, which may exist already, since the plan counts those.
        others = _used_bytes(index) - torch.cuda.memory_reserved(index) - card.runtime_among(count) * GIB
        rooms.append(torch.cuda.get_device_properties(index).total_memory - max(0, others))
    return min(rooms) / GIB


def _used_bytes(index: int) -> int:
    uuid = torch.cuda.get_device_properties(index).uuid
    if (mebibytes := ask_driver("memory.used", f"--id=GPU-{uuid}").strip()).isdigit():
        return int(mebibytes) * 2**20
    free, total = torch.cuda.mem_get_info(index)  # for a MIG slice, or a container without nvidia-smi
    return total - free


def free_host_gib() -> float:
    """Returns the GiB of host RAM that a run can use, including what its processes already hold."""
    return min(host_limits().values())


def host_limits() -> dict[str, float]:
    """Each limit on a run's RAM, in GiB, by its source."""
    held = held_by_run()
    limits = {"free RAM": (psutil.virtual_memory().available + held) / GIB}
    if rooms := list(_cgroup_rooms()):
        limits["the container's limit"] = (min(rooms) + held) / GIB
    per_cpu = float(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if mebibytes := float(os.environ.get("SLURM_MEM_PER_NODE", per_cpu)):
        limits["Slurm's allocation"] = mebibytes / 1024
    return limits


def free_disk_gib(output: Path) -> float:
    """The free disk space, plus the size of the run's own checkpoints, which newer ones replace."""
    existing = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    replaced = sum(path.stat().st_size for path in output.glob("checkpoints/*/*"))
    return (shutil.disk_usage(existing).free + replaced) / GIB


def _cgroup_rooms(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """The bytes left in each cgroup that contains this process. The page cache counts as free."""
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers:
            continue
        top, limit_name, used = root, "memory.max", ("anon", "shmem")
        if controllers:  # cgroup v1
            top, limit_name, used = root / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        for folder in (top / part for part in (Path(path[1:]), *Path(path[1:]).parents)):
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()).isdigit():
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                if int(limit) < psutil.virtual_memory().total:
                    yield int(limit) - sum(int(stat.get(name, 0)) for name in used)


def resident() -> int:
    """Returns this process's resident bytes, without mapped files. It is polled often, so /proc's file stays open."""
    return _total(_RESIDENT, os.pread(_status_file(os.getpid()), 2**16, 0))


def held_by_helpers(with_launcher: bool) -> int:
    """Returns the bytes held by child processes, such as wandb's, and optionally by the launcher."""
    pids = {child.pid for child in psutil.Process().children(recursive=True)}
    if with_launcher and reports.supervised():
        pids.add(os.getppid())
    return _held_by_others(pids)


def held_by_run() -> int:
    """Returns the host RAM bytes of this process and its children or, under our launcher, of its whole process tree."""
    top = psutil.Process(os.getppid() if reports.supervised() else None)
    pids = {process.pid for process in (top, *top.children(recursive=True))}
    return resident() + _held_by_others(pids - {os.getpid()})


def _held_by_others(pids: set[int]) -> int:
    # `resident` already counts all the memory shared with forked workers, so do not count their share of it again.
    shared = max(0, resident() - _proportional(os.getpid())) if pids else 0
    return max(0, sum(map(_proportional, pids)) - shared)


def _proportional(pid: int) -> int:
    """Returns a process's bytes, with shared pages split among their users. It is slow: Linux visits every page."""
    with suppress(OSError):  # the process has just exited
        return _total(_PROPORTIONAL, Path(f"/proc/{pid}/smaps_rollup").read_bytes())
    return 0


@cache
def _status_file(pid: int) -> int:
    return os.open(f"/proc/{pid}/status", os.O_RDONLY)


def _total(fields: re.Pattern[bytes], text: bytes) -> int:
    return 1024 * sum(map(int, fields.findall(text)))
