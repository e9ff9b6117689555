"""The four cases of docs/troubleshooting.md, and the rules of the choice."""

import itertools
import json
import re
from functools import cache

import pytest
import torch
from torch import nn

import trainer
from tests.support import models
from tests.support.deleted import skip_without
from tests.support.processes import ROOT
from tests.support.tasks import Nested, Normed
from trainer.planner.plan import refusal

GIB = 2**30
DATA = ROOT / "tests/data"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    shapes = {"pythia_2p8b": models.PYTHIA_2P8B, "qwen_1p5b": models.QWEN_1P8B, "llama_8b": models.LLAMA_8B}

    @cache
    def plan(recipe, card, count, host_gib, *more):
        name = [f"model.name={models.write_shape(folder / recipe, shapes[recipe])}"] if recipe in shapes else []
        machine = [f"hardware.card={card}", f"hardware.count={count}", f"hardware.host_gib={host_gib}"]
        return trainer.plan(recipe.replace("llama_8b", "pythia_2p8b"), overrides=[*name, *machine, *more])

    return plan


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("pythia_2p8b", "v100_16gb", 1, 55.9), ("fp16", "accelerate", "none")),
        (("pythia_2p8b", "lovelace_46gb", 1, 16), ("bf16", "accelerate", "none")),
        (("pythia_2p8b", "rtx4090d", 1, 32), ("bf16", "accelerate", "none")),
        (("pythia_2p8b", "rtx4090d", 2, 32), ("bf16", "deepspeed", "none")),
        (("pythia_2p8b", "lovelace_46gb", 5, 256), ("bf16", "deepspeed", "none")),
        (("qwen_1p5b", "rtx4090d", 1, 16), ("bf16", "accelerate", "none")),
        (("llama_8b", "lovelace_46gb", 1, 96), ("bf16", "accelerate", "none")),
        (("llama_8b", "lovelace_46gb", 2, 96), ("bf16", "deepspeed", "none")),
        (("cnn_transformer", "rtx4090d", 2, 64), ("bf16", "accelerate", "none")),
        (("cnn_transformer_large_input", "lovelace_46gb", 5, 256), ("bf16", "accelerate", "none")),
    ],
)
def test_each_recipe_fits_its_machine(plan, machine, expected):
    if "deepspeed" in expected:
        skip_without("engines/deepspeed")
    found = plan(*machine)
    assert found.fits and (found.precision, found.engine, found.offload) == expected
    for memory in (found.device, found.host):
        assert sum(memory.parts.values()) == pytest.approx(memory.peak_gib, abs=1e-3)
        assert memory.peak_gib < 0.95 * memory.limit_gib
    assert found == trainer.Plan.from_dict(json.loads(json.dumps(found.to_dict())))
    shortages = re.findall(
        r"would need (?:at least )?([\d.]+) GiB of [\w ]+, above the ([\d.]+)", " ".join(found.reasons)
    )
    assert all(float(needs) >= float(allowed) for needs, allowed in shortages)
    assert shortages or not found.paged_share  # paging is never chosen for its speed


@pytest.mark.parametrize(("machine", "width"), [(("v100_16gb", 1, 55.9), 12), (("rtx4090d", 1, 32), 10)])
def test_the_state_that_does_not_fit_on_the_gpu_is_paged_and_no_more(plan, machine, width):
    found = plan("pythia_2p8b", *machine)
    gib, device, host = found.parameters / GIB, found.device.parts, found.host.parts
    assert found.half_weights and (device["weights"], device["gradients"]) == pytest.approx([2 * gib] * 2, abs=0.01)
    assert device["optimizer"] + host["pinned"] == pytest.approx(width * gib, rel=0.01)
    assert host["pinned"] == pytest.approx(found.paged_share * width * gib, rel=0.01) and found.host.peak_gib <= 36
    assert 0 <= 0.92 * found.device.limit_gib - found.device.peak_gib < 0.01 * width * gib


def test_the_time_is_that_of_the_arithmetic_and_the_link(plan):
    """By hand: 6 FLOP a parameter and token at 147 TFLOP/s, and 10 bytes a parameter at 17.5 GB/s each way."""
    same = (
        "pythia_2p8b",
        "rtx4090d",
        1,
        64,
        "plan.checkpointing=false",
        "plan.micro_batch=1024",
        "train.max_steps=100",
    )
    full, short = plan(*same, "plan.paged_share=1"), plan(*same, "plan.paged_share=1", "train.batch_size=1")
    assert 0.35 < 6 * full.parameters * full.tokens_per_second / 147e12 < 0.7
    assert full.peak_tokens_per_second == pytest.approx(147e12 / 6 / full.parameters, rel=0.05)
    assert (full.steps, full.seconds) == (100, pytest.approx(100 * 32 * 1024 / full.tokens_per_second))
    assert 1 < short.step_seconds / (10 * short.parameters / 17.5e9) < 1.3
    assert re.search(r"Paging over PCIe adds [67]\d% of a step.*train.batch_size", " ".join(short.reasons))
    unread = plan("pythia_2p8b", "rtx4090d", 1, 32)
    assert (unread.steps, unread.seconds) == (None, None)


def test_offload_keeps_its_meaning_and_is_predicted_to_be_slower(plan):
    paged, offloaded = (plan("qwen_1p5b", "rtx4090d", 1, 64, *more) for more in ([], ["plan.offload=optimizer"]))
    assert (offloaded.engine, offloaded.paged_share, offloaded.half_weights) == ("deepspeed", 0, True)
    assert offloaded.step_seconds > 1.2 * paged.step_seconds and "AdamW on the CPU" in " ".join(offloaded.reasons)
    assert not plan("qwen_1p5b", "rtx4090d", 1, 64, "plan.offload=none").fits


@pytest.mark.needs("engines/deepspeed")
def test_a_users_task_gets_zero_3_only_when_nothing_else_fits():
    class Wide(Normed):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 2**13), *(nn.Linear(2**13, 2**13) for _ in range(60)))

    roomy, tight = (
        trainer.plan({"hardware": {"card": card, "count": 8, "host_gib": 512}, "plan": {"offload": "none"}}, Wide())
        for card in ("lovelace_46gb", "v100_16gb")
    )
    assert roomy.fits and roomy.zero_stage < 3 and tight.fits and tight.zero_stage == 3


@pytest.mark.parametrize("machine", [("cpu", 1, 64, "plan.paged_share=0.5"), ("lovelace_46gb", 1, 64)])
def test_one_gpu_stays_on_accelerate_even_when_the_update_is_much_of_a_step(plan, machine):
    assert plan("qwen_1p5b", *machine, "plan.precision=bf16", "train.batch_size=1").engine == "accelerate"


def test_auto_compiles_only_where_a_cards_file_says_that_it_pays(plan, tmp_path, monkeypatch):
    card = tmp_path / "card.yaml"
    card.write_text("{capability: 8.9, memory_gib: 24, compile_speedup: 1.2}")
    assert not plan("cnn_transformer", "rtx4090d", 2, 64).compile
    monkeypatch.setenv("CXX", "sh")
    assert trainer.plan({"hardware": {"card": card}}, Nested()).compile
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not trainer.plan({"hardware": {"card": card}}, Nested()).compile


def test_a_users_json_is_planned_as_it_stands(plan):
    found = plan("pythia_2p8b", "v100_32gb", 1, 55.9, f"deepspeed={DATA / 'host_ram.json'}")
    assert (found.fits, found.parameters, found.zero_stage, found.offload) == (False, 2_775_208_960, 3, "all")
    assert found.deepspeed["zero_optimization"]["sub_group_size"] == 10**9
    parts = found.host.parts
    assert parts["optimizer"] + parts["pinned"] == pytest.approx(20 * found.parameters / GIB, rel=0.01)
    assert ["deepspeed={}"] in found.suggestions


@pytest.mark.parametrize("exact", [False, True])
def test_pinned_blocks_are_rounded_up_only_where_torch_must(exact, monkeypatch):
    class Large(Normed):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 3 * 2**23, bias=False))

    monkeypatch.setattr("trainer.runtime.allocator.CAN_PIN_EXACTLY", exact)
    plan = {"zero_stage": 2, "offload": "optimizer", "pin_memory": True, "micro_batch": 1}
    parts = trainer.plan({"hardware": {"card": "lovelace_46gb", "host_gib": 64}, "plan": plan}, Large()).host.parts
    # Each block is three quarters of a power of two.
    assert parts.get("pinned_rounding", 0) == pytest.approx(0 if exact else parts["pinned"] / 3, rel=0.001)


def test_too_little_ram_is_named_and_every_suggestion_fits(plan):
    found = plan("pythia_2p8b", "v100_16gb", 1, 24)
    assert not found.fits and "host RAM is short" in refusal(found) and "GPU" not in refusal(found)
    assert ["model.lora_rank=16"] in found.suggestions
    assert all(plan("pythia_2p8b", "v100_16gb", 1, 24, *overrides).fits for overrides in found.suggestions)


def test_without_offload_batches_are_pinned_and_zero_3_passes_its_shards_through_the_host(plan):
    found = plan("qwen_1p5b", "lovelace_46gb", 2, 64, "plan.zero_stage=3")
    assert (found.offload, found.pin_memory, found.host.phase) == ("none", True, "loading")
    assert found.host.parts["buffers"] == pytest.approx(2 * found.parameters / GIB, rel=0.01)


def test_pinned_memory_is_itemised_and_off_means_off(plan):
    assert plan("qwen_1p5b", "rtx4090d", 1, 64, "plan.offload=optimizer").host.parts["pinned"] > 8 * 1.777e9 / GIB
    unpinned = plan("qwen_1p5b", "rtx4090d", 1, 64, "plan.pin_memory=false")
    assert unpinned.fits and not {"pinned", "pinned_rounding"} & unpinned.host.parts.keys()


@pytest.mark.needs("engines/deepspeed")
def test_activations_are_named_as_the_cause(plan):
    # Half of 14 bytes for each of 93M parameters.
    assert "ZeRO could save at most 0.6 GiB" in " ".join(plan("cnn_transformer", "rtx4090d", 2, 64).reasons)
    large = ("cnn_transformer_large_input", "lovelace_46gb", 5, 256)
    assert "Activations dominate" in " ".join(plan(*large).reasons)
    plain = plan(*large, "plan.engine=accelerate", "plan.micro_batch=8", "plan.checkpointing=false")
    assert not plain.fits and plain.device.parts["activations"] > plain.device.limit_gib
    assert (plain.engine, plain.micro_batch, plain.checkpointing) == ("accelerate", 8, False)


def test_the_disk_is_counted(plan):
    found = plan("qwen_1p5b", "lovelace_46gb", 1, 64, "hardware.disk_gib=50")
    assert found.disk.peak_gib == pytest.approx(3 * 12 * found.parameters / GIB, rel=0.01)
    assert not found.fits and found.suggestions[:2] == [["train.keep=1"], ["train.save_every=0"]]
    assert not any("data.max_length" in override for overrides in found.suggestions for override in overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plan.precision=bf16"], "capability 7.0"),
        (["plan.offload=optimizer", "plan.paged_share=0.5"], "offloaded optimizer is not paged"),
        (["plan.zero_stage=2", "plan.half_weights=false"], "always has half weights"),
        (["hardware.card=cpu", "plan.half_weights=true"], "Set bf16 or fp16"),
        (["plan.paged_share=50"], "less than or equal to 1"),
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
            raise RuntimeError("it needs a GPU")

    assert "measured on real rows" in " ".join(trainer.plan({}, Branching()).reasons)
    assert "unknown" in trainer.plan({}, Broken()).warnings[0]


class Streamed(Normed):
    """Its rows grow longer for as long as it is read."""

    def dataset(self, split):
        return (torch.ones(1 + row, 8) for row in itertools.count()) if split == "train" else None

    def build_model(self):
        return nn.Linear(8, 1)

    def collate(self, rows):
        return torch.cat(rows)

    def loss(self, model, batch):
        return model(batch).sum()


def test_a_stream_is_planned_from_its_first_rows_and_says_so():
    found = trainer.plan({"train": {"batch_size": 100, "max_steps": 7}}, Streamed())
    assert found.fits and found.steps == 7 and found.tokens_per_second * found.step_seconds == pytest.approx(100)
    assert "the largest of those that were read" in found.warnings[0]
    with pytest.raises(trainer.BadInput, match=r"Set train.max_steps"):
        trainer.plan({}, Streamed())


def test_a_notebook_shows_the_table_with_the_users_text_escaped(capsys):
    class Cautious(Normed):
        def plan_warnings(self):
            return ["<script>"]

    found = trainer.plan({"hardware": {"card": "cpu", "host_gib": 0.1}}, Cautious())
    html = found._repr_html_()
    assert all(text in html for text in ("Does not fit", f"{found.host.peak_gib:.2f} of 0.10 GiB", "is short by"))
    assert "&lt;script&gt;" in html and "<script>" not in html and not capsys.readouterr().out
