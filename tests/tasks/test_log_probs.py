"""Each row's log-probability, and heads that peft has wrapped, against the plain forward pass of each row alone."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import models
from tests.tasks.language import batch_of, gradients, objective_of, own_model, task_of
from trainer.tasks.causal_lm import head, method
from trainer.tasks.causal_lm.task import CausalLM

ROWS = [*models.token_rows(count=4, longest=30), {"input_ids": [5, 6, 7], "labels": [-100] * 3}]
UPSTREAM = torch.tensor([0.5, -2.0, 0.0, 1.25, 3.0])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 8)


def own_log_probs(model):
    def alone(row):
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        return -F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")

    return torch.stack([alone(row) for row in ROWS])


class MostLogits(TorchDispatchMode):
    """The most tokens that had their logits at one time. A tensor as large as the head itself is not counted."""

    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (261,) and result.shape != (32, 261):
            self.tokens = max(self.tokens, result.numel() // 261)
        return result


def assert_as_own(task, model, own, chunked):
    """Both the log-probabilities, under unequal upstream gradients, and the loss."""
    batch = batch_of(task, ROWS)
    for ours, factors in ((task.log_probs, UPSTREAM), (task.loss, -torch.ones(len(ROWS)))):
        model.zero_grad(), own.zero_grad()
        expected = own_log_probs(own)
        (expected @ factors).backward()
        with MostLogits() as most:
            found = ours(model, batch)
            (found @ factors if found.ndim else found).backward()
        torch.testing.assert_close(found, expected if found.ndim else -expected.sum(), atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(gradients(model), gradients(own), atol=2e-3, rtol=1e-3)
        assert (most.tokens <= 8) == chunked


@pytest.mark.parametrize(
    ("kind", "changes", "chunked"),
    [
        ("llama", {}, True),  # tied
        ("llama", {}, False),
        ("phi", {"intermediate_size": 48}, True),  # with a bias
        ("gemma2", {}, True),  # capped
        ("cohere", {}, True),  # scaled
        ("bloom", {}, True),  # padded
        ("bloom", {}, False),
    ],
)
def test_log_probs_and_their_gradients_are_the_models_own(kind, changes, chunked, tmp_path):
    own, task = own_model(kind, tmp_path, **changes), task_of(tmp_path)
    task.method = task.method if chunked else replace(task.method, logit_transform=None)
    assert_as_own(task, task.build_model(), own, chunked)


@pytest.mark.parametrize("half_weights", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_log_probs_in_mixed_precision(precision, half_weights, tmp_path):
    class Weighted(CausalLM):
        def loss(self, model, batch):
            return (self.log_probs(model, batch) * UPSTREAM).sum()

    own, task = own_model("gpt_neox", tmp_path), task_of(tmp_path, Weighted)
    (own_log_probs(own) @ UPSTREAM).backward()
    objective = objective_of(task, precision=precision)
    objective.to(objective.compute_dtype if half_weights else torch.float32)
    objective(batch_of(task, ROWS))["loss"].backward()
    for layer in ("get_output_embeddings", "get_input_embeddings"):
        found, right = (getattr(each, layer)().weight.grad.float() for each in (objective.model, own))
        assert (found - right).norm() < 0.05 * right.norm()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("options", "chunked"),
    [
        ({}, "always"),
        ({"target_modules": ["q_proj", "lm_head"]}, "never"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "always"),
        ({"modules_to_save": ["lm_head"]}, "always"),
        ({"modules_to_save": ["embed_tokens"]}, "always"),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, "always"),
        ({"trainable_token_indices": [5, 6, *ROWS[0]["labels"][-1:]]}, "untied"),
        ({"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [5, 6]}}, "never"),
    ],
)
def test_peft_may_wrap_the_head_and_the_embeddings(options, chunked, tied, tmp_path):
    own, task = own_model("llama", tmp_path, tie_word_embeddings=tied), task_of(tmp_path)
    own, model = (
        get_peft_model(each, LoraConfig(r=2, **{"target_modules": ["q_proj"]} | options))
        for each in (own, task.build_model())
    )
    for parameter in own.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    model.load_state_dict(own.state_dict())
    assert_as_own(task, model, own, chunked == "always" or (chunked == "untied" and not tied))
    with model.disable_adapter(), torch.no_grad():
        base = own_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path))
        torch.testing.assert_close(task.log_probs(model, batch_of(task, ROWS)), base, atol=1e-4, rtol=1e-5)


def test_a_model_in_4_bits_is_proven_and_runs_in_chunks(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(method, "_proven", {})
    own_model("llama", tmp_path, intermediate_size=64)
    task = task_of(tmp_path)

    def quantized():
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
        torch.manual_seed(0)
        return get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).train()

    model = quantized()
    assert_as_own(task, model, quantized(), chunked=True)
    assert model.loss_method.packs and not model.loss_method.warnings
