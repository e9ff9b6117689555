"""How fast a device computes and copies: from its card's file, or else timed with a short matrix product."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from trainer.runtime import cpu_tuning
from trainer.runtime.cards import Card

PRODUCT_SHARE = 0.8  # of the data sheet, that a large matrix product reaches on a GPU whose file does not say
BANDWIDTH_SHARE = 0.8  # of the data sheet, that a large element-wise kernel reaches
CPU_SHARE = 0.8  # of its best timings, that a CPU keeps up through a step; measured
FP32_SLOWER = 8  # than 16 bits, for a card whose file does not say
TIMED_SECONDS = 0.02  # an operation is made larger until it takes this long


@dataclass(frozen=True)
class Speeds:
    """Of one rank, in FLOP and bytes a second."""

    peak: float  # the FLOP/s that MFU is a share of
    products: float
    memory: float
    link: float  # to host RAM or to another rank, one way, from pinned memory


def stated(card: Card, dtype: torch.dtype) -> Speeds:
    peak, products = card.tflops, card.product_tflops or PRODUCT_SHARE * card.tflops
    if dtype.itemsize == 4:
        peak = products = card.fp32_tflops or products / FP32_SLOWER
    return Speeds(peak * 1e12, products * 1e12, BANDWIDTH_SHARE * card.bandwidth_gbs * 1e9, card.link_gbs * 1e9)


def timed(card: Card, dtype: torch.dtype, ranks: int) -> Speeds:
    """Of this machine's device, where `ranks` run side by side."""
    if card.is_gpu:
        products, memory = _time("cuda", dtype, 0)
        return replace(stated(card, dtype), peak=products, products=products, memory=memory)
    threads = torch.get_num_threads()
    if os.environ.get("SLURM_CPU_BIND_LIST", "").count(",") + 1 == ranks:  # srun bound each rank to its own CPUs
        ranks = 1
    share = CPU_SHARE * min(1.0, len(os.sched_getaffinity(0)) / (threads * ranks))
    products, memory = (rate * share for rate in _time("cpu", dtype, threads))
    return replace(stated(card, dtype), peak=products, products=products, memory=memory)


@cache
def _time(device: str, dtype: torch.dtype, threads: int) -> tuple[float, float]:
    side, largest = 128, 8192 if device == "cuda" else 1024
    while True:
        # Not zeros or ones, on which a GPU draws less power and runs faster than it can keep up.
        matrix = torch.linspace(0, 1e4, side * side, device=device).sin_().view(side, side).to(dtype)
        seconds = _seconds(device, cpu_tuning.product, matrix, matrix)
        if seconds > TIMED_SECONDS or side >= largest:
            break
        side *= 2
    vector = torch.zeros(2**26 if device == "cuda" else 2**24, device=device)  # larger than the caches
    rates = 2 * side**3 / seconds, 2 * vector.nbytes / _seconds(device, vector.add_, 1)
    del matrix, vector
    torch.cuda.empty_cache()
    return rates


def _seconds(device: str, operation: Callable[..., Any], *arguments: Any) -> float:
    """The best of a few runs. The first warms up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        operation(*arguments)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
