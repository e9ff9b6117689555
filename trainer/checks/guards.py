"""What ends a run that could only go wrong: checks before the first step, and after each."""

import math
from typing import Any

import numpy as np
import torch

from trainer.batching import BatchLoader
from trainer.checks import additivity
from trainer.config import Config, Train
from trainer.engines.base import Engine
from trainer.engines.optimizer_traits import traits
from trainer.errors import BadInput, TrainerError
from trainer.loop import Phase
from trainer.objective import evaluating
from trainer.schedule import learning_rates
from trainer.tasks import samplers
from trainer.tasks.base import Task
from trainer.tasks.splits import Split, Splits, read_row
from trainer.utils import terminal

MAX_SKIPPED = 20  # fp16 steps in a row; by then the loss scale is as low as it usefully goes
PENALTY = "Multiply a penalty on the weights by the batch's count of terms, or use train.weight_decay."


def require_usable_data(train: Train, splits: Splits) -> None:
    steps = splits.training.count_steps(train)
    traits(train)
    if splits.evaluation is None and (train.patience or train.export == "best"):
        key = "train.patience" if train.patience else "train.export=best"
        raise BadInput(f"{key} needs rows to evaluate on, and there are none. Set data.eval.")
    warnings = learning_rates(splits.task, train, steps).warnings
    if splits.training.is_streamed and train.shuffle:
        warnings.append("train.shuffle is not used: a stream is read in its own order. Set it to false.")
    sampler = splits.training.sampler
    if sampler is not None and "shuffle" in train.model_fields_set and train.shuffle != samplers.shuffles(sampler):
        warnings.append("train.shuffle is not used: the DataLoader's sampler sets the order.")
    if splits.evaluation is None and train.monitor != Train().monitor:
        warnings.append("train.monitor is not used: there are no rows to evaluate on.")
    for split in filter(None, (splits.training, splits.evaluation)):
        warnings += _loader_warnings(split, train)
    for warning in dict.fromkeys(warnings):
        terminal.warn(warning)


def _loader_warnings(split: Split, train: Train) -> list[str]:
    if split.loader is None:
        return []
    task, warnings = split.task, []
    if unused := samplers.unused(split.loader, train):
        warnings.append(f"Of the task's DataLoader, these are not used: {'; '.join(unused)}.")
    own_collate = split.collate != task.collate
    if own_collate and type(task).collate is not Task.collate:
        warnings.append("Task.collate is not used, since the DataLoader has a collate_fn.")
    if task.largest_row() and (own_collate or split.loader.num_workers > task.loader_workers):
        warnings.append(
            "A task with a largest_row is planned without its data, so the plan has not seen the DataLoader's "
            "collate_fn and workers. Set them on the task, as collate and loader_workers."
        )
    return warnings


def try_loss(
    config: Config, engine: Engine, loader: BatchLoader, eval_loader: BatchLoader | None, phase: Phase
) -> None:
    """Takes the loss of a few rows of each split, so that a fault in either shows before the run folder is touched."""
    task = loader.task
    width = 2 if task.rows_interact and config.train.batch_size >= 4 else 1  # such a loss may be undefined for one row

    def forward(split: Split, rows: list[Any]) -> dict[str, Any]:
        with evaluating(engine.model), phase("evaluation"), torch.compiler.set_stance("force_eager"):
            return engine.forward(split.collate(rows))

    def loss_of(rows: list[Any]) -> float:
        # The first rank's, so that all ranks come to one verdict, by the same calls.
        return engine.group.gather(float(forward(loader.split, rows)["loss"]))[0]

    if eval_loader:
        sums = forward(eval_loader.split, _smallest_rows(eval_loader, width))
        if task.has_score and "outputs" not in sums:
            terminal.warn('Task.score is not used, since Task.loss returns no "outputs".')

    rows = _smallest_rows(loader, additivity.PARTS * width)
    parts = [rows[start : start + width] for start in range(0, len(rows), width)]
    in_fp32 = engine.plan.precision == "fp32"
    floor = (1e-5 if in_fp32 else 1e-2) * float(loader.terms.min(where=loader.terms > 0, initial=loader.terms.max()))
    verdict = additivity.judge(loss_of, parts, 1e-3 if in_fp32 else 0.05, floor)
    if verdict == "mean":
        raise BadInput(
            "Task.loss is a mean, where a sum is due: two rows together have no more loss than one. Sum it over the "
            'batch, as with reduction="sum"; the loop divides by the whole step\'s count. A term that counts once a '
            f"micro-batch looks the same. {PENALTY}"
        )
    if verdict == "interacts" or task.rows_interact:
        _check_interacting_rows(config, loader)


def _check_interacting_rows(config: Config, loader: BatchLoader) -> None:
    """Such rows see only those of their own micro-batch, so its size changes the result."""
    ranks, micro_batch = loader.group.size, loader.plan.micro_batch
    step_rows = min(config.train.batch_size, loader.split.epoch_rows or config.train.batch_size)
    rank_rows = math.ceil(step_rows / ranks)
    is_split = rank_rows > 1 and rank_rows * int(loader.sizes.max()) > micro_batch
    if not loader.task.rows_interact:
        found = (
            "The rows of Task.loss interact: the loss of two rows is not the sum of theirs. If that is meant, as in a "
            "contrastive or batch Dice loss, set rows_interact = True on the task, and the plan keeps each GPU's rows "
            f"in one micro-batch. If not, sum every term over the batch, and mask any padding. {PENALTY}"
        )
        if is_split and config.plan.micro_batch is None:
            raise BadInput(f"The plan splits a step into micro-batches, which would change the result. {found}")
        terminal.warn(found)
    if is_split:
        terminal.warn(
            f"plan.micro_batch={micro_batch} changes the result: a row interacts with those of its micro-batch, and "
            f"not with all {step_rows:,} of its step."
        )
    elif ranks > 1:
        terminal.warn(
            f"A row interacts with the {rank_rows:,} on its own GPU, and not with all {step_rows:,} of its step."
        )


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
    order = np.lexsort((loader.sizes, loader.terms == 0))
    return [read_row(loader.split.known_rows, int(index)) for index in order[:count]]
