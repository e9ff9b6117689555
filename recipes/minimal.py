"""A whole trainer from `trainer.core` and `trainer.engines` alone: no planner, no YAML file, no run folder.

python recipes/minimal.py ENGINE [STEPS]    # accelerate or deepspeed; rerun with more steps to resume
torchrun --nproc-per-node 2 recipes/minimal.py ENGINE
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from trainer.core import checkpoint, loop, terminal
from trainer.core.batching import BatchLoader
from trainer.core.config import Settings, Train
from trainer.core.data import Split
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.engines import start_engine


class Sine(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def dataset(self, split):
        return [(x, x.sin()) for x in torch.linspace(-3, 3, 512 if split == "train" else 100).unsqueeze(1)]

    def loss(self, model, batch):
        x, y = batch
        return (model(x) - y).square().sum()  # a sum, since the loop divides by the step's number of rows


parser = argparse.ArgumentParser()
parser.add_argument("engine", choices=["accelerate", "deepspeed"])
parser.add_argument("steps", type=int, nargs="?", default=100)
args = parser.parse_args()

task, folder = Sine(), Path("runs/minimal")
train = Train(batch_size=32, lr=0.02, schedule="constant", max_steps=args.steps, eval_every=20, save_every=50)
settings = Settings(args.engine, zero_stage=2 if args.engine == "deepspeed" else 0, precision="fp32", micro_batch=8)
group = Group("cuda" if torch.cuda.is_available() else "cpu")

loader = BatchLoader(Split(task, "train", train.seed), train, group, settings)
eval_loader = BatchLoader(Split(task, "eval", train.seed), train, group, settings)  # or None, to skip evaluation
seed_everything(train.seed)  # every rank builds the same model
engine = start_engine(Objective(task, task.build_model(), settings, group.device), train, group)
latest = group.on_first_rank(lambda: checkpoint.latest_valid(folder))
done = checkpoint.load(engine, latest) if latest else 0  # the steps that an earlier run took
terminal.say(f"{done} of {args.steps} steps are done.")


def log(metrics):  # every rank calls it, but `say` prints on rank 0 only
    if "eval/loss" in metrics:
        terminal.say(f"step {metrics['step']}: loss {metrics['train/loss']:.5f}, eval {metrics['eval/loss']:.5f}")


def save(metrics, is_last):
    checkpoint.save(engine, folder, metrics, loader.position(metrics["step"]))
    group.on_first_rank(lambda: checkpoint.prune(folder, train.keep))


loop.train(engine, loader, eval_loader, loop.Callbacks(log=log, save=save), done)
engine.close()
