"""The plan follows the recipe's optimizer: its bytes, its layouts and its checkpoints."""

import pytest
import torch
from torch import nn

import trainer
from tests.support.processes import QUIET
from tests.support.tasks import Normed

GIB = 2**30
SGD = {"optimizer": "torch.optim:SGD", "optimizer_args": {"momentum": 0.9}}
MUON = {"optimizer": "torch.optim:Muon"}


class Wide(Normed):
    """A quarter of its weights are in no matrix."""

    def __init__(self, width=2**13):
        self.width = width

    def build_model(self):
        model = nn.Sequential(nn.Flatten(), nn.Linear(32, self.width, bias=False))
        model.extend(nn.Linear(self.width, self.width, bias=False) for _ in range(12))
        model.flat = nn.Parameter(torch.zeros(4 * self.width**2))
        return model

    def loss(self, model, batch):
        return model(batch[0]).square().sum() + model.flat.sum()


def plan(train, *overrides, count=1):
    hardware = {"card": "lovelace_46gb", "count": count, "host_gib": 256}
    return trainer.plan({"train": train, "hardware": hardware}, Wide(), overrides)


@pytest.mark.parametrize(
    ("train", "state"),
    [({}, 8), (SGD, 4), ({"optimizer": "torch.optim:SGD"}, 0), (MUON, 0.75 * 4 + 0.25 * 8)],
)
@pytest.mark.parametrize("half", [False, True])
def test_the_state_is_the_optimizers_own(train, state, half):
    found = plan(train, "plan.engine=accelerate", "plan.precision=fp16", f"plan.half_weights={half}")
    gib = found.trainable / GIB
    assert found.device.parts.get("optimizer", 0) == pytest.approx((state + 4 * half) * gib, rel=0.001)
    assert found.disk.peak_gib == pytest.approx(3 * (4 + state) * gib, rel=0.001)


@pytest.mark.needs("engines/deepspeed")
def test_only_an_elementwise_optimizer_is_sharded():
    sharded, whole = (plan(train, "hardware.device_gib=12", count=8) for train in (SGD, MUON))
    assert sharded.fits and sharded.zero_stage and (whole.fits, whole.zero_stage) == (False, 0)
    assert "ZeRO is left out" in " ".join(whole.reasons)
    with pytest.raises(trainer.BadInput, match="Muon would become another optimizer"):
        plan(MUON, "plan.zero_stage=1")


@pytest.mark.needs("engines/deepspeed")
def test_an_unknown_optimizer_is_sharded_only_on_request():
    unknown = {"optimizer": "tests.engines.test_optimizers:Momentum", "optimizer_args": {"momentum": 0.9}}
    auto, asked = (plan(unknown, "hardware.device_gib=12", *more, count=8) for more in ([], ["plan.engine=deepspeed"]))
    assert (auto.zero_stage, asked.fits) == (0, True) and "only if you set plan.zero_stage" in " ".join(auto.reasons)


def test_only_adamw_is_paged():
    tight = ["hardware.device_gib=12", "plan.engine=accelerate"]
    paged, unpaged = plan({}, *tight), plan({"optimizer_args": {"amsgrad": True}}, *tight)
    assert paged.fits and paged.paged_share and not (unpaged.fits or unpaged.paged_share)
    for stage in (0, 2):
        with pytest.raises(trainer.BadInput, match=r"only adamw and adamw_8bit can be paged"):
            plan(SGD, "plan.paged_share=0.5", f"plan.zero_stage={stage}")


def test_a_bad_argument_is_named_by_the_plan():
    with pytest.raises(trainer.BadInput, match="momentun"):
        plan(SGD | {"optimizer_args": {"momentun": 0.9}})


def test_8_bit_adamw_is_suggested_where_it_fits():
    found = plan({}, "hardware.device_gib=17", "plan.offload=none", "plan.precision=fp32")
    assert not found.fits and ["train.optimizer=adamw_8bit"] in found.suggestions


@pytest.mark.parametrize(
    ("train", "checkpoints"),
    [
        ({"save_every": 10}, 3),
        ({"save_every": 50, "max_steps": 100}, 2),
        ({"save_every": 10, "eval_every": 5, "export": "best"}, 4),
        ({"save_every": 0, "eval_every": 5, "export": "best", "max_steps": 100}, 2),
    ],
)
def test_the_disk_holds_the_best_checkpoint_too(train, checkpoints):
    found = plan(train, "plan.engine=accelerate")
    assert found.disk.parts["checkpoints"] == pytest.approx(checkpoints * 12 * found.trainable / GIB, rel=0.001)


def test_a_checkpoint_is_as_large_as_planned(tmp_path):
    train = SGD | {"max_steps": 1, "batch_size": 4}
    trainer.fit({"train": train, "output": tmp_path / "run"}, Wide(512), QUIET)
    written = sum(path.stat().st_size for path in (tmp_path / "run/checkpoints").rglob("*.safetensors"))
    planned = trainer.plan({"train": train}, Wide(512), QUIET).disk.parts["checkpoints"]
    assert planned == pytest.approx(written / GIB, rel=0.01)
