"""QLoRA on the shape of Llama 3 8B, loaded from 16-bit files, under the caps of the cards that it is meant for."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gpu.conftest import REHEARSAL
from tests.gpu.test_card import DEVICE, capped, few, peaks, run, warm
from tests.support import models
from trainer.core.checkpoint import map_parts, write_parts

SHAPE = models.LLAMA_8B | (models.SMALL | models.GROUPED if REHEARSAL else {})
QLORA = ["model.quantize=nf4", "model.lora_rank=16", "train.lr=2e-4"]
TORCHTUNE = {"GiB": 7.4, "tokens per second": 2413}  # its published figures for a 4090, at 2 rows of 2,048 tokens


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Random weights, made one at a time, since the card need not hold them in 16 bits."""
    folder, config = tmp_path_factory.mktemp("llama"), AutoConfig.for_model(**SHAPE, dtype="bfloat16")
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()

    def values(shape):
        return torch.randn(shape, device=DEVICE) * 0.02 if len(shape) > 1 else torch.ones(shape)

    parts = write_parts(((name, values(t.shape).bfloat16()) for name, t in shapes.items()), folder)
    index = {name: part.name for part in parts for name in map_parts([part])}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    config.save_pretrained(folder)
    torch.cuda.empty_cache()
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("card", "rows", "length"), few([("rtx4090d", 2, 2048), ("rtx4090d", 1, 32768), ("v100_16gb", 1, 8192)])
)
def test_8b_in_4_bits_learns_in_the_memory_and_time_of_its_plan(card, rows, length, checkpoint, tmp_path, report):
    ids = np.random.default_rng(0).integers(0, 256, 32 if REHEARSAL else length).tolist()
    sizes = [f"data.max_length={len(ids)}", f"train.batch_size={rows}"]
    if length == 2048:  # as torchtune's run
        sizes += ["plan.checkpointing=true", f"plan.micro_batch={rows * length}"]
    outcome = run(tmp_path, checkpoint, [{"input_ids": ids}] * 5 * rows, *QLORA, *sizes, *capped(card, 32)[0])
    losses = [line["train/loss"] for line in outcome.metrics]
    found = peaks(outcome) | {"tokens per second": warm(outcome, "train/tokens_per_second"), "losses": losses}
    published = {"torchtune, published": TORCHTUNE} if length == 2048 else {}
    report[f"QLoRA on 8B, {rows} x {length} tokens, as on a {card}"] = found | published

    assert losses[-1] < losses[0] and outcome.plan["offload"] == "none"
    assert found["host"]["measured"] <= outcome.plan["host"]["limit_gib"]
    if not REHEARSAL:
        assert found["device"]["measured"] <= outcome.plan["device"]["limit_gib"]
        assert found["allocated"]["predicted"] == pytest.approx(found["allocated"]["measured"], rel=0.1)
        assert found["step seconds"]["predicted"] == pytest.approx(found["step seconds"]["measured"], rel=0.2)
