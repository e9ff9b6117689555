"""The script behind `jobs.fit_many`: it fits each run of FOLDER/runs.json, and writes FOLDER/rank-N.json."""

import gc
import json
import os
import runpy
import signal
import sys
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import torch

import trainer
from tests.simulated_gpu import counts
from trainer.monitor.logger import MetricsLogger


def fit(found, run, stop_at=None):
    recipe, *overrides = [run] if isinstance(run, dict) else run

    def on_step(metrics):
        if not found["steps"]:  # loading a model waits, and so do the checks before the first step
            counts.waits.clear()
            counts.waits_in_passes.clear()
        found["steps"].append(metrics["step"])
        found.update(waits=dict(counts.waits), waits_in_passes=dict(counts.waits_in_passes))
        if metrics["step"] == stop_at:
            signal.raise_signal(signal.SIGTERM)

    try:
        trainer.fit(recipe, overrides=["wandb.mode=disabled", *overrides], on_step=on_step)
    except trainer.Stopped:
        if not stop_at:
            raise


def command(found, arguments):
    """`python -m trainer`, in this process."""
    with TemporaryFile("w+") as out, redirect_stdout(out), patch("sys.argv", ["", *arguments]), patch.dict(os.environ):
        try:
            runpy.run_module("trainer", run_name="__main__")
        except SystemExit as end:
            found["error"] = f"{arguments} ended with status {end.code}" if end.code else None
        out.seek(0)
        found["stdout"] = out.read()


def report(work):
    """The fields of a `jobs.Report`."""
    found = {"error": None, "waits": {}, "waits_in_passes": {}, "steps": [], "stdout": ""}
    counts.clear()
    before = torch.cuda.memory_allocated()
    try:
        (command if "arguments" in work else fit)(found, **work)
    except Exception:
        if torch.cuda.device_count() > 1:  # the other ranks would wait for this one
            raise
        found["error"] = traceback.format_exc()
    found["bytes_left"] = torch.cuda.memory_allocated() - before
    found["launches"] = Counter(launch.name for launch in counts.launches)
    return found | {name: dict(getattr(counts, name)) for name in ("races", "attention", "copied_bytes")}


def main(folder):
    MetricsLogger._plot = lambda self: None  # or a tiny run would spend most of its time in drawing it
    reports = []
    for work in json.loads((folder / "runs.json").read_text()):
        reports.append(report(work))
        gc.collect()
        gc.freeze()
    (folder / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
