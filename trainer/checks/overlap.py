"""Counts the evaluation rows that are training rows too, since they make a model look better than it is."""

from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from trainer.tasks.splits import Split, read_row
from trainer.tasks.stream import BLOCK
from trainer.utils import content, terminal

ROWS_IN_MEMORY, LAZY_ROWS = 20_000, 16  # of each split, that are read to be compared
SAMPLED_ROWS = 2**22  # that are drawn from a sampler, which may be endless


def warn_of_shared_rows(train: Split, evaluation: Split) -> None:
    train_indices, eval_indices = _indices(train), _indices(evaluation)
    train_keys, all_train = _keys(train, np.unique(train_indices))
    eval_keys, all_eval = _keys(evaluation, np.sort(eval_indices))
    shared, is_exact = int(np.isin(eval_keys, train_keys).sum()), all_train and all_eval

    train_source, train_places = _under_subsets(train.known_rows, train_indices)
    eval_source, eval_places = _under_subsets(evaluation.known_rows, eval_indices)
    if train_source is eval_source:
        shared = max(shared, int(np.isin(eval_places, train_places).sum()))

    if shared:
        total = f"the {evaluation.epoch_rows:,}" if evaluation.epoch_rows else "the"
        terminal.warn(
            f"{'' if is_exact else 'At least '}{shared:,} of {total} eval rows {'is' if shared == 1 else 'are'} also "
            "among the training rows, so the evaluation looks better than it would on new data."
        )


def _indices(split: Split) -> np.ndarray:
    """Of the rows that the split uses. Both splits may be samplers over one dataset."""
    if split.sampler is None:
        return np.arange(len(split.known_rows))
    return next(split.draws(0, SAMPLED_ROWS, shuffle=False)).indices


def _keys(split: Split, indices: np.ndarray) -> tuple[np.ndarray, bool]:
    """Numbers that are equal for equal rows, and whether every row has one."""
    rows = split.known_rows
    is_whole = not split.is_streamed or len(rows) < BLOCK
    if (keys := split.task.row_keys(rows)) is not None:
        return np.fromiter((hash(keys[index]) for index in indices), np.int64), is_whole
    source, _ = _under_subsets(rows, indices)
    in_memory = content.is_in_memory(source) or type(source) is TensorDataset
    limit, hashes = ROWS_IN_MEMORY if in_memory else LAZY_ROWS, []
    for index in indices[:limit].tolist():
        if not in_memory:
            split.seed_row(0, index)
        hashes.append(hash(content.digest(read_row(rows, index))))
    return np.array(hashes), is_whole and len(indices) <= limit


def _under_subsets(rows: Any, indices: np.ndarray) -> tuple[object, np.ndarray]:
    """The dataset that holds the rows, and their places in it."""
    while isinstance(rows, Subset):
        rows, indices = rows.dataset, np.asarray(rows.indices)[indices]
    return rows, indices
