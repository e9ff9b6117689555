"""Both engines on two GPUs, and a GPU that runs out of memory."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.simulated_gpu import jobs, plain
from tests.support import models, reference
from tests.support.tasks import Nested

OFFLOADED = {"checkpointing": True, "offload_activations": True}
PAGED = {"half_weights": True, "paged_share": 0.6}
# Each card has both engines. They share the layouts between them, since a run takes several seconds.
LAYOUTS = {
    ("v100", "DDP, paged, activations offloaded"): {"zero_stage": 0} | PAGED | OFFLOADED,
    ("v100", "ZeRO-1"): {"zero_stage": 1},
    ("v100", "ZeRO-2, optimizer offloaded"): {"zero_stage": 2, "offload": "optimizer"},
    ("v100", "ZeRO-3, checkpointing"): {"zero_stage": 3, "offload": "none", "checkpointing": True},
    ("4090d", "ZeRO-2, paged, activations offloaded"): {"zero_stage": 2} | PAGED | OFFLOADED,
    ("4090d", "ZeRO-3, all offloaded"): {"zero_stage": 3, "offload": "all"},
    ("4090d", "DDP, resumed from ZeRO-3"): {"zero_stage": 0, "half_weights": False},
}
DEEPSPEEDS_OWN = ("> zero/", "> accelerator/")  # it waits as it ends a backward pass, and for each offloaded gradient


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights are the same in 16 bits, so an export's rounding hides less of their change."""
    folder = tmp_path_factory.mktemp("base")
    models.language_model("llama").bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(base):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    return plain.train(model, models.token_rows(), models.token_rows(), reference.language_loss)


@pytest.fixture(scope="module")
def on_two_gpus(base, token_file, tmp_path_factory):
    """The folder of a card's runs, and their reports."""

    @cache
    def on_two_gpus(card):
        folder, work = tmp_path_factory.mktemp(card), {}
        data = {"train": token_file, "eval": token_file, "max_length": 64}
        common = {"task": "causal_lm", "model": {"name": base}, "data": data, "train": reference.TRAIN}
        fixed = {"checkpointing": False, "micro_batch": 64}
        for name in [name for of_card, name in LAYOUTS if of_card == card]:
            run = common | {"output": folder / name}
            if "resumed" in name:
                work["interrupted"] = jobs.Interrupted(run | {"plan": fixed | {"zero_stage": 3}}, stop_at=3)
            work[name] = run | {"plan": fixed | LAYOUTS[card, name]}
        return folder, dict(zip(work, jobs.fit_many(work.values(), card, count=2), strict=True))

    return on_two_gpus


@pytest.mark.needs("engines/deepspeed", "tasks/causal_lm")
@pytest.mark.parametrize(("card", "name"), LAYOUTS)
def test_two_gpus_follow_a_plain_loop(card, name, on_two_gpus, expected):
    folder, reports = on_two_gpus(card)
    report = reports[name]
    waits = {place: n for place, n in report.waits_in_passes.items() if not any(map(place.count, DEEPSPEEDS_OWN))}
    replace(report, waits_in_passes=waits).assert_clean()
    assert report.steps == ([4, 5, 6] if "resumed" in name else [1, 2, 3, 4, 5, 6])
    assert any(launch.startswith("nccl") for launch in report.launches)
    wanted = LAYOUTS[card, name] | {"count": 2, "precision": plain.CARDS[card][0]}
    assert wanted.items() <= plain.plan_of(folder / name).items()
    weights = AutoModelForCausalLM.from_pretrained(folder / name / "model").state_dict()
    plain.assert_follows(expected, folder / name, weights)


# From its third step on, a row takes 50 MiB that the planner's trace does not see. That step has one row, and fits.
SWELLING = """
from pathlib import Path
import torch
from tests.support.tasks import Nested

class Swelling(Nested):
    def loss(self, model, batch):
        if type(batch["label"]) is torch.Tensor and Path(__file__).with_name("run").joinpath("checkpoints").exists():
            torch.empty(len(batch["label"]), 50 * 2**20, dtype=torch.uint8, device="cuda")
        return super().loss(model, batch)
"""


@pytest.mark.parametrize("card", plain.CARDS)
def test_a_gpu_that_runs_out_of_memory_goes_on_with_a_leaner_plan(card, tmp_path):
    (tmp_path / "swelling.py").write_text(SWELLING)
    recipe = {
        "task": "swelling.py:Swelling",
        "train": reference.TRAIN | {"save_every": 2},
        "plan": {"precision": "fp32"},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    limit = (
        "hardware.device_gib=0.98"  # beside a runtime of 0.7 or 0.8 GiB, room for three to five of a step's six rows
    )
    job = jobs.launch(tmp_path / "recipe.yaml", limit, "wandb.mode=disabled", f"output={tmp_path / 'run'}", card=card)
    assert "leaner plan" in job.succeed().stderr and "Resuming after step 3" in job.stdout, job.output
    assert plain.plan_of(tmp_path / "run")["micro_batch"] < 6
    weights = load_file(tmp_path / "run/model/model.safetensors")
    reference.assert_follows(reference.train_task(Nested()), tmp_path / "run", weights)
