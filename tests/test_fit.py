"""`trainer.fit` from a user's own code."""

import shutil
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._inductor import config as inductor
from torch.utils import cpp_extension

import trainer
from tests.support import reference
from tests.support.processes import QUIET, launch
from tests.support.tasks import Nested, Normed
from trainer.core.activations import find_blocks
from trainer.planner import choice

BROADCAST = """
import torch, trainer

class Broadcast(trainer.Task):
    def build_model(self):
        return torch.nn.Linear(3, 1)

    def dataset(self, split):
        return [(x, x.sum()) for x in torch.randn(8, 3)] if split == "train" else None

    def loss(self, model, batch):
        return torch.nn.MSELoss(reduction="sum")(model(batch[0]), batch[1])
"""


def fit(output, task, **sections):
    fixed = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}, "train": reference.TRAIN, "output": output}
    return trainer.fit(fixed | sections, task=task)


@pytest.mark.plots
def test_the_result_and_the_run_folder(tmp_path):
    result = fit(tmp_path, Nested(), train=reference.TRAIN | {"eval_every": 4, "save_every": 2})
    lines = reference.metrics(tmp_path)
    assert (result.steps, result.output, result.plan.engine) == (6, tmp_path, "accelerate")
    assert result.metrics == lines[0] | lines[-1]
    assert [line["train/rows"] for line in lines] == [6, 6, 1] * 2
    assert [line["step"] for line in lines if "eval/loss" in line] == [4, 6]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-4", "step-6"]
    assert {"recipe.yaml", "plan.json", "memory.png", "model"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("reduction", "message"),
    [("mean", "is a mean, but must be a sum"), ("none", r"shape \(\d+,\), which is not a scalar")],
)
def test_a_loss_that_is_not_a_sum_is_refused(tmp_path, reduction, message):
    class Wrong(Normed):
        def loss(self, model, batch):
            return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1], reduction=reduction)

    with pytest.raises(trainer.BadInput, match=message):
        fit(tmp_path, Wrong())
    assert fit(tmp_path, Normed()).steps == 4, "the refused run left the folder usable"


def test_held_out_rows_that_the_model_cannot_take_fail_before_the_first_step(tmp_path):
    class Narrow(Normed):
        def dataset(self, split):
            return [(row if split == "train" else row[:3], target) for row, target in super().dataset(split)]

    with pytest.raises(RuntimeError, match="channels"):
        fit(tmp_path, Narrow())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", [0, 2])
def test_batch_norm_on_flat_rows_gets_whole_steps_and_survives_a_lone_row(tmp_path, stage):
    class Flat(Normed):
        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    result = fit(tmp_path, Flat(), train={"batch_size": 11}, plan={"zero_stage": stage})
    assert (result.plan.micro_batch, result.metrics["train/rows"]) == (11, 1)
    assert load_file(tmp_path / "model/model.safetensors")["2.num_batches_tracked"] == 1


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    class Impatient(Nested):
        def augment(self, row, rng):
            signal.raise_signal(signal.SIGINT)
            return row

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, Impatient())
    assert not reference.metrics(tmp_path)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiled_blocks_give_the_same_result_with_torch_at_a_path_with_a_space(tmp_path, monkeypatch, capsys):
    (tmp_path / "my checkout").symlink_to(cpp_extension.TORCH_LIB_PATH)
    monkeypatch.setattr(cpp_extension, "TORCH_LIB_PATH", str(tmp_path / "my checkout"))
    with inductor.patch(fx_graph_cache=False):  # or an earlier run's code would be loaded
        fit(tmp_path / "run", Nested(), plan={"compile": True, "checkpointing": True})
    assert "torch.compile failed" not in capsys.readouterr().err
    weights = load_file(tmp_path / "run/model/model.safetensors")
    reference.assert_follows(reference.train_task(Nested()), tmp_path / "run", weights)


def test_a_missing_compiler_costs_one_warning(tmp_path, capsys):
    torch.compiler.reset()  # earlier runs in this process may have used up the block's recompilations
    with inductor.patch({"fx_graph_cache": False, "cpp.cxx": (None, "no-such-compiler")}):
        fit(tmp_path, Nested(), plan={"compile": True, "checkpointing": True})
    assert capsys.readouterr().err.count("torch.compile failed") == 1
    reference.assert_follows(reference.train_task(Nested()), tmp_path, load_file(tmp_path / "model/model.safetensors"))


@pytest.fixture
def known_peak(monkeypatch):
    """Gives the plan a peak speed, as on a GPU, so that the run logs MFU."""
    make_plan = choice.make_plan
    monkeypatch.setattr(choice, "make_plan", lambda *a, **k: replace(make_plan(*a, **k), peak_tokens_per_second=1e6))


def test_a_run_is_timed_on_its_own_rows_and_logs_mfu_for_a_card(tmp_path, tiny_lm, token_file, known_peak):
    recipe = {"task": "causal_lm", "model": {"name": tiny_lm}, "data": {"train": token_file, "max_length": 64}}
    result = trainer.fit(recipe | {"train": reference.TRAIN, "output": tmp_path}, overrides=QUIET)
    lines, plan = reference.metrics(tmp_path), result.plan
    assert (plan.steps, plan.seconds) == (6, pytest.approx(6 * plan.step_seconds))
    assert plan.tokens_per_second * plan.seconds == pytest.approx(sum(line["train/tokens"] for line in lines))
    assert lines[0]["train/mfu"] == pytest.approx(lines[0]["train/tokens_per_second"] / 1e6)


def test_a_tasks_own_mfu_is_not_written_over(tmp_path, known_peak):
    class Counting(Nested):
        def after_step(self, model, metrics):
            return {"train/mfu": 0.25}

    result = trainer.fit({"train": {"max_steps": 1}, "output": tmp_path}, Counting(), QUIET)
    assert result.metrics["train/mfu"] == 0.25


def test_the_digits_recipe_reaches_97_percent_on_both_engines(tmp_path):
    for engine in ("accelerate", "deepspeed"):
        overrides = [f"plan.engine={engine}", f"output={tmp_path / engine}", "wandb.mode=disabled", "hardware.card=cpu"]
        assert trainer.fit("digits", overrides=overrides).metrics["eval/accuracy"] >= 0.97


def test_blocks_are_the_outermost_repeated_children():
    def pair():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    layers = [nn.TransformerEncoderLayer(2, 1) for _ in range(2)]
    assert find_blocks(nn.ModuleDict({"body": nn.ModuleList(layers), "head": nn.Linear(2, 2)})) == layers
    inner = [pair(), pair()]
    assert find_blocks(nn.Sequential(nn.Sequential(*inner), nn.Linear(2, 2))) == inner
    assert find_blocks(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))) == []


@pytest.mark.parametrize("stage", [0, 3])
def test_checkpointing_really_runs_the_blocks_again(tmp_path, stage):
    class Counting(Nested):
        def build_model(self):
            model = super().build_model()
            model.blocks[0].norm.register_forward_pre_hook(lambda _, inputs: calls.append(type(inputs[0])))
            return model

    counts = []
    for checkpointing in (False, True):
        calls = []
        plan = {"zero_stage": stage, "checkpointing": checkpointing, "micro_batch": 6}
        fit(tmp_path / str(checkpointing), Counting(), plan=plan)
        counts.append(calls.count(torch.Tensor))
    assert counts[1] - counts[0] == 6  # once more in each step


def test_a_failed_pin_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    import deepspeed

    attempts = []

    def refuse(tensor, *args, **kwargs):
        attempts.append(tensor)
        raise RuntimeError("CUDA error: invalid argument")

    monkeypatch.setattr(deepspeed.get_accelerator(), "pin_memory", refuse)
    fit(tmp_path / "off", Nested(), plan={"offload": "all", "pin_memory": False})
    assert not attempts, "off means off"
    assert fit(tmp_path / "on", Nested(), plan={"offload": "all", "pin_memory": True}).steps == 6
    assert attempts and capsys.readouterr().err.count("goes on unpinned") == 1


@pytest.mark.parametrize("stage", [0, 2])
def test_a_warning_from_the_users_own_code_is_shown_and_no_other(tmp_path, stage):
    (tmp_path / "t.py").write_text(BROADCAST)
    (tmp_path / "r.yaml").write_text("task: t.py:Broadcast\ntrain: {batch_size: 4}\n")
    job = launch("r.yaml", *QUIET, f"plan.zero_stage={stage}", "plan.micro_batch=4", cwd=tmp_path).succeed()
    shown = [line for line in job.stderr.splitlines() if "Warning: " in line]
    assert shown and all("different to the input size" in line for line in shown), job.stderr
