"""Configures the allocators for a run: torch's GPU and pinned-memory allocators, and malloc.

Any setting that the user put in PYTORCH_ALLOC_CONF is kept.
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

ROUNDED_UP_TO_MIB = 64  # after `stop_rounding_pinned`, larger pinned blocks are not rounded up to a power of two
CAN_PIN_EXACTLY = torch.__version__ >= "2.13"  # older allocators refuse `pinned_max_round_threshold_mb`

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
FRACTION_OF_LIMIT = 0.85  # call malloc_trim above this fraction of the RAM limit, leaving room for launcher and wandb
SLACK = 1.02  # also call it when resident memory is this many times the most that remained after any earlier call
TRIM_STEP_BYTES = 2**24


def users_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def configure(settings: str) -> None:
    """Applies `settings` along with the user's own, since torch resets some settings that a call leaves out."""
    # PYTORCH_ALLOC_CONF is read only once per process, so only this private call can change a setting later.
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [users_settings(), settings])))


def release_pinned() -> None:
    """Frees the pinned blocks that torch has cached. The public name is missing from torch 2.11."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


@contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Turns on expandable segments, as varying micro-batch sizes fragment fixed ones. A vGPU or WSL2 may lack them."""
    if users_settings():
        yield
        return
    torch.cuda.empty_cache()  # so that the test allocation below needs a new segment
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
    """Stops torch from rounding up large pinned blocks. This is never undone, since some may be freed after the run.

    It stops caching them too, since torch 2.13 would reuse a cached block for any size up to the next power of two.
    """
    if _pins_exactly(settings):
        limits = ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb")
        configure(",".join(f"{limit}:{ROUNDED_UP_TO_MIB}" for limit in limits))


def _pins_exactly(settings: Settings) -> bool:
    """Whether to turn rounding off. It only pays for ZeRO's offload, and activation offload needs the block cache."""
    pays = settings.pin_memory and settings.offload != "none" and not settings.offload_activations
    return pays and CAN_PIN_EXACTLY and "pinned_max" not in users_settings()


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory for reuse, and not return it to the OS, which saves page faults in each step."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the largest threshold that glibc allows
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


@contextmanager
def malloc_held_below(limit_bytes: float) -> Iterator[None]:
    """Makes malloc return freed memory to the OS when the process nears `limit_bytes` or would set a new peak.

    With SmolLM2-135M on a CPU, malloc's defaults took 14% more RAM, and returning all freed memory at once took 19%
    more time. The plan's predicted peak is not used here, so that a measurement can still expose a wrong prediction.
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
