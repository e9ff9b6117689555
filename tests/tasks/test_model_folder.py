"""An export is its base's folder with new weights, and gives in plain transformers or peft what it gave in the run."""

import json
import shutil

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import models
from tests.tasks.language import (
    ARCHITECTURES,
    GPT_OSS,
    GROUPED,
    MROPE,
    MULTIMODAL,
    batch_of,
    export_of,
    own_model,
    task_of,
)
from tests.tasks.test_lora import ROWS, YARN, base_model, exported, fit, mean_loss, trained_names
from trainer import BadInput, TrainerError
from trainer.cli import commands, export
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm.export import load, merge, predict

UNBALANCED = {"output_router_logits": False}
CHANGES = {"qwen2": {"num_hidden_layers": 2}, "gpt_oss": GPT_OSS, "mixtral": UNBALANCED, "qwen2_moe": UNBALANCED}
WAYS = {"whole": {}, "lora": {"lora_rank": 2}, "qlora": {"lora_rank": 2, "quantize": "nf4"}}


def read(path):
    return json.loads(path.read_text())


def edit(path, **changes):
    path.write_text(json.dumps({key: value for key, value in (read(path) | changes).items() if value != "gone"}))


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(folder, weights):
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").rename(folder / "model.safetensors")


def served(folder):
    """As the class that its config names."""
    named = getattr(transformers, read(folder / "config.json")["architectures"][0])
    model, report = named.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not report["missing_keys"]
    return model


def dequantized(model, like):
    """`model`, with the weights that `like` holds in 4 bits rounded as bitsandbytes rounds them."""
    packed = [name for name, weight in like.named_parameters() if weight.dtype == torch.uint8]
    for name in packed:
        name = name.removeprefix("base_model.model.").replace(".base_layer", "").removesuffix("_4bit.weight")
        weight = model.get_parameter(name).data
        weight = weight.T if model.config.model_type == "gpt2" else weight
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4")))
    return model


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "gpt_oss", *MULTIMODAL])
def test_an_export_is_its_base_with_new_weights(kind, tmp_path):
    base = tmp_path / "base"
    base_model(kind, base, **CHANGES.get(kind, {}))
    rewrite(base, tensors(base) | {"mtp.fc.weight": torch.randn(3, 5)})  # which transformers does not load
    (base / "preprocessor_config.json").write_text("{}")
    before, files = (
        tensors(base),
        {path.name: path.read_bytes() for path in base.glob("*") if path.suffix != ".safetensors"},
    )
    (base / "consolidated.pth").write_text("the old weights in another format")

    for way, keys in WAYS.items():
        task, out = task_of(base, **keys), tmp_path / way
        model, batch = task.build_model(), batch_of(task, ROWS)
        assert not [name for name in trained_names(model) if "visi" in name or "visual" in name or "projector" in name]
        assert not any("small copy" in warning for warning in task.method.warnings)
        (-task.log_probs(model, batch).sum()).backward()
        torch.optim.Adam(model.parameters(), 1e-2).step()
        loss = (-task.log_probs(model.eval(), batch).sum() / batch["terms"].sum()).item()
        out.mkdir()
        task.export_model(model, model.state_dict(), out)
        if way != "whole":
            assert loss == mean_loss(PeftModel.from_pretrained(dequantized(served(base), model), out))
            merge(out, out := tmp_path / f"{way}-merged", Options())

        after = tensors(out)
        assert loss == mean_loss(served(out)), way
        assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert changed and not [name for name in changed if "mtp" in name or "visi" in name or "visual" in name]
        assert {path.name for path in out.iterdir()} == {*files, "model.safetensors"}
        assert read(out / "config.json") == read(base / "config.json")
        assert all((out / name).read_bytes() == files[name] for name in files.keys() - {"config.json"})


def test_a_tower_with_an_attention_of_its_own_does_not_stop_packing(tmp_path):
    config = own_model("gemma4", tmp_path).config.to_dict()
    models.write_shape(tmp_path, config | {"audio_config": {"num_hidden_layers": 1, "hidden_size": 32}})
    task = task_of(tmp_path)
    assert task.method.packs and not task.plan_warnings()


def test_what_a_run_changed_is_spelled_as_the_base_spells_it(tiny_lm, tmp_path, monkeypatch):
    base, out = shutil.copytree(tiny_lm, tmp_path / "base"), tmp_path / "out"
    edit(base / "config.json", rope_parameters="gone", rope_theta=50.0, dtype="gone", torch_dtype="bfloat16")
    edit(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template="old")
    (tmp_path / "t.jinja").write_text("new")
    monkeypatch.setattr("trainer.tasks.model_folder.MAX_FILE_BYTES", 20_000)
    changes = {"rope_scaling": YARN, "num_hidden_layers": 1}
    task = task_of(base, config=changes, chat_template=str(tmp_path / "t.jinja"))
    model = task.build_model().float()
    model.generation_config.max_new_tokens = 3
    out.mkdir()
    task.export_model(model, model.state_dict(), out)

    assert read(out / "config.json") == read(base / "config.json") | changes | {"torch_dtype": "float32"}
    assert read(out / "tokenizer_config.json") == read(base / "tokenizer_config.json") | {"chat_template": "new"}
    assert read(out / "generation_config.json") == read(base / "generation_config.json") | {"max_new_tokens": 3}
    assert tensors(out).keys() == {name for name in tensors(base) if "layers.1." not in name}
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 1
    assert (
        mean_loss(served(out)).expected == mean_loss(model)
        and AutoTokenizer.from_pretrained(out).chat_template == "new"
    )

    task.text.tokenizer.add_tokens(["<new>"])  # as a subclass may
    export_of(task, tmp_path / "edited")
    assert AutoTokenizer.from_pretrained(tmp_path / "edited").convert_tokens_to_ids("<new>") == 259
    shutil.rmtree(base)
    task.export_model(model, model.state_dict(), tmp_path / "alone")
    assert mean_loss(served(tmp_path / "alone")).expected == mean_loss(model)


def test_a_config_with_its_text_models_keys_at_the_top_stays_that_way(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    flat = models.SMALL | GROUPED | MROPE | {"model_type": "qwen2_5_vl", "vision_config": vision}
    models.write_shape(tmp_path, flat)
    changes = {"max_position_embeddings": 99}
    export_of(task_of(tmp_path, init="random", config={"text_config": changes}), tmp_path / "out")
    named = {"architectures": ["Qwen2_5_VLForConditionalGeneration"]}
    assert read(tmp_path / "out/config.json") == flat | changes | named


@pytest.mark.parametrize("tied", [True, False])
def test_a_pickled_base_with_no_prefix_keeps_its_names_unless_it_gains_a_head(tied, tmp_path):
    weights = own_model("gpt2", tmp_path).transformer.state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    export_of(task_of(tmp_path, config={"tie_word_embeddings": tied}), tmp_path / "out")
    prefixed = {"lm_head.weight", *(f"transformer.{name}" for name in weights)}
    assert tensors(tmp_path / "out").keys() == (weights.keys() if tied else prefixed)
    assert not (tmp_path / "out/pytorch_model.bin").exists()


def test_a_multimodal_run_is_served_as_it_trained_and_an_earlier_one_resumes(tmp_path, monkeypatch):
    base = tmp_path / "base"
    own = base_model("qwen3_5", base)
    keys = {"name": base, "lora_rank": 2, "lora_targets": ["q_proj", "out_proj"], "lora_train": ["norm"]}
    loss = fit(tmp_path / "run", **keys)["eval/loss"]
    assert loss == mean_loss(PeftModel.from_pretrained(served(base), tmp_path / "run/model")) != mean_loss(own).expected
    assert loss == mean_loss(exported(tmp_path / "run"))
    plan = read(tmp_path / "run/plan.json")
    assert plan["parameters"] - plan["trainable"] == own.num_parameters()
    assert not any("visual" in name for name in tensors(tmp_path / "run/model"))

    with monkeypatch.context() as release:  # which loaded the text class alone, and stored no notes
        release.setattr("trainer.tasks.causal_lm.base_model._auto_class", lambda *_: AutoModelForCausalLM)
        fit(tmp_path / "old", overrides=["train.save_every=2"], **keys)
    edit(tmp_path / "old/run.json", notes="gone")
    loss = fit(tmp_path / "old", overrides=["train.save_every=2", "train.max_steps=3"], **keys)["eval/loss"]
    export.main([str(tmp_path / "old"), str(tmp_path / "merged"), "--merge"])
    assert (
        loss == mean_loss(served(tmp_path / "merged")) and tensors(tmp_path / "merged").keys() == tensors(base).keys()
    )
    assert read(tmp_path / "merged/config.json") == read(base / "config.json")


@pytest.mark.parametrize("tied", [True, False])
def test_a_marker_that_the_base_never_trained_is_learned(tied, tmp_path):
    own = base_model("llama", tmp_path / "base", tie_word_embeddings=tied)
    for layer in (own.lm_head, own.model.embed_tokens):
        layer.weight.data[258:] = layer.weight.data[258].clone()  # <end>, and two spare rows
    own.save_pretrained(tmp_path / "base")
    chats = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}] * 4
    keys = {"name": tmp_path / "base", "lora_rank": 2}
    fit(tmp_path / "run", chats, ["train.max_steps=30", "train.schedule=constant", "data.max_length=32"], **keys)
    model = PeftModel.from_pretrained(own, tmp_path / "run/model")
    ids = torch.tensor([models.tokenizer().encode("<user>q<end>\n<assistant>a")])
    assert model(ids).logits[0, -1].softmax(0)[258] > 0.9  # with its row frozen, at most a third
    if tied:
        fit(tmp_path / "text", [{"text": "no marker"}] * 4, **keys)
        assert not read(tmp_path / "text/model/adapter_config.json")["trainable_token_indices"]


def test_under_lora_a_weight_that_the_base_lacks_is_trained_or_refused(tmp_path):
    base_model("llama", tmp_path, tie_word_embeddings=False)
    rewrite(tmp_path, {name: weight for name, weight in tensors(tmp_path).items() if name != "lm_head.weight"})
    with pytest.raises(BadInput, match=r"lacks lm_head\.weight.* add lm_head to model\.lora_train"):
        task_of(tmp_path, lora_rank=2).build_model()
    task = task_of(tmp_path, lora_rank=2, lora_train=["lm_head"])
    model = task.build_model()
    task.export_model(model, model.state_dict(), tmp_path / "model")
    merge(tmp_path / "model", tmp_path / "merged", Options())
    for loaded in (load(tmp_path / "model", Options()), served(tmp_path / "merged")):
        assert mean_loss(loaded).expected == mean_loss(model)


def test_an_adapter_is_refused_on_a_base_that_has_changed(tiny_lm, tmp_path):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    fit(tmp_path / "run", overrides=["train.save_every=1"], name=base, lora_rank=2)
    rewrite(base, {name: weight * 1.01 for name, weight in tensors(base).items()})
    run, out = str(tmp_path / "run"), str(tmp_path / "out")
    for attempt in (
        lambda: export.main([run, out, "--merge"]),
        lambda: export.main([run, out, "--merge", "--step", "1"]),
        lambda: commands.predict([run, "a"]),
        lambda: task_of(tmp_path / "run/model").build_model(),
    ):
        with pytest.raises(BadInput, match="holds other weights than those that the adapter"):
            attempt()


def test_predict_is_greedy_whatever_the_generation_config_says(tiny_lm, tmp_path):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    edit(base / "generation_config.json", repetition_penalty=50.0, no_repeat_ngram_size=1, num_beams=3)
    model, tokenizer = served(base), models.tokenizer()
    ids = prompt = tokenizer.encode("<user>aaa<end>\n<assistant>")
    for _ in range(12):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    export_of(task_of(base, lora_rank=2), tmp_path / "adapter")
    for folder in (base, tmp_path / "adapter"):
        assert list(predict(folder, ["aaa"], Options(max_tokens=12))) == [tokenizer.decode(ids[len(prompt) :])]


def test_a_model_that_overflows_fp16_is_named(tmp_path):
    own = base_model("gemma2", tmp_path / "base")
    own.model.layers[0].post_feedforward_layernorm.weight.data[:] = 60000
    own.save_pretrained(tmp_path / "base")
    with pytest.raises(TrainerError, match=r"overflows fp16.*plan\.precision=bf16"):
        fit(tmp_path / "run", overrides=["plan.precision=fp16"], name=tmp_path / "base", lora_rank=2)
