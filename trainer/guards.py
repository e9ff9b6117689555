"""What ends a run that could only go wrong: checks before the first step, and after each."""

import math
from typing import Any

from trainer.batching import Feed
from trainer.errors import BadInput, TrainerError
from trainer.objective import evaluating
from trainer.run import Run

MAX_SKIPPED = 20  # fp16 steps in a row; by then the loss scale is as low as it usefully goes


def rehearse(run: Run) -> None:
    """Takes the loss of a row of each split, so that a fault in either shows now and not at the run's end."""
    if run.eval_feed:
        _loss_of_smallest_row(run, run.eval_feed, copies=1)
    # A mean would weight rows by their micro-batch's size, and the plan would change the result.
    once, twice = (_loss_of_smallest_row(run, run.train_feed, copies) for copies in (1, 2))
    if any(run.group.gather(twice != 0 and math.isclose(once, twice, rel_tol=0.02))):
        raise BadInput(
            f"Task.loss is a mean, where a sum is due: it is {once:.4g} for one row and {twice:.4g} for that "
            'row twice. Sum it over the batch, as with reduction="sum"; the loop divides by the whole step\'s count.'
        )


def require_finite(run: Run, metrics: dict[str, Any], skipped_in_a_row: int) -> None:
    fp16 = run.plan.precision == "fp16"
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


def _loss_of_smallest_row(run: Run, feed: Feed, copies: int) -> float:
    row = feed.dataset[int(feed.sizes.argmin())]
    with evaluating(run.engine.model), run.memory.phase("evaluation"):
        return float(run.engine.module(run.task.collate([row] * copies))["loss"])
