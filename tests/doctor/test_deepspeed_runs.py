"""A JSON that the doctor passes trains, and it fails one that a run would refuse."""

import json
import sys

import pytest
from safetensors.torch import load_file

import trainer
from tests.support import reference
from tests.support.processes import QUIET
from tests.support.tasks import Nested
from trainer.config import PlanConfig
from trainer.core.config import Settings, Train
from trainer.planner.deepspeed_json import check_file, fix_plan_keys, generate
from trainer.utils.schema import flatten

ZERO = "zero_optimization"


def write(tmp_path, config):
    (tmp_path / "config.json").write_text(
        json.dumps({"train_batch_size": "auto", "bf16": {"enabled": "auto"}} | config)
    )
    return tmp_path / "config.json"


def fit(tmp_path, *overrides, task=None):
    return trainer.fit({"train": reference.TRAIN, "output": tmp_path / "run"}, task or Nested(), [*QUIET, *overrides])


def errors(path):
    return [finding.key for finding in check_file(path) if finding.level == "error"]


@pytest.mark.parametrize(
    ("config", "ignored", "kept"),
    [
        (
            {ZERO: {"stage": 1, "overlap_comm": True, "ignore_unused_parameters": False}, "prescale_gradients": True},
            ["overlap_comm", "ignore_unused_parameters", "prescale_gradients"],
            {},
        ),
        (
            {ZERO: {"stage": "2", "cpu_offload": True}, "zero_force_ds_cpu_optimizer": True},
            ["zero_force_ds_cpu_optimizer"],
            {"offload_optimizer.device": "cpu"},
        ),
        (
            {
                ZERO: {
                    "stage": 3,
                    "prefetch_bucket_size": 1e3,
                    "module_granularity_threshold": 10**6,
                    "memory_efficient_linear": False,
                }
            },
            ["module_granularity_threshold"],
            {"stage3_prefetch_bucket_size": 1000},
        ),
    ],
)
def test_a_file_that_passes_trains_as_a_plain_loop_does(tmp_path, config, ignored, kept):
    path = write(tmp_path, config)
    assert not errors(path)
    plan = fit(tmp_path, f"deepspeed={path}").plan
    assert all(any(f"{key} is ignored" in warning for warning in plan.warnings) for key in ignored)
    assert kept.items() <= flatten(plan.deepspeed[ZERO]).items()
    assert plan.offload == ("optimizer" if "cpu_offload" in config[ZERO] else "none")
    reference.assert_follows(
        reference.train_task(Nested()), tmp_path / "run", load_file(tmp_path / "run/model/model.safetensors")
    )


def test_modules_to_keep_in_fp32_are_ignored_with_a_warning(tmp_path):
    path = write(tmp_path, {ZERO: {"stage": 2}, "data_types": {"keep_in_fp32_modules": ["linear"]}})
    plan = fit(tmp_path, f"deepspeed={path}", "plan.precision=bf16").plan  # DeepSpeed raises below stage 3
    assert any("keep_in_fp32_modules is ignored" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, "bf16.bf16_master_weights_and_grads"),
        ({"bfloat16": {"bf16_optimizer_states": True}, "bf16": None}, "bf16.bf16_optimizer_states"),
        ({"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}}, "fp16.fp16_master_weights_and_grads"),
        ({ZERO: {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}}}, "offload_optimizer.ratio"),
        ({ZERO: {"stage": 3, "offload_optimizer": {"device": "cpu", "super_offload": True}}}, "super_offload"),
        ({ZERO: {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "x"}}}, "offload_optimizer.device"),
        ({ZERO: {"stage": 3, "cpu_offload_param": True}}, "offload_param"),
        ({ZERO: {"stage": 2, "zenflow": {}}}, "zenflow"),
        ({ZERO: {"stage": 2, "allgather_bucket_size": 1001}}, "allgather_bucket_size"),
        ({ZERO: {"stage": 1, "legacy_stage1": True}}, "legacy_stage1"),
        ({ZERO: False}, "stage"),
        ({"steps_per_print": 0}, "steps_per_print"),
        ({"sequence_parallel_size": 2}, "sequence_parallel_size"),
    ],
)
def test_what_a_run_refuses_the_doctor_fails(tmp_path, config, key):
    path = write(tmp_path, {ZERO: {"stage": 2}} | config)
    assert any(found.endswith(key) for found in errors(path))
    with pytest.raises(trainer.BadInput, match="deepspeed: "):
        fit(tmp_path, f"deepspeed={path}")
    assert not (tmp_path / "run").exists()


def test_a_section_of_auto_values_leaves_the_plans_own():
    own = {"bf16": {"enabled": "auto"}, ZERO: {"offload_optimizer": {"device": "auto"}}}
    settings = Settings("deepspeed", 2, "optimizer", False, "bf16", False, 1, False)
    assert generate(settings, Train(), 1, 10**6, own) == generate(settings, Train(), 1, 10**6, {})
    off = {"bf16": {"enabled": "false"}}
    assert [fix_plan_keys(PlanConfig(), off, default).precision for default in ("bf16", "fp16")] == ["fp32", None]
    assert fix_plan_keys(PlanConfig(), off | {"fp16": {"enabled": False}}, "fp16").precision == "fp32"


def test_a_file_that_turns_off_what_the_plan_chose_is_refused(tmp_path):
    with pytest.raises(trainer.BadInput, match=r"bf16\.enabled is False, but plan\.precision is bf16"):
        fit(tmp_path, "deepspeed.bf16.enabled=false", "plan.precision=bf16")


def test_a_deepspeed_that_cannot_be_imported(tmp_path, monkeypatch):
    from accelerate.utils import extract_model_from_parallel

    class Unwrapping(Nested):
        def export_model(self, model, state, folder):
            super().export_model(extract_model_from_parallel(model), state, folder)  # as save_pretrained does

    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('CUDA_HOME does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    with pytest.raises(trainer.BadInput, match=r"DeepSpeed cannot be imported.*CUDA_HOME.*plan\.engine=accelerate"):
        fit(tmp_path, "plan.zero_stage=2")
    assert errors(write(tmp_path, {})) == ["deepspeed"]
    assert fit(tmp_path, task=Unwrapping()).plan.engine == "accelerate"
