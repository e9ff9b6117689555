"""Activation offload lets the blocks' inputs go, changes no bit, and is planned as it runs."""

from dataclasses import replace
from weakref import ref

import pytest
import torch
from torch import nn

import trainer
from tests.planner.test_trace import plain, unabridged
from tests.support import models, reference
from tests.support.processes import QUIET
from tests.support.tasks import Dropping, Normed
from trainer.core import activations
from trainer.planner.profile import Profile
from trainer.runtime.fusing import fused_objective
from trainer.tasks.loading import Splits

KEPT = plain(checkpointing=True, micro_batch=128)
OFFLOADED = replace(KEPT, offload_activations=True)


class Strided(Dropping):
    """Its second block is given a view, with an offset and gaps."""

    def loss(self, model, batch):
        return model[1](model[0](batch[0]).transpose(0, 1)[1::2]).square().sum()


def language_task(folder, **model):
    models.language_model("qwen2", attention_dropout=0.1).save_pretrained(folder)
    return trainer.CausalLM({"name": str(folder)} | model, {"train": "unused", "max_length": 64})


def one_pass(task, rows, settings):
    """The loss and the gradients, and for each block whether its input's storage outlived the forward pass."""
    torch.manual_seed(0)
    objective, storages = fused_objective(task, task.build_model().train(), settings, torch.device("cpu")), []
    for block in task.checkpoint_blocks(objective.model):
        block.register_forward_pre_hook(
            lambda _, args, kwargs: storages.append(ref([*args, *kwargs.values()][0].untyped_storage())),
            with_kwargs=True,
        )
    loss = objective(task.collate(rows))["loss"]
    alive = [storage() is not None for storage in storages]
    loss.backward()
    return [loss, *(p.grad for p in objective.parameters() if p.requires_grad)], alive


@pytest.mark.parametrize("kind", ["whole", "lora", Dropping, Strided, Normed])
def test_the_storage_is_let_go_and_no_bit_changes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "PIECE_BYTES", 400)  # so that a tensor takes several, and part of the last
    task = language_task(tmp_path, lora_rank=2 * (kind == "lora")) if isinstance(kind, str) else kind()
    rows = [task.largest_row()[0]] * 2 if isinstance(kind, str) else task.dataset("train")
    (expected, held), (found, alive) = one_pass(task, rows, KEPT), one_pass(task, rows, OFFLOADED)
    assert len(held) > 1 and all(held[1:]) and not any(alive[1:])  # the first block's input may be the batch
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_plan_moves_each_blocks_input_from_the_gpu_to_the_host(tmp_path):
    task, one = language_task(tmp_path), 128 * 32 * 4
    found = Profile(Splits(task, 0), on_gpu=False)
    kept, offloaded = found.cost(KEPT), found.cost(OFFLOADED)
    assert (found.method, kept.offloaded, offloaded.offloaded) == ("traced", 0, 6 * one)
    assert 5 * one <= kept.peak - offloaded.peak <= 6 * one
    assert offloaded.peak == pytest.approx(unabridged(task, OFFLOADED, [found.row] * 2).peak, rel=0.02)


@pytest.mark.parametrize("stage", [0, pytest.param(3, marks=pytest.mark.needs("engines/deepspeed"))])
def test_a_run_has_the_same_losses(stage, tmp_path, tiny_lm, token_file, monkeypatch):
    calls, to_host = [], activations.to_host
    monkeypatch.setattr(activations, "to_host", lambda flat, pin: calls.append(type(flat)) or to_host(flat, pin))

    def losses(offload):
        recipe = {"task": "causal_lm", "model": {"name": tiny_lm}, "data": {"train": token_file, "max_length": 64}}
        plan = {"zero_stage": stage, "offload": "none", "micro_batch": 64, "offload_activations": offload}
        output = tmp_path / str(offload)
        trainer.fit(recipe | {"train": reference.TRAIN, "plan": plan, "output": output}, overrides=QUIET)
        assert (torch.Tensor in calls) == offload
        return [line["train/loss"] for line in reference.metrics(output)]

    linear = nn.functional.linear
    assert losses(False) == losses(True)
    assert nn.functional.linear is linear  # ZeRO-3's own would change every later trace


def test_offload_with_nothing_to_offload_is_refused_or_named():
    class Flat(Normed):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 1))

    with pytest.raises(trainer.BadInput, match=r"contradicts plan.checkpointing=false"):
        trainer.plan({"plan": {"offload_activations": True, "checkpointing": False}}, Normed())
    assert "offload saves nothing" in " ".join(trainer.plan({"plan": {"offload_activations": True}}, Flat()).reasons)
