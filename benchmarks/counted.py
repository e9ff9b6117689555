"""What one training step of a full-size model asks of a GPU, counted on the simulated one. It needs no GPU.

python -m benchmarks.counted [CASE ...] [key=value ...] [--card 4090d] [--operations] [--peers [PATTERN]]
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import struct
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from itertools import product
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
COLUMNS = ["settings", "kernel seconds", "launches", "TFLOP", "other GB", "GB in", "GB out", "waits", "races"]
COLUMNS += ["peak GiB", "planned GiB"]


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


@dataclass(frozen=True)
class Peer:
    """HF Trainer with rows grouped by length, or TRL's SFTTrainer with no padding."""

    trainer: str
    weights: str  # "fp32" under autocast, as exact as ours, or "bf16", in which small updates are lost
    optimizer: str
    micro_batch: int
    checkpointing: bool

    def __str__(self):
        checkpointing = ["checkpointing"] * self.checkpointing
        return ", ".join([f"{self.weights} weights", self.optimizer, *checkpointing, f"batch {self.micro_batch}"])


def peer_series(case):
    """Each series goes from its fastest setting to its leanest, so the first that fits is its best."""
    if case.lora_rank:  # peft keeps the adapter in fp32, and the base does not change
        states = [("bf16", "adamw_torch_fused")]
    elif case.optimizer == "adamw_8bit":
        states = [("fp32", "adamw_8bit"), ("bf16", "adamw_8bit")]
    else:
        states = [("fp32", "adamw_torch_fused"), ("bf16", "adamw_torch_fused")]
    sizes = [size for size in (32, 16, 8, 4, 2, 1) if size <= case.batch_size]
    for trainer, state, checkpointing in product(("HF Trainer", "TRL"), states, (False, True)):
        yield [Peer(trainer, *state, size, checkpointing) for size in sizes]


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
        "operations": {name: round(seconds, 3) for name, seconds in kernel_seconds(card).most_common(20)},
        "places": dict(counts.waits + counts.races),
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


def peer_steps(case, peer):
    """The lengths of the rows of our first two steps. HF Trainer groups them at its best: a batch has no padding."""
    lengths = np.reshape(row_lengths(case), (4, -1))[:2]
    if peer.trainer == "HF Trainer":
        batches = np.sort(lengths).reshape(2, -1, peer.micro_batch)
        return batches.mean(-1).round().astype(int).repeat(peer.micro_batch, -1)
    return lengths


def longest_steps(case, peer):
    """Two short steps with the largest batches of an epoch. Grouping puts the full rows together."""
    lengths = np.reshape(row_lengths(case), (4, -1))[:2, : 2 * peer.micro_batch]
    lengths[:, :: 1 if peer.trainer == "HF Trainer" else peer.micro_batch] = case.max_length
    return lengths


def count_trl_as_with_triton():
    """On a GPU, TRL's loss skips unsupervised tokens, and gives each tile of logits to one Triton kernel."""
    from trl.kernels import chunked_logprob
    from trl.trainer import sft_trainer, utils  # noqa: F401

    from tests.simulated_gpu import streams

    utils._use_triton = lambda device: True
    chunked_logprob._forward_tile = lambda tile, *_, **__: streams.launch("triton", [tile], [])
    chunked_logprob._backward_tile = lambda tile, *_, **__: streams.launch("triton", [tile], [tile])


def count_peer(case, folder, card, peer, steps):
    """The figures of the second step, or OutOfMemoryError. `steps` has the lengths of each step's rows."""
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.peers import pad
    from tests.support.models import tokenizer

    found = {}

    class Count(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                counts.clear()
            elif state.global_step == 2:
                found.update(figures(card))

    half = torch.bfloat16 if card.is_ampere_or_newer else torch.float16
    loading = {"dtype": torch.float32 if peer.weights == "fp32" else half, "device_map": {"": 0}}
    if case.quantize:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": half}
        loading["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **loading)
    if case.lora_rank:
        lora = peft.LoraConfig(r=case.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    model.config.use_cache = False
    arguments = {
        "output_dir": folder.parent / "peer",
        "per_device_train_batch_size": peer.micro_batch,
        "gradient_accumulation_steps": steps.shape[1] // peer.micro_batch,
        "gradient_checkpointing": peer.checkpointing,
        "optim": peer.optimizer,
        "bf16": half == torch.bfloat16,
        "fp16": half == torch.float16,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = datasets.Dataset.from_list(rows_of(case, steps.flatten()))
    common = {"model": model, "train_dataset": rows, "callbacks": [Count()]}
    if peer.trainer == "TRL":
        config = trl.SFTConfig(max_length=None, padding_free=case.lengths != "full", **arguments)
        trl.SFTTrainer(args=config, processing_class=tokenizer(), **common).train()
    else:
        transformers.Trainer(args=transformers.TrainingArguments(**arguments), data_collator=pad, **common).train()
    return found | {"peak GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1)}


def in_a_fork(function, *arguments):
    """With a GPU of its own, since a backward pass that runs out of memory does not give it all back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def best_of_series(case, folder, card, series):
    width, parameters = 4 if series[0].weights == "fp32" else 2, (folder / "model.safetensors").stat().st_size / 2
    state = parameters * (2 * width + 2 * (1 if series[0].optimizer == "adamw_8bit" else width))
    if not case.lora_rank and state > card.total_bytes:
        return {"settings": f"{series[-1]}: weights, gradients and moments alone take {state / 2**30:.1f} GiB"}
    for peer in series:
        trials = [peer_steps] if case.lengths == "full" else [longest_steps, peer_steps]
        with suppress(torch.OutOfMemoryError):
            found = [in_a_fork(count_peer, case, folder, card, peer, steps(case, peer)) for steps in trials]
            return found[-1] | {"settings": str(peer), "peak GiB": max(each["peak GiB"] for each in found)}
    return {"settings": f"{series[-1]}: out of memory"}


def runs_of(case, card, overrides, peers):
    """Each trainer's name and figures: ours, and those of the peers' series that match the pattern `peers`."""
    with TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch, "model"), case)
        if re.search(peers or "", "lean-trainer"):
            yield "lean-trainer", in_a_fork(count_ours, case, folder, card, overrides)
        for series in peer_series(case) if peers is not None else []:
            if re.search(peers, f"{series[0].trainer}, {series[0]}"):
                yield series[0].trainer, best_of_series(case, folder, card, series)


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
    parser.add_argument("--peers", nargs="?", const="", metavar="PATTERN", help="all trainers, or those that match")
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
    if options.peers is not None:
        count_trl_as_with_triton()  # which also imports the peers once, for all the forks
    card = CARDS[options.card]
    header("case", "trainer", *COLUMNS)
    table = sys.stdout
    with redirect_stdout(sys.stderr):  # for what the trainers print
        for name in names:
            for trainer, found in runs_of(CASES[name], card, overrides, options.peers):
                with redirect_stdout(table):
                    row(name, trainer, *(found.get(column, "") for column in COLUMNS))
                    if options.operations:
                        print(found.get("operations"), found.get("places"), sep="\n")


if __name__ == "__main__":
    main()
