"""For tests: real processes on a simulated GPU. Each function skips its test where there can be none."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.simulated_gpu import build
from tests.support.processes import ROOT, Job, torchrun


@dataclass
class Interrupted:
    """A run of `fit_many` that gets SIGTERM after a step. The same run, given again, resumes."""

    run: dict | list
    stop_at: int


@dataclass
class Command:
    """In place of a run of `fit_many` on one GPU: the arguments of `export` or `predict`."""

    arguments: list


@dataclass
class Report:
    """One run of `fit_many`. The waits are the first rank's, from its first step's end to its last step's."""

    error: str | None  # the traceback
    steps: list[int]  # that it took
    stdout: str  # of a Command
    races: dict[str, int]
    waits: dict[str, int]
    waits_in_passes: dict[str, int]
    attention: dict[str, int]  # calls, by kernel
    launches: dict[str, int]  # by operation
    copied_bytes: dict[str, int]  # "to device" and "from device"
    bytes_left: int  # on the GPUs, once `fit` has returned

    def assert_clean(self):
        assert not self.error, self.error
        assert not self.races, self.races
        assert not self.waits_in_passes, self.waits_in_passes
        assert not self.bytes_left, f"{self.bytes_left} bytes are left on the GPU"


def job(command, card, count=1, env=None, **options):
    if reason := build.why_unavailable():
        pytest.skip(reason)
    on_gpu = {"DS_ACCELERATOR": "cuda"}  # an earlier test in this process may have left it at cpu
    return Job(command, build.environment(card, count) | on_gpu | (env or {}), **options)


def launch(*arguments, card, count=1, **options):
    """./launch.sh, which starts a rank for each GPU."""
    return job([ROOT / "launch.sh", *arguments], card, count, **options)


def python(*arguments, card, count=1, **options):
    """A script, or "-c" and a program on one GPU. On several, torchrun starts it."""
    start = [sys.executable] if count == 1 else torchrun(f"--nproc-per-node={count}")
    return job([*start, *arguments], card, count, **options)


def fit_many(runs, card, count=1, **options):
    """A Report for each run, all in one set of processes, since starting them takes longer than training.

    A run is a recipe as a dict, or a list of a recipe's name and its overrides. On one GPU, an error ends only its run.
    """
    with tempfile.TemporaryDirectory() as folder:
        work = [vars(run) if isinstance(run, Interrupted | Command) else {"run": run} for run in runs]
        Path(folder, "runs.json").write_text(json.dumps(work, default=str))
        python("-m", "tests.simulated_gpu.fit_many", folder, card=card, count=count, **options).succeed(1500)
        by_rank = [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(count)]
    reports = [Report(**found) for found in by_rank[0]]
    for of_another_rank in by_rank[1:]:
        for report, found in zip(reports, of_another_rank, strict=True):
            report.races |= found["races"]
            report.bytes_left += found["bytes_left"]
    return reports
