"""Predicted against measured peaks, on real runs that load, train, evaluate, save and export.

python -m benchmarks.memory [built | paged | unseen | quantized | optimizers | limited] [row numbers]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.outside import header, layout, row, train
from tests.support.models import write_jsonl, write_shape

PYTHIA, SMOL, GPT2 = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
QWEN = {
    "model_type": "qwen2",
    "hidden_size": 640,
    "intermediate_size": 3456,
    "num_hidden_layers": 10,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
BLOOM = {"model_type": "bloom", "hidden_size": 1024, "n_layer": 8, "n_head": 16, "vocab_size": 32000}
QLORA = ["model.lora_rank=16", "model.quantize=nf4"]
# (model, processes, ZeRO stage, offload, precision, checkpointing, further overrides)
RUNS = {
    "built": [  # the memory model was checked against these while it was written
        (PYTHIA, 1, 0, "none", "fp32", False),
        (PYTHIA, 2, 1, "none", "fp32", False),
        (PYTHIA, 2, 1, "none", "bf16", True),
        (PYTHIA, 2, 2, "none", "bf16", False),
        (PYTHIA, 2, 3, "none", "bf16", False),
        (PYTHIA, 1, 1, "optimizer", "bf16", False),
        (PYTHIA, 2, 2, "optimizer", "bf16", True),
        (PYTHIA, 1, 3, "all", "bf16", True),
        (SMOL, 2, 0, "none", "bf16", True),
        (SMOL, 1, 2, "none", "fp32", False),
        (SMOL, 2, 3, "optimizer", "fp32", True),
        (SMOL, 1, 0, "none", "fp32", False, "model.lora_rank=16"),
        (GPT2, 1, 0, "none", "bf16", False),
        (GPT2, 2, 2, "optimizer", "fp32", False),
        (GPT2, 1, 3, "none", "fp32", True),
        (GPT2, 1, 3, "all", "fp32", False, "model.lora_rank=16"),
    ],
    "paged": [  # half weights and paged state; the model's terms for them were counted from the code
        (PYTHIA, 1, 0, "none", "bf16", False, "plan.half_weights=true"),
        (PYTHIA, 1, 0, "none", "bf16", True, "plan.half_weights=true", "plan.paged_share=0.5"),
        (PYTHIA, 1, 0, "none", "fp32", False, "plan.paged_share=1"),
        (SMOL, 2, 0, "none", "bf16", True, "plan.half_weights=true", "plan.paged_share=0.5"),
        (PYTHIA, 2, 2, "none", "bf16", False, "plan.paged_share=0.5"),
        (GPT2, 2, 3, "none", "fp32", True, "plan.paged_share=1"),
    ],
    "unseen": [  # and these were run only afterwards
        ("EleutherAI/pythia-410m", 1, 0, "none", "fp32", True, "model.lora_rank=8"),
        (QWEN, 1, 3, "optimizer", "bf16", True),
        (QWEN, 2, 2, "none", "fp32", False),
        (BLOOM, 1, 1, "optimizer", "bf16", False),
        ("microsoft/resnet-50", 1, 0, "none", "fp32", False, "plan.micro_batch=24", "train.batch_size=24"),
    ],
    "quantized": [
        (SMOL, 1, 0, "none", "fp32", True, *QLORA),
        ("EleutherAI/pythia-410m", 1, 0, "none", "fp32", True, *QLORA),
        (PYTHIA, 2, 2, "none", "fp32", False, *QLORA),
        (PYTHIA, 1, 0, "none", "bf16", True, *QLORA),
    ],
    "optimizers": [
        (PYTHIA, 1, 0, "none", "fp32", True, "train.optimizer=adamw_8bit"),
        (PYTHIA, 1, 0, "none", "fp32", True, "train.optimizer=torch.optim:Adafactor"),
        (PYTHIA, 1, 2, "none", "fp32", True, "train.optimizer=torch.optim:SGD", "train.optimizer_args.momentum=0.9"),
    ],
}
LIMITS = (8.0, 3.7)


def overrides(folder, model):
    if "resnet" in model:
        data = ["data.train=synthetic", "data.eval=2"]
        return ["cnn_transformer", "model.size=null", f"model.name={model}", *data, "train.max_steps=2"]
    rng = np.random.default_rng(0)  # the lowest ids are special tokens, whose embeddings LoRA would then train too
    rows = write_jsonl(
        folder / "rows.jsonl", [{"input_ids": rng.integers(100, 30000, 256).tolist()} for _ in range(20)]
    )
    name = [f"model.name={model}"]
    if isinstance(model, dict):
        name = [f"model.name={write_shape(folder / model['model_type'], model)}", "model.init=random"]
    return ["pythia_2p8b", *name, f"data.train={rows}", "data.eval=2", "data.max_length=256", "train.max_steps=2"]


def figures(outcome):
    predicted = outcome.plan["host"]["peak_gib"]
    return f"{predicted:.2f}", f"{outcome.peak_gib:.2f}", f"{predicted / outcome.peak_gib - 1:+.1%}"


def accuracy(folder, runs):
    header("model", "processes", "layout", "precision", "checkpointing", "predicted", "measured", "error")
    for model, count, stage, offload, precision, checkpointing, *more in runs:
        plan = f"zero_stage={stage} offload={offload} precision={precision} checkpointing={checkpointing}"
        settings = [f"plan.{setting}" for setting in plan.split()] + ["plan.micro_batch=512"]
        settings += ["plan.half_weights=false"] * (stage == 0)
        size = [f"hardware.count={count}", f"train.batch_size={4 * count}"]  # two micro-batches a rank
        outcome = train(*overrides(folder, model), *settings, *size, *more)
        name = f"{model['model_type']} shape" if isinstance(model, dict) else model.split("/")[1]
        name += " + QLoRA" if QLORA[1] in more else " + LoRA" * any("lora" in override for override in more)
        name += "".join(f", {each.split('=')[1]}" for each in more if each.startswith("train.optimizer="))
        cells = name, count, layout(outcome.plan), precision, "yes" if checkpointing else "no"
        row(*cells, *figures(outcome))


def limited(folder):
    header("hardware.host_gib", "the plan", "predicted", "measured", "error")
    for limit in LIMITS:
        outcome = train(*overrides(folder, PYTHIA), "train.batch_size=8", f"hardware.host_gib={limit}")
        plan = outcome.plan
        chosen = f"{plan['engine']}, {plan['micro_batch']} tokens{', checkpointing' * plan['checkpointing']}"
        row(limit, chosen, *figures(outcome))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for part in sys.argv[1:2] or [*RUNS, "limited"]:
            if part == "limited":
                limited(Path(scratch))
            else:
                accuracy(Path(scratch), [RUNS[part][int(number) - 1] for number in sys.argv[2:]] or RUNS[part])
