"""Two programs with loops of their own, and their ports."""

import json
import signal
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import trainer
from tests.porting import cnn_transformer, unet
from tests.simulated_gpu import jobs
from tests.support import reference
from tests.support.processes import QUIET, Job

ZERO = {unet: {"plan": {"zero_stage": 2}}, cnn_transformer: {"deepspeed": cnn_transformer.DEEPSPEED}}
KILLED_AT_STEP_5 = """
import json, os, sys, trainer
recipe = json.loads(sys.argv[1])
trainer.fit(recipe, overrides=sys.argv[2:], on_step=lambda metrics: metrics["step"] == 5 and os.kill(os.getpid(), 9))
"""
programs = pytest.mark.parametrize("program", [unet, cnn_transformer], ids=["unet", "cnn_transformer"])
pytestmark = pytest.mark.needs("engines/deepspeed")


def recipe_of(program, output):
    return program.RECIPE | {"task": f"{program.__name__}:Port", "output": str(output)}


@cache
def plain_loop(program):
    return program.main()


def assert_follows(program, output, tolerance=1e-4):
    (losses, scores, weights), lines = plain_loop(program), reference.metrics(output)
    assert [line["train/loss"] for line in lines] == pytest.approx(losses, abs=tolerance)
    assert {name: lines[-1][name] for name in scores} == pytest.approx(scores, abs=tolerance)
    exported = load_file(output / "model/model.safetensors")
    torch.testing.assert_close(exported, dict(weights), atol=tolerance, rtol=0, check_dtype=False)


@programs
def test_a_port_follows_its_plain_loop_on_deepspeed(program, tmp_path):
    plan = trainer.fit(recipe_of(program, tmp_path) | ZERO[program], overrides=QUIET).plan
    assert (plan.engine, plan.zero_stage) == ("deepspeed", 2)
    assert_follows(program, tmp_path)


@programs
def test_a_port_follows_its_plain_loop_across_a_kill(program, tmp_path):
    recipe, overrides = recipe_of(program, tmp_path), [*QUIET, "train.save_every=2", "plan.engine=accelerate"]
    job = Job([sys.executable, "-c", KILLED_AT_STEP_5, json.dumps(recipe), *overrides])
    assert job.wait().status == -signal.SIGKILL, job.output  # and no worker is left
    trainer.fit(recipe, overrides=[*overrides, "plan.micro_batch=3", "hardware.workers=1"])
    assert_follows(program, tmp_path)


def test_both_ports_run_on_two_gpus(tmp_path):
    runs = {
        unet: recipe_of(unet, tmp_path / "unet") | {"plan": {"precision": "fp32", "pin_memory": True}},
        cnn_transformer: recipe_of(cnn_transformer, tmp_path / "cnn_transformer") | ZERO[cnn_transformer],
    }
    of_unet, of_cnn = jobs.fit_many(list(runs.values()), "4090d", count=2)
    of_unet.assert_clean()
    assert not of_cnn.races and not of_cnn.bytes_left  # with overlap_comm, DeepSpeed waits in the backward pass
    assert_follows(unet, tmp_path / "unet")
    assert_follows(cnn_transformer, tmp_path / "cnn_transformer", tolerance=0.03)  # in 16 bits
