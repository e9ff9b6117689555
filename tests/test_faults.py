"""Real processes that die, stall, are signalled or cannot talk. `Job.wait` proves that none is left running."""

import json
import resource
import signal
from itertools import pairwise

import psutil
import pytest
from safetensors.torch import load_file

import trainer
from tests.support import models, reference
from tests.support.processes import QUIET, ROOT, Job, launch
from tests.support.tasks import Faulty, Hungry, Nested, named
from trainer.core import checkpoint
from trainer.runtime import reports

# It stands in for a card whose peer-to-peer is broken: only the ranks import it.
BROKEN_LINK = """
import os, time
if "RANK" in os.environ:
    import torch.distributed as dist
    from trainer.runtime import group
    group.PROBE_SECONDS = 5
    if os.environ.get("NCCL_P2P_DISABLE") != "1" or os.environ["LINK"] == "always wrong":
        dist.all_reduce = lambda *_: time.sleep(1000 if os.environ["LINK"] == "hangs" else 0)
"""
STOPPED_THEN_OUT_OF_MEMORY = """
import os, signal, time, torch
from tests.support.tasks import Nested

class Late(Nested):
    def after_step(self, model, metrics):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.5)
        raise torch.OutOfMemoryError
"""


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"task: {named(Faulty)}\ntrain: {{max_steps: 5, save_every: 1}}\noutput: {tmp_path / 'run'}\n")
    return path


def steps_logged(recipe):
    path = recipe.parent / "run/metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def last_sound_step(recipe):
    return checkpoint.step_of(checkpoint.latest_valid(recipe.parent / "run/checkpoints"))


@pytest.mark.parametrize(
    ("fault", "status", "messages"),
    [
        ("raise", 1, ["rank 1 failed", "ZeroDivisionError: the user's own bug"]),
        ("kill", 1, ["rank 1 was killed by SIGKILL", "host RAM", "forward phase", "predicted", "hardware.host_gib="]),
        ("allocate", 3, ["host RAM ran out in the forward phase", "predicted", "plan.checkpointing=true"]),
        ("stall", 1, ["rank 1 stalled", "hardware.timeout_s", "in misbehave"]),
        ("nan", 1, ["The loss is not finite (nan) at step 3", "train.lr"]),
    ],
)
def test_a_fault_on_one_rank_ends_them_all_and_is_explained_once(recipe, fault, status, messages):
    patience = ["hardware.timeout_s=10"] * (fault == "stall")
    job = launch(recipe, *QUIET, "hardware.count=2", "plan.micro_batch=16", *patience, env={"FAULT": fault})
    job.until(lambda: steps_logged(recipe) == 2)
    assert job.wait(timeout=30).status == status, job.output
    assert [message for message in messages if message not in job.stderr] == [], job.stderr
    assert job.stderr.count("error: ") == 1 and job.stderr.count("Traceback") == (fault == "raise"), job.stderr
    assert last_sound_step(recipe) == 2


@pytest.mark.parametrize("stage", [0, 2])
def test_a_long_run_of_skipped_steps_stops_with_advice(recipe, stage, monkeypatch):
    monkeypatch.setenv("FAULT", "overflow")
    with pytest.raises(trainer.TrainerError, match=r"20 fp16 steps in a row were skipped.*bf16"):
        trainer.fit(recipe, overrides=[*QUIET, "plan.precision=fp16", f"plan.zero_stage={stage}", "train.max_steps=40"])
    assert last_sound_step(recipe) == 21


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_saves_at_the_end_of_the_step(recipe, number, ranks):
    endless = ["train.max_steps=9999", "train.save_every=5000", f"hardware.count={ranks}"]
    job = Job(["nohup", ROOT / "launch.sh", recipe, *QUIET, *endless], env={"PAUSE": "0.1"})
    job.until(lambda: steps_logged(recipe))
    job.process.send_signal(signal.SIGHUP)  # which nohup has it ignore
    listening = {c.laddr.ip for member in job.members() for c in member.net_connections() if c.status == "LISTEN"}
    with pytest.raises(trainer.BadInput, match="in use by another run"):
        trainer.fit(recipe)
    job.process.send_signal(number)
    assert job.wait(30).status == 128 + number and job.stderr.count("It is saved") == 1, job.output
    assert listening == {"127.0.0.1"}
    saved = last_sound_step(recipe)
    assert saved == steps_logged(recipe)
    trainer.fit(recipe, overrides=[*QUIET, f"train.max_steps={saved + 2}"])
    assert [line["step"] for line in reference.metrics(recipe.parent / "run")] == list(range(1, saved + 3))


@pytest.mark.needs("monitor/wandb")
def test_nothing_outlives_a_killed_launcher(recipe):
    job = launch(recipe, "hardware.card=cpu", "hardware.count=2", "train.max_steps=9999", env={"PAUSE": "0.1"})
    job.until(lambda: steps_logged(recipe))
    assert "wandb-core" in map(psutil.Process.name, job.members())
    job.process.kill()
    assert job.wait(30).status == -signal.SIGKILL


def test_a_full_disk_leaves_the_last_checkpoint_good(recipe):
    trainer.fit(recipe, overrides=[*QUIET, "train.max_steps=1"])
    job = launch(recipe, *QUIET, "hardware.count=2", env={"PAUSE": "1"})
    job.until(lambda: steps_logged(recipe) == 2 and (recipe.parent / "run/checkpoints/step-2").exists())
    for member in job.members():  # from here on a file can hold the metrics, but not the weights
        member.rlimit(resource.RLIMIT_FSIZE, (4500, 4500))
    assert job.wait(25).status == 1 and job.stderr.count("\n") == 1, job.stderr
    assert "step-3 could not be written" in job.stderr and "Traceback" not in job.stderr, job.stderr
    assert sorted(path.name for path in (recipe.parent / "run/checkpoints").iterdir()) == ["step-1", "step-2"]
    assert trainer.fit(recipe, overrides=QUIET).steps == 5


def hungry(tmp_path, room, *overrides):
    recipe = {"task": named(Hungry), "train": reference.TRAIN | {"save_every": 2}, "output": str(tmp_path / "run")}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    return launch(tmp_path / "recipe.yaml", *QUIET, *overrides, env={"RUN": recipe["output"], "ROOM": str(room)})


def test_a_card_that_runs_out_of_memory_costs_no_run(tmp_path):
    job = hungry(tmp_path, 5, "plan.engine=accelerate", "overwrite=true").succeed()
    assert "ran out (OOM) in the forward phase" in job.stderr and "Resuming after step 3" in job.stdout
    weights = load_file(tmp_path / "run/model/model.safetensors")
    reference.assert_follows(reference.train_task(Nested()), tmp_path / "run", weights)


def test_a_run_that_was_told_to_stop_is_not_started_again_after_running_out_of_memory(tmp_path):
    (tmp_path / "late.py").write_text(STOPPED_THEN_OUT_OF_MEMORY)
    (tmp_path / "recipe.yaml").write_text(f"task: late.py:Late\noutput: {tmp_path / 'run'}\n")
    job = launch(tmp_path / "recipe.yaml", *QUIET).wait(60)
    assert job.status == 128 + signal.SIGTERM and "OOM" in job.stderr and "leaner plan (" not in job.stderr, job.output


def test_settings_of_the_users_own_are_not_changed_after_running_out_of_memory(tmp_path):
    job = hungry(tmp_path, 0, "plan={engine: accelerate, offload: none, micro_batch: 6, checkpointing: false}").wait()
    assert job.status == 3 and "plan.micro_batch=3" in job.stderr and "leaner plan" not in job.stderr


def test_each_plan_after_running_out_of_memory_is_leaner_and_they_come_to_an_end(tmp_path, monkeypatch):
    shape = models.write_shape(tmp_path, models.QWEN_1P8B)
    overrides, failed, peaks = [f"model.name={shape}", "hardware={card: rtx4090d, host_gib: 64}"], [], []
    for _ in range(1 + reports.OOM_RETRIES):
        plan = trainer.plan("qwen_1p5b", overrides=overrides)
        failed, peaks = [*failed, plan.settings()], [*peaks, plan.device.peak_gib]
        monkeypatch.setenv(reports.FAILED, json.dumps(failed))
        assert plan.fits and plan.device.limit_gib == 23.5
    assert all(0.7 < after / before < 0.9 for before, after in pairwise(peaks[:3])) and peaks[3] < peaks[2]
    with pytest.raises(trainer.DoesNotFit, match="No leaner plan"):
        trainer.plan("qwen_1p5b", overrides=overrides)


def over_a_broken_link(recipe, **env):
    (recipe.parent / "sitecustomize.py").write_text(BROKEN_LINK)
    return launch(recipe, *QUIET, "hardware.count=2", env={"PYTHONPATH": f"{recipe.parent}:{ROOT}", **env})


def test_a_hang_at_start_is_cured_by_turning_peer_to_peer_off(recipe):
    job = over_a_broken_link(recipe, LINK="hangs").succeed()
    assert "peer-to-peer off" in job.stderr and steps_logged(recipe) == 5


@pytest.mark.parametrize(("env", "retries"), [({"LINK": "always wrong"}, 1), ({"NCCL_P2P_DISABLE": "0"}, 0)])
def test_ranks_that_cannot_talk_say_what_to_check(recipe, env, retries):
    job = over_a_broken_link(recipe, **{"LINK": "wrong"} | env).wait(timeout=60)
    assert job.status == 4 and job.stderr.count("gave a wrong sum.\nCheck, in order") == 1, job.output
    assert job.stderr.count("Trying again") == retries
