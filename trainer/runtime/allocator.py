"""Configures the allocators for a run: torch's GPU and pinned-memory allocators, and malloc.

What the user put in PYTORCH_ALLOC_CONF is kept.
"""

import ctypes
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer.core import terminal
from trainer.core.config import GIB, Settings
from trainer.core.errors import first_line
from trainer.planner.plan import Memory
from trainer.runtime.limits import resident

ROUNDED_UP_TO_MIB = 64  # larger pinned blocks are not rounded up to a power of two
CAN_PIN_EXACTLY = torch.__version__ >= "2.13"  # older allocators refuse `pinned_max_round_threshold_mb`

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
FRACTION_OF_LIMIT = 0.85  # of host RAM, that freed memory may fill; the launcher and wandb need some of the rest
SLACK = 1.02  # freed memory may raise the process's peak by this factor
TRIM_STEP_BYTES = 2**24


def users_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def configure(settings: str) -> None:
    """Applies `settings` along with the user's own, since torch resets some settings that a call leaves out."""
    # PYTORCH_ALLOC_CONF is read once in a process, so only this private call can take a setting back.
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [users_settings(), settings])))


def release_pinned() -> None:
    """Frees the pinned blocks that torch has cached. The public name is missing from torch 2.11."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


@contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Micro-batches differ in size, so fixed segments would fragment. A vGPU or WSL2 may lack expandable ones."""
    if users_settings():
        yield
        return
    torch.cuda.empty_cache()  # so that the trial needs a new segment
    configure("expandable_segments:True")
    try:
        torch.empty(2**25, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        configure("expandable_segments:False")
        terminal.warn(
            f"This GPU cannot use expandable segments ({first_line(error)}). The run goes on without them, and memory "
            "may fragment. PYTORCH_ALLOC_CONF=expandable_segments:False skips the attempt."
        )
    try:
        yield
    finally:
        configure("expandable_segments:False")


@contextmanager
def capped(memory: Memory) -> Iterator[None]:
    """Caps torch's allocator at the plan's GPU limit, minus the memory outside it, such as the CUDA context."""
    before = torch.cuda.get_per_process_memory_fraction()
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / GIB
    allowed = (memory.limit_gib or total) - memory.parts.get("runtime", 0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, allowed / total)))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def pinned_bytes(size: float, settings: Settings) -> int:
    """The host RAM that pinning a block of `size` bytes takes: torch rounds it up to a power of two."""
    size = math.ceil(size)
    if size <= 1 or (_pins_exactly(settings) and size > ROUNDED_UP_TO_MIB * 2**20):
        return size
    return 1 << (size - 1).bit_length()


def stop_rounding_pinned(settings: Settings) -> None:
    """Stops torch from rounding large pinned blocks up. It is never undone, since some may be freed after the run.

    They must not be cached either: torch 2.13 hands a cached block out for any size up to the next power of two.
    """
    if _pins_exactly(settings):
        limits = ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb")
        configure(",".join(f"{limit}:{ROUNDED_UP_TO_MIB}" for limit in limits))


def _pins_exactly(settings: Settings) -> bool:
    """Only offload pins large blocks of odd sizes. Activations, pinned anew in each step, need the cache."""
    pays = settings.pin_memory and settings.offload != "none" and not settings.offload_activations
    return pays and CAN_PIN_EXACTLY and "pinned_max" not in users_settings()


def keep_freed_memory() -> None:
    """Has malloc reuse freed memory, which saves page faults in each step."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the largest that it allows
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


@contextmanager
def malloc_held_below(limit_bytes: float) -> Iterator[None]:
    """Has malloc return freed memory to the OS near the limit, and before it would raise the process's peak.

    Measured on SmolLM2-135M on a CPU, malloc's defaults take 14% more RAM, and returning all memory at once takes 19%
    more time. It ignores the plan's predicted peak, so that a measurement can still show a wrong prediction.
    """
    libc, stopped = ctypes.CDLL(None), threading.Event()
    libc.malloc_trim(0)  # release what planning and reading the data have freed

    def watch() -> None:
        in_use = most_in_use = 0
        while not stopped.wait(0.02):
            now = resident()
            budget = min(FRACTION_OF_LIMIT * limit_bytes, SLACK * most_in_use)
            # What remains after a trim is really in use, so trim again only once memory has grown past that.
            in_use = min(in_use, now)
            if now > max(budget, in_use + TRIM_STEP_BYTES):
                libc.malloc_trim(0)
                in_use = resident()
                most_in_use = max(most_in_use, in_use)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        libc.malloc_trim(0)
