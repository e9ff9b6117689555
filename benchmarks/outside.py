"""Runs a command and measures its memory from outside, with none of the trainer's code."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil
import torch

from tests.support.processes import ROOT
from tests.support.reference import metrics

HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
NO_WORKERS = "hardware.workers=0"  # a sum over processes would count the pages that forked workers share twice
RESIDENT = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+)")


@dataclass
class Outcome:
    peak_gib: float
    seconds: float
    output: str
    plan: dict | None = None
    metrics: list | None = None


def measure(command):
    """The peak of resident anonymous and shared memory, over the command's processes, sampled every 10 ms."""
    started, peak, statuses, listed = time.monotonic(), 0, {}, 0.0
    path = ":".join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"TRAINER_PYTHON": sys.executable, "PYTHONPATH": path, "WANDB_ERROR_REPORTING": "false"}
    if re.search(r"precision\W+bf16", str(command)) and not (HAS_BF16 or torch.cuda.is_available()):
        env["PYTHONPATH"] += f":{ROOT / 'benchmarks/emulation'}"
    with TemporaryFile("w+") as log, ExitStack() as opened:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
        while process.poll() is None:
            if time.monotonic() - listed > 0.5:
                with suppress(psutil.Error, OSError):
                    pids = {process.pid, *(child.pid for child in psutil.Process(process.pid).children(True))}
                    for pid in pids - statuses.keys():
                        statuses[pid] = opened.enter_context(Path(f"/proc/{pid}/status").open("rb"))
                listed = time.monotonic()
            peak = max(peak, _resident(statuses.values()))
            time.sleep(0.01)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}:\n{output}")
    return Outcome(peak / 2**20, time.monotonic() - started, output)


def train(recipe, *overrides):
    """Measures a run on this machine's CPU."""
    with TemporaryDirectory() as folder:
        return train_into(Path(folder), recipe, "hardware.card=cpu", "wandb.mode=offline", NO_WORKERS, *overrides)


def train_into(output, recipe, *overrides):
    """Measures `./launch.sh`, and reads back its plan and metrics."""
    outcome = measure([ROOT / "launch.sh", recipe, f"output={output}", *overrides])
    outcome.plan, outcome.metrics = json.loads((output / "plan.json").read_text()), metrics(output)
    return outcome


def peer(settings, python):
    """Measures benchmarks/peers.py, and reads back its steps' seconds and losses."""
    outcome = measure([*python, "-m", "benchmarks.peers", json.dumps(settings)])
    return outcome, json.loads(re.search(r"RESULT (\{.*?\})", outcome.output)[1])


def layout(plan):
    """Of a plan's JSON."""
    extras = {
        f"offload {plan['offload']}": plan["offload"] != "none",
        "half weights": plan["half_weights"] and not plan["zero_stage"],
        f"{plan['paged_share']:.0%} paged": plan["paged_share"],
    }
    engine = f"ZeRO-{plan['zero_stage']}" if plan["zero_stage"] else "Accelerate"
    return ", ".join([engine, *filter(extras.get, extras)])


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def _resident(statuses):
    """The files stay open, since on a small machine the time to open them would come out of the run's."""
    kibibytes = set()  # a child between fork and exec shows its parent's pages, to the byte
    for status in statuses:
        with suppress(OSError):
            kibibytes.add(sum(map(int, RESIDENT.findall(os.pread(status.fileno(), 2**16, 0)))))
    return sum(kibibytes)
