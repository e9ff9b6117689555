"""Where the time of a run's steps goes, by torch's profiler.

python -m benchmarks.profile RECIPE [key=value ...]
"""

import sys
from tempfile import TemporaryDirectory
from unittest import mock

import torch

import trainer
from benchmarks.outside import header, row
from trainer.core import loop
from trainer.runtime import setup

if __name__ == "__main__":
    setup.tune_process()  # as the command does
    profiler = torch.profiler.profile()

    def profiled(*arguments, train=loop.train):
        with profiler:
            return train(*arguments)

    with TemporaryDirectory() as folder, mock.patch.object(loop, "train", profiled):
        alone = ["data.eval=0", "train.save_every=0", "wandb.mode=disabled", f"output={folder}"]
        trainer.fit(sys.argv[1], overrides=[*sys.argv[2:], *alone])
    times = {event.key: event.self_device_time_total or event.self_cpu_time_total for event in profiler.key_averages()}
    header("operation", "share")
    for name in sorted(times, key=times.get, reverse=True)[:20]:
        row(name, f"{times[name] / sum(times.values()):.1%}")
