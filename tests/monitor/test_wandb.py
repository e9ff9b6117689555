"""The real wandb, offline or against a stand-in on loopback."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import trainer
from tests.monitor.stand_in import Server
from tests.support import reference
from tests.support.processes import Job, launch
from tests.support.tasks import Nested, named
from trainer.monitor.wandb import CHART, logged_in

MEMORY = ["device", "host", "predicted_device", "predicted_host", "forward", "backward", "optimizer"]
KEY = "0123456789" * 4


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A home of this test's own, whose settings name the stand-in as `wandb login --host` leaves them."""
    wandb.teardown()
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.delenv("NETRC")
    for name in ("HOME", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(home))
    with Server() as server:
        Path("settings").write_text(f"[default]\nbase_url = {server.url}\n")
        yield server
        wandb.teardown()
        server.shutdown()


def log_in(server):
    """Python's own parser refuses a ~/.netrc that others can read. wandb takes it."""
    Path(".netrc").write_text(f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n")
    Path(".netrc").chmod(0o644)


def command(*arguments):
    Job([sys.executable, "-m", "wandb", *arguments]).succeed(100)


def fit(output, steps=2, on_step=None, **keys):
    trainer.fit({"train": {"max_steps": steps, "batch_size": 4}, "output": output} | keys, Nested(), on_step=on_step)


def offline_records(output):
    return [record for path in sorted(output.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]


def records(path):
    """wandb's log is LevelDB's: blocks of 32 KiB, holding pieces with a 7-byte header."""
    data, place, whole = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole, place = whole + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # all of a record, or its last piece
            yield Record.FromString(whole)
            whole = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.plots
def test_memory_and_the_plan_reach_an_offline_run_that_a_resume_continues(tmp_path, server, capsys):
    output = tmp_path / "run"
    fit(output, 2, plan={"precision": "fp16"})
    fit(output, 9, plan={"precision": "fp16"}, on_step=lambda metrics: metrics["step"] == 4)
    assert "wandb sync" in capsys.readouterr().out and not server.asked
    logged = offline_records(output)
    runs = [record.run for record in logged if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    config = values(runs[-1].config.update)
    assert config["train"]["batch_size"] == 4 and config["planned"] == json.loads((output / "plan.json").read_text())
    assert config["planned"]["host"]["parts"] and config["planned"]["reasons"]
    history = [values(record.history.item) for record in logged if record.HasField("history")]
    assert [line["_step"] for line in history] == [1, 2, 3, 4]
    for sent, written in zip(history, reference.metrics(output), strict=True):
        assert {f"memory/{name}_gib" for name in MEMORY} | {"train/loss_scale", "train/skipped_steps"} <= sent.keys()
        assert {key: sent[key] for key in written if written[key] is not None}.items() <= written.items()
        assert sent["memory/host_gib"] >= sent["memory/backward_gib"] > 0.1
    assert history[1][f"{CHART}/_type"] == "image-file"
    summaries = [values(record.summary.update) for record in logged if record.HasField("summary")]
    last_chart = [summary[CHART]["path"] for summary in summaries if CHART in summary][-1]
    assert (output / "wandb/latest-run/files" / last_chart).read_bytes() == (output / "memory.png").read_bytes()


def test_syncing_a_resumed_offline_run_keeps_its_earlier_steps(tmp_path, server):
    for steps in (2, 4):
        fit(tmp_path / "run", steps)
    log_in(server)
    command("sync", *tmp_path.glob("run/wandb/offline-run-*"))
    assert server.steps() == [1, 2, 3, 4]


def test_a_login_to_a_host_of_ones_own_is_found_and_the_run_resumes_there(tmp_path, server):
    assert not logged_in()
    log_in(server)
    assert logged_in() and not server.asked
    for steps in (2, 4):
        fit(tmp_path / "run", steps)
    assert server.steps() == [1, 2, 3, 4]


@pytest.mark.parametrize(("setting", "mode"), [("offline", "auto"), ("disabled", "auto"), ("offline", "online")])
def test_wandb_offline_and_wandb_disabled_are_obeyed_unless_the_recipe_sets_a_mode(
    tmp_path, server, monkeypatch, setting, mode
):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    command(setting)
    fit(tmp_path / "run", wandb={"mode": mode})
    assert (server.steps() == [1, 2]) if mode == "online" else not server.asked
    assert bool(offline_records(tmp_path / "run")) == ((setting, mode) == ("offline", "auto"))


@pytest.mark.parametrize(("keys", "expected"), [({}, "theirs"), ({"project": "ours", "name": "ours"}, "ours")])
def test_wandbs_own_project_and_name_hold_unless_the_recipe_sets_them(tmp_path, server, monkeypatch, keys, expected):
    for name in ("WANDB_PROJECT", "WANDB_NAME"):
        monkeypatch.setenv(name, "theirs")
    fit(tmp_path / "run", wandb=keys)
    [run, *_] = [record.run for record in offline_records(tmp_path / "run") if record.HasField("run")]
    assert run.project == run.display_name == expected


@pytest.mark.needs("cli/doctor")
def test_the_doctor_says_offline_if_wandb_is_set_so_despite_a_login(server, monkeypatch):
    from trainer.cli import doctor

    log_in(server)
    assert "online" in next(doctor._wandb()).message
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb.teardown()
    assert "offline" in next(doctor._wandb()).message


def test_fit_leaves_no_variable_and_no_service_behind(tmp_path, server, monkeypatch):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    before, during = {name for name in os.environ if "WANDB" in name}, {}
    fit(tmp_path / "run", on_step=lambda _: during.update(os.environ))
    assert during["WANDB_ERROR_REPORTING"] == "false" and "WANDB_SERVICE" in during
    assert {name for name in os.environ if "WANDB" in name} == before
    assert "wandb-core" not in [child.name() for child in psutil.Process().children()]


def test_the_callers_own_run_goes_on(tmp_path, server):
    with wandb.init(mode="offline", dir=tmp_path) as mine:
        fit(tmp_path / "run")
        assert wandb.run is mine
        mine.log({"after": 1})
    history = [values(record.history.item) for record in offline_records(tmp_path) if record.HasField("history")]
    assert [line.get("after") for line in history] == [1]


def test_a_server_that_refuses_neither_ends_the_run_nor_leaks_the_key(tmp_path, server):
    server.refuses = True
    (tmp_path / "r.yaml").write_text(f"task: {named(Nested)}\n")
    env = {"WANDB_API_KEY": KEY, "HF_TOKEN": "hf_" + KEY}
    job = launch(tmp_path / "r.yaml", f"output={tmp_path / 'run'}", env=env).succeed()
    assert server.asked and "wandb failed" in job.stderr and "wandb: offline" in job.stdout
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("mode", "number"), [("online", signal.SIGTERM), ("online", signal.SIGKILL), ("offline", signal.SIGTERM)]
)
def test_wandb_gets_every_step_though_its_service_ended_before_the_run(tmp_path, server, mode, number):
    """Slurm signals every process of a job."""

    def end_service(metrics):
        if metrics["step"] == 3:
            [service] = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
            service.send_signal(number)
            service.wait(30)

    log_in(server)
    for steps in (4, 5):
        fit(tmp_path / "run", steps, end_service, wandb={"mode": mode})
    if mode == "offline":
        command("sync", *tmp_path.glob("run/wandb/offline-run-*"))
    assert server.steps() == [1, 2, 3, 4, 5]
