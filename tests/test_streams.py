"""A Task whose dataset has no length."""

import itertools
import os
import random
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import IterableDataset

import trainer
from tests.support import reference
from tests.support.processes import fit_many

TRAIN = {"batch_size": 30, "lr": 0.01, "schedule": "constant", "shuffle": False, "max_steps": 9, "eval_every": 2}


class Whole(trainer.Task):
    """Its 151 rows end within step 6, with one row for two ranks."""

    def build_model(self):
        return nn.Linear(3, 1)

    def rows(self, split):
        return (torch.tensor([row % 7, row % 5, len(split)]) / 7 for row in range(151 if split == "train" else 70))

    def dataset(self, split):
        return list(self.rows(split))

    def augment(self, row, rng):
        return row + rng.random()

    def loss(self, model, batch):
        return (model(batch)[:, 0] - batch.prod(1)).square().sum()


class Streamed(Whole):
    def dataset(self, split):
        return self.rows(split)


class Drawn(Whole):
    """Endless, and from torch's own random numbers."""

    def dataset(self, split):
        class Rows(IterableDataset):
            def __iter__(self):
                return (torch.rand(3) for _ in itertools.count())

        return Rows() if split == "train" else None


class Sharded(Whole):
    def dataset(self, split):
        return itertools.islice(self.rows(split), int(os.environ["RANK"]), None, 2)


def fit(output, task, on_step=None, **train):
    quiet = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}}
    return trainer.fit(quiet | {"output": output, "train": TRAIN | train}, task, on_step=on_step)


def assert_same(first, second):
    for key in ("step", "train/rows", "train/loss", "eval/loss", "eval/initial_loss"):
        ours, theirs = ([line.get(key, 0) for line in reference.metrics(output)] for output in (first, second))
        assert ours == pytest.approx(theirs, abs=1e-5), key
    torch.testing.assert_close(*(load_file(output / "model/model.safetensors") for output in (first, second)))


def test_a_stream_equals_its_rows_read_whole_on_any_ranks_and_across_a_resume(tmp_path, capsys):
    fit(tmp_path / "whole", Whole(), max_steps=6)
    fit(tmp_path / "unbroken", Drawn())
    assert fit(tmp_path / "one", Streamed()).steps == 6
    assert fit(tmp_path / "one", Streamed()).steps == 6 and "already finished" in capsys.readouterr().out
    fit(tmp_path / "Streamed", Streamed(), max_steps=3, eval_every=3)
    fit(tmp_path / "Drawn", Drawn(), max_steps=3)
    recipes = [
        {"task": f"{__file__}:{name}", "output": tmp_path / name, "train": TRAIN, "plan": {"zero_stage": stage}}
        for name, stage in (("Streamed", 2), ("Drawn", 0))
    ]
    fit_many(tmp_path, 2, [*recipes, recipes[0] | {"output": tmp_path / "two"}])
    assert_same(tmp_path / "whole", tmp_path / "one")
    assert_same(tmp_path / "whole", tmp_path / "two")
    assert_same(tmp_path / "unbroken", tmp_path / "Drawn")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model/model.safetensors") for name in ("whole", "Streamed"))
    )


def test_ranks_that_read_different_rows_are_stopped(tmp_path):
    with pytest.raises(AssertionError, match="ranks read different rows"):
        fit_many(tmp_path, 2, [{"task": f"{__file__}:Sharded", "output": tmp_path / "run", "train": TRAIN}])


def tossed(split):
    return (row for row in range(600) if (random.random() + np.random.rand() + torch.rand(()) < 1) == (split == "eval"))


class TossedAtOnce(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        return iter(list(tossed(self.split)))


@pytest.mark.parametrize("stream", [tossed, TossedAtOnce])
def test_rows_that_a_coin_toss_holds_out_are_never_trained_on(tmp_path, stream):
    trained, evaluated = set(), set()

    class HoldsOut(Whole):
        def dataset(self, split):
            return stream(split)

        def augment(self, row, rng):
            trained.add(row)
            return row

        def loss(self, model, batch):
            return {"loss": model(batch[:, None].expand(-1, 3) / 600).square().sum(), "outputs": batch}

        def score(self, outputs):
            evaluated.update(outputs.tolist())
            return {}

    fit(tmp_path, HoldsOut(), max_steps=20, eval_every=5)
    assert sorted([*trained, *evaluated]) == list(range(600))


def test_rows_are_let_go(tmp_path):
    alive, counts = weakref.WeakSet(), []

    class Watched(Drawn):
        def dataset(self, split):
            return (rows := super().dataset(split)) and (alive.add(row) or row for row in rows)

    fit(tmp_path, Watched(), on_step=lambda _: counts.append(len(alive)), max_steps=70)
    assert max(counts) < 300


def test_what_a_stream_cannot_do_is_named(tmp_path, capsys):
    class Once(Whole):
        def __init__(self):
            self.streams = {split: self.rows(split) for split in ("train", "eval")}

        def dataset(self, split):
            return self.streams[split]

    with pytest.raises(trainer.BadInput, match=r"Set train\.max_steps"):
        fit(tmp_path, Streamed(), max_steps=None)
    with pytest.raises(trainer.BadInput, match="used up"):
        fit(tmp_path, Once(), shuffle=True)
    assert "train.shuffle is not used" in capsys.readouterr().err
