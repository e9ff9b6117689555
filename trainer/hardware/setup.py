"""What the libraries and the device are told before a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer.config import Config, Hardware
from trainer.hardware.cards import Card, find_card
from trainer.plans import GIB, Plan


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


def flush_denormals() -> None:
    """Has the CPU take floats too small to be normal, under 1e-38 in fp32, as zero: Intel's are slow on them.

    Threads inherit this as they start and keep it, so it comes before any arithmetic, in a process of our own.
    """
    torch.set_flush_denormal(True)


@contextmanager
def device_as_planned(config: Config, plan: Plan) -> Iterator[None]:
    """TF32 beside bf16, and the allocator held to the limit when the recipe sets one. Both are undone at the end."""
    # torch's older getters raise once anything has used these newer properties.
    before = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    fraction = torch.cuda.get_per_process_memory_fraction()
    _allow_tf32(products=plan.precision == "bf16", convolutions=plan.precision == "bf16")
    if plan.device.limit_gib and (config.hardware.device_gib or config.hardware.card):
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / GIB
        allowed = plan.device.limit_gib - plan.device.parts.get("runtime", 0)
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, allowed / total)))
    try:
        yield
    finally:
        _allow_tf32(*(precision == "tf32" for precision in before))
        torch.cuda.set_per_process_memory_fraction(fraction)


def _allow_tf32(products: bool, convolutions: bool) -> None:
    torch.set_float32_matmul_precision("high" if products else "highest")
    torch.backends.cudnn.allow_tf32 = convolutions
