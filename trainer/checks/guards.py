"""What ends a run that could only go wrong: checks before the first step, and after each."""

import math
from typing import Any

import numpy as np
import torch

from trainer.batching import BatchLoader, count_steps
from trainer.checks import additivity
from trainer.config import Train
from trainer.engines.base import Engine
from trainer.engines.optimizer_traits import traits
from trainer.errors import BadInput, TrainerError
from trainer.monitor.memory import MemoryMonitor
from trainer.objective import evaluating
from trainer.tasks.splits import Splits
from trainer.tasks.stream import Stream, peek
from trainer.utils import terminal

MAX_SKIPPED = 20  # fp16 steps in a row; by then the loss scale is as low as it usefully goes


def sanity_check(engine: Engine, loader: BatchLoader, eval_loader: BatchLoader | None, memory: MemoryMonitor) -> None:
    """Takes the loss of a row of each split, so that a fault in either shows before the run folder is touched."""

    def loss_of(rows: list[Any]) -> float:
        with evaluating(engine.model), memory.phase("evaluation"):
            loss = float(engine.forward(loader.task.collate(rows))["loss"])
        return engine.group.gather(loss)[0]  # so that all ranks come to one verdict, by the same calls

    if eval_loader:
        loss_of(_smallest_rows(eval_loader, 1))
    rounding = 0.01 if engine.plan.precision == "fp32" else 0.05
    additivity.require_sum(loss_of, _smallest_rows(loader, additivity.ROWS), rounding)


def require_usable_data(train: Train, splits: Splits) -> None:
    count_steps(train, splits.train)  # which a stream refuses without train.max_steps
    traits(train)
    if splits.eval is None and (train.patience or train.export == "best"):
        key = "train.patience" if train.patience else "train.export=best"
        raise BadInput(f"{key} needs rows to evaluate on, and there are none. Set data.eval.")
    if isinstance(splits.train, Stream) and train.shuffle:
        terminal.warn("train.shuffle is not used: a stream is read in its own order. Set it to false.")


def require_finite(engine: Engine, metrics: dict[str, Any], first_epoch_steps: int) -> None:
    _require_gradients(engine, metrics["step"], first_epoch_steps)
    fp16, skipped_in_a_row = engine.plan.precision == "fp16", engine.skipped_in_a_row
    if fp16 and not engine.updates and not math.isfinite(metrics["train/loss"]):
        device = engine.group.device
        has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
        cure = "bf16" if has_bf16 else "fp32, since this GPU has no bf16. If that does not fit, the plan says what does"
        raise TrainerError(
            "The loss is not finite before any update, so this model overflows fp16, whose largest number is 65,504. "
            f"Set plan.precision={cure}."
        )
    if not math.isfinite(metrics["train/loss"]):
        fault = f"The loss is not finite ({metrics['train/loss']})"
    elif skipped_in_a_row >= MAX_SKIPPED:
        fault = f"The gradients are not finite, and {skipped_in_a_row} fp16 steps in a row were skipped"
    elif skipped_in_a_row and not fp16:
        fault = "The gradients are not finite"
    else:
        return
    advice = ", or set plan.precision to bf16 or fp32, which have more range" if fp16 else ""
    raise TrainerError(
        f"{fault} at step {metrics['step']}. The run stops, and its checkpoints stay as they were. Look for a "
        f"bad row, or start a new run with a lower train.lr or more train.warmup_steps{advice}."
    )


def _require_gradients(engine: Engine, step: int, first_epoch_steps: int) -> None:
    """A step with no targets has a constant loss, but a whole epoch of them is a fault of the task."""
    if not engine.updates or any(engine.missed[name] < engine.updates for name in engine.trainable):
        return
    cause = "Its rows have no targets, or Task.loss cuts the graph, as .item(), .detach() and torch.no_grad() do."
    if step == first_epoch_steps:
        raise BadInput(f"The loss has depended on no trained parameter in {terminal.counted(step, 'steps')}. {cause}")
    if step == 1:
        terminal.warn(f"The first step's loss depends on no trained parameter. {cause}")


def _smallest_rows(loader: BatchLoader, count: int) -> list[Any]:
    """Those with targets come first."""
    rows = peek(loader.dataset)
    sizes, terms = np.asarray(loader.task.row_sizes(rows)), np.asarray(loader.task.loss_terms(rows))
    return [rows[int(index)] for index in np.lexsort((sizes, terms == 0))[:count]]
