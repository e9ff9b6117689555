"""The manual's examples of subclasses and of a frozen base."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import trainer
from tests.support import models, reference
from tests.support.docs import example
from tests.support.processes import QUIET


def run(code):
    names = {"__name__": __name__}
    exec(code, names)
    return names


def test_a_loss_from_log_probs(tiny_lm, token_file, tmp_path):
    task = run(example("class RowMean("))["RowMean"]({"name": str(tiny_lm)}, {"train": str(token_file)})
    result = trainer.fit({"output": tmp_path / "run", "train": {"max_steps": 1, "batch_size": 13}}, task, QUIET)
    own = AutoModelForCausalLM.from_pretrained(tiny_lm)
    means = [loss.item() / terms for loss, terms in (reference.language_loss(own, row) for row in models.token_rows())]
    assert result.metrics["train/loss"] == pytest.approx(np.mean(means), abs=1e-4)


def test_an_augmentation_of_ones_own():
    task = run(example("class SometimesGrey("))["SometimesGrey"](
        {"size": "tiny", "image_size": 32}, {"train": "synthetic"}
    )
    rows = [task.augment((Image.new("RGB", (32, 32), "red"), 1), np.random.default_rng(seed)) for seed in range(20)]
    assert len({image.getpixel((9, 9)) for image, _ in rows}) == 2
    assert task.collate(rows)[0].shape == (20, 3, 32, 32)


def test_a_frozen_base_is_not_saved(tiny_lm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainer, "fit", lambda recipe, task, fit=trainer.fit: fit(recipe, task, QUIET), raising=False)
    code = example("class Probe(") + example("task=Probe()")
    names = run(code.replace("EleutherAI/pythia-70m", str(tiny_lm)))
    files = list(names["result"].output.rglob("*.safetensors"))
    assert len(files) > 1 and not any("embed_tokens" in key for file in files for key in load_file(file))
    exported = load_file(names["result"].output / "model/model.safetensors")
    assert torch.equal(names["model"]["head"].weight, exported["head.weight"])
