import json

import pytest

from tests.support.processes import ROOT
from trainer.core.config import Settings, Train
from trainer.planner.deepspeed_json import check_file, generate
from trainer.planner.layouts import LAYOUTS

ZERO = "zero_optimization"


def check(tmp_path, config):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return check_file(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("host_ram", {f"{ZERO}.sub_group_size", f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param.pin_memory"}),
        ("pinning", {f"{ZERO}.offload_optimizer.pin_memory"}),
        ("hang", {"train_batch_size", f"{ZERO}.offload_param", "activation_checkpointing", "aio.block_size"}),
        ("no_saving", {"gradient_checkpointing", "bf16.enabled", f"{ZERO}.reduce_bucket_size", "no_saving.json"}),
    ],
)
def test_the_faults_of_the_four_cases_are_found(name, keys):
    findings = check_file(ROOT / f"tests/data/{name}.json")
    assert keys <= {finding.key.rpartition("/")[2] for finding in findings}
    assert all(finding.fix != "Nothing to do." for finding in findings)


@pytest.mark.parametrize(
    ("config", "level", "key"),
    [
        ({ZERO: {"stage": 4}}, "error", f"{ZERO}.stage"),
        ({ZERO: {"stage": 2, "offload_optimizer": {"devise": "cpu"}}}, "error", f"{ZERO}.offload_optimizer.devise"),
        ({ZERO: {"stage": 3, "offload_param": {"device": "nvme"}}}, "error", f"{ZERO}.offload_param.nvme_path"),
        ({ZERO: {"stage": 2, "stage3_max_live_parameters": 1}}, "warning", f"{ZERO}.stage3_max_live_parameters"),
        ({ZERO: {"offload_optimizer": {"device": "cpu"}}}, "warning", f"{ZERO}.offload_optimizer"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "error", "bf16"),
        ({"zero_optimisation": {"stage": 2}}, "warning", "zero_optimisation"),
        ({"optimizer": {"type": "AdamW", "lr": 1}}, "warning", "optimizer.lr"),
        ({"train_micro_batch_size_per_gpu": 3}, "error", "train_batch_size"),
        ({"gradient_accumulation_steps": "4"}, "error", "gradient_accumulation_steps"),
    ],
)
def test_faults_of_the_same_kinds(tmp_path, config, level, key):
    assert (level, key) in [(f.level, f.key) for f in check(tmp_path, {"train_batch_size": 8} | config)]


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 1, "a": 2}', '{"a": '])
def test_a_file_that_cannot_be_read_is_an_error(tmp_path, text):
    assert "error" in [finding.level for finding in check(tmp_path, text)]


def test_a_sound_config_has_no_findings(tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto"}}
    config = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "optimizer": optimizer, ZERO: {"stage": 2}}
    assert check(tmp_path, config | {"steps_per_print": 10, "gradient_clipping": "auto"}) == []


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=lambda layout: layout.name)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_generated_configs_pass(tmp_path, layout, precision):
    settings = Settings("deepspeed", layout.zero_stage, layout.offload, False, precision, False, 1, False)
    config = generate(settings, Train(), 2, 3 * 10**9, {})
    assert [finding for finding in check(tmp_path, config) if finding.level != "note"] == []
