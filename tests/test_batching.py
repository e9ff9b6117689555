from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from tests.support.tasks import Nested
from trainer.core.batching import BatchLoader, pack_rows
from trainer.core.config import Settings, Train
from trainer.core.data import Split
from trainer.core.optimizer import learning_rate
from trainer.runtime.group import WatchedGroup


@given(st.lists(st.integers(1, 100), min_size=1, max_size=60), st.integers(1, 300), st.integers(1, 5), st.booleans())
def test_every_row_is_dealt_once_within_capacity(sizes, capacity, ranks, padded):
    sizes = np.array(sizes)
    bins = pack_rows(sizes, capacity, ranks, padded)
    assert sorted(row for rows in bins for row in rows) == list(range(len(sizes)))
    assert len(bins) % ranks == 0
    for rows in (rows for rows in bins if len(rows) > 1):
        assert (sizes[rows].max() * len(rows) if padded else sizes[rows].sum()) <= capacity


def test_ranks_get_even_loads():
    sizes = np.array([9, 1, 5, 5, 4, 6])
    assert [sizes[rows].sum() for rows in pack_rows(sizes, 100, 2, padded=False)] == [15, 15]


def steps_seen(ranks, done=0, workers=0, **train):
    """Each step's (row, random draw) pairs, over all ranks."""
    task = Nested()
    task.collate, task.dataset = list, lambda split: range(9)
    task.augment = lambda row, rng: (row, rng.random() + torch.rand(()).item())
    settings, plan = Train(batch_size=4, epochs=2, **train), Settings("accelerate", micro_batch=2)
    seen = defaultdict(list)
    for rank in range(ranks):
        group, split = WatchedGroup("cpu", 60), Split(task, "train", settings.seed, workers)
        group.rank, group.size = rank, ranks
        with split.start_workers(group):
            for step in BatchLoader(split, settings, group, plan).training(done):
                seen[step.number] += [row for micro in step.micro_batches for row in micro.batch if not micro.is_filler]
    return [sorted(rows) for rows in seen.values()]


def test_an_epoch_has_every_row_once_in_an_order_of_its_own():
    steps = [[row for row, _ in step] for step in steps_seen(1)]
    assert [len(step) for step in steps] == [4, 4, 1] * 2
    assert sorted(row for step in steps[:3] for row in step) == list(range(9))
    assert steps[:3] != steps[3:]
    assert steps_seen(1, seed=1) != steps_seen(1)
    assert [row for row, _ in steps_seen(1, shuffle=False)[1]] == [4, 5, 6, 7]


def test_rows_and_their_augmentation_depend_on_neither_ranks_nor_workers_nor_a_resume():
    assert steps_seen(3, workers=2) == steps_seen(1)
    assert steps_seen(2, done=4) == steps_seen(1)[4:]


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_the_schedules_are_those_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 3, 10)
    for done in range(10):
        ours = learning_rate(Train(lr=0.1, schedule=schedule, warmup_steps=3), done, 10)
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
