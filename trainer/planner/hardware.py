"""What a card is, and what this machine (or the one that the recipe describes) has free."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from trainer import files
from trainer.config import Amount, Config, Hardware, Precision, Section, Size
from trainer.errors import BadInput, nearest
from trainer.monitor.host import held_by_run
from trainer.planner.plan import GIB, Plan


class Card(Section):
    """A file of `configs/`. The defaults for a card follow from these facts."""

    name: str
    matches: str | None = None  # a pattern for the name that the driver reports
    capability: Amount  # CUDA's compute capability; 0 for the CPU
    memory_gib: Amount
    peer_to_peer: bool = True
    tflops: Size = 100
    bandwidth_gbs: Size = 900
    runtime_gib: Amount = 0.8

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0

    @property
    def has_bf16(self) -> bool:
        """With it come TF32 and FlashAttention. torch's own test also says yes when it would emulate."""
        return self.capability >= 8

    @property
    def precision(self) -> Precision:
        return "bf16" if self.has_bf16 else "fp16" if self.is_gpu else "fp32"


@dataclass(frozen=True)
class Machine:
    """The limits, in GiB, of one device, one machine's RAM and the run folder's disk."""

    card: Card
    count: int
    machines: int
    device_gib: float
    host_gib: float
    disk_gib: float | None

    @property
    def ranks_per_machine(self) -> int:
        return math.ceil(self.count / self.machines)


def find_card(hardware: Hardware) -> Card:
    """The card that the recipe names, or else this machine's."""
    known = files.shipped("configs")
    if hardware.card is None and torch.cuda.device_count():
        return _installed_card([Card.parse(files.read_yaml(path)) for path in known.values()])
    name = hardware.card or "cpu"
    if name.lower() not in known and not name.endswith((".yaml", ".yml")):
        raise BadInput(
            f"hardware.card is {name}, which is not known.{nearest(name.lower(), known)} "
            f"It can be auto, {', '.join(known)} or the path of a card's YAML."
        )
    path = known.get(name.lower(), Path(name))
    return Card.parse({"name": path.stem} | files.read_yaml(path), f"{path}: card")


def count_devices(hardware: Hardware, card: Card) -> int:
    return hardware.count or (card.is_gpu and torch.cuda.device_count()) or 1


def require_devices(card: Card, count: int) -> None:
    """Refuses to train on cards that are not here."""
    visible = torch.cuda.device_count()
    if card.is_gpu and visible < count:
        raise BadInput(
            f"hardware.card is {card.name} and hardware.count is {count}, but {visible} GPUs are visible. "
            "`plan` can describe another machine; to train here, set hardware.card=auto hardware.count=auto."
        )


def prepare_environment(hardware: Hardware) -> Card:
    """Finds the card to run on, and sets what the libraries read as they start. A value that the user set is kept."""
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # before finding the card starts CUDA
        # Micro-batches differ in size, and fixed segments would fragment.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # oneDNN keeps a compiled kernel for each shape that it has met, and every pack has a shape of its own.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    card = find_card(hardware)
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if card.is_gpu else "cpu")  # or it takes any card that it finds
    if not card.peer_to_peer:
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    return card


def configure_device(config: Config, plan: Plan) -> None:
    """Turns on TF32 beside bf16, and holds the allocator to the limit when the recipe sets one."""
    if not plan.device.limit_gib:
        return
    torch.set_float32_matmul_precision("high" if plan.precision == "bf16" else "highest")
    torch.backends.cudnn.allow_tf32 = plan.precision == "bf16"
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / GIB
    allowed = plan.device.limit_gib - plan.device.parts["runtime"]
    capped = config.hardware.device_gib or config.hardware.card
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, allowed / total)) if capped else 1.0)


def describe_machine(config: Config) -> Machine:
    """The machine to plan for: what the recipe sets, and the rest as it is here."""
    hardware, card = config.hardware, find_card(config.hardware)
    count = count_devices(hardware, card)
    here = not card.is_gpu or torch.cuda.device_count() > 0
    device_gib = card.memory_gib
    if card.is_gpu and hardware.card is None:
        device_gib = free_device_gib(card, count)
    return Machine(
        card=card,
        count=count,
        machines=hardware.machines or 1,
        device_gib=(hardware.device_gib or device_gib) if card.is_gpu else 0.0,
        host_gib=hardware.host_gib or free_host_gib(),
        disk_gib=hardware.disk_gib or (free_disk_gib(Path(config.output)) if here else None),
    )


def running_machine(config: Config, count: int, machines: int) -> Machine:
    """The machine of a run that has started. The recipe can ask for less than there is, but not for more."""
    if config.hardware.count not in (None, count):
        raise BadInput(
            f"hardware.count is {config.hardware.count}, but {count} processes were started. `fit` starts none "
            "itself: use launch.sh or torchrun, or set hardware.count=auto."
        )
    machine = replace(describe_machine(config), count=count, machines=machines)
    if machine.card.is_gpu:
        machine = replace(machine, device_gib=min(machine.device_gib, free_device_gib(machine.card, count)))
    return replace(machine, host_gib=min(machine.host_gib, free_host_gib()))


def free_device_gib(card: Card, count: int) -> float:
    """Of the fullest card. The driver is asked from outside, since asking torch costs a context on each."""
    rooms = []
    for index in range(min(count, torch.cuda.device_count())):
        properties = torch.cuda.get_device_properties(index)
        # A run's own processes may already hold their contexts, which the plan counts.
        others = _used_bytes(f"GPU-{properties.uuid}") - torch.cuda.memory_reserved(index) - card.runtime_gib * GIB
        rooms.append(properties.total_memory - max(0, others))
    return min(rooms) / GIB


def _used_bytes(uuid: str) -> int:
    query = ["nvidia-smi", f"--id={uuid}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True, timeout=30).stdout) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):  # a MIG slice, or a container without the tool
        free, total = torch.cuda.mem_get_info()
        return total - free


def free_host_gib() -> float:
    """The RAM that a run can have, with what its processes already hold."""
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
    """The free space, and that of the run's own checkpoints, which newer ones replace."""
    existing = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    replaced = sum(path.stat().st_size for path in output.glob("checkpoints/*/*"))
    return (shutil.disk_usage(existing).free + replaced) / GIB


def _installed_card(known: list[Card]) -> Card:
    properties = torch.cuda.get_device_properties(0)
    facts = {"capability": float(f"{properties.major}.{properties.minor}"), "memory_gib": properties.total_memory / GIB}
    for card in known:
        if card.matches and re.search(card.matches, properties.name) and abs(card.memory_gib - facts["memory_gib"]) < 4:
            return card.model_copy(update=facts)
    # No GeForce card since the RTX 30 series has peer-to-peer.
    return Card.parse({"name": properties.name, "peer_to_peer": "GeForce" not in properties.name, **facts})


def _cgroup_rooms(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """The bytes left under each control group above this process. The page cache can be taken back."""
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers:
            continue
        top, limit_name, used = root, "memory.max", ("anon", "shmem")
        if controllers:  # version 1
            top, limit_name, used = root / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        for folder in (top / part for part in (Path(path[1:]), *Path(path[1:]).parents)):
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()).isdigit():
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                if int(limit) < psutil.virtual_memory().total:
                    yield int(limit) - sum(int(stat.get(name, 0)) for name in used)
