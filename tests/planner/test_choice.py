"""The four cases of docs/troubleshooting.md, and the rules of the choice."""

import json

import pytest
from torch import nn

import trainer
from tests.support import models
from tests.support.processes import ROOT
from tests.support.tasks import Nested, Normed
from trainer.planner import table

GIB = 2**30
DATA = ROOT / "tests/data"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    shapes = {"pythia_2p8b": models.PYTHIA_2P8B, "qwen_1p5b": models.QWEN_1P8B}

    def plan(recipe, card, count, host_gib, *more):
        name = [f"model.name={models.write_shape(folder / recipe, shapes[recipe])}"] if recipe in shapes else []
        machine = [f"hardware.card={card}", f"hardware.count={count}", f"hardware.host_gib={host_gib}"]
        return trainer.plan(recipe, overrides=[*name, *machine, *more])

    return plan


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("pythia_2p8b", "v100_16gb", 1, 55.9), ("fp16", "deepspeed", "optimizer")),
        (("pythia_2p8b", "v100_32gb", 1, 55.9), ("fp16", "deepspeed", "optimizer")),
        (("pythia_2p8b", "rtx4090d", 2, 128), ("bf16", "deepspeed", "optimizer")),
        (("pythia_2p8b", "lovelace_46gb", 5, 256), ("bf16", "deepspeed", "none")),
        (("qwen_1p5b", "rtx4090d", 1, 64), ("bf16", "deepspeed", "optimizer")),
        (("qwen_1p5b", "lovelace_46gb", 1, 64), ("bf16", "accelerate", "none")),
        (("cnn_transformer", "rtx4090d", 2, 64), ("bf16", "accelerate", "none")),
        (("cnn_transformer_large_input", "lovelace_46gb", 5, 256), ("bf16", "accelerate", "none")),
    ],
)
def test_each_recipe_fits_its_machine(plan, machine, expected):
    found = plan(*machine)
    assert found.fits and (found.precision, found.engine, found.offload) == expected
    for memory in (found.device, found.host):
        assert sum(memory.parts.values()) == pytest.approx(memory.peak_gib, abs=1e-3)
        assert memory.peak_gib < 0.95 * memory.limit_gib
    assert found == trainer.Plan.from_dict(json.loads(json.dumps(found.to_dict())))


def test_a_users_json_is_planned_as_it_stands(plan):
    found = plan("pythia_2p8b", "v100_32gb", 1, 55.9, f"deepspeed={DATA / 'host_ram.json'}")
    assert (found.fits, found.parameters, found.zero_stage, found.offload) == (False, 2_775_208_960, 3, "all")
    assert found.deepspeed["zero_optimization"]["sub_group_size"] == 10**9
    parts = found.host.parts
    assert parts["optimizer"] + parts["pinned"] == pytest.approx(20 * found.parameters / GIB, rel=0.01)
    assert parts["pinned_rounding"] > 4 and ["deepspeed={}"] in found.suggestions


def test_too_little_ram_is_named_and_every_suggestion_fits(plan):
    found = plan("pythia_2p8b", "v100_16gb", 1, 24)
    assert not found.fits and "host RAM is short" in table.refusal(found) and "device" not in table.refusal(found)
    assert ["model.lora_rank=16"] in found.suggestions
    assert all(plan("pythia_2p8b", "v100_16gb", 1, 24, *overrides).fits for overrides in found.suggestions)


def test_without_offload_batches_are_pinned_and_zero_3_passes_its_shards_through_the_host(plan):
    found = plan("qwen_1p5b", "lovelace_46gb", 2, 64, "plan.zero_stage=3")
    assert (found.offload, found.pin_memory, found.host.phase) == ("none", True, "loading")
    assert found.host.parts["buffers"] == pytest.approx(2 * found.parameters / GIB, rel=0.01)


def test_pinned_memory_is_itemised_and_off_means_off(plan):
    assert plan("qwen_1p5b", "rtx4090d", 1, 64).host.parts["pinned"] > 8 * 1.777e9 / GIB
    unpinned = plan("qwen_1p5b", "rtx4090d", 1, 64, "plan.pin_memory=false")
    assert unpinned.fits and not {"pinned", "pinned_rounding"} & unpinned.host.parts.keys()


def test_activations_are_named_as_the_cause(plan):
    assert "ZeRO could save at most 0.7 GiB" in " ".join(plan("cnn_transformer", "rtx4090d", 2, 64).reasons)
    large = ("cnn_transformer_large_input", "lovelace_46gb", 5, 256)
    assert "Activations dominate" in " ".join(plan(*large).reasons)
    plain = plan(*large, "plan.engine=accelerate", "plan.micro_batch=8", "plan.checkpointing=false")
    assert not plain.fits and plain.device.parts["activations"] > plain.device.limit_gib
    assert (plain.engine, plain.micro_batch, plain.checkpointing) == ("accelerate", 8, False)


def test_the_disk_is_counted(plan):
    found = plan("qwen_1p5b", "lovelace_46gb", 1, 64, "hardware.disk_gib=50")
    assert found.disk.peak_gib == pytest.approx(3 * 12 * found.parameters / GIB, rel=0.01)
    assert not found.fits and ["train.keep=1"] in found.suggestions


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plan.precision=bf16"], "capability 7.0"),
        (["hardware.card=v100"], "Did you mean v100_"),
        ([f"deepspeed={DATA / 'host_ram.json'}", "plan.zero_stage=2"], "plan.zero_stage is 2"),
        (["deepspeed.zero_optimization.stagee=2"], "zero_optimization.stagee"),
    ],
)
def test_settings_that_cannot_work_are_refused(plan, overrides, message):
    with pytest.raises(trainer.BadInput, match=message):
        plan("digits", "v100_16gb", 1, 64, *overrides)


def test_the_recipe_owns_the_batch_size(plan):
    found = plan("digits", "cpu", 1, 8, f"deepspeed={DATA / 'hang.json'}")
    assert "train_batch_size" not in found.deepspeed
    assert any("train_batch_size is ignored" in warning for warning in found.warnings)


def test_a_model_with_no_blocks_claims_no_saving():
    class Flat(Normed):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 1))

    assert "no repeated blocks" in " ".join(trainer.plan({}, Flat()).reasons)


def test_a_model_that_cannot_be_traced_is_measured_or_called_unknown():
    class Branching(Nested):
        def loss(self, model, batch):
            sums = super().loss(model, batch)
            return sums if sums["loss"].item() > 0 else None

    class Broken(Nested):
        def loss(self, model, batch):
            raise RuntimeError("it needs a card")

    assert "measured on real rows" in " ".join(trainer.plan({}, Branching()).reasons)
    assert "unknown" in trainer.plan({}, Broken()).warnings[0]
