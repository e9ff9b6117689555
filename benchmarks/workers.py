"""How long a step waits for rows that each take 10 ms of Python, by the number of workers.

python -m benchmarks.workers [WORKERS ...]
"""

import sys
import time
from contextlib import redirect_stdout
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import DataLoader

import trainer
from benchmarks.outside import header, row

ROW_SECONDS, BATCH, STEPS = 0.01, 32, 30


class SlowRows:
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        until = time.thread_time() + ROW_SECONDS  # CPU time: sleeping workers would need no cores
        while time.thread_time() < until:
            pass
        return torch.randn(64)


class Slow(trainer.Task):
    def __init__(self, workers):
        self.workers = workers

    def build_model(self):
        return torch.nn.Linear(64, 1)

    def dataset(self, split):
        return DataLoader(SlowRows(), BATCH, num_workers=self.workers) if split == "train" else None

    def loss(self, model, batch):
        return (model(batch)[:, 0] - batch[:, 0]).square().sum()


def measure(workers):
    lines = []
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        train = {"batch_size": BATCH, "lr": 0.01, "save_every": 0}
        recipe = {"train": train, "hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}, "output": folder}
        trainer.fit(recipe, Slow(workers), on_step=lines.append)
    return lines


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {workers: measure(workers) for workers in map(int, sys.argv[1:] or (0, 1, 2))}
    header("workers", "wait for rows, s a step", "step, s", "host RAM, GiB", "last loss")
    for workers, lines in results.items():
        wait, step = (mean(line[f"train/{key}_seconds"] for line in lines) for key in ("data", "step"))
        memory = max(line["memory/host_gib"] for line in lines)
        row(workers, f"{wait:.3f}", f"{step:.3f}", f"{memory:.2f}", f"{lines[-1]['train/loss']:.6f}")
