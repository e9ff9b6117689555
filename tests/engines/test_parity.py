"""The plan changes speed and memory, never the result."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

import trainer
from tests.support import models, reference
from tests.support.deleted import DELETED
from tests.support.processes import fit_many
from tests.support.tasks import Nested, Normed, named


def plan(stage, offload="none", checkpointing=False, micro_batch="auto", precision="fp32", **more):
    keys = ("zero_stage", "offload", "checkpointing", "micro_batch", "precision")
    return dict(zip(keys, (stage, offload, checkpointing, micro_batch, precision), strict=True)) | more


def is_present(run):
    """A fork that has deleted a part still compares every other run."""
    task = {"lm": "tasks/causal_lm", "lora": "tasks/causal_lm", "cnn": "tasks/image_classification"}.get(run[0])
    return task not in DELETED and not (run[2]["zero_stage"] and "engines/deepspeed" in DELETED)


# (task, processes, plan)
SAME_BITS = [
    [("lm", ranks, plan(stage, micro_batch=64, precision=half, half_weights=True, paged_share=s)) for s in (0, 0.6)]
    for ranks, stage, half in ((1, 0, "fp16"), (2, 0, "bf16"), (2, 2, "bf16"), (2, 3, "fp16"))
]
RUNS = [
    ("lm", 1, plan(0)),
    ("lm", 1, plan(0, checkpointing=True, micro_batch=16)),
    ("lm", 1, plan(2, "optimizer", micro_batch=64)),
    ("lm", 1, plan(3, "all", micro_batch=64)),
    ("lm", 2, plan(0, micro_batch=24)),
    ("lm", 2, plan(0, checkpointing=True, micro_batch=500)),
    ("lm", 2, plan(1, micro_batch=24)),
    ("lm", 2, plan(1, "optimizer", True, 64)),
    ("lm", 2, plan(2, checkpointing=True, micro_batch=16)),
    ("lm", 2, plan(2, "optimizer", micro_batch=24)),
    ("lm", 2, plan(3, micro_batch=24)),
    ("lm", 2, plan(3, "optimizer", True, 500)),
    ("lm", 2, plan(3, "all", True, 24)),
    *(("lm", 2, plan(0, micro_batch=64, precision=half, half_weights=False)) for half in ("bf16", "fp16")),
    *(("lm", 2, plan(stage, micro_batch=64, precision=half)) for stage, half in ((2, "fp16"), (3, "bf16"))),
    ("lm", 1, plan(1, "optimizer", True, 64, "fp16")),
    ("lora", 1, plan(0, checkpointing=True)),
    *(("lora", 2, plan(stage, checkpointing=True, micro_batch=24)) for stage in (0, 2, 3)),
    ("lora", 2, plan(3, "all", True, 24, "bf16")),
    *(
        # Each layout runs with activation checkpointing on one of the two tasks, and without it on the other.
        (task, ranks, plan(stage, checkpointing=(stage % 2 == 1) == (task == "cnn"), micro_batch=2))
        for task in ("nested", "cnn")
        for ranks, stages in ((1, (0, 2)), (2, (0, 1, 2, 3)))
        for stage in stages
    ),
    *(("nested", 2, plan(stage, "none", True, 2, half)) for stage in (0, 2, 3) for half in ("bf16", "fp16")),
    ("nested", 2, plan(2, "optimizer", micro_batch=1)),
    ("nested", 2, plan(3, "all", micro_batch=1)),
    *(("cnn", 2, plan(stage, "none", True, 2, "bf16")) for stage in (0, 3)),
    *(("normed", 1, plan(stage, "none", True, 6, kind)) for stage in (0, 2, 3) for kind in ("fp32", "bf16", "fp16")),
    *(("lm", 1, plan(stage, paged_share=share)) for stage, share in ((0, 0.3), (0, 1), (2, 0.5))),
    *(("lm", 2, plan(stage, micro_batch=24, paged_share=0.5)) for stage in (0, 1, 3)),
    ("nested", 2, plan(2, micro_batch=2, paged_share=1)),
    *((task, 1, plan(0, "none", True, 6, "bf16", half_weights=True)) for task in ("lora", "normed", "nested")),
    *(run for pair in SAME_BITS for run in pair),
]
RUNS, SAME_BITS = list(filter(is_present, RUNS)), [pair for pair in SAME_BITS if is_present(pair[0])]
CNN = {
    "model": {"size": "tiny", "image_size": 20},
    "data": {"train": "synthetic", "synthetic_rows": 13, "augment": False},
}
# The relative error allowed in losses and norms, and the absolute error in weights. In half precision, a
# gradient near zero can change sign, and AdamW then moves its weight the other way by up to the learning rate.
TOLERANCES = {"fp32": (1e-4, 1e-4), "fp16": (2e-2, 6e-3), "bf16": (1e-1, 2e-2)}


def name(run):
    return "-".join(map(str, [*run[:2], *run[2].values()]))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, tiny_lm, token_file):
    folder, data = tmp_path_factory.mktemp("parity"), {"train": token_file, "max_length": 64}
    tasks = {
        "lm": {"task": "causal_lm", "model": {"name": tiny_lm}, "data": data},
        "lora": {"task": "causal_lm", "model": {"name": tiny_lm, "lora_rank": 2}, "data": data},
        "nested": {"task": named(Nested)},
        "normed": {"task": named(Normed)},
        "cnn": {"task": "image_classification", **CNN},
    }
    for ranks in (1, 2):
        recipes = [
            tasks[run[0]] | {"train": reference.TRAIN, "plan": run[2], "output": folder / name(run)}
            for run in RUNS
            if run[1] == ranks
        ]
        fit_many(folder, ranks, recipes)
    return folder


@pytest.fixture(scope="module")
def expected(tiny_lm):
    def load():
        return AutoModelForCausalLM.from_pretrained(tiny_lm, attn_implementation="eager")

    torch.manual_seed(0)
    lora = get_peft_model(load(), LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    cnn = None if "tasks/image_classification" in DELETED else trainer.ImageClassification(**CNN)
    normed = Normed()
    # BatchNorm sees a whole step at once, so here a "row" of the reference is a step.
    steps = [default_collate(normed.dataset("train")[start : start + 6]) for start in (0, 6)]
    whole = reference.TRAIN | {"batch_size": 1}
    return {
        "lm": reference.train(load(), models.token_rows(), reference.language_loss),
        "lora": reference.train(lora, models.token_rows(), reference.language_loss),
        "nested": reference.train_task(Nested()),
        "cnn": cnn and reference.train_task(cnn),
        "normed": reference.train(normed.build_model(), steps, lambda m, step: (normed.loss(m, step), 6), whole),
    }


def exported(task, folder, base):
    if task == "lm":
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and model.lm_head.weight is model.model.embed_tokens.weight
        return model.state_dict()
    if task == "lora":
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).state_dict()
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("run", RUNS, ids=name)
def test_follows_plain_torch(run, outputs, expected, tiny_lm):
    task, precision, output = run[0], run[2]["precision"], outputs / name(run)
    weights = exported(task, output / "model", tiny_lm)
    reference.assert_follows(expected[task], output, weights, *TOLERANCES[precision])
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if task == "lm":
        assert {weight.dtype for weight in weights.values()} == {dtype}
    if task == "normed":
        assert (weights["0.1.running_var"].dtype, weights["0.1.num_batches_tracked"]) == (torch.float32, 4)
    if task == "nested":
        assert reference.metrics(output)[-1]["eval/label"] == pytest.approx((0 + 1 + 2 + 0 + 1) / 5)
        assert torch.equal(weights["unused.weight"], Nested().build_model().unused.weight.to(dtype))


@pytest.mark.parametrize("pair", SAME_BITS, ids=lambda pair: name(pair[1]))
def test_the_paged_share_changes_no_bit(pair, outputs):
    stored = [load_file(outputs / name(run) / "checkpoints/step-6/part-00000.safetensors") for run in pair]
    torch.testing.assert_close(*stored, rtol=0, atol=0)
    assert {tensor.dtype for tensor in stored[0].values()} == {torch.float32}
