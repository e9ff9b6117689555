"""The plan's speed beside what others measured on real GPUs. It needs no GPU and downloads nothing.

python -m benchmarks.published [ID ...]

published.json has each run's source and settings. Its shapes are model-written from the models' hyperparameters.
Each run is planned with the kernels that it used: transformers' own norms, attention and loss, and peft's own LoRA.
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import peft
import torch
import transformers

import trainer
from benchmarks.outside import header, row
from trainer.runtime import fusing
from trainer.utils import files

PUBLISHED = json.loads(Path(__file__).with_suffix(".json").read_text())
CLASSES = {
    "lm": transformers.AutoModelForCausalLM,
    "classify": transformers.AutoModelForSequenceClassification,
    "image": transformers.AutoModelForImageClassification,
}
# GPUs with no file, as a change to the nearest one's. The rates are from the source that configs/ cites, or NVIDIA's.
OTHER_CARDS = {
    "v100_sxm": ("v100_16gb", {"product_tflops": 95, "fp32_tflops": 14.5}),
    "rtx3090ti": ("rtx3090", {"product_tflops": 76 * 80 / 71, "bandwidth_gbs": 1008}),
}
NVLINK_GBS = {"a100_80gb": 240, "h100": 360}  # 80% of NVIDIA's figure, each way


class Published(trainer.Task):
    saves_frozen = False  # so that the base of a LoRA run is held in 16 bits, as it was in those runs

    def __init__(self, run):
        self.run, self.kind = run, run.get("task", "lm")

    def build_model(self):
        config = transformers.AutoConfig.for_model(**PUBLISHED["shapes"][self.run["model"]], use_cache=False)
        model = CLASSES[self.kind].from_config(config, attn_implementation=self.run["attention"])
        if lora := self.run["lora"]:
            adapter = peft.LoraConfig(r=lora["rank"], target_modules=lora["targets"], lora_dropout=lora["dropout"])
            return peft.get_peft_model(model, adapter)
        return model

    def dataset(self, split):
        length = self.run["length"]
        inputs = torch.zeros(3, length, length) if self.kind == "image" else torch.zeros(length, dtype=torch.long)
        return [(inputs, inputs if self.kind == "lm" else 0)] * self.batch_size if split == "train" else None

    def loss(self, model, batch):
        return model(batch[0], labels=batch[1]).loss

    @property
    def batch_size(self):
        return self.run["micro_batch_rows"] * self.run["accumulation"] * self.run["gpus"]


def predicted(run, folder):
    """Tokens or images a second."""
    name, changes = OTHER_CARDS.get(run["card"], (run["card"], {}))
    card = files.read_yaml(files.shipped("configs")[name]) | changes
    card |= {"nvlink_gbs": NVLINK_GBS[name]} if run.get("nvlink") else {}
    (folder / "card.yaml").write_text(json.dumps(card))
    task, settings = Published(run), {key: run[key] for key in ("precision", "checkpointing", "zero_stage", "offload")}
    settings |= {"micro_batch": run["micro_batch_rows"], "half_weights": run.get("half_weights", True)}
    recipe = {
        "train": {"batch_size": task.batch_size},
        "hardware": {"card": folder / "card.yaml", "count": run["gpus"], "host_gib": 1000, "device_gib": 1000},
        "plan": settings | {"offload_activations": False, "pin_memory": True},
    }
    with mock.patch.object(fusing, "fuse_rms_norm"), mock.patch.object(fusing, "fuse_lora"):
        rows_per_second = trainer.plan(recipe, task).tokens_per_second
    return rows_per_second * (1 if task.kind == "image" else run["length"])


if __name__ == "__main__":
    header("run", "source", "GPUs", "published", "predicted", "ratio")
    ratios = []
    for run in PUBLISHED["rows"]:
        if run["id"] in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as scratch:
                speed = predicted(run, Path(scratch))
            ratios.append(speed / run["tokens_per_s"])
            gpus, speeds = f"{run['gpus']} x {run['card']}", (f"{each:,.0f}" for each in (run["tokens_per_s"], speed))
            row(run["id"], run["source"], gpus, *speeds, f"{ratios[-1]:.2f}")
    close = sum(abs(ratio - 1) <= 0.2 for ratio in ratios)
    print(f"\n{close} of {len(ratios)} are within 20%. The median ratio is {median(ratios):.2f}.")
