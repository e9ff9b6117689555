"""Describes each kind of GPU (`hardware.card`) and its speeds, and detects which GPUs this machine has."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from trainer.config import Hardware
from trainer.core.config import GIB, Amount, Precision
from trainer.core.errors import BadInput, nearest
from trainer.utils import files
from trainer.utils.schema import Section, Size

NCCL_GIB = 0.4  # NCCL's memory on each GPU; an estimate

PRODUCT_FRACTION = 0.8  # the fraction of peak FLOP/s that a large matmul reaches, if the GPU's file does not say
BANDWIDTH_FRACTION = 0.8  # the fraction of peak bandwidth that a large element-wise kernel reaches
CPU_FRACTION = 0.8  # the fraction of its best speed that a CPU sustains through a step; measured
FP32_SLOWER = 8  # how many times slower fp32 is than 16 bits, if the GPU's file does not say
TIMED_SECONDS = 0.02  # the benchmark's matmul grows until it takes this long


class Card(Section):
    """One kind of GPU, or the CPU, as described by a file in `configs/`. A run's defaults are derived from it."""

    name: str
    matches: str | None = None  # a regex for the GPU name that the driver reports
    capability: Amount  # CUDA's compute capability; 0 for the CPU
    memory_gib: Amount
    peer_to_peer: bool = True
    tflops: Size = 100  # the data sheet's dense 16-bit peak; MFU is a fraction of it
    product_tflops: Size | None = None  # the TFLOP/s that a large 16-bit matmul really reaches
    fp32_tflops: Size | None = None  # the TFLOP/s that a large fp32 matmul really reaches
    bandwidth_gbs: Size = 900
    link_gbs: Size = 12  # achievable PCIe bandwidth, each way, from pinned memory
    nvlink_gbs: Size | None = None  # NVLink bandwidth between the GPUs of a machine, each way
    compile_speedup: Size = 1  # torch.compile's speed-up of a micro-batch, as measured on this GPU
    timed: bool = False  # the speeds are unknown, so the planner measures them
    runtime_gib: Amount = 0.8

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0

    @property
    def has_bf16(self) -> bool:
        """Whether the GPU has native bf16, and so TF32 and FlashAttention. torch's check also counts emulated bf16."""
        return self.capability >= 8

    @property
    def precision(self) -> Precision:
        return "bf16" if self.has_bf16 else "fp16" if self.is_gpu else "fp32"

    def runtime_among(self, count: int) -> float:
        """Returns the GiB that each GPU uses outside torch's allocator, in a run on `count` GPUs."""
        return self.runtime_gib + (NCCL_GIB if count > 1 else 0)


def find_card(hardware: Hardware) -> Card:
    """The GPU that the recipe names, or else this machine's."""
    known = files.shipped("configs")
    if hardware.card is None and torch.cuda.device_count():
        return _installed_card(_shipped_cards())
    name = hardware.card or "cpu"
    if name.lower() not in known and not name.endswith((".yaml", ".yml")):
        # Prefer a prefix match: by spelling alone, v100 is nearer to h100 than to v100_16gb.
        begun = [each for each in known if each.startswith(name.lower())]
        raise BadInput(
            f"hardware.card is {name}, which is not known.{nearest(name.lower(), begun or known)} "
            f"It can be auto, {', '.join(known)} or the path of a YAML file that describes a GPU."
        )
    path = known.get(name.lower(), Path(name))
    return Card.parse({"name": path.stem} | files.read_yaml(path), f"{path}: card")


def count_gpus(hardware: Hardware, card: Card) -> int:
    return hardware.count or (card.is_gpu and torch.cuda.device_count()) or 1


def require_gpus(card: Card, count: int) -> None:
    """Raises BadInput if fewer than `count` GPUs are visible, unless the run is on the CPU."""
    visible = torch.cuda.device_count()
    if card.is_gpu and visible < count:
        raise BadInput(
            f"hardware.card is {card.name} and hardware.count is {count}, but {visible} GPUs are visible. "
            "`plan` can describe another machine; to train here, set hardware.card=auto hardware.count=auto."
        )


def has_arithmetic(precision: str) -> bool:
    """Whether this CPU computes in that precision natively. torch silently emulates bf16 and fp16."""
    return precision == "fp32" or getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()


def find_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def ask_driver(field: str, *options: str) -> str:
    """Returns one field of nvidia-smi's output, or an empty string if that tool is missing or fails."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


@cache
def _shipped_cards() -> list[Card]:
    return [Card.parse(files.read_yaml(path)) for path in files.shipped("configs").values()]


def _installed_card(known: list[Card]) -> Card:
    properties = torch.cuda.get_device_properties(0)
    facts = {"capability": float(f"{properties.major}.{properties.minor}"), "memory_gib": properties.total_memory / GIB}
    for card in known:
        if card.matches and re.search(card.matches, properties.name) and abs(card.memory_gib - facts["memory_gib"]) < 4:
            return card.model_copy(update=facts)
    generation, lanes = ask_driver("pcie.link.gen.max").strip(), ask_driver("pcie.link.width.max").strip()
    unknown: dict[str, Any] = {"timed": True}
    if generation.isdigit() and lanes.isdigit():
        unknown["link_gbs"] = 12 * 2 ** (int(generation) - 3) * int(lanes) / 16
    # No GeForce GPU since the RTX 30 series has peer-to-peer.
    return Card.parse({"name": properties.name, "peer_to_peer": "GeForce" not in properties.name, **facts, **unknown})


@dataclass(frozen=True)
class Speeds:
    """One rank's speeds, in FLOP/s and bytes per second."""

    peak: float  # the FLOP/s that MFU is a fraction of
    products: float
    memory: float
    link: float  # bandwidth to host RAM or to another rank, one way, from pinned memory


def stated_speeds(card: Card, dtype: torch.dtype) -> Speeds:
    peak, products = card.tflops, card.product_tflops or PRODUCT_FRACTION * card.tflops
    if dtype.itemsize == 4:
        peak = products = card.fp32_tflops or products / FP32_SLOWER
    return Speeds(peak * 1e12, products * 1e12, BANDWIDTH_FRACTION * card.bandwidth_gbs * 1e9, card.link_gbs * 1e9)


def timed_speeds(card: Card, dtype: torch.dtype, ranks: int) -> Speeds:
    """Measures the matmul and memory speeds of this machine's GPU or CPU. On a CPU, `ranks` ranks split the cores."""
    if card.is_gpu:
        products, memory = _time("cuda", dtype, 0)
        return replace(stated_speeds(card, dtype), peak=products, products=products, memory=memory)
    threads = torch.get_num_threads()
    if os.environ.get("SLURM_CPU_BIND_LIST", "").count(",") + 1 == ranks:  # srun bound each rank to its own CPUs
        ranks = 1
    fraction = CPU_FRACTION * min(1.0, len(os.sched_getaffinity(0)) / (threads * ranks))
    products, memory = (rate * fraction for rate in _time("cpu", dtype, threads))
    return replace(stated_speeds(card, dtype), peak=products, products=products, memory=memory)


@cache
def _time(device: str, dtype: torch.dtype, threads: int) -> tuple[float, float]:
    side, largest = 128, 8192 if device == "cuda" else 1024
    while True:
        # Avoid zeros and ones: on those a GPU draws less power, and runs faster than it does on real data.
        matrix = torch.linspace(0, 1e4, side * side, device=device).sin_().view(side, side).to(dtype)
        seconds = _seconds(device, F.linear, matrix, matrix)
        if seconds > TIMED_SECONDS or side >= largest:
            break
        side *= 2
    vector = torch.zeros(2**26 if device == "cuda" else 2**24, device=device)  # too large for the CPU or GPU cache
    rates = 2 * side**3 / seconds, 2 * vector.nbytes / _seconds(device, vector.add_, 1)
    del matrix, vector
    torch.cuda.empty_cache()
    return rates


def _seconds(device: str, operation: Callable[..., Any], *arguments: Any) -> float:
    """Returns the shortest time of four runs of `operation`. The first run serves as a warm-up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        operation(*arguments)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
