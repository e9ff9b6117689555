"""The command `data`: a recipe's first rows, or those of one step, as the model will see them."""

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from trainer import recipe
from trainer.core import terminal
from trainer.core.config import Train
from trainer.core.errors import BadInput
from trainer.tasks.built_in import BUILT_IN, require_task

if TYPE_CHECKING:  # so that a mistake in the recipe is reported before torch's slow import
    from trainer.core.data import Split

SHOWN_ROWS = 20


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
        text = getattr(task, "text", None)  # causal_lm and its subclasses
        if step:
            found = _show_step(splits.training, config.train, step, count)
        elif text and hasattr(text, "show"):
            found = {"rows": text.show(splits, SHOWN_ROWS if count is None else count, as_json)}
        else:
            rows = splits.training.known_rows
            indices = range(min(SHOWN_ROWS if count is None else count, len(rows)))
            found = {"rows": [_show_row(splits.training, rows, index) for index in indices]}
    if as_json:
        print(json.dumps(found))
    return 0


def _show_step(split: "Split", train: Train, step: int, count: int | None) -> dict[str, Any]:
    steps = split.count_steps(train)
    draw = next(split.training_draws(train, step - 1), None) if step <= steps else None
    if draw is None:
        raise BadInput(f"--step is {step:,}, but the run ends before it, at step {steps:,} or with its data.")
    terminal.say(f"Step {step:,}, in epoch {draw.epoch + 1}, has {terminal.counted(len(draw.indices), 'rows')}.")
    indices, shown = draw.indices.tolist(), []
    source = split.rows if draw.rows is None else dict(zip(indices, draw.rows, strict=True))
    for index, row_seed in list(zip(indices, draw.seeds.tolist(), strict=True))[:count]:
        split.seed_row(draw.epoch, row_seed)
        shown.append(_show_row(split, source, index))
    return {"step": step, "indices": indices, "rows": shown}


def _show_row(split: "Split", source: Any, index: int) -> Any:
    """Prints a row, and returns it for --json."""
    from trainer.core.data import at_row

    heading = f"Row {index} (counted from 0)"
    decode = getattr(getattr(split.task, "text", None), "decode", None)
    with at_row(split.rows, index):
        if decode and isinstance(row := source[index], Mapping) and {"input_ids", "labels"} <= row.keys():
            from trainer.tasks.causal_lm import preview

            terminal.say(terminal.plain(f"\n{heading}, supervised between « and »", "bold"))
            terminal.say(preview.marked(row, decode))
            return preview.as_lists(row)
        description = split.task.describe_row(source, index)
    terminal.say(f"{heading}: {description}")
    return description
