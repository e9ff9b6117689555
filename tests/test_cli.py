"""The commands, as a user types them."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

import trainer
from tests.support import models
from tests.support.processes import QUIET, ROOT, Job, launch
from tests.support.reference import metrics
from tests.support.tasks import Nested, Underflowing, named


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quickstart", "train.lrr=1"], "train.lrr"),
        (["quickstart", "data.train=nowhere.jsonl"], "nowhere.jsonl does not exist"),
        (["quickstar"], "Did you mean quickstart?"),
        (["plan", "quickstart", "plan.engine=accelerate", "--json", "plan.offload=all"], "contradict"),
    ],
)
def test_a_mistake_in_the_recipe_is_reported_before_torch_is_imported(arguments, message):
    job = launch(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).wait()
    assert (job.status, job.stdout) == (2, "") and message in job.stderr
    assert "pydantic" in job.stderr and "torch" not in job.stderr and "Traceback" not in job.stderr


def test_a_bad_row_is_reported_once_by_two_ranks(tmp_path, tiny_lm):
    rows = models.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}, {"question": "b"}])
    overrides = [f"model.name={tiny_lm}", f"data.train={rows}", "hardware.count=2", f"output={tmp_path / 'run'}"]
    job = launch("quickstart", *QUIET, *overrides, cold=True).wait()
    assert job.status == 2 and job.stderr.count("rows.jsonl, line 2") == job.stderr.count("\n") == 1, job.stderr
    assert "Loading the weights" not in job.stdout and not (tmp_path / "run").exists()


def test_a_plan_that_does_not_fit_is_json_alone_and_status_3():
    job = launch("plan", "digits", "hardware.card=cpu", "hardware.host_gib=0.3", "--json", cold=True).wait()
    plan = json.loads(job.stdout)
    assert (job.status, plan["fits"], plan["host"]["limit_gib"]) == (3, False, 0.3)
    assert "host RAM is short by" in job.stderr and "Traceback" not in job.stderr


def test_a_plan_prints_in_a_locale_with_no_bars():
    job = launch("plan", "digits", "hardware.card=cpu", env={"PYTHONIOENCODING": "ascii"}).succeed()
    assert "GiB predicted" in job.stdout


def test_the_doctor_checks_this_machine():
    findings = json.loads(launch("doctor", "--json", cold=True).succeed().stdout)["findings"]
    assert {"cards", "compiler", "CUDA_HOME", "ram", "pinning", "disk", "all_reduce", "wandb"} <= {
        finding["key"] for finding in findings if finding["fix"]
    }


def test_the_command_flushes_denormals_on_every_thread_and_fit_leaves_its_caller_alone(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"task: {named(Underflowing)}\ntrain: {{max_steps: 1}}\n")
    launch(recipe, *QUIET, f"output={tmp_path / 'command'}", env={"OMP_NUM_THREADS": "2"}).succeed()
    assert metrics(tmp_path / "command")[0]["train/denormals"] == 0
    called = trainer.fit(recipe, overrides=[*QUIET, f"output={tmp_path / 'called'}"])
    assert called.metrics["train/denormals"] > 0


@pytest.mark.needs("engines/deepspeed")
def test_offload_needs_no_compiler_from_a_path_with_spaces_and_a_terminal_gets_a_bar(tmp_path):
    checkout, tools = tmp_path / "my checkout", tmp_path / "bin"
    for part in ("trainer", "configs"):
        shutil.copytree(ROOT / part, checkout / part)
    shutil.copy(ROOT / "launch.sh", checkout)
    tools.mkdir()
    for tool in ("bash", "dirname", "readlink"):
        (tools / tool).symlink_to(shutil.which(tool))
    (tmp_path / "my recipe.yaml").write_text(f"task: {named(Nested)}\nplan: {{offload: all}}\ntrain: {{epochs: 3}}\n")
    screen, terminal = pty.openpty()
    env = {"PATH": str(tools), "TRAINER_PYTHON": sys.executable, "TERM": "xterm", "HOME": str(tmp_path)}
    command = [checkout / "launch.sh", "my recipe.yaml", *QUIET]
    done = subprocess.run(command, cwd=tmp_path, env=env, stdout=terminal, stderr=subprocess.PIPE, timeout=200)
    os.set_blocking(screen, False)
    shown = os.fdopen(screen, "rb").read().decode()
    assert (done.returncode, done.stderr) == (0, b"")
    assert "━" in shown and "3/3" in shown and "rows/s" in shown and "left" in shown
    assert (tmp_path / "runs/my recipe/deepspeed.json").exists()


@pytest.mark.parametrize(
    ("cards", "index"),
    [("", "whl/cpu"), ("7.0, 580.1", "whl/cu126"), ("8.9, 550.5", "whl/cu126"), ("8.9, 580.1", None)],
)
def test_set_up_takes_the_torch_for_the_card_and_finishes_what_was_interrupted(tmp_path, cards, index):
    """The driver and pip are stand-ins that write down what they are asked."""
    for name in ("launch.sh", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    scripts = {
        "nvidia-smi": f"echo '{cards}'",
        "python3": "mkdir -p .venv/bin && cp pip .venv/bin/python",
        "pip": 'echo "$@" >> asked; [ -z "$INTERRUPT" ]',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def asked(**env):
        (tmp_path / "asked").write_text("")
        env |= {"TRAINER_PYTHON": "", "TRAINER_TORCH": "", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        Job([tmp_path / "launch.sh", "doctor"], env, cwd=tmp_path).wait()
        return (tmp_path / "asked").read_text()

    assert "-m trainer" not in asked(INTERRUPT="1")
    second = asked()
    assert "--requirement" in second and (index in second if index else "--index-url" not in second)
    assert asked() == "-P -m trainer doctor\n"
