"""The script behind `jobs.fit_many`: it fits each run of FOLDER/runs.json, and writes FOLDER/rank-N.json."""

import gc
import json
import os
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

import trainer
from tests.simulated_gpu import counts


def fit(run):
    """The fields of a `jobs.Report`."""
    recipe, *overrides = [run] if isinstance(run, dict) else run
    found = {"error": None, "waits": {}, "waits_in_passes": {}}
    steps = []

    def on_step(metrics):
        if not steps:  # loading a model waits, and so do the checks before the first step
            counts.waits.clear()
            counts.waits_in_passes.clear()
        steps.append(metrics["step"])
        found.update(waits=dict(counts.waits), waits_in_passes=dict(counts.waits_in_passes))

    counts.clear()
    before = torch.cuda.memory_allocated()
    try:
        trainer.fit(recipe, overrides=["wandb.mode=disabled", *overrides], on_step=on_step)
    except Exception:
        if torch.cuda.device_count() > 1:  # the other ranks would wait for this one
            raise
        found["error"] = traceback.format_exc()
    found["bytes_left"] = torch.cuda.memory_allocated() - before
    found["launches"] = Counter(launch.name for launch in counts.launches)
    return found | {name: dict(getattr(counts, name)) for name in ("races", "attention", "copied_bytes")}


def main(folder):
    gc.set_threshold(100_000)  # or a tiny run would spend most of its time in collecting garbage among the imports
    reports = []
    for run in json.loads((folder / "runs.json").read_text()):
        reports.append(fit(run))
        gc.collect()
        gc.freeze()
    (folder / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
