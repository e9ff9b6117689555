"""Counts the evaluation rows that are training rows too, since they make a model look better than it is."""

from collections.abc import Hashable

import numpy as np
from torch.utils.data import Subset, TensorDataset

from trainer.tasks.splits import Split, read_row
from trainer.tasks.stream import BLOCK
from trainer.utils import content, terminal

ROWS_IN_MEMORY, LAZY_ROWS = 100_000, 16  # of each split, that are read to be compared
SAMPLED_ROWS = 2**22  # that are drawn from a sampler, which may be endless


def warn_of_shared_rows(train: Split, evaluation: Split) -> None:
    (train_keys, all_train), (eval_keys, all_eval) = _keys(train), _keys(evaluation)
    known = set(train_keys)
    shared, is_exact = sum(key in known for key in eval_keys), all_train and all_eval
    (train_source, train_indices), (eval_source, eval_indices) = _origin(train), _origin(evaluation)
    if not is_exact and train_source is eval_source:
        shared = max(shared, int(np.isin(eval_indices, train_indices).sum()))
    if shared:
        total = f"the {evaluation.epoch_rows:,}" if evaluation.epoch_rows else "the"
        terminal.warn(
            f"{'' if is_exact else 'At least '}{shared:,} of {total} eval rows {'is' if shared == 1 else 'are'} also "
            "among the training rows, so the evaluation looks better than it would on new data."
        )


def _keys(split: Split) -> tuple[list[Hashable], bool]:
    """Keys that are equal for equal rows, and whether every row has one."""
    indices, rows = _indices(split), split.known_rows
    is_whole = not split.is_streamed or len(rows) < BLOCK
    if (keys := split.task.row_keys(rows)) is not None:
        return [keys[index] for index in indices], is_whole
    source, _ = _origin(split)
    limit = ROWS_IN_MEMORY if content.is_in_memory(source) or type(source) is TensorDataset else LAZY_ROWS
    digests: list[Hashable] = []
    for index in np.sort(indices)[:limit].tolist():
        split.seed_row(0, index)
        digests.append(content.digest(read_row(rows, index)))
    return digests, is_whole and len(indices) <= limit


def _indices(split: Split) -> np.ndarray:
    """Of the rows that the split uses. Both splits may be samplers over one dataset."""
    if split.sampler is None:
        return np.arange(len(split.known_rows))
    return next(split.draws(0, SAMPLED_ROWS, shuffle=False)).indices


def _origin(split: Split) -> tuple[object, np.ndarray]:
    """The dataset under any Subsets, and the split's rows in it."""
    source, indices = split.known_rows, _indices(split)
    while type(source) is Subset:
        source, indices = source.dataset, np.asarray(source.indices)[indices]
    return source, indices
