"""`export --merge` and `predict` give the model that was trained, whatever its base and its adapter."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tasks.language import batch_of, objective_of, task_of
from tests.tasks.test_lora import ROWS, YARN, base_model, exported, fit, mean_loss, with_new_tokens
from tests.tasks.test_qlora import in_4_bits
from tests.test_export import contents
from trainer.cli import commands, export
from trainer.core.precision import place_parameters
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm.export import load

IDS = torch.arange(250, 261)[None]
NF4 = {"quantize": "nf4"}
CASES = {  # the model's kind, how it is stored, its new tokens, and the recipe's keys
    "4 bits": ("gpt_neox", "bf16", 5, NF4 | {"lora_targets": ["dense"], "lora_train": ["0.mlp"]}),
    "transposed": ("gpt2", "fp32", 0, NF4),
    "stored in 4 bits": ("gpt2", "nf4", 5, {}),
    "tied, trained whole": ("llama", "bf16", 5, {"lora_train": ["embed_tokens"], "config": {"rope_scaling": YARN}}),
    "tied, head adapted": ("llama", "fp32", 0, {"lora_targets": ["lm_head", "v_proj"]}),
    "experts adapted": ("qwen3_moe", "fp32", 0, NF4 | {"lora_targets": ["q_proj", "down_proj"]}),
}


@pytest.mark.parametrize(("kind", "stored", "added", "keys"), CASES.values(), ids=CASES)
def test_the_merged_model_and_the_adapter_have_the_runs_last_loss(kind, stored, added, keys, tmp_path, capsys):
    base, run, out = (tmp_path / name for name in ("base", "run", "merged"))
    own = base_model(kind, base, num_hidden_layers=2)
    if stored != "fp32":
        (own.bfloat16() if stored == "bf16" else in_4_bits(shutil.copytree(base, tmp_path / "wide"))).save_pretrained(
            base
        )
    rows = with_new_tokens(tmp_path / "words", added) if added else ROWS
    loss = fit(run, rows, name=base, lora_rank=2, tokenizer=tmp_path / "words" if added else None, **keys)["eval/loss"]

    export.main([str(run), str(out), "--merge"])
    merged, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
    assert loss == mean_loss(merged, rows) and len(AutoTokenizer.from_pretrained(out)) == 259 + added
    torch.testing.assert_close(load(run / "model", Options())(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)

    answers = []
    for folder in (run, out):
        capsys.readouterr()
        commands.predict(["--json", "--max-tokens", "4", str(folder), "a"])
        answers += json.loads(capsys.readouterr().out)["answers"]
    assert answers[0] == answers[1]

    written = shutil.move(run / "model", tmp_path / "written")
    export.main([str(run), str(tmp_path / "again")])
    assert contents(tmp_path / "again") == contents(written)
    further = task_of(written)  # training on from the adapter starts where the run ended
    objective, batch = objective_of(further), batch_of(further, rows)
    place_parameters(objective.model, objective.settings, torch.device("cpu"), objective.task)
    assert (objective(batch)["loss"] / batch["terms"].sum()).item() == pytest.approx(loss, rel=1e-5)


def test_a_16_bit_run_is_merged_in_its_precision_and_nearer_its_own_base_than_the_unquantized(tmp_path):
    base_model("llama", tmp_path / "base")
    fit(tmp_path / "run", name=tmp_path / "base", lora_rank=2, overrides=["plan.precision=fp16"], **NF4)
    export.main([str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.float16
    trained = PeftModel.from_pretrained(in_4_bits(tmp_path / "base"), tmp_path / "run/model").train()(IDS).logits
    assert (merged.float()(IDS).logits - trained).abs().max() < 0.02
    assert (exported(tmp_path / "run")(IDS).logits - trained).abs().max() > 0.2
    keys = {"adapter": str(tmp_path / "run/model")}
    assert "trained on a base in 4 bits" in task_of(tmp_path / "base", **keys).plan_warnings()[0]
