"""LoRA on a 4-bit base, against a plain loop of peft and bitsandbytes."""

import copy
import json
import sys

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trainer
from tests.support import models, reference
from tests.support.processes import QUIET, fit_many
from tests.tasks.language import batch_of, gradients, objective_of, own_model, task_of
from trainer import BadInput
from trainer.config import Train
from trainer.engines.optimizer_traits import traits
from trainer.modeling import placement, quantized
from trainer.objective import evaluating

ROWS = models.token_rows()
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}  # as the CPU's repacked kernel needs


def in_4_bits(folder, **changes):
    config = BitsAndBytesConfig(**NF4 | changes)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def recipe(model, rows, output, **plan):
    sections = {"model": model, "data": {"train": rows, "eval": rows, "max_length": 64}, "output": output}
    plan = {"engine": "accelerate", "micro_batch": 64} | plan
    return sections | {"task": "causal_lm", "train": reference.TRAIN | {"eval_every": 2}, "plan": plan}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    own_model("qwen2", folder, **WIDE)  # its attention has biases
    return folder


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    """The keys that start from a plain loop's first adapter, and what that loop then does."""
    folder = tmp_path_factory.mktemp("adapter")
    model = get_peft_model(in_4_bits(base), LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.save_pretrained(folder)
    curve = reference.train(model.train(), ROWS, reference.language_loss)
    curve.weights = {name: weight for name, weight in curve.weights.items() if "lora_" in name}
    return {"name": str(base), "adapter": str(folder), "quantize": "nf4"}, curve


def assert_follows(curve, output):
    weights = AutoPeftModelForCausalLM.from_pretrained(output / "model").state_dict()
    reference.assert_follows(curve, output, {name: weights[name] for name in curve.weights})


def test_one_rank_follows_the_plain_loop_across_evaluations_and_a_resume(plain, token_file, tmp_path):
    def fail(metrics):
        if metrics["step"] == 3:
            raise KeyError

    settings = recipe(plain[0], token_file, tmp_path, checkpointing=True)
    with pytest.raises(KeyError):
        trainer.fit(settings, overrides=[*QUIET, "train.save_every=2"], on_step=fail)
    steps = []
    trainer.fit(settings, overrides=QUIET, on_step=lambda metrics: steps.append(metrics["step"]))
    assert steps == [3, 4, 5, 6]
    assert_follows(plain[1], tmp_path)


def test_two_ranks_follow_the_plain_loop(plain, token_file, tmp_path):
    layouts = {"ddp": {}, "zero": {"engine": "deepspeed", "zero_stage": 2}}
    fit_many(tmp_path, 2, [recipe(plain[0], token_file, tmp_path / name, **plan) for name, plan in layouts.items()])
    for name in layouts:
        assert_follows(plain[1], tmp_path / name)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15), ("fp16", 0.02)])
def test_an_evaluation_changes_no_gradient(precision, tolerance, base, tmp_path):
    task = task_of(base, lora_rank=4, quantize="nf4")
    objective, batch = objective_of(task, precision=precision), batch_of(task, ROWS[:4])
    for name, parameter in objective.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    objective.model.save_pretrained(tmp_path)
    own = PeftModel.from_pretrained(in_4_bits(base), tmp_path, is_trainable=True).train()
    sum(reference.language_loss(own, row)[0] for row in ROWS[:4]).backward()

    placement.place_parameters(objective.model, objective.settings, torch.device("cpu"))
    for layer in quantized.layers(objective.model):
        assert hasattr(layer, "support_avx512bf16_for_cpu")
        layer.support_avx512bf16_for_cpu = True  # as on a CPU with bf16 arithmetic, where an evaluation repacks it
    with evaluating(objective.model):
        objective(batch)
    objective(batch)["loss"].backward()
    for name, expected in gradients(own).items():
        assert (gradients(objective.model)[name] - expected).norm() < tolerance * expected.norm(), name


@pytest.mark.parametrize(
    "changes",
    [{}, {"bnb_4bit_quant_storage": "bfloat16"}, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}],
)
def test_a_checkpoint_that_is_already_in_4_bits_loads(changes, base, tmp_path, capsys):
    own = in_4_bits(base, **changes).train()
    own.save_pretrained(tmp_path)
    task = task_of(tmp_path, lora_rank=2)
    objective = objective_of(task)
    placement.place_parameters(objective.model, objective.settings, torch.device("cpu"))
    expected = sum(reference.language_loss(own, row)[0] for row in ROWS[:3])
    assert objective(batch_of(task, ROWS[:3]))["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    assert sizes(task.build_skeleton()) == sizes(objective.model) and "at random" not in capsys.readouterr().err
    with pytest.raises(BadInput, match=r"is in 4 bits.* Set model\.lora_rank"):
        task_of(tmp_path)
    with pytest.raises(BadInput, match=r"model\.lora_train names a layer"):
        task_of(tmp_path, lora_rank=2, lora_train=["o_proj"]).build_skeleton()


def test_an_fp8_checkpoint_is_widened_and_other_kinds_are_refused(base, tmp_path):
    own, weights = AutoModelForCausalLM.from_pretrained(base), load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([side // 32 for side in weights[name].shape], 0.25)
        own.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    models.write_shape(
        tmp_path, config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    )
    torch.testing.assert_close(task_of(tmp_path).build_model().state_dict(), own.state_dict())
    models.write_shape(tmp_path, config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    with pytest.raises(BadInput, match=r"quantized with gptq.*16-bit checkpoint"):
        task_of(tmp_path, lora_rank=2)


def sizes(model):
    return {
        name: (quantized.element_count(p), quantized.stored_bytes(p), p.requires_grad)
        for name, p in model.named_parameters()
    }


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba", "phimoe"])
def test_the_skeleton_has_the_sizes_of_the_model(kind, init, tmp_path):
    own = own_model(kind, tmp_path)
    task = task_of(tmp_path, lora_rank=2, quantize="nf4", init=init)
    model = task.build_model()
    assert sizes(task.build_skeleton()) == sizes(model)
    assert sum(count for count, _, trains in sizes(model).values() if not trains) == own.num_parameters()
    for layer in (module for module in model.modules() if isinstance(module, Linear4bit)):
        saved = sum(t.nbytes for key, t in layer.state_dict().items() if key != "bias" and "quant_state" not in key)
        assert quantized.stored_bytes(layer.weight) == saved + 4  # the scales' offset
    assert 0 < objective_of(task, copy.deepcopy(model))(batch_of(task, ROWS[:2]))["loss"] < 1e4


def test_the_head_and_what_trains_whole_are_not_quantized(base):
    model = task_of(base, lora_rank=2, quantize="nf4", lora_train=["mlp"]).build_model()
    assert {name.split(".")[5] for name, m in model.named_modules() if isinstance(m, Linear4bit)} == {"self_attn"}


def test_missing_bitsandbytes_is_a_message(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(BadInput, match=r"pip install 'lean-trainer\[quantize\]'"):
        task_of(base, lora_rank=2, quantize="nf4")
    with pytest.raises(BadInput, match=r"adamw_8bit needs bitsandbytes.*pip install"):
        traits(Train(optimizer="adamw_8bit"))
