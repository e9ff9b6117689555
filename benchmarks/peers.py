"""One run of another trainer, with the settings in its argument. It prints its steps' seconds and losses."""

import json
import shlex
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import torch
import transformers


class Clock(transformers.TrainerCallback):
    """A step's time runs from the end of the one before, so it includes fetching the data."""

    def __init__(self):
        self.seconds, self.losses = [], []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        if not args.deepspeed:  # so that the first step has the memory of the later ones
            for parameter in model.parameters():
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))
            self.seconds.append(time.perf_counter() - self.started)
            self.started = time.perf_counter()


def pad(rows):
    def column(name, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    ids = column("input_ids", -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": column("labels", -100)}


def prepare_deepspeed(processes):
    import deepspeed
    from torch.utils import cpp_extension

    cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)  # or no op links from a path with a space
    if processes == 1:  # a lone rank exchanges nothing, and this op takes a minute to compile
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def train(model, rows, batch_size, precision, peer="hf", micro_batch=8, processes=1, cap_gib=None, **options):
    """`rows` is a file of token ids. `options` are the peer's own arguments."""
    clock = Clock()
    if "deepspeed" in options:
        prepare_deepspeed(processes)
    if cap_gib and torch.cuda.is_available():  # of the allocator, as the trainer caps its own
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap_gib * 2**30 / torch.cuda.mem_get_info()[1]))
    with TemporaryDirectory() as folder:
        arguments = {
            "output_dir": folder,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": batch_size // micro_batch // processes,
            "learning_rate": 5e-6,
            "lr_scheduler_type": "constant",
            "num_train_epochs": 1,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": precision == "bf16",
            "fp16": precision == "fp16",
            "train_sampling_strategy": "sequential",
        } | options
        common = {
            "model": transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            "train_dataset": datasets.Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines()))),
            "callbacks": [clock],
        }
        if peer == "hf":
            transformers.Trainer(args=transformers.TrainingArguments(**arguments), data_collator=pad, **common).train()
        else:
            import trl

            trl.SFTTrainer(args=trl.SFTConfig(max_length=None, **arguments), **common).train()
    return {"seconds": clock.seconds, "losses": clock.losses}


def plain_torch(size, image_size, batch_size, steps, micro_batch):
    """The CNN+Transformer in the shortest loop that trains it, on the same generated images."""
    from trainer.tasks.image_classification.task import ImageClassification

    task = ImageClassification({"size": size, "image_size": image_size}, {"train": "synthetic", "augment": False})
    torch.manual_seed(0)
    model, rows = task.build_model(), task.dataset("train")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6, weight_decay=0.0, fused=True)
    seconds, losses = [], []
    for step in range(steps):
        started, total = time.perf_counter(), 0.0
        for start in range(step * batch_size, (step + 1) * batch_size, micro_batch):
            images, labels = task.collate([rows[index] for index in range(start, start + micro_batch)])
            logits = model(task.pixels.scale(images, channels_last=True))
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / batch_size
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        losses.append(total)
    return {"seconds": seconds, "losses": losses}


if __name__ == "__main__":
    settings = json.loads(sys.argv[-1])
    print("RESULT", json.dumps((plain_torch if "image_size" in settings else train)(**settings)))
