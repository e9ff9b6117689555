"""The real wandb, offline or against a stand-in on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import trainer
from tests.support import reference
from tests.support.processes import launch
from tests.support.tasks import Nested, named

MEMORY = ["device", "host", "predicted_device", "predicted_host", "forward", "backward", "optimizer"]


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


def test_memory_reaches_an_offline_run_that_a_resume_continues(tmp_path, capsys):
    for steps in (2, 4):
        train = {"max_steps": steps, "batch_size": 4}
        trainer.fit({"train": train, "plan": {"precision": "fp16"}, "output": tmp_path}, Nested())
    wandb.teardown()
    assert "wandb sync" in capsys.readouterr().out
    logged = [record for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    runs = [record.run for record in logged if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert values(runs[0].config.update)["train"]["batch_size"] == 4
    history = [values(record.history.item) for record in logged if record.HasField("history")]
    assert [line["_step"] for line in history] == [1, 2, 3, 4]
    for sent, written in zip(history, reference.metrics(tmp_path), strict=True):
        assert {f"memory/{name}_gib" for name in MEMORY} | {"train/loss_scale", "train/skipped_steps"} <= sent.keys()
        assert {key: sent[key] for key in written if written[key] is not None}.items() <= written.items()
        assert sent["memory/host_gib"] >= sent["memory/backward_gib"] > 0.1


def test_a_server_that_refuses_neither_ends_the_run_nor_leaks_the_key(tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(401)

    asked, key, server = [], "0123456789" * 4, HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (tmp_path / "r.yaml").write_text(f"task: {named(Nested)}\n")
    env = {"WANDB_API_KEY": key, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_" + key}
    job = launch(tmp_path / "r.yaml", f"output={tmp_path / 'run'}", env=env).succeed()
    server.shutdown()
    assert asked and "wandb failed" in job.stderr and "wandb: offline" in job.stdout
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path for path in files if key.encode() in path.read_bytes()] == []


def test_measured_memory_above_the_prediction_is_warned_of_once(tmp_path, capsys):
    class Hoarding(Nested):
        def build_model(self):
            self.hoard = getattr(self, "hoard", b"") + b"x" * 2**29
            return super().build_model()

    result = trainer.fit({"wandb": {"mode": "disabled"}, "train": {"epochs": 2}, "output": tmp_path}, Hoarding())
    assert result.metrics["memory/host_gib"] == pytest.approx(result.plan.host.peak_gib + 1, abs=0.5)
    assert capsys.readouterr().err.count("is above the predicted") == 1
