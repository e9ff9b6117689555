"""The command `data`: a recipe's first rows, or those of one step, as the model will see them."""

import json
import sys
from contextlib import redirect_stdout
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer import recipe
from trainer.core import terminal
from trainer.core.config import Train
from trainer.core.errors import BadInput
from trainer.tasks.built_in import BUILT_IN, require_task

if TYPE_CHECKING:  # so that a mistake in the recipe is reported before torch's slow import
    from trainer.core.data import Split
    from trainer.tasks.loading import Splits

SHOWN_ROWS = 20
STREAMED_ROWS = 1000  # a stream's length histogram is made from this many of its first rows
BAR_WIDTH = 40


def show(name: str, overrides: list[str], count: int | None, as_json: bool, step: int | None = None) -> int:
    config = recipe.load(name, overrides)
    if built_in := BUILT_IN.get(require_task(config)):
        built_in.data.parse(config.data).check_sources()
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        from trainer.core.torch_utils import seed_everything
        from trainer.tasks.loading import Splits, load_task

        seed_everything(config.train.seed)
        task = load_task(config)
        for warning in task.plan_warnings():
            terminal.warn(warning)
        splits = Splits(task, config.train.seed)
        text: Any = getattr(task, "text", None)  # the TextData of causal_lm and its subclasses
        if hasattr(text, "shows_first_row"):
            text.shows_first_row = False
        if not (hasattr(text, "has_tokens") and text.has_tokens(splits.training.known_rows)):
            text = None
        if step:
            found = _show_step(splits.training, text, config.train, step, count)
        else:
            found = _show_start(splits, text, SHOWN_ROWS if count is None else count)
    if as_json:
        print(json.dumps(found))
    return 0


def _show_start(splits: "Splits", text: Any, count: int) -> dict[str, Any]:
    def start_of(split: "Split") -> Any:
        wanted = max(count, STREAMED_ROWS) if text else count
        return list(islice(split.rows, wanted)) if split.is_streamed else split.rows

    rows = start_of(splits.training)
    shown = [_show_row(splits.training, text, rows, index) for index in range(min(count, len(rows)))]
    if text:
        _show_lengths(splits.training, text, rows)
        if splits.evaluation:
            _show_lengths(splits.evaluation, text, start_of(splits.evaluation))
        text.say_totals()
    return {"rows": shown}


def _show_step(split: "Split", text: Any, train: Train, step: int, count: int | None) -> dict[str, Any]:
    steps = split.count_steps(train)
    draw = next(split.training_draws(train, step - 1), None) if step <= steps else None
    if draw is None:
        raise BadInput(f"--step is {step:,}, but the run ends before it, at step {steps:,} or with its data.")
    terminal.say(f"Step {step:,}, in epoch {draw.epoch + 1}, has {terminal.counted(len(draw.indices), 'rows')}.")
    indices = draw.indices.tolist()
    rows = split.rows if draw.rows is None else dict(zip(indices, draw.rows, strict=True))
    shown = []
    for index, row_seed in islice(zip(indices, draw.seeds.tolist(), strict=True), count):
        split.seed_row(draw.epoch, row_seed)
        shown.append(_show_row(split, text, rows, index))
    return {"step": step, "indices": indices, "rows": shown}


def _show_row(split: "Split", text: Any, rows: Any, index: int) -> Any:
    """Prints a row, and returns it for --json."""
    from trainer.core.data import at_row

    heading = f"Row {index} (counted from 0)"
    with at_row(split.rows, index):
        if text is None:
            description = split.task.describe_row(rows, index)
            terminal.say(f"{heading}: {description}")
            return description
        row = rows[index]
    tokens = terminal.counted(len(row["input_ids"]), "tokens")
    terminal.say(terminal.plain(f"\n{heading}: {tokens}, supervised between « and »", "bold"))
    terminal.say(text.marked(row))
    return {name: np.asarray(row[name]).tolist() for name in ("input_ids", "labels")}


def _show_lengths(split: "Split", text: Any, rows: Any) -> None:
    """Prints the split's token counts, and a histogram of its row lengths in power-of-two bins."""
    lengths, targets = text.row_sizes(rows), text.loss_terms(rows)
    heading = (
        f"\n{'The start of ' if split.is_streamed else ''}data.{split.name}: {terminal.counted(len(rows), 'rows')} of "
        f"{lengths.sum():,} tokens, {targets.sum() / lengths.sum():.0%} supervised. "
        f"The median row has {np.median(lengths):,.0f}, and the longest {lengths.max():,}."
    )
    terminal.say(terminal.plain(heading, "bold"))
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    for power in range(powers.min(), len(counts)):
        bar = "#" * int(np.ceil(BAR_WIDTH * counts[power] / counts.max()))
        terminal.say(f"{2**power // 2 + 1:>9,} to {2**power:<9,}{counts[power]:>11,} {bar}".rstrip())
