"""LoRA's keys, adapters to go on from and new tokens, against plain peft and transformers."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import trainer
from tests.support import models, reference
from tests.support.processes import QUIET
from tests.tasks.language import batch_of, gradients, own_model, rows_of, task_of
from trainer import BadInput
from trainer.runs import identity
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm import export
from trainer.tasks.causal_lm.task import CausalLM

ROWS = models.token_rows(count=4, longest=12)
EXPERTS = {"intermediate_size": 48, "num_key_value_heads": 2, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def fit(output, rows=ROWS, overrides=(), **model):
    """Two steps at a high rate. It evaluates on its training rows, so the last figure is the trained model's."""
    file = str(models.write_jsonl(output.with_suffix(".jsonl"), rows))
    recipe = {"task": "causal_lm", "model": model, "data": {"train": file, "eval": file, "max_length": 16}}
    recipe |= {"train": {"max_steps": 2, "batch_size": 4, "lr": 2e-2}, "output": output}
    return trainer.fit(recipe, overrides=[*QUIET, "plan.engine=accelerate", "plan.micro_batch=64", *overrides]).metrics


def mean_loss(model, rows=ROWS):
    sums, counts = zip(*(reference.language_loss(model, row) for row in rows), strict=True)
    return pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)


def exported(output, **options):
    return AutoPeftModelForCausalLM.from_pretrained(output / "model", **options)


def with_new_tokens(folder, count):
    """A tokenizer, and rows that use its last token. The tiny models have 2 rows to spare."""
    tokenizer = models.tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(count)])
    tokenizer.save_pretrained(folder)
    return [{name: [*ids, len(tokenizer) - 1, 7] for name, ids in row.items()} for row in ROWS]


def base_model(kind, folder, **changes):
    own = own_model(kind, folder, **changes)
    models.tokenizer().save_pretrained(folder)
    return own


def trained_names(model):
    return {name.removeprefix("base_model.model.") for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("kind", "count", "whole"),
    [("llama", 5, []), ("gpt_neox", 2, ["final_layer_norm"]), ("gpt2", 5, ["wte"]), ("phi", 5, ["embed_tokens"])],
)
def test_new_tokens_train_and_peft_loads_them_twice_over(kind, count, whole, tmp_path):
    own = base_model(kind, tmp_path / "base", **{"intermediate_size": 16} if kind == "phi" else {})
    rows = with_new_tokens(tmp_path / "words", count)
    keys = {"name": tmp_path / "base", "tokenizer": tmp_path / "words", "lora_rank": 2, "lora_train": whole}
    first = fit(tmp_path / "first", rows, **keys)
    model = exported(tmp_path / "first")
    assert first["eval/loss"] == mean_loss(model, rows)

    embed, old = model.get_input_embeddings(), own.get_input_embeddings().weight
    start = old[260] if count == 2 else old.mean(0)
    assert 1e-3 < (embed(torch.tensor(258 + count)) - start).abs().max() < 0.05
    assert torch.equal(embed(torch.arange(259)), old[:259]) == (kind in ("llama", "gpt_neox"))
    through_head = model.get_output_embeddings()(torch.eye(32)).T
    assert torch.allclose(through_head, embed(torch.arange(len(through_head)))) == own.config.tie_word_embeddings

    if count == 5:
        second = fit(tmp_path / "second", rows, name=tmp_path / "first/model")
        assert second["eval/initial_loss"] == pytest.approx(first["eval/loss"], rel=1e-5)
        shutil.rmtree(tmp_path / "first")
        assert second["eval/loss"] == mean_loss(exported(tmp_path / "second"), rows)
        assert second["eval/loss"] < first["eval/loss"]


def test_full_finetuning_grows_the_embedding_and_never_shrinks_it(tiny_lm, tmp_path):
    assert task_of(tiny_lm).vocabulary == 261 > len(models.tokenizer())
    assert all("lora_" in name for name in trained_names(task_of(tiny_lm, lora_rank=2).build_skeleton()))
    rows = with_new_tokens(tmp_path / "words", 5)
    metrics = fit(tmp_path / "run", rows, name=tiny_lm, tokenizer=tmp_path / "words")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert model.config.vocab_size == 264 and metrics["eval/loss"] == mean_loss(model, rows)


def test_an_adapter_from_peft_keeps_its_own_frozen_embeddings(tiny_lm, tmp_path):
    own = AutoModelForCausalLM.from_pretrained(tiny_lm)
    own.get_input_embeddings().weight.data *= 2
    own = get_peft_model(own, LoraConfig(r=3, target_modules=["v_proj"], use_rslora=True, init_lora_weights=False))
    own.peft_config["default"].base_model_name_or_path = "/moved/away"
    own.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with pytest.raises(BadInput, match=r"/moved/away.*Set model\.name to that model"):
        task_of(tmp_path / "adapter")
    metrics = fit(tmp_path / "run", name=tiny_lm, adapter=tmp_path / "adapter")
    assert metrics["eval/initial_loss"] == mean_loss(own)
    assert metrics["eval/loss"] == mean_loss(exported(tmp_path / "run"))


@pytest.fixture(scope="module")
def adapter(tiny_lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_lm), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}, {"model_type": "gpt2"}]
)
def test_an_adapter_of_another_model_is_refused_without_weights(changes, adapter, tmp_path):
    models.write_shape(tmp_path, {"model_type": "llama"} | models.SMALL | models.GROUPED | changes)
    with pytest.raises(BadInput, match="does not fit"):
        task_of(tmp_path, adapter=adapter).build_skeleton()


def test_keys_that_contradict_an_adapter_are_named(adapter, tiny_lm, tmp_path):
    with pytest.raises(BadInput, match=r"model\.lora_rank is 4, but .* has 2"):
        task_of(adapter, lora_rank=4)
    with pytest.raises(BadInput, match=r"model\.adapter: .* has no adapter_config"):
        task_of(tiny_lm, adapter=str(tiny_lm))
    with_new_tokens(tmp_path, 1)
    with pytest.raises(BadInput, match="export --merge"):
        task_of(adapter, tokenizer=str(tmp_path))
    assert "model.lora_targets is not used" in task_of(adapter, lora_targets=["q_proj"]).plan_warnings()[0]


def test_only_the_named_modules_train(tiny_lm):
    model = task_of(tiny_lm, lora_rank=2, lora_targets="1.mlp.up_proj", lora_train=["model.norm"]).build_model()
    adapted = {f"model.layers.1.mlp.up_proj.lora_{side}.default.weight" for side in "AB"}
    assert trained_names(model) == {*adapted, "model.norm.modules_to_save.default.weight"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantize": "nf4"}, r"model\.quantize .* Set model\.lora_rank"),
        ({"lora_targets": ["q_proj"]}, r"model\.lora_targets is for LoRA"),
        ({"lora_rank": 2, "lora_targets": []}, r"model\.lora_targets"),
        ({"lora_rank": 2, "lora_targets": ["query"]}, r"query matches no module.*k_proj"),
        ({"lora_rank": 2, "lora_targets": ["q_proj", "vproj"]}, r"vproj matches no module.*Did you mean v_proj"),
        ({"lora_rank": 2, "lora_targets": ["mlp"]}, r"LoRA cannot be put on .* model\.lora_targets"),
        ({"lora_rank": 2, "lora_train": ["lmhead"]}, r"model\.lora_train: lmhead .*Did you mean lm_head"),
        ({"config": {"atention_dropout": 0.1}}, r"model\.config\.atention_dropout .*Did you mean attention_dropout"),
        ({"config": {"hidden_size": "wide"}}, r"model\.config: .*hidden_size"),
        ({"config": {"rope_scaling": {"type": "yarm"}}}, "yarm"),
    ],
)
def test_a_bad_setting_is_named_before_any_weight_loads(keys, message, tiny_lm, tmp_path):
    shutil.copy(tiny_lm / "config.json", tmp_path)
    with pytest.raises(BadInput, match=message):
        task_of(tmp_path, **keys).build_skeleton()


@pytest.mark.parametrize(
    ("kind", "changes", "keys", "experts"),
    [
        ("mixtral", {}, {}, True),
        ("mixtral", {}, {"lora_targets": ["q_proj", "w2"]}, True),
        ("phimoe", {}, {}, False),  # its router is a linear layer that returns a tuple
        (
            "gpt_oss",
            EXPERTS | {"num_local_experts": 4, "head_dim": 8},
            {"lora_targets": ["q_proj", "experts.down_proj"]},
            True,
        ),
        ("jamba", EXPERTS | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1}, {}, False),
    ],
)
def test_every_adapter_of_a_mixture_trains_and_loads(kind, changes, keys, experts, tmp_path):
    own_model(kind, tmp_path, **changes)
    task = task_of(tmp_path, lora_rank=2, **keys)
    model = task.build_model()
    loss = task.loss(model, batch_of(task, ROWS))
    (loss["loss"] if isinstance(loss, dict) else loss).backward()
    assert all(gradient.any() for name, gradient in gradients(model).items() if "lora_B" in name)
    assert any("experts" in name for name in trained_names(model)) == experts
    assert any("experts get no adapter" in line for line in task.plan_warnings()) != experts

    torch.optim.SGD(model.parameters(), 0.1).step()
    task.export_model(model, model.state_dict(), tmp_path / "model")
    ids = torch.tensor([rows_of(9)[0]["input_ids"]])
    torch.testing.assert_close(exported(tmp_path)(ids).logits, model.eval()(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_scaling_keeps_the_models_own_base_frequency(key, tmp_path):
    own_model("llama", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    own = AutoModelForCausalLM.from_pretrained(tmp_path, rope_parameters=YARN | {"rope_theta": 50.0})
    task = task_of(tmp_path, config={key: YARN})
    count = sum(reference.language_loss(own, row)[1] for row in ROWS)
    assert task.loss(task.build_model(), batch_of(task, ROWS)).item() / count == mean_loss(own)


def test_weights_that_the_files_do_not_give_are_named(tiny_lm, tmp_path, capsys):
    task_of(tiny_lm).build_model()
    assert "at random" not in capsys.readouterr().err
    task_of(tiny_lm, config={"num_hidden_layers": 3}).build_model()
    assert "lacks 9 weights, such as model.layers.2." in capsys.readouterr().err
    with pytest.raises(BadInput, match=r"embed_tokens.weight as \[261, 32\], but its config needs \[300, 32\]"):
        task_of(tiny_lm, config={"vocab_size": 300}).build_model()

    task = task_of(tiny_lm, lora_rank=2, init="random")
    model = task.build_model()
    task.export_model(model, model.state_dict(), tmp_path)
    with pytest.raises(BadInput, match="adapter on random weights"):
        export.load(tmp_path, Options())


def test_a_resume_goes_by_the_content_of_the_first_adapter(adapter, tiny_lm, tmp_path):
    fit(tmp_path / "run", name=tiny_lm, adapter=adapter)
    moved = shutil.copytree(adapter, tmp_path / "moved")
    fit(tmp_path / "run", name=tiny_lm, adapter=moved)
    shutil.copy(tmp_path / "run/model/adapter_model.safetensors", moved)
    with pytest.raises(BadInput, match="other weights than before"):
        fit(tmp_path / "run", name=tiny_lm, adapter=moved)


def test_an_adapter_remembers_the_config_that_it_was_trained_under(tiny_lm, tmp_path):
    metrics = fit(tmp_path / "run", name=tiny_lm, lora_rank=2, config={"rms_norm_eps": 0.1})
    overrides = json.loads((tmp_path / "run/model/base_model.json").read_text())["config"]
    assert metrics["eval/loss"] == mean_loss(exported(tmp_path / "run", **overrides))
    assert metrics["eval/loss"] != mean_loss(exported(tmp_path / "run"))
    assert task_of(tmp_path / "run/model").config.rms_norm_eps == 0.1


def test_a_revision_gives_the_config_the_weights_and_the_adapters_base(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, depth in (("main", "a" * 40, 2), ("early", "b" * 40, 1)):
        own = base_model("llama", repository / "snapshots" / commit, num_hidden_layers=depth)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    task = CausalLM({"name": "someone/tiny", "revision": "early", "lora_rank": 2}, {"train": "unused"})
    model = task.build_model()
    task.export_model(model, model.state_dict(), tmp_path / "model")
    export.merge(tmp_path / "model", tmp_path / "merged", Options())
    loaded = [export.load(tmp_path / name, Options()) for name in ("model", "merged")]
    for each in (model, exported(tmp_path), task_of(tmp_path / "model").build_model(), *loaded):
        assert mean_loss(each).expected == mean_loss(own)
    assert identity.describe_model("someone/tiny", True, "early")["num_hidden_layers"] == 1
