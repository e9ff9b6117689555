"""Configures the libraries and the GPU for a run."""

import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainer.config import Config, Hardware
from trainer.core.config import GIB
from trainer.core.torch_utils import random_state_kept
from trainer.core.utils import environment
from trainer.planner.plan import Plan
from trainer.runtime import allocator, libraries
from trainer.runtime.cards import Card, find_card, require_gpus
from trainer.runtime.group import WatchedGroup


@contextmanager
def planning() -> Iterator[None]:
    """The context for `trainer.plan`: turns hub code off, and restores the caller's process state afterwards."""
    with _process_restored(), libraries.without_hub_code():
        yield


@contextmanager
def joined(hardware: Hardware) -> Iterator[WatchedGroup]:
    """The context for `trainer.fit`: this process selects its GPU and joins the other ranks' process group."""
    with _process_restored(), libraries.without_hub_code(), ExitStack() as undo:
        card = prepare_environment(hardware)
        require_gpus(card, 1)
        group = WatchedGroup("cuda" if card.is_gpu else "cpu", hardware.timeout_s)
        if card.is_gpu:
            undo.callback(allocator.release_pinned)
        undo.callback(gc.collect)  # an engine has reference cycles, and the next run needs its memory
        undo.callback(group.watchdog.stop)
        yield group


@contextmanager
def as_planned(config: Config, plan: Plan, group: WatchedGroup) -> Iterator[None]:
    """Sets up TF32 and the memory allocators as the plan assumes."""
    with ExitStack() as undo:
        if group.device.type == "cuda":
            undo.enter_context(_tf32(plan.precision == "bf16"))
            undo.enter_context(allocator.expandable_segments(group.device))
            if config.hardware.device_gib or config.hardware.card:
                undo.enter_context(allocator.capped(plan.device))
            allocator.stop_rounding_pinned(plan)
        undo.enter_context(allocator.malloc_held_below((plan.host.limit_gib or 0) * GIB / group.local_size))
        yield


def tune_process() -> None:
    """Tunes denormals and malloc, before torch starts any thread. Only the CLI calls it, since it cannot be undone."""
    torch.set_flush_denormal(True)  # floats under 1e-38 become zero, since Intel CPUs are slow on them
    allocator.keep_freed_memory()


def prepare_environment(hardware: Hardware) -> Card:
    """Finds the GPU, and sets the environment variables that libraries read at startup, unless the user set them."""
    card = find_card(hardware)
    defaults = {"DS_ACCELERATOR": "cuda" if card.is_gpu else "cpu"}  # or DeepSpeed would use any GPU that it finds
    # Limit oneDNN's caches: it keeps a compiled kernel per shape, and every packed micro-batch has a new shape.
    defaults |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "32"}
    if not card.peer_to_peer:
        defaults["NCCL_P2P_DISABLE"] = "1"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return card


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Has `handler` take SIGTERM and Ctrl-C for one block. Python allows that only in the main thread."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _process_restored() -> Iterator[None]:
    """Restores the environment, loggers, threads and random state, as `fit` and `plan` run in the caller's process."""
    with environment({}), warnings.catch_warnings(), ExitStack() as undo:
        for logger in map(logging.getLogger, libraries.SILENCED_LOGGERS):
            undo.callback(setattr, logger, "disabled", logger.disabled)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        if not torch.cuda.is_initialized():  # before CUDA starts there is no GPU random state to save, only a seed
            undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        undo.enter_context(random_state_kept())
        libraries.quiet_libraries()
        yield


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    # Read `fp32_precision`, since torch's older getters, such as `allow_tf32`, raise once any code has set it.
    backends: Any = torch.backends
    on_gpu, on_cpu = backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
    products = "highest"
    if on_gpu == "tf32":
        products = "medium" if on_cpu == "bf16" else "high"
    convolutions = backends.cudnn.conv.fp32_precision == "tf32"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.mkldnn.matmul.fp32_precision = on_cpu
        backends.cudnn.allow_tf32 = convolutions
