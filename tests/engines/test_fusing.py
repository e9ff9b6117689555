"""The fused RMSNorm, LoRA and gradient accumulation, against the libraries' own code."""

import copy
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import trainer
from tests.support import models, reference
from tests.support.processes import QUIET
from trainer.engines import gradients
from trainer.runtime import fusing


def fused(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        fusing.fuse_rms_norm(module)
        fusing.fuse_lora(module)
    return model


def loss_gradients_and_operations(model):
    ids = torch.arange(24).view(2, 12)
    with torch.profiler.profile() as profile:
        loss = model(ids, labels=ids).loss
    loss.backward()
    return loss, [p.grad for p in model.parameters()], {event.key for event in profile.key_averages()}


def randomized(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name or "lora_B" in name:
            parameter.data.normal_()
    return model


@pytest.mark.parametrize(("name", "is_plain"), [("llama", True), ("gemma2", False)])  # Gemma adds 1 to the weight
def test_a_norm_is_fused_only_where_it_equals_torchs(name, is_plain):
    model = randomized(models.language_model(name))
    *found, operations = loss_gradients_and_operations(fused(model))
    torch.testing.assert_close(found, loss_gradients_and_operations(model)[:2])
    assert ("aten::rms_norm" in operations) == is_plain


class OwnRMSNorm(torch.nn.Module):
    def __init__(self, of_variance=None, after=None, dim=-1):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.randn(4)), 1e-6
        self.of_variance, self.after, self.dim = of_variance, after, dim

    def forward(self, inputs):
        variance = (self.of_variance or torch.clone)(inputs.square().mean(self.dim, keepdim=True))
        return (self.after or torch.clone)(inputs * (variance + self.eps).rsqrt() * self.weight)


def test_each_norm_of_a_class_keeps_its_own_values_and_gradients():
    options = [{}, {"after": torch.tanh}, {"after": torch.nn.SiLU()}, {"of_variance": torch.detach}, {"dim": 2}]
    norms = torch.nn.ModuleList(OwnRMSNorm(**each) for each in options)
    inputs = torch.randn(2, 3, 5, 4, requires_grad=True)
    for norm, fast in zip(norms, fused(norms), strict=True):
        results = [(outputs, torch.autograd.grad(outputs.sum(), inputs)) for outputs in (fast(inputs), norm(inputs))]
        torch.testing.assert_close(*results)
    assert "forward" in vars(fused(norms)[0])


@pytest.mark.parametrize(
    ("options", "is_plain"), [({"use_rslora": True}, True), ({"use_dora": True}, False), ({"lora_bias": True}, False)]
)
def test_plain_lora_adds_into_the_bases_output(options, is_plain):
    config = peft.LoraConfig(r=4, lora_alpha=7, target_modules=["query_key_value", "dense"], **options)
    model = randomized(peft.get_peft_model(models.language_model("gpt_neox"), config))
    *found, operations = loss_gradients_and_operations(fused(model))
    torch.testing.assert_close(found, loss_gradients_and_operations(model)[:2], atol=1e-5, rtol=1e-4)
    assert ("aten::addmm_" in operations) == is_plain


def test_fused_blocks_share_one_compiled_graph():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = OwnRMSNorm()

        def forward(self, inputs):
            return inputs + self.norm(inputs)

    inputs = torch.randn(2, 4)
    for block in fused(torch.nn.ModuleList([Block(), Block()])):
        torch.testing.assert_close(torch.compile(block.forward, backend=backend)(inputs), block(inputs))
    assert len(graphs) == 1


def test_gradients_that_the_products_add_follow_a_plain_loop(tiny_lm, token_file, tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "LARGE_WEIGHT", 1)
    recipe = {"task": "causal_lm", "model": {"name": tiny_lm}, "data": {"train": token_file, "max_length": 64}}
    plan = {"precision": "fp16", "half_weights": True, "micro_batch": 64, "checkpointing": False}
    with mock.patch.object(gradients._AddingLinear, "backward", wraps=gradients._AddingLinear.backward) as backward:
        trainer.fit(recipe | {"train": reference.TRAIN, "plan": plan, "output": tmp_path}, overrides=QUIET)
    assert backward.call_count > 6 * 14  # more than one micro-batch in each of 6 steps, of 14 layers
    model = AutoModelForCausalLM.from_pretrained(tiny_lm, attn_implementation="eager")
    expected = reference.train(model, models.token_rows(), reference.language_loss)
    weights = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    reference.assert_follows(expected, tmp_path, weights, 2e-2, 6e-3)
