"""What one training step of a full-size model asks of a GPU, counted on the simulated one. It needs no GPU.

python -m benchmarks.counted [CASE ...] [key=value ...] [--card 4090d] [--operations]
"""

import argparse
import json
import math
import os
import struct
import sys
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch

from tests.simulated_gpu import build, counts
from tests.simulated_gpu.cards import CARDS

EFFICIENCY = 0.85  # the fraction of the data sheet's rates that a kernel is taken to reach
SHORTEST_KERNEL = 2e-6  # seconds
HOST_GIB = 64


@dataclass(frozen=True)
class Case:
    shape: str  # in tests/support/models.py
    lengths: str  # "dolly" or "full"
    batch_size: int
    max_length: int
    lora_rank: int = 0
    quantize: str | None = None
    optimizer: str = "adamw"


CASES = {
    "pythia": Case("PYTHIA_2P8B", "dolly", 32, 1024),
    "pythia-8bit": Case("PYTHIA_2P8B", "dolly", 32, 1024, optimizer="adamw_8bit"),
    "qwen": Case("QWEN_1P8B", "dolly", 32, 1024),
    "qlora": Case("QWEN_7B", "full", 4, 2048, lora_rank=16, quantize="nf4"),
    "lora": Case("LLAMA_8B", "full", 2, 2048, lora_rank=16),
}


class Counted(BaseException):
    """Ends a run at its second step, before it saves anything."""


def write_model(folder, case):
    """A checkpoint whose weights are a sparse file of zeros."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support import models

    is_fp16 = case.shape.startswith("PYTHIA")  # as it is published
    config = AutoConfig.for_model(**getattr(models, case.shape), dtype="float16" if is_fp16 else "bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    entries, size = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in weights.items():
        start, size = size, size + 2 * weight.numel()
        entries[name] = {"dtype": "F16" if is_fp16 else "BF16", "shape": weight.shape, "data_offsets": [start, size]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    return folder


def row_lengths(case):
    """Of four steps. Dolly's have a median of 129 tokens and a mean of 193."""
    if case.lengths == "full":
        return [case.max_length] * 4 * case.batch_size
    lengths = np.random.default_rng(0).lognormal(math.log(129), 0.9, 4 * case.batch_size)
    return lengths.clip(8, case.max_length).astype(int).tolist()


def rows_of(case, lengths):
    """As in Dolly, 40% of a row is supervised. All of a full row is."""
    rows = []
    for length in lengths:
        ids, prompt = [1 + at % 255 for at in range(length)], 0 if case.lengths == "full" else int(0.6 * length)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def kernel_seconds(card):
    """By operation. A launch takes the longer of its arithmetic and its memory traffic."""
    seconds = Counter()
    for launch in counts.launches:
        ideal = max(launch.flops / card.flops, launch.bytes / card.bytes_per_second)
        seconds[launch.name] += max(ideal / EFFICIENCY, SHORTEST_KERNEL)
    return seconds


def figures(card):
    """Since the counts were last cleared."""
    return {
        "kernel seconds": f"{kernel_seconds(card).total():.2f}",
        "launches": f"{len(counts.launches):,}",
        "TFLOP": f"{sum(launch.flops for launch in counts.launches) / 1e12:.0f}",
        "other GB": f"{sum(launch.bytes for launch in counts.launches if not launch.flops) / 1e9:.0f}",
        "GB in": f"{counts.copied_bytes['to device'] / 1e9:.1f}",
        "GB out": f"{counts.copied_bytes['from device'] / 1e9:.1f}",
        "waits": counts.waits.total(),
        "races": counts.races.total(),
    }


def count_ours(case, model, card, overrides):
    """The figures of the second step, with the plan that the trainer chooses by itself."""
    import trainer
    from benchmarks.outside import layout
    from tests.support.models import write_jsonl

    output, found = model.parent / "run", {}
    rows = write_jsonl(model.parent / "rows.jsonl", rows_of(case, row_lengths(case)))
    adapter = {"lora_rank": case.lora_rank, "quantize": case.quantize} if case.lora_rank else {}
    recipe = {
        "task": "causal_lm",
        "model": {"name": str(model), **adapter},
        "data": {"train": str(rows), "max_length": case.max_length},
        "train": {"batch_size": case.batch_size, "optimizer": case.optimizer, "shuffle": False, "save_every": 0},
        "hardware": {"disk_gib": 500},
        "wandb": {"mode": "disabled"},
        "output": str(output),
    }

    def on_step(metrics):
        if metrics["step"] == 1:
            counts.clear()
            return
        found.update(figures(card) | {"peak GiB": f"{metrics['memory/allocated_gib']:.1f}"})
        raise Counted

    try:
        with suppress(Counted):
            trainer.fit(recipe, overrides=overrides, on_step=on_step)
    except trainer.DoesNotFit:
        return {"settings": "does not fit"}
    plan = json.loads((output / "plan.json").read_text())
    settings = [layout(plan), *["checkpointing"] * plan["checkpointing"], f"{plan['micro_batch']:,} tokens"]
    planned = plan["device"]["peak_gib"] - plan["device"]["parts"]["runtime"]
    return {"settings": ", ".join(settings), **found, "planned GiB": f"{planned:.1f}"}


def pretend_to_have_ram():
    """Paged state is never touched, so the planner is told of RAM that this machine need not have."""
    ram = psutil.virtual_memory()._replace(total=HOST_GIB * 2**30, available=(HOST_GIB - 4) * 2**30)
    psutil.virtual_memory = lambda: ram
    zero_ = torch.Tensor.zero_
    torch.Tensor.zero_ = lambda tensor: tensor if tensor.is_cpu and tensor.is_pinned() else zero_(tensor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"cases ({', '.join(CASES)}), and overrides of their recipes")
    parser.add_argument("--card", choices=CARDS, default="4090d")
    parser.add_argument("--operations", action="store_true", help="also list the costliest operations and the waits")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if reason := build.why_unavailable():
        sys.exit(reason)
    if "SIMULATED_GPU" not in os.environ:  # it is set up as Python starts
        os.execve(sys.executable, sys.orig_argv, os.environ | build.environment(options.card, shapes_only=True))

    from benchmarks.outside import header, row

    pretend_to_have_ram()
    card = CARDS[options.card]
    columns = ["settings", *figures(card), "peak GiB", "planned GiB"]
    header("case", "trainer", *columns)
    for name in names:
        with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            found = count_ours(CASES[name], write_model(Path(folder, "model"), CASES[name]), card, overrides)
        row(name, "lean-trainer", *(found.get(column, "") for column in columns))
        if options.operations:
            print(*(f"{op} {seconds:.3f}" for op, seconds in kernel_seconds(card).most_common(20)), sep=", ")
            print(dict(counts.waits + counts.races))


if __name__ == "__main__":
    main()
