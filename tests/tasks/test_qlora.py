"""LoRA on a 4-bit base, against a plain loop of peft and bitsandbytes."""

import copy
import json
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trainer
from tests.simulated_gpu import jobs
from tests.support import models, reference
from tests.support.processes import QUIET, fit_many
from tests.tasks.language import GPT_OSS, batch_of, export_of, gradients, objective_of, own_model, task_of
from trainer import BadInput
from trainer.cli import export
from trainer.core.config import Train
from trainer.core.objective import evaluating
from trainer.core.precision import place_parameters, quantized_layers
from trainer.engines.any_optimizer import traits
from trainer.tasks import quantized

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
    assert steps == [4, 5, 6]  # step 3 was saved before the error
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

    place_parameters(objective.model, objective.settings, torch.device("cpu"), objective.task)
    for layer in quantized_layers(objective.model):
        assert hasattr(layer, "support_avx512bf16_for_cpu")
        layer.support_avx512bf16_for_cpu = True  # as on a CPU with bf16 arithmetic, where an evaluation repacks it
    with evaluating(objective.model):
        objective(batch)
    objective(batch)["loss"].backward()
    for name, expected in gradients(own).items():
        assert (gradients(objective.model)[name] - expected).norm() < tolerance * expected.norm(), name


def test_a_pass_outside_the_loop_changes_no_weight(base, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    task = task_of(base, lora_rank=4, quantize="nf4")
    model = task.build_model().eval()
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    task.loss(model, batch_of(task, ROWS[:2])).backward()
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [{}, {"bnb_4bit_quant_storage": "bfloat16"}, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}],
)
def test_a_checkpoint_that_is_already_in_4_bits_loads(changes, base, tmp_path, capsys):
    own = in_4_bits(base, **changes).train()
    own.save_pretrained(tmp_path)
    task = task_of(tmp_path, lora_rank=2)
    objective = objective_of(task)
    place_parameters(objective.model, objective.settings, torch.device("cpu"), objective.task)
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
    draft = {"mtp.fc.weight": torch.ones(32, 64).to(torch.float8_e4m3fn), "mtp.fc.bias": torch.ones(32)}
    scales = {"mtp.fc.weight_scale_inv": torch.tensor([[0.5, 3.0]]), "mtp.fc.activation_scale": torch.ones(())}
    save_file(weights | draft | scales, tmp_path / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    models.write_shape(
        tmp_path, config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    )
    torch.testing.assert_close(task_of(tmp_path).build_model().state_dict(), own.state_dict())
    export_of(task_of(tmp_path), tmp_path / "out")
    widened = {"mtp.fc.weight": torch.tensor([0.5, 3.0]).repeat_interleave(32).expand(32, 64)}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), own.state_dict() | draft | widened)
    models.write_shape(tmp_path, config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    with pytest.raises(BadInput, match=r"quantized with gptq.*16-bit checkpoint"):
        task_of(tmp_path, lora_rank=2)


def store_in_mxfp4(own, folder):
    """As OpenAI's checkpoints are. `own` takes the values that the files stand for."""
    weights, values = load_file(folder / "model.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4).byte()
        own.get_parameter(name).data = (torch.cat([values, -values])[codes] / 16).flatten(2).mT.contiguous()
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    models.write_shape(folder, config | {"quantization_config": {"quant_method": "mxfp4"}})


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    """For each family: the keys that start from a plain loop's first adapter, and that loop on dequantized weights."""
    found = {}
    for kind, changes in {"qwen3_moe": {}, "gpt_oss": GPT_OSS | {"intermediate_size": 32}}.items():
        folder = tmp_path_factory.mktemp(kind)
        own = own_model(kind, folder, **changes)
        if kind == "gpt_oss":
            store_in_mxfp4(own, folder)
        for name, weight in own.named_parameters():
            if name.endswith(("_proj", "_proj.weight")):
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
        model = get_peft_model(own, LoraConfig(r=4, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM"))
        model.save_pretrained(folder / "adapter")
        curve = reference.train(model.train(), ROWS, reference.language_loss)
        found[kind] = {"name": str(folder), "adapter": str(folder / "adapter"), "quantize": "nf4"}, curve, model
    return found


@pytest.mark.parametrize(("kind", "resumes"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_experts_in_4_bits_follow_the_plain_loop_and_merge(kind, resumes, mixtures, token_file, tmp_path):
    keys, curve, own = mixtures[kind]
    settings = recipe(keys, token_file, tmp_path / "run", checkpointing=True, micro_batch=256)
    if resumes:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(settings, overrides=[*QUIET, "train.save_every=2"], on_step=lambda m: 0 / (m["step"] - 3))
    trainer.fit(settings, overrides=QUIET)
    assert [line["train/loss"] for line in reference.metrics(tmp_path / "run")] == pytest.approx(curve.losses, rel=2e-5)

    export.main([str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"])
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
    ids = torch.tensor([ROWS[0]["input_ids"]])
    torch.testing.assert_close(merged(ids).logits, own(ids).logits, atol=2e-3, rtol=0)


def test_experts_in_4_bits_follow_the_plain_loop_on_the_simulated_gpu(mixtures, token_file, tmp_path):
    plans = {"fp32": 2e-5, "bf16": 2e-2}
    cases = [("qwen3_moe", "fp32"), ("gpt_oss", "bf16")]
    runs = [
        recipe(mixtures[kind][0], token_file, tmp_path / kind / precision, precision=precision, checkpointing=True)
        | {"wandb": {"mode": "disabled"}, "train": reference.TRAIN}
        for kind, precision in cases
    ]
    for (kind, precision), report in zip(cases, jobs.fit_many(runs, "4090d"), strict=True):
        assert not (report.error or report.races), report
        assert report.bytes_left <= 1024  # a table that bitsandbytes keeps for the process
        losses = [line["train/loss"] for line in reference.metrics(tmp_path / kind / precision)]
        assert losses == pytest.approx(mixtures[kind][1].losses, rel=plans[precision])


def test_experts_with_an_adapter_stay_in_16_bits_and_the_plan_says_so(mixtures):
    name = mixtures["qwen3_moe"][0]["name"]
    assert "experts get no adapter" in task_of(name, lora_rank=2, quantize="nf4").plan_warnings()[-1]
    task = task_of(name, lora_rank=2, quantize="nf4", lora_targets=["q_proj", "down_proj"])
    model = task.build_model()
    task.loss(model, batch_of(task, ROWS[:2])).backward()
    assert gradients(model)["base_model.model.model.layers.0.mlp.experts.lora_B.default.weight"].any()
    assert "experts stay in 16 bits" in task.plan_warnings()[-1]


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
