"""Each test notes its figures before it judges them, so that the report explains a failure."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import trainer
from tests.benchmarks import outside
from tests.gpu.conftest import REHEARSAL
from tests.support import models, reference
from tests.support.tasks import Dropping
from trainer.config import Hardware
from trainer.hardware.cards import find_card

CARD = find_card(Hardware(card="cpu" if REHEARSAL else None))
HERE = ["hardware.count=1", "wandb.mode=disabled", "train.save_every=0", *["hardware.card=cpu"] * REHEARSAL]
TINY = models.PYTHIA_2P8B | models.SMALL | {"intermediate_size": 64}
MEDIUM = models.PYTHIA_2P8B | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
MEDIUM |= {"num_hidden_layers": 24}  # pythia-410m
MEDIUM, LARGE, LENGTH = (TINY, TINY, 32) if REHEARSAL else (MEDIUM, models.PYTHIA_2P8B, 1024)
MACHINES = {"v100_16gb": 55.9, "v100_32gb": 55.9, "rtx4090d": 64, "lovelace_46gb": 64}  # and their GiB of RAM


def few(cases):
    return list(cases)[-1:] if REHEARSAL else list(cases)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A shape's folder, with random weights. They are made once, on the card, which is much faster."""
    folders = {}

    def saved(shape):
        if (key := json.dumps(shape)) not in folders:
            folders[key] = tmp_path_factory.mktemp("model")
            with torch.device("cpu" if REHEARSAL else "cuda"):
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.float16)
            model.save_pretrained(folders[key])
            del model
            torch.cuda.empty_cache()
        return folders[key]

    return saved


def run(folder, model, rows, *overrides):
    """A run in its own processes, with its host memory measured from outside."""
    data = [f"data.train={models.write_jsonl(folder / 'rows.jsonl', rows)}", f"data.max_length={LENGTH}", "data.eval=0"]
    own = [f"model.name={model}", "train.warmup_steps=0", "train.epochs=1"]
    outcome = outside.train_into(folder / "run", "pythia_2p8b", *HERE, *data, *own, *overrides)
    shutil.rmtree(folder / "run/model")
    return outcome


def full_rows(count):
    return [{"input_ids": ids} for ids in np.random.default_rng(0).integers(0, 256, (count, LENGTH)).tolist()]


def peaks(outcome):
    free, total = (0, 0) if REHEARSAL else torch.cuda.mem_get_info()  # a run's figure includes this process's context
    return {
        "plan": {key: outcome.plan[key] for key in ("zero_stage", "offload", "checkpointing", "micro_batch")},
        "device": {
            "predicted": outcome.plan["device"]["peak_gib"],
            "measured": max(line["memory/device_gib"] for line in outcome.metrics) - (total - free) / 2**30,
        },
        "allocated": {  # the device's, less its runtime, which a card's file only estimates
            "predicted": outcome.plan["device"]["peak_gib"] - outcome.plan["device"]["parts"].get("runtime", 0),
            "measured": max(line.get("memory/allocated_gib", 0) for line in outcome.metrics),
        },
        "host": {"predicted": outcome.plan["host"]["peak_gib"], "measured": outcome.peak_gib},
    }


@pytest.mark.parametrize(("stage", "offload"), [(0, "none"), (2, "none"), (2, "optimizer"), (3, "all")])
@pytest.mark.parametrize(("precision", "tolerances"), [("bf16", (1e-1, 2e-2)), ("fp16", (2e-2, 6e-3))])
def test_half_precision_follows_plain_torch(
    stage, offload, precision, tolerances, tiny_lm, token_file, tmp_path, report
):
    if precision == "bf16" and CARD.is_gpu and not CARD.has_bf16:
        pytest.skip("this card has no bf16")
    model = AutoModelForCausalLM.from_pretrained(tiny_lm, attn_implementation="eager")
    expected = reference.train(model, models.token_rows(), reference.language_loss)
    plan = {"zero_stage": stage, "offload": offload, "precision": precision, "micro_batch": 64}
    task = {"task": "causal_lm", "model": {"name": tiny_lm}, "data": {"train": token_file, "max_length": 64}}
    result = trainer.fit(task | {"train": reference.TRAIN, "plan": plan, "output": tmp_path}, overrides=HERE)
    report[f"last loss, {precision}, stage {stage}, offload {offload}"] = {
        "plain torch": expected.losses[-1],
        "measured": result.metrics["train/loss"],
    }
    weights = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    reference.assert_follows(expected, tmp_path, weights, *tolerances)


def test_a_run_resumes_on_another_engine_and_recomputes_the_same_dropout(tmp_path):
    def losses(output, *legs):
        for steps, plan in legs:
            settings = {"train": {"batch_size": 6, "lr": 0.1, "schedule": "constant", "max_steps": steps}}
            settings |= {"plan": plan | {"precision": "fp32", "micro_batch": 6}, "output": output}
            trainer.fit(settings, Dropping(), [*HERE, "train.save_every=2"])
        return [line["train/loss"] for line in reference.metrics(output)]

    legs = [(2, {"zero_stage": 0}), (4, {"offload": "optimizer", "checkpointing": True}), (6, {"zero_stage": 3})]
    assert losses(tmp_path / "a", *legs) == pytest.approx(losses(tmp_path / "b", (6, {"zero_stage": 0})), rel=1e-3)


@pytest.mark.parametrize("plan", few(["zero_stage: 0", "zero_stage: 2, checkpointing: true", "offload: all"]))
def test_memory_is_as_predicted(plan, saved, tmp_path, report):
    settings = [f"plan={{{plan}, micro_batch: {2 * LENGTH}}}", "train.batch_size=8"]
    count = 1 if REHEARSAL else min(2, torch.cuda.device_count())
    outcome = run(tmp_path, saved(MEDIUM), full_rows(16), *settings, f"hardware.count={count}")
    report[f"memory on {count}, {plan}"] = found = peaks(outcome)
    memory, error = (found["host"], 0.25) if REHEARSAL else (found["allocated"], 0.05)  # a tiny run is all runtime
    assert memory["predicted"] == pytest.approx(memory["measured"], rel=error)


@pytest.mark.parametrize("card", few(MACHINES))
def test_pythia_2p8b_stays_within_each_cards_plan(card, saved, tmp_path, report):
    """Naming a card caps the allocator at its memory. This card must be as large, and as new."""
    machine = {"card": card, "count": 1, "host_gib": MACHINES[card]}
    shape = models.write_shape(tmp_path / "shape", LARGE)
    recipe = {"task": "causal_lm", "model": {"name": shape}, "data": {"train": "unused"}, "hardware": machine}
    plan, wanted = trainer.plan(recipe), find_card(Hardware(card=card))
    if not REHEARSAL:
        if wanted.memory_gib > CARD.memory_gib + 0.5 or wanted.has_bf16 > CARD.has_bf16:
            pytest.skip(f"a {CARD.name} cannot stand in for a {card}")
        if not trainer.plan(recipe, overrides=["hardware.host_gib=auto", "train.save_every=0"]).fits:
            pytest.skip("this machine has too little RAM")
    settings = [f"plan.precision={plan.precision}"] if REHEARSAL else [f"hardware.card={card}"]
    settings += ["train.batch_size=8", f"hardware.host_gib={MACHINES[card]}"]
    outcome = run(tmp_path, saved(LARGE), full_rows(16), *settings)
    report[f"pythia_2p8b as on a {card}"] = found = peaks(outcome)
    assert found["device"]["measured"] <= wanted.memory_gib and found["host"]["measured"] <= MACHINES[card]


def test_speed_is_measured_beside_hf_trainer_on_the_same_losses(saved, tmp_path, report):
    rows, model = models.token_rows(4 * 32, LENGTH), saved(MEDIUM)
    ours = run(tmp_path, model, rows, "train.shuffle=false", "train.schedule=constant")
    work = {"model": str(model), "rows": str(tmp_path / "rows.jsonl"), "batch_size": 32, "micro_batch": 4}
    one_card = "" if REHEARSAL else f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    python = ["env", f"CUDA_VISIBLE_DEVICES={one_card}", sys.executable]
    theirs = outside.peer(work | {"precision": CARD.precision}, python)[1]
    tokens = sum(line["train/tokens"] for line in ours.metrics[1:])  # the first step warms the card up
    seconds = {"ours": [line["train/step_seconds"] for line in ours.metrics], "HF Trainer": theirs["seconds"]}
    speeds = {name: tokens / sum(steps[1:]) for name, steps in seconds.items()}
    report["tokens per second"] = speeds
    report[f"MFU of {CARD.tflops} TFLOP/s, at 6 FLOP a parameter and token"] = {
        name: speed * 6 * ours.plan["parameters"] / (CARD.tflops * 1e12) for name, speed in speeds.items()
    }
    assert [line["train/loss"] for line in ours.metrics] == pytest.approx(theirs["losses"], rel=0.02)
