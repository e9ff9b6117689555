"""Shows rows as the model will see them."""

from collections.abc import Callable
from itertools import groupby, islice
from typing import Any

import numpy as np
from rich.text import Text

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.core.streams import Stream, peek
from trainer.tasks.causal_lm.encode import IGNORED
from trainer.tasks.causal_lm.reader import column, has_tokens
from trainer.tasks.loading import Splits

BAR_WIDTH = 40
STREAMED_ROWS = 1000  # rows of a stream that the histogram is made from
Decode = Callable[[list[int]], str]


def show_splits(splits: Splits, count: int, decode: Decode | None) -> list[dict[str, list[int]]]:
    """The first `count` training rows, printed if there is a `decode`, and the lengths of each split's."""
    if not has_tokens(peek(splits.train)[0]):
        raise BadInput("The command data shows rows of input_ids and labels, and this task makes rows of its own.")
    shown: list[Any] = []
    for key, rows in (("data.train", splits.train), ("data.eval", splits.eval)):
        is_train = rows is splits.train
        if isinstance(rows, Stream):
            key, rows = f"The start of {key}", list(islice(rows, max(count, STREAMED_ROWS)))
        if rows is None:
            continue
        if is_train:
            shown = [rows[index] for index in range(min(count, len(rows)))]
            if decode:
                show_rows(shown, decode)
        show_lengths(key, column(rows, "length"), column(rows, "terms"))
    return list(map(as_lists, shown))


def as_lists(row: Any) -> dict[str, list[int]]:
    return {name: np.asarray(row[name]).tolist() for name in ("input_ids", "labels")}


def marked(row: Any, decode: Decode, longest: int | None = None) -> Text:
    """The row's text, with its supervised parts between « and ». A part past `longest` loses its middle."""
    shown = Text()
    for supervised, run in groupby(zip(*as_lists(row).values(), strict=True), key=lambda pair: pair[1] != IGNORED):
        text = decode([token for token, _ in run])
        if longest and len(text) > longest:
            text = f"{text[: longest // 2]} … {text[-longest // 2 :]}"
        shown += terminal.plain(f"«{text}»", "green") if supervised else terminal.plain(text, "dim")
    return shown


def show_rows(rows: list[Any], decode: Decode) -> None:
    for number, row in enumerate(rows, 1):
        heading = f"\nRow {number}: {terminal.counted(len(row['input_ids']), 'tokens')}, supervised between « and »"
        terminal.say(terminal.plain(heading, "bold"))
        terminal.say(marked(row, decode))


def show_lengths(key: str, lengths: np.ndarray, terms: np.ndarray) -> None:
    """A histogram, in bins that double."""
    total = int(np.sum(lengths))
    heading = (
        f"\n{key}: {terminal.counted(len(lengths), 'rows')} of {total:,} tokens, "
        f"{np.sum(terms) / total:.0%} supervised. "
        f"The median row has {np.median(lengths):,.0f}, and the longest {np.max(lengths):,}."
    )
    terminal.say(terminal.plain(heading, "bold"))
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    for power in range(powers.min(), len(counts)):
        bar = "#" * int(np.ceil(BAR_WIDTH * counts[power] / counts.max()))
        terminal.say(f"{2**power // 2 + 1:>9,} to {2**power:<9,}{counts[power]:>11,} {bar}".rstrip())
