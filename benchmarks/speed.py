"""The trainer beside HF Trainer and TRL: the same model, token ids, loss mask, rows a step, precision and threads.

python -m benchmarks.speed [TABLE ...] [--data ROWS] [--steps N] [--repeats N] [--only PATTERN]
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.outside import HAS_BF16, header, peer, row, train
from tests.support.models import write_jsonl
from tests.support.processes import torchrun
from trainer.tasks.causal_lm.task import CausalLM

ROWS_A_STEP = 32
SAME = ["train.lr=5e-6", "train.schedule=constant", "train.warmup_steps=0", "train.shuffle=false", "data.eval=0"]
SAME += ["train.save_every=0", "train.weight_decay=0"]
# table -> (model, precision, processes); two processes run ZeRO-2 with the optimizer offloaded
TABLES = {
    "fp32": ("EleutherAI/pythia-160m", "fp32", 1),
    "bf16": ("EleutherAI/pythia-160m", "bf16", 1),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "fp32", 1),
    "zero2": ("EleutherAI/pythia-160m", "fp32", 2),
}
IMAGES = ["cnn_transformer", "data={train: synthetic, augment: false, flip: false, classes: 10}", "train.batch_size=8"]
GROUPED, TUNED_TRL = {"train_sampling_strategy": "group_by_length"}, {"peer": "trl", "gradient_checkpointing": False}
# TRL always uses its chunked, memory-saving loss, and checkpoints unless it is told not to.
PEERS = {
    "HF Trainer, defaults": {},
    "TRL, defaults": {"peer": "trl"},
    **{f"HF Trainer, batch {size}": {"micro_batch": size} for size in (1, 2, 4)},
    "HF Trainer, batch 1, checkpointing": {"micro_batch": 1, "gradient_checkpointing": True},
    **{f"HF Trainer, batch {size}, grouped by length": GROUPED | {"micro_batch": size} for size in (2, 4, 8)},
    "TRL, batch 1": TUNED_TRL | {"micro_batch": 1},
    "TRL, batch 1, checkpointing": {"peer": "trl", "micro_batch": 1},
    **{
        f"TRL, batch {size}, {name}": TUNED_TRL | {"micro_batch": size} | way
        for size in (2, 4, 8)
        for name, way in (("padding-free", {"padding_free": True}), ("grouped by length", GROUPED))
    },
}
ZERO_2 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
}


@dataclass
class Sample:
    seconds: float
    peak_gib: float
    loss: float


def ours(*overrides):
    outcome = train(*overrides, *SAME)
    seconds = sum(line["train/step_seconds"] for line in outcome.metrics)
    return Sample(seconds, outcome.peak_gib, np.mean([line["train/loss"] for line in outcome.metrics]))


def theirs(settings):
    processes = settings.get("processes", 1)
    start = torchrun(f"--nproc-per-node={processes}") if processes > 1 else [sys.executable]
    outcome, result = peer(settings, start)
    return Sample(sum(result["seconds"]), outcome.peak_gib, np.mean(result["losses"]))


def typical_rows(task, count):
    """Rows at evenly spaced quantiles of the whole source's lengths, shuffled."""
    corpus = task.dataset("train")
    by_length = np.argsort(task.row_sizes(corpus), kind="stable")
    chosen = np.random.default_rng(0).permutation(
        by_length[((np.arange(count) + 0.5) / count * len(corpus)).astype(int)]
    )
    return [{name: ids.tolist() for name, ids in corpus[index].items()} for index in chosen]


def needed_flops(task, rows):
    """Of the matrix products that no trainer can avoid: the blocks on each token, the head on supervised ones."""
    model = task.build_skeleton()
    blocks = sum(p.numel() for block in task.checkpoint_blocks(model) for p in block.parameters())
    lengths = np.array([len(each["input_ids"]) for each in rows])
    supervised = sum(label != -100 for each in rows for label in each["labels"][1:])
    attention = model.config.num_hidden_layers * model.config.hidden_size * (lengths**2).sum()
    return 6 * (blocks * lengths.sum() + model.get_output_embeddings().weight.numel() * supervised + attention)


def bare_flops_per_second(precision):
    """The best that a large matrix product reaches here."""
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" and HAS_BF16 else torch.float32)
    times = []
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def sample(name, run):
    found = run()
    print(f"{name}: {found}", file=sys.stderr, flush=True)
    return found


def report(samples, unit, work, ideal_seconds=None):
    header("trainer", "runs", f"{unit}/s", "range", "peak GiB", "range", "share of a bare product", "loss")
    for name, runs in samples.items():
        speeds, peaks = [work / run.seconds for run in runs], [run.peak_gib for run in runs]
        share = f"{ideal_seconds * median(speeds) / work:.0%}" if ideal_seconds else ""
        digits = 0 if unit == "tokens" else 2
        speed = f"{median(speeds):.{digits}f}", f"{min(speeds):.{digits}f} to {max(speeds):.{digits}f}"
        memory = f"{median(peaks):.2f}", f"{min(peaks):.2f} to {max(peaks):.2f}"
        row(name, len(runs), *speed, *memory, share, f"{runs[0].loss:.4f}")


def language_recipe(rows, model, precision, processes):
    recipe = ["pythia_2p8b", f"model.name={model}", f"data.train={rows}", "train.epochs=1"]
    recipe += [f"plan.precision={precision}", f"hardware.count={processes}"]
    return recipe + ["plan.zero_stage=2", "plan.offload=optimizer"] * (processes > 1)


def language_table(options, folder, model, precision, processes):
    """Every setting runs once. Then the defaults, the fastest, the leanest and this trainer run in turns."""
    task = CausalLM({"name": model}, {"train": options.data})
    rows = typical_rows(task, options.steps * ROWS_A_STEP)
    path = write_jsonl(folder / "rows.jsonl", rows)
    work = {"model": model, "rows": str(path), "batch_size": ROWS_A_STEP, "precision": precision}
    recipe = language_recipe(path, model, precision, processes)
    if processes > 1:
        work |= {"processes": processes, "deepspeed": ZERO_2, "ddp_backend": "gloo"}

    runs = {name: partial(theirs, work | own) for name, own in PEERS.items() if re.search(options.only, name)}
    samples = {name: [sample(name, run)] for name, run in runs.items()}
    fastest = min(samples, key=lambda name: samples[name][0].seconds)
    leanest = min(samples, key=lambda name: samples[name][0].peak_gib)
    limit = f"hardware.host_gib={samples[leanest][0].peak_gib:.2f}"
    finalists = {name: runs[name] for name in runs if name in ("HF Trainer, defaults", fastest, leanest)}
    finalists["lean-trainer"] = partial(ours, *recipe)
    # With plan.force it takes its leanest plan, even if that leaves less than its margin.
    finalists[f"lean-trainer, {limit}"] = partial(ours, *recipe, limit, "plan.force=true")
    bare = bare_flops_per_second(precision)
    for turn in range(options.repeats):
        for name, run in finalists.items():
            if len(samples.setdefault(name, [])) <= turn:
                samples[name].append(sample(name, run))
        bare = max(bare, bare_flops_per_second(precision))  # a shared machine's speed drifts between turns
    tokens = sum(len(each["input_ids"]) for each in rows)
    print(f"\n{model}, {precision}, {processes} processes: {tokens:,} tokens; a bare product: {bare / 1e9:.0f} GFLOP/s")
    if precision == "bf16" and not HAS_BF16:
        print("This CPU has no bf16 arithmetic. Every trainer used the stand-in of benchmarks/emulation.")
    report(samples, "tokens", tokens, needed_flops(task, rows) / bare)


def image_table(options):
    steps = options.steps + 1
    work = {"size": "base", "image_size": 224, "batch_size": 8, "steps": steps, "micro_batch": 8}
    runs = {
        "plain torch": partial(theirs, work),
        "lean-trainer": partial(ours, *IMAGES, f"train.max_steps={steps}"),
    }
    turns = [[sample(name, run) for name, run in runs.items()] for _ in range(options.repeats)]
    report(dict(zip(runs, zip(*turns, strict=True), strict=True)), "images", 8 * steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", default=[*TABLES, "images"], help=f"of {', '.join(TABLES)}, images")
    parser.add_argument("--data", default="databricks/databricks-dolly-15k")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the peers' settings to run")
    chosen = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for table in chosen.tables:
            if table == "images":
                image_table(chosen)
            else:
                language_table(chosen, Path(scratch), *TABLES[table])
