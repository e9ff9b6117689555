"""The optimizer, its learning rate and fp16's loss scale: the same on every engine."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from trainer.config import Train

MOMENTS = ("exp_avg", "exp_avg_sq")  # the optimizer's state: one fp32 tensor of each per parameter
INITIAL_SCALE_POWER = 12
SCALE_WINDOW = 1000  # steps without an overflow, after which the loss scale doubles


def decays(name: str, parameter: Tensor) -> bool:
    """Weight decay spares biases and norms."""
    return len(getattr(parameter, "ds_shape", parameter.shape)) > 1 and not name.endswith("bias")


def split_into_groups(sizes: Iterable[int], limit: float) -> list[list[int]]:
    """`sizes` in their order, in runs that add up to at most `limit`, or hold a single larger one."""
    groups: list[list[int]] = []
    room = -1.0
    for size in sizes:
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(size)
        room -= size
    return groups


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], train: Train, group_elements: float = math.inf
) -> torch.optim.Optimizer:
    """torch's fused AdamW needs no compiler and no temporaries, on the CPU too.

    ZeRO flattens and copies a group at a time, so `group_elements` bounds its temporaries.
    """
    groups = []
    for decayed in (True, False):
        alike = [p for name, p in parameters.items() if decays(name, p) == decayed]
        for sizes in split_into_groups([getattr(p, "ds_numel", p.numel()) for p in alike], group_elements):
            groups.append({"params": alike[: len(sizes)], "weight_decay": train.weight_decay * decayed})
            del alike[: len(sizes)]
    return torch.optim.AdamW(groups, lr=train.lr, betas=(0.9, 0.999), eps=1e-8, fused=True)


def state_of(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """AdamW's state for `parameter`, made now if need be, so that a checkpoint can be loaded into it."""
    state = optimizer.state[parameter]
    if not state:
        state["step"] = torch.zeros((), device=parameter.device)
        state.update({moment: torch.zeros_like(parameter) for moment in MOMENTS})
    return state


def prepare_step(optimizer: torch.optim.Optimizer, lr: float, updates: int) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    for state in optimizer.state.values():
        if state:
            state["step"].fill_(updates)


def learning_rate(train: Train, done: int, steps: int) -> float:
    """The rate of the step after the first `done`, as transformers' schedules have it."""
    if done < train.warmup_steps:
        return train.lr * done / train.warmup_steps
    progress = (done - train.warmup_steps) / max(1, steps - train.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.lr * shapes[train.schedule]
