"""Packing and the chunked loss against each model's own loss, which transformers gives one row at a time."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from tests.support import models, reference
from tests.tasks.language import ARCHITECTURES, batch_of, gradients, objective_of, own_model, rows_of, task_of
from trainer import BadInput
from trainer.tasks.causal_lm import head, method
from trainer.tasks.causal_lm.task import CausalLM

PADDED = {"bloom", "qwen2_moe", "phimoe", "mamba", "lfm2"}
LLAMA4 = {"head_dim": 8, "num_key_value_heads": 2, "intermediate_size": 16, "num_local_experts": 2}
ROWS = models.token_rows(count=6, longest=30)


def own_loss(model, rows=ROWS):
    return sum(reference.language_loss(model, row)[0] for row in rows)


def assert_own_loss_and_gradients(task, own, model=None, **settings):
    expected = own_loss(own)
    expected.backward()
    objective = objective_of(task, model, **settings)
    sums = objective(batch_of(task, ROWS))
    sums["loss"].backward()
    assert sums["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients(objective.model), gradients(own), atol=2e-3, rtol=1e-3)
    return sums


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_loss_and_gradients_are_the_models_own(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 16)
    own, task = own_model(kind, tmp_path), task_of(tmp_path)
    assert task.pads_rows == (kind in PADDED)
    assert task.method.logit_transform is not None, "the full logits would be made"
    assert_own_loss_and_gradients(task, own)


def test_longrope_goes_by_each_rows_length_when_rows_are_padded(tmp_path):
    own, task = own_model("phi3", tmp_path), task_of(tmp_path)
    task.method = method.fastest_method(own, task.max_length, may_pack=False)
    assert not task.method.packs
    assert_own_loss_and_gradients(task, own)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])  # packed, and padded
def test_a_router_is_balanced_under_lora_and_checkpointing(kind, tmp_path):

    own, task = own_model(kind, tmp_path), task_of(tmp_path, lora_rank=2)
    model = task.build_model()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    own = get_peft_model(own, LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    own.load_state_dict(model.state_dict())
    sums = assert_own_loss_and_gradients(task, own, model, checkpointing=True)
    each = [own(torch.tensor([row["input_ids"]])).aux_loss * reference.language_loss(own, row)[1] for row in ROWS]
    assert sums["aux_loss"].item() == pytest.approx(sum(each).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes", "warning"),
    [
        ("llama", {}, None),
        ("mixtral", {}, None),
        ("mixtral", {"output_router_logits": False}, "output_router_logits is false"),
        ("llama4_text", {"output_router_logits": True, **LLAMA4}, "transformers computes none"),
        ("bamba", {"z_loss_coefficient": 0.1, "mamba_n_heads": 4, "mamba_chunk_size": 8}, "The rest is left out"),
    ],
)
def test_a_part_of_the_loss_that_is_not_trained_is_named(kind, changes, warning, tmp_path):
    own_model(kind, tmp_path, **changes)
    assert [warning in line for line in task_of(tmp_path).plan_warnings()] == ([True] if warning else [])


def test_lora_on_mamba_trains_every_adapter(tmp_path):
    own, task = own_model("mamba", tmp_path), task_of(tmp_path, lora_rank=2)
    model = task.build_model()
    loss = task.loss(model, batch_of(task, ROWS))
    loss.backward()
    assert loss.item() == pytest.approx(own_loss(own).item(), rel=1e-5)
    assert {gradient.any().item() for name, gradient in gradients(model).items() if "lora_B" in name} == {True}


def test_lora_dropout_on_fused_experts_names_its_key(tmp_path):
    own_model("qwen3_moe", tmp_path)
    with pytest.raises(BadInput, match=r"does not work with lora_dropout.*Change .*model\.lora_dropout"):
        task_of(tmp_path, lora_rank=2, lora_dropout=0.1).build_skeleton()


def test_a_70b_shape_is_proven_without_drawing_a_random_number(tmp_path, monkeypatch):
    monkeypatch.setattr(method, "_proven", {})
    before = torch.get_rng_state()
    task = task_of(models.write_shape(tmp_path, models.LLAMA_70B))
    assert task.method.packs and task.method.logit_transform
    assert torch.equal(torch.get_rng_state(), before)


def test_a_shortcut_is_dropped_for_a_model_that_only_looks_ordinary(tmp_path, monkeypatch):
    forward = LlamaForCausalLM.forward

    def unusual(self, input_ids, labels=None, **others):
        embeddings = self.model.embed_tokens(input_ids).cumsum(1)  # tokens meet outside the attention
        output = forward(self, inputs_embeds=embeddings, **others)
        output.logits = output.logits.clamp(max=1)
        output["loss"] = None if labels is None else self.loss_function(output.logits, labels, self.vocab_size)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", unusual)
    monkeypatch.setattr(method, "_proven", {})
    own, task = own_model("llama", tmp_path), task_of(tmp_path)
    assert task.pads_rows and task.method.logit_transform is None
    assert_own_loss_and_gradients(task, own)


def test_a_subclass_may_build_another_model(tmp_path):
    class Mine(CausalLM):
        def build_model(self):
            return AutoModelForCausalLM.from_pretrained(tmp_path / "built")

    own_model("llama", tmp_path / "named")
    task = task_of(tmp_path / "named", Mine)
    assert_own_loss_and_gradients(task, own_model("cohere", tmp_path / "built"))
    own_model("bloom", tmp_path / "built")
    with pytest.raises(BadInput, match="BloomForCausalLM, whose rows cannot be packed"):
        task.loss(task.build_model(), batch_of(task, ROWS))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_subclass_may_call_the_model_for_its_logits(kind, tmp_path):
    own, task = own_model(kind, tmp_path), task_of(tmp_path)
    model, rows = task.build_model(), rows_of(9, 5)
    task.loss(model, batch_of(task, rows))
    model = copy.deepcopy(model)
    for each in (model, own):
        torch.nn.init.eye_(each.lm_head.weight)  # the copy's head must read the copy's weight
    alone = [own(torch.tensor([row["input_ids"]])).logits for row in rows]
    torch.testing.assert_close(model(**batch_of(task, rows)["inputs"]).logits, torch.cat(alone, 1), atol=1e-4, rtol=0)

    ids = torch.tensor([rows[0]["input_ids"], [0] * 4 + rows[1]["input_ids"]])
    prompts = {"input_ids": ids, "attention_mask": torch.tensor([[1] * 9, [0] * 4 + [1] * 5]), "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompts), own.generate(**prompts))


def test_remote_code_runs_only_on_request(tmp_path):
    models.write_shape(tmp_path, {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}})
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match=r"model\.trust_remote_code=true"):
        CausalLM({"name": str(tmp_path)}, {"train": "unused"})
    assert not (tmp_path / "ran").exists()
