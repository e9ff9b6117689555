"""Checks that stop a run that cannot succeed. Some run before the first step, and some after every step."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset

from trainer.config import Config, TrainKeys
from trainer.core import content, terminal
from trainer.core.batching import BatchLoader
from trainer.core.data import STREAM_BLOCK, Split, read_row
from trainer.core.engine import Engine
from trainer.core.errors import BadInput, TrainerError
from trainer.core.metrics import Phase
from trainer.core.objective import evaluating
from trainer.core.optimizer import learning_rates
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.engines.any_optimizer import traits
from trainer.tasks.loading import Splits

MAX_SKIPPED = 20  # stop after this many fp16 steps are skipped in a row; lowering the loss scale further will not help
PENALTY = "Multiply a penalty on the weights by the batch's number of rows or targets, or use train.weight_decay."

PARTS = 4  # the test for a summed loss uses this many small groups of rows, alone and in pairs
NOISY_TRIALS = (16, 32, 64, 128, 256)  # a stochastic loss is judged after each of these numbers of trials

Verdict = Literal["sum", "mean", "interacts"]
LossOf = Callable[[list[Any]], float]

ROWS_IN_MEMORY, LAZY_ROWS = 20_000, 16  # the most rows of each split to compare when looking for train/eval overlap
SAMPLED_ROWS = 2**22  # the most rows to draw from a sampler, which may be endless


def require_usable_data(train: TrainKeys, splits: Splits) -> None:
    steps = splits.training.count_steps(train)
    traits(train)  # refuses an optimizer that cannot be used
    if splits.evaluation is None and (train.patience or train.export == "best"):
        key = "train.patience" if train.patience else "train.export=best"
        raise BadInput(f"{key} needs rows to evaluate on, and there are none. Set data.eval.")
    learning_rates(splits.task, train, steps)  # called only to refuse a scheduler that cannot be used
    warnings = []
    if splits.training.is_streamed and train.shuffle:
        warnings.append("train.shuffle is not used: a stream is read in its own order. Set it to false.")
    sampler = splits.training.sampler
    if sampler is not None and "shuffle" in train.model_fields_set and train.shuffle != sampler.shuffles:
        warnings.append("train.shuffle is not used: the DataLoader's sampler sets the order.")
    if splits.evaluation is None and train.monitor != TrainKeys().monitor:
        warnings.append("train.monitor is not used: there are no rows to evaluate on.")
    elif "loss" not in train.monitor and "monitor_mode" not in train.model_fields_set:
        warnings.append(f"A lower {train.monitor} counts as better. Set train.monitor_mode to min or max to be sure.")
    for split in filter(None, (splits.training, splits.evaluation)):
        warnings += _loader_warnings(split, train)
    for warning in dict.fromkeys(warnings):
        terminal.warn(warning)


def _loader_warnings(split: Split, train: TrainKeys) -> list[str]:
    if split.loader is None:
        return []
    task, warnings = split.task, []
    if unused := _unused_options(split.loader, train):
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


def _unused_options(loader: DataLoader[Any], train: TrainKeys) -> list[str]:
    """Lists the DataLoader's options that are set but that a run ignores."""
    batches: Any = loader.batch_sampler
    own_batches = type(batches) is not BatchSampler
    found = {
        "its batch_sampler's batches (their rows are taken in order)": own_batches,
        f"its batch_size (train.batch_size is {train.batch_size})": (
            not own_batches and batches.batch_size not in (1, train.batch_size)
        ),
        "drop_last (an epoch's last step may be short)": not own_batches and batches.drop_last,
        "its class's own __iter__": type(loader).__iter__ is not DataLoader.__iter__,
        "pin_memory (see plan.pin_memory)": loader.pin_memory,
        "timeout (see hardware.timeout_s)": loader.timeout,
        "prefetch_factor": loader.prefetch_factor not in (None, 2),
        "multiprocessing_context (workers are forked)": loader.multiprocessing_context,
    }
    return [name for name, is_set in found.items() if is_set]


def try_loss(
    config: Config, engine: Engine, loader: BatchLoader, eval_loader: BatchLoader | None, phase: Phase
) -> None:
    """Runs the loss on a few rows of each split, to catch a crash or a mean loss before the run folder is written."""
    task = loader.task
    width = 2 if task.rows_interact and config.train.batch_size >= 4 else 1  # a contrastive loss needs 2 rows or more

    def forward(split: Split, rows: list[Any]) -> dict[str, Any]:
        with evaluating(engine.model), phase("evaluation"), torch.compiler.set_stance("force_eager"):
            return engine.forward(split.collate(rows))

    def loss_of(rows: list[Any]) -> float:
        # Use the first rank's loss, so that all ranks make the same calls and reach the same verdict.
        return engine.group.gather(float(forward(loader.split, rows)["loss"]))[0]

    if eval_loader:
        sums = forward(eval_loader.split, _smallest_rows(eval_loader, width))
        if task.has_score and "outputs" not in sums:
            terminal.warn('Task.score is not used, since Task.loss returns no "outputs".')

    rows = _smallest_rows(loader, PARTS * width)
    parts = [rows[start : start + width] for start in range(0, len(rows), width)]
    # Allow a relative rounding error and, for a loss near zero, an absolute error per target.
    relative, per_target = (1e-3, 1e-5) if engine.settings.precision == "fp32" else (0.05, 1e-2)
    counts = loader.target_counts
    fewest_targets = float(counts[counts > 0].min(initial=counts.max()))
    verdict = judge_additivity(loss_of, parts, relative, floor=per_target * fewest_targets)
    if verdict == "mean":
        raise BadInput(
            "Task.loss is a mean, but must be a sum: two rows together have no more loss than one. Sum it over the "
            'batch, as with reduction="sum"; the loop divides by the whole step\'s count. A term that is added once '
            f"for each micro-batch fails this test too. {PENALTY}"
        )
    if verdict == "interacts" or task.rows_interact:
        _check_interacting_rows(config, loader)


def _check_interacting_rows(config: Config, loader: BatchLoader) -> None:
    """Warns or refuses if a step is split over micro-batches or GPUs, since rows interact only within a micro-batch."""
    ranks, micro_batch = loader.group.size, loader.settings.micro_batch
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
    fp16 = engine.settings.precision == "fp16"
    skipped_in_a_row = engine.skipped_in_a_row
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
    """Refuses the task if no parameter gets a gradient in a whole epoch. After one step it only warns."""
    if not engine.updates or any(engine.missed[name] < engine.updates for name in engine.trainable):
        return
    cause = "Its rows have no targets, or Task.loss cuts the graph, as .item(), .detach() and torch.no_grad() do."
    if step == first_epoch_steps:
        raise BadInput(f"The loss has depended on no trained parameter in {terminal.counted(step, 'steps')}. {cause}")
    if step == 1:
        terminal.warn(f"The first step's loss depends on no trained parameter. {cause}")


def _smallest_rows(loader: BatchLoader, count: int) -> list[Any]:
    """Returns the `count` smallest rows, preferring those that have targets."""
    order = np.lexsort((loader.sizes, loader.target_counts == 0))
    return [read_row(loader.split.known_rows, int(index)) for index in order[:count]]


def judge_additivity(loss_of: LossOf, parts: Sequence[list[Any]], tolerance: float, floor: float = 0.0) -> Verdict:
    """Tests whether the loss of two parts together is the sum of their losses. Each part is a list of rows.

    The two may differ by a relative error of `tolerance` or an absolute error of `floor`, to allow for rounding.
    """

    def loss(*numbers: int) -> float:
        return loss_of([row for number in numbers for row in parts[number % len(parts)]])

    seed_everything(0)
    cached_loss = cache(loss)
    repeats = [cached_loss(0, 1), loss(0, 1), loss(0, 1)]
    is_noisy = max(repeats) - min(repeats) > tolerance / 10 * abs(repeats[0])  # stochastic, like a diffusion loss
    if is_noisy:
        return _judge_noisy(lambda number: [loss(number), loss(number + 1), loss(number, number + 1)])

    # Test several pairs of row groups, since one pair may mislead. Stop once half of them show a summed loss.
    verdicts: list[Verdict] = []
    for number in range(len(parts)):
        if 2 * verdicts.count("sum") >= len(parts):
            break
        one, other, both = cached_loss(number), cached_loss(number + 1), cached_loss(number, number + 1)
        if not math.isfinite(both) or one == other == both == 0:
            continue
        rounding = tolerance * (abs(one) + abs(other))
        if abs(both - one - other) <= rounding:
            verdicts.append("sum")
        elif min(one, other) - rounding <= both <= max(one, other) + rounding:
            verdicts.append("mean")
        else:
            verdicts.append("sum" if abs(both - one - other) <= floor else "interacts")
    if 2 * verdicts.count("sum") >= len(verdicts):
        return "sum"
    return "interacts" if "interacts" in verdicts else "mean"


def _judge_noisy(trial: Callable[[int], list[float]]) -> Verdict:
    """Judges a stochastic loss: over many trials, is loss(a + b) distributed like loss(a) + loss(b), or half of it?"""
    trials: list[list[float]] = []
    for count in NOISY_TRIALS:
        trials += [trial(number) for number in range(len(trials), count)]
        one, other, both = np.array(trials).T
        from_sum, from_mean = _distance(both, one + other), _distance(both, (one + other) / 2)
        if from_sum > 4.5:  # a loss that really is a sum exceeds this z-score only about once in 100,000 tests
            return "mean" if from_mean < 3 else "interacts"
        if from_sum < 1 and from_mean > 2.5:
            break
    return "sum"


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the absolute z-score of the Mann-Whitney U test on two samples of equal size."""
    count = len(first)
    wins = np.sign(first[:, None] - second[None, :]).sum() / 2
    return abs(wins) / math.sqrt(count * count * (2 * count + 1) / 12)


def warn_of_shared_rows(train: Split, evaluation: Split) -> None:
    train_indices, eval_indices = _indices(train), _indices(evaluation)
    train_keys, all_train = _keys(train, np.unique(train_indices))
    eval_keys, all_eval = _keys(evaluation, np.sort(eval_indices))
    shared = int(np.isin(eval_keys, train_keys).sum())
    is_exact = all_train and all_eval

    # Two subsets of one dataset can be compared by their indices, without reading a row.
    train_source, train_places = _under_subsets(train.known_rows, train_indices)
    eval_source, eval_places = _under_subsets(evaluation.known_rows, eval_indices)
    if train_source is eval_source:
        shared = max(shared, int(np.isin(eval_places, train_places).sum()))

    if shared:
        count = f"{shared:,}" if is_exact else f"At least {shared:,}"
        total = f"the {evaluation.epoch_rows:,}" if evaluation.epoch_rows else "the"
        terminal.warn(
            f"{count} of {total} eval rows {'is' if shared == 1 else 'are'} also "
            "among the training rows, so the evaluation looks better than it would on new data."
        )


def _indices(split: Split) -> np.ndarray:
    """Returns the indices of the rows that the split uses, since both splits may be samplers over one dataset."""
    if split.sampler is None:
        return np.arange(len(split.known_rows))
    return next(split.draws(0, SAMPLED_ROWS, shuffle=False)).indices


def _keys(split: Split, indices: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns hashes of the rows at `indices`, or of a sample of them, and whether they cover the whole split."""
    rows = split.known_rows
    is_whole = not split.is_streamed or len(rows) < STREAM_BLOCK
    if (keys := split.task.row_keys(rows)) is not None:
        return np.fromiter((hash(keys[index]) for index in indices), np.int64), is_whole
    source, _ = _under_subsets(rows, indices)
    in_memory = content.is_in_memory(source) or type(source) is TensorDataset
    # Sample in-memory rows evenly. A lazy dataset is slow, so read only its first rows: enough to spot a reused split.
    taken = indices[:: len(indices) // ROWS_IN_MEMORY + 1] if in_memory else indices[:LAZY_ROWS]
    hashes = []
    for index in taken.tolist():
        if not in_memory:
            split.seed_row(0, index)
        hashes.append(hash(content.digest(read_row(rows, index))))
    return np.array(hashes), is_whole and len(taken) == len(indices)


def _under_subsets(rows: Any, indices: np.ndarray) -> tuple[object, np.ndarray]:
    """Unwraps any `Subset`s, and returns the underlying dataset with `indices` mapped into it."""
    while isinstance(rows, Subset):
        rows, indices = rows.dataset, np.asarray(rows.indices)[indices]
    return rows, indices
