"""The first evaluation, the best checkpoint, patience, Task.score and on_step."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from tests.support import reference
from tests.support.processes import fit_many
from tests.support.tasks import Nested


class Overshoots(trainer.Task):
    """SGD moves one weight by 1 a step. The held-out target is 3.25, so step 3 is the best."""

    def build_model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return [torch.tensor(100.0 if split == "train" else 3.25)] * 2

    def loss(self, model, batch):
        return (model(torch.ones(len(batch), 1))[:, 0] - batch).abs().sum()


class Scored(Nested):
    def loss(self, model, batch):
        outputs = {"logits": model(batch["inputs"]), "label": batch["label"], "name": list(batch["name"])}
        return super().loss(model, batch) | {"outputs": outputs}

    def score(self, outputs):
        assert outputs["name"] == [f"row {row}" for row in range(5)]
        ranked = (outputs["logits"][:, 0] * torch.arange(5)).sum()
        true, predicted = outputs["label"].numpy() > 0, outputs["logits"].argmax(1).numpy() > 0
        return {"f1": 2 * (true & predicted).sum() / (true.sum() + predicted.sum()), "ranked": ranked}


def fit(output, task=None, on_step=None, stage=0, **train):
    steady = {"optimizer": "torch.optim:SGD", "lr": 1, "clip": 0, "schedule": "constant", "max_steps": 9}
    recipe = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}, "output": output}
    overrides = {f"train.{key}": value for key, value in (steady | {"eval_every": 1} | train).items()}
    return trainer.fit(recipe, task or Overshoots(), overrides | {"plan.zero_stage": stage}, on_step)


def exported(output):
    return load_file(output / "model/model.safetensors")["weight"].item()


def kept(output):
    return sorted(int(path.name.removeprefix("step-")) for path in (output / "checkpoints").iterdir())


def test_a_metric_with_one_of_the_runs_own_names_is_named_once_as_not_logged(tmp_path, capsys):
    class Counts(Overshoots):
        def loss(self, model, batch):
            return {"loss": super().loss(model, batch), "tokens": 7, "lr": 7}

    assert fit(tmp_path, Counts(), max_steps=2).metrics["train/tokens"] == 2
    assert re.findall(r"logs its own (\S+),", capsys.readouterr().err) == ["train/lr", "train/tokens"]


def test_the_initial_loss_is_that_before_the_first_update(tmp_path):
    fit(tmp_path, max_steps=2)
    fit(tmp_path, max_steps=3)
    lines = reference.metrics(tmp_path)
    assert [line.get("eval/initial_loss") for line in lines] == [3.25, None, None]
    assert [line["eval/loss"] for line in lines] == [2.25, 1.25, 0.25]


@pytest.mark.parametrize(("stage", "save_every", "checkpoints"), [(0, 2, [3, 9]), (3, 500, [3, 9]), (0, 0, [3])])
def test_the_best_step_is_exported_and_never_deleted(tmp_path, stage, save_every, checkpoints):
    fit(tmp_path, stage=stage, export="best", keep=1, save_every=save_every)
    assert (exported(tmp_path), kept(tmp_path)) == (3, checkpoints)


def test_the_best_step_is_remembered_across_a_resume_and_a_deleted_model(tmp_path):
    fit(tmp_path, export="best", keep=1, max_steps=5)
    fit(tmp_path, export="best", keep=1)
    shutil.rmtree(tmp_path / "model")
    assert fit(tmp_path, export="best", keep=1).steps == 9
    assert (exported(tmp_path), kept(tmp_path)) == (3, [3, 9])


def test_patience_finishes_a_run_for_good_unless_it_is_raised(tmp_path, capsys):
    fit(tmp_path, patience=2, max_steps=4)
    assert (fit(tmp_path, patience=2).steps, exported(tmp_path)) == (5, 5)
    assert fit(tmp_path, patience=2).steps == 5 and "already finished" in capsys.readouterr().out
    assert fit(tmp_path, patience=3).steps == 6
    assert [line["step"] for line in reference.metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_on_step_sees_each_step_and_can_finish_the_run(tmp_path):
    seen = []
    result = fit(tmp_path, on_step=lambda metrics: seen.append(metrics) or metrics["step"] == 2, eval_every=None)
    assert [(each["step"], each["train/loss"]) for each in seen] == [(1, 100), (2, 99)]
    assert (result.steps, result.metrics["eval/loss"], exported(tmp_path), kept(tmp_path)) == (2, 1.25, 2, [2])
    shutil.rmtree(tmp_path / "model")
    assert (fit(tmp_path, eval_every=None).steps, exported(tmp_path)) == (2, 2)


def test_fractions_of_the_run(tmp_path):
    fit(tmp_path, max_steps=10, eval_every=0.3, warmup_steps=0.2, schedule="linear", min_lr=0.2)
    lines = reference.metrics(tmp_path)
    assert [line["step"] for line in lines if "eval/loss" in line] == [3, 6, 9, 10]
    assert [line["train/lr"] for line in lines] == pytest.approx([0, 0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3])


@pytest.mark.parametrize("train", [{"export": "best"}, {"patience": 1}])
def test_what_needs_evaluations_is_refused_without_them(tmp_path, train):
    class Alone(Overshoots):
        def dataset(self, split):
            return super().dataset(split) if split == "train" else None

    with pytest.raises(trainer.BadInput, match=r"Set data\.eval"):
        fit(tmp_path, Alone(), **train)
    with pytest.raises(trainer.BadInput, match=r"needs train\.eval_every"):
        fit(tmp_path, eval_every=None, **train)


def test_score_sees_every_row_once_and_in_order_on_any_ranks(tmp_path):
    train = {"batch_size": 3, "max_steps": 2, "lr": 0.1}
    recipes = [
        {"task": f"{__file__}:Scored", "train": train, "output": tmp_path / str(stage)}
        | {"plan": {"zero_stage": stage, "micro_batch": 2}}
        for stage in (0, 3)
    ]
    fit_many(tmp_path, 2, recipes)
    task = Scored()
    for recipe in recipes:
        model, (first, *_, last) = task.build_model().requires_grad_(False), reference.metrics(recipe["output"])
        for line, prefix in ((first, "eval/initial_"), (last, "eval/")):
            expected = task.score(task.loss(model, task.collate(task.dataset("eval")))["outputs"])
            assert [line[prefix + name] for name in expected] == pytest.approx([*map(float, expected.values())], 1e-4)
            model.load_state_dict(load_file(recipe["output"] / "model/model.safetensors"))
        assert "outputs" not in json.dumps([first, last])


def test_outputs_and_score_need_each_other(tmp_path, capsys):
    class Unread(Scored):
        score = trainer.Task.score

    class Unfed(Scored):
        loss = Nested.loss

    class Summed(Scored):
        def loss(self, model, batch):
            return Nested.loss(self, model, batch) | {"outputs": batch["label"].sum()}

    with pytest.raises(trainer.BadInput, match="no `score` method"):
        fit(tmp_path / "a", Unread())
    with pytest.raises(trainer.BadInput, match="one entry a row"):
        fit(tmp_path / "b", Summed())
    fit(tmp_path / "c", Unfed(), max_steps=2)
    assert capsys.readouterr().err.count("Task.score is not used") == 1


@pytest.mark.parametrize("save_every", [2, 500])
def test_a_run_that_on_step_finished_trains_no_further_after_a_failed_export(tmp_path, monkeypatch, save_every):
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(trainer.Task, "export_model", lambda *_: 1 / 0)
        fit(tmp_path, on_step=lambda metrics: metrics["step"] == 2, save_every=save_every)
    assert (fit(tmp_path, save_every=save_every).steps, exported(tmp_path)) == (2, 2)
    assert fit(tmp_path, save_every=save_every, max_steps=3).steps == 3


def test_patience_and_the_best_step_go_by_the_monitored_metric(tmp_path, capsys):
    class Peaks(Overshoots):
        def after_step(self, model, metrics):
            return {"my/closeness": -abs(model.weight.item() - 5)}

    keys = {"monitor": "my/closeness", "monitor_mode": "max", "export": "best", "patience": 2}
    fit(tmp_path / "a", Peaks(), max_steps=6, **keys)
    assert (fit(tmp_path / "a", Peaks(), **keys).steps, exported(tmp_path / "a")) == (7, 5)
    assert "brought no higher my/closeness" in capsys.readouterr().out
    with pytest.raises(
        trainer.BadInput, match=r"eval/f2, which .* It gives eval/loss, eval/label, eval/f1, eval/ranked"
    ):
        fit(tmp_path / "b", Scored(), monitor="eval/f2")
    assert not (tmp_path / "b").exists()
    assert "A lower eval/f2 counts as better" in capsys.readouterr().err
