"""One script under every launcher, against the plain torch loop."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import reference
from tests.support.processes import FIT_MANY, Job, free_port, torchrun
from tests.support.tasks import Nested, named

BIN = Path(sys.executable).parent


def two_torchrun_agents(script):
    port = free_port()
    return [Job(torchrun("--nnodes=2", f"--node-rank={node}", *script, port=port)) for node in (0, 1)]


def deepspeed(script):
    options = ["--hostfile=none", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--num_gpus=2"]
    return [Job([sys.executable, BIN / "deepspeed", *options, *script], {"DS_ACCELERATOR": "cpu"})]


def accelerate(script):
    """Its own mixed precision must not replace the plan's."""
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", "--mixed_precision=fp16"]
    return [Job([sys.executable, "-m", "accelerate.commands.launch", *options, *script])]


def srun(script):
    """The variables that srun sets."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    return [Job([sys.executable, *script], step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]


@pytest.mark.parametrize("start", [two_torchrun_agents, deepspeed, accelerate, srun])
def test_fit_joins_the_group(start, tmp_path):
    common = {"task": named(Nested), "train": reference.TRAIN}
    recipes = [common | {"plan": {"zero_stage": stage}, "output": str(tmp_path / str(stage))} for stage in (0, 3)]
    (tmp_path / "recipes.json").write_text(json.dumps(recipes))
    for job in start([FIT_MANY, tmp_path / "recipes.json"]):
        job.succeed(200)
    expected = reference.train_task(Nested())
    for output in (tmp_path / "0", tmp_path / "3"):
        assert json.loads((output / "plan.json").read_text())["count"] == 2
        reference.assert_follows(expected, output, load_file(output / "model/model.safetensors"))


def test_under_srun_a_mistake_in_the_recipe_is_shown_once():
    jobs = [job.wait(30) for job in srun(["-m", "trainer", "quickstart", "train.lrr=1"])]
    assert [(job.status, job.stderr.count("train.lrr is not a key")) for job in jobs] == [(2, 1), (2, 0)]
