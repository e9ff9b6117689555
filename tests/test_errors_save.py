"""The last whole step is saved before an error ends a run, so that the mended run equals an unbroken one."""

import gc
import itertools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from tests.support import reference
from tests.support.processes import QUIET, Job, torchrun

# By fault, the step that is saved. Each fault is the last rank's alone, or the first's where only that runs the code.
SAVED = {"row": 2, "stream": 16, "evaluation": 2, "score": 2, "after_step": 3, "on_step": 3}


def strike(place, due=True):
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if os.environ.get("FAULT") == place and due and (is_last or place in ("score", "on_step")):
        raise ZeroDivisionError(place)


class Fragile(trainer.Task):
    """Its BatchNorm has seen a part of step 3 when that step's last row fails."""

    def __init__(self, streamed):
        self.streamed = streamed

    def build_model(self):
        model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))
        model.register_buffer("table", torch.zeros(2**18 + 1))  # over 1 MiB, and it never changes
        return model

    def dataset(self, split):
        rows = (
            strike("stream", number == 130) or torch.tensor([number % 7, number / 100]) for number in itertools.count()
        )
        if split == "eval":
            return list(torch.randn(4, 2))
        return rows if self.streamed else list(itertools.islice(rows, 64))

    def augment(self, row, rng):
        strike("row", round(row[1].item() * 100) == 23)
        return row

    def loss(self, model, batch):
        outputs = model(batch)[:, 0]
        if type(outputs) is torch.Tensor:
            strike("evaluation", not model.training and model[1].num_batches_tracked > 0)
            strike("loss", model[1].num_batches_tracked == 10)
        trained = (model[1].num_batches_tracked > 0).expand(len(batch))
        return {"loss": (outputs - batch[:, 0]).square().sum(), "outputs": trained}

    def score(self, outputs):
        strike("score", outputs.any())
        return {}

    def after_step(self, model, metrics):
        strike("after_step", metrics["step"] == 3)


def fit(output, streamed=False, stage=0):
    train = {"batch_size": 8, "lr": 0.01, "shuffle": False, "max_steps": 18 if streamed else 4, "eval_every": 2}
    recipe = {"train": train, "plan": {"micro_batch": 2, "zero_stage": stage}, "output": output}
    gc.freeze()  # or each run would end by searching all the imported libraries for garbage
    trainer.fit(recipe, Fragile(streamed), QUIET, lambda metrics: strike("on_step", metrics["step"] == 3))


def break_and_mend(folder, faults, stage):
    """By fault: the error, and the checkpoints after it."""
    found = {}
    for fault in faults:
        os.environ["FAULT"] = fault
        try:
            fit(folder / fault, fault == "stream", stage)
        except (ZeroDivisionError, trainer.TrainerError) as error:
            found[fault] = [str(error), [path.name for path in (folder / fault).glob("checkpoints/*")]]
        finally:
            del os.environ["FAULT"]
    for streamed in (False, True):
        fit(folder / f"unbroken-{streamed}", streamed, stage)
    for fault in faults:
        fit(folder / fault, fault == "stream", stage)
    return found


def assert_nothing_is_lost(folder, found, saved):
    assert {fault: kept for fault, (_, kept) in found.items()} == {k: [f"step-{step}"] for k, step in saved.items()}
    for fault, (message, _) in found.items():
        assert fault in message
        runs = folder / fault, folder / f"unbroken-{fault == 'stream'}"
        for key in ("step", "train/loss", "eval/loss"):
            mended, unbroken = ([line.get(key) for line in reference.metrics(run)] for run in runs)
            assert mended == unbroken, (fault, key)
        torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in runs))


def test_on_one_rank(tmp_path):
    saved = SAVED | {"loss": 2}
    assert_nothing_is_lost(tmp_path, break_and_mend(tmp_path, saved, 0), saved)


@pytest.mark.parametrize("changed", [None, "table", "2.bias"])
def test_a_step_is_not_saved_once_a_large_buffer_or_a_frozen_weight_has_changed(tmp_path, capsys, changed):
    class Large(Fragile):
        def build_model(self):
            model = super().build_model()
            model[2].bias.requires_grad_(False)
            return model

        def after_step(self, model, metrics):
            if changed:
                model.state_dict(keep_vars=True)[changed].data[0] += 1e-3
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer.fit({"train": {"batch_size": 8}, "output": tmp_path}, Large(streamed=False), QUIET)
    assert (tmp_path / "checkpoints/step-1").exists() == (not changed)
    assert (f"{changed} has changed" in capsys.readouterr().err) == bool(changed)


@pytest.mark.needs("engines/deepspeed")
def test_on_two_ranks(tmp_path):
    Job([*torchrun("--nproc-per-node=2"), __file__, tmp_path]).succeed()
    for stage, saved in ((0, SAVED), (2, {"row": 2, "stream": 16})):
        for rank in range(2):
            found = json.loads((tmp_path / f"{stage}-{rank}.json").read_text())
            assert_nothing_is_lost(tmp_path / str(stage), found, saved)


if __name__ == "__main__":
    from trainer.monitor.logger import MetricsLogger

    MetricsLogger._plot = lambda self: None
    for stage, faults in ((0, SAVED), (2, ["row", "stream"])):
        found = break_and_mend(Path(sys.argv[1], str(stage)), faults, stage)
        Path(sys.argv[1], f"{stage}-{os.environ['RANK']}.json").write_text(json.dumps(found))
