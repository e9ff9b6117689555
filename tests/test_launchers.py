"""One script under every launcher, against the plain torch loop."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import models, reference
from tests.support.processes import FIT_MANY, QUIET, Job, free_port, torchrun
from tests.support.tasks import Faulty, Nested, named

BIN = Path(sys.executable).parent
# A host name and a cache stand in for a machine. The first attempt stops at step 3, with a checkpoint at step 2.
ON_A_MACHINE = """
import datasets, os, pathlib, socket, sys, time, trainer
socket.gethostname = lambda: os.environ["MACHINE"]
datasets.config.HF_DATASETS_CACHE = pathlib.Path(f"cache-{socket.gethostname()}").absolute()
def on_step(metrics):
    while metrics["step"] == 3 and not os.path.exists("lost"):
        open("waiting", "w").close()
        time.sleep(0.02)
trainer.fit(sys.argv[1], overrides=sys.argv[2:], on_step=on_step)
"""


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


def test_under_srun_bad_input_that_only_a_later_rank_meets_is_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "bad row")
    (tmp_path / "r.yaml").write_text(f"task: {named(Faulty)}\ntrain: {{max_steps: 5}}\noutput: {tmp_path / 'run'}\n")
    _, second = [job.wait(100) for job in srun(["-m", "trainer", tmp_path / "r.yaml", *QUIET])]
    assert second.status == 2 and "7.png is a broken image" in second.stderr


def test_two_machines_lose_one_and_resume_to_the_unbroken_runs_result(tmp_path, tiny_lm, token_file):
    recipe = {"task": "causal_lm", "model": {"name": str(tiny_lm)}, "data": {"train": str(token_file), "eval": 0}}
    recipe |= {"train": reference.TRAIN | {"save_every": 2}, "plan": {"zero_stage": 3}, "output": "run"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    (tmp_path / "train.py").write_text(ON_A_MACHINE)
    output, caches = tmp_path / "run", [tmp_path / f"cache-{node}" for node in (0, 1)]

    def start():
        port, jobs = free_port(), []
        for node in (0, 1):
            env = {"MACHINE": node, "GLOO_SOCKET_IFNAME": "lo"}
            command = torchrun("--nnodes=2", f"--node-rank={node}", "train.py", "recipe.yaml", *QUIET, port=port)
            jobs.append(Job(command, env, cwd=tmp_path))
        return jobs

    jobs = start()
    try:
        jobs[0].until((tmp_path / "waiting").exists)
    finally:
        jobs[1].kill()
        (tmp_path / "lost").touch()
        statuses = [job.wait(60).status for job in jobs]
    assert all(statuses) and all(any(cache.rglob("*.arrow")) for cache in caches)

    first, _ = [job.succeed(200) for job in start()]
    assert "Resuming after step 2" in first.stdout
    expected = reference.train(
        AutoModelForCausalLM.from_pretrained(tiny_lm), models.token_rows(), reference.language_loss
    )
    reference.assert_follows(expected, output, AutoModelForCausalLM.from_pretrained(output / "model").state_dict())
