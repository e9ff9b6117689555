"""The plan of each shipped recipe on each GPU. It needs no GPU, and downloads only small models' configs.

python -m benchmarks.cards [large | RECIPE ...]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import trainer
from benchmarks.outside import header, layout, row
from tests.support import models
from trainer.core.terminal import counted
from trainer.utils import files

# (card, count, GiB of RAM)
MACHINES = [
    ("v100_16gb", 1, 55.9),
    ("v100_32gb", 1, 55.9),
    ("rtx4090d", 1, 32),
    ("rtx4090d", 2, 32),
    ("lovelace_46gb", 1, 16),
    ("lovelace_46gb", 5, 256),
]
SHAPES = {"pythia_2p8b": models.PYTHIA_2P8B, "qwen_1p5b": models.QWEN_1P8B, "qwen_7b_qlora": models.QWEN_7B}

# (shape, card, tokens a row, rows a step, model.quantize, keys to turn on)
LARGE = [
    ("LLAMA_8B", "rtx4090d", 2048, 2, "nf4"),
    ("LLAMA_8B", "rtx4090d", 2048, 2, "nf4", "plan.checkpointing"),
    ("LLAMA_8B", "v100_16gb", 8192, 8, "nf4"),
    ("LLAMA_8B", "rtx4090d", 32768, 8, "nf4"),
    ("LLAMA_8B", "rtx4090d", 12288, 8, None),
    ("QWEN_14B", "v100_16gb", 2048, 8, "nf4"),
    ("QWEN_14B", "rtx4090d", 8192, 8, "nf4"),
    ("QWEN_32B", "rtx4090d", 1024, 8, "nf4"),
    ("QWEN_32B", "lovelace_46gb", 8192, 8, "nf4"),
]


def describe(plan):
    if not plan.fits:
        return "does not fit"
    extras = {"unpinned": not plan.pin_memory, "checkpointing": plan.checkpointing}
    extras["activation offload"] = plan.offload_activations
    size = counted(plan.micro_batch, plan.size_unit)
    return ", ".join([layout(plan.to_dict()), plan.precision, *filter(extras.get, extras), size])


def plans_of(name):
    with TemporaryDirectory() as scratch:
        shape = [f"model.name={models.write_shape(Path(scratch, name), SHAPES[name])}"] if name in SHAPES else []
        for card, count, ram in MACHINES:
            machine = f"hardware={{card: {card}, count: {count}, host_gib: {ram}}}"
            plan = trainer.plan(name, overrides=[*shape, machine])
            peaks = (f"{memory.peak_gib:.1f}" for memory in (plan.device, plan.host))
            row(name, f"{count} x {card}", ram, describe(plan), *peaks, f"{plan.step_seconds:.3g}")


def large_models():
    header("shape", "base", "GPU", "a step", "plan", "GPU GiB", "host GiB", "tokens a second")
    for shape, card, length, rows, quantize, *turned_on in LARGE:
        with TemporaryDirectory() as scratch:
            model = {"name": models.write_shape(Path(scratch), getattr(models, shape)), "quantize": quantize}
            sizes = {"data.max_length": length, "train.batch_size": rows} | dict.fromkeys(turned_on, True)
            machine = {"card": card, "count": 1, "host_gib": 32}
            plan = trainer.plan("qwen_7b_qlora", overrides={"model": model, "hardware": machine} | sizes)
        peaks = (f"{memory.peak_gib:.1f}" for memory in (plan.device, plan.host))
        case = shape.lower(), quantize or "16 bits", card, f"{rows} x {length:,}"
        row(*case, describe(plan), *peaks, f"{plan.tokens_per_second:,.0f}")


def recipes(names):
    header("recipe", "GPUs", "RAM", "plan", "GPU GiB", "host GiB", "seconds a step")
    # A process for each recipe: what an earlier one left in memory would count as a custom task's data.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        list(pool.map(plans_of, names))


if __name__ == "__main__":
    large_models() if sys.argv[1:] == ["large"] else recipes(sys.argv[1:] or files.shipped("recipes"))
