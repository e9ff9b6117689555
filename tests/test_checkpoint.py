"""Saving, resuming, and what a run folder refuses."""

import json
import shutil
from dataclasses import make_dataclass

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, BatchEncoding

import trainer
from tests.support import models, reference
from tests.support.processes import QUIET, ROOT, fit_many
from tests.support.tasks import Nested, Normed, named

# A constant rate, so that a run that is made longer takes the steps that a long one would have.
TRAIN = reference.TRAIN | {"schedule": "constant", "shuffle": True, "save_every": 2}
RADAM = "train.optimizer=torch.optim:RAdam"


def fit(output, steps, *overrides, task=None):
    train = TRAIN | {"max_steps": steps}
    return trainer.fit({"train": train, "output": output}, task or Nested(), [*QUIET, *overrides])


def stored(checkpoint):
    return {key: value for path in checkpoint.glob("*.safetensors") for key, value in load_file(path).items()}


def assert_same_run(output, unbroken, steps, tolerance=1e-4):
    for key in ("step", "train/loss", "train/grad_norm", "train/tokens"):
        found, expected = ([line[key] for line in reference.metrics(run)] for run in (output, unbroken))
        assert found == pytest.approx(expected, rel=tolerance), key
    found, expected = (stored(run / f"checkpoints/step-{steps}") for run in (output, unbroken))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_a_run_moves_between_engines_and_ranks_in_the_middle_of_an_epoch(tmp_path, tiny_lm, token_file):
    text = {"task": "causal_lm", "data": {"train": token_file, "max_length": 64}}
    tasks = {
        "lm": text | {"model": {"name": tiny_lm}},
        "lora": text | {"model": {"name": tiny_lm, "lora_rank": 2}},
        "nested": {"task": named(Nested)},
    }

    def legs(steps, suffix="", **plan):
        settings = {"train": TRAIN | {"max_steps": steps}, "plan": plan}
        return [task | settings | {"output": tmp_path / (name + suffix)} for name, task in tasks.items()]

    for recipe in legs(9, "-unbroken") + legs(1, zero_stage=0):
        trainer.fit(recipe, overrides=QUIET)
    fit_many(tmp_path, 2, legs(2, zero_stage=2, offload="optimizer") + legs(4, zero_stage=3))
    for recipe in legs(5, zero_stage=0):
        trainer.fit(recipe, overrides=QUIET)
    fit_many(tmp_path, 2, legs(7, offload="all") + legs(8, zero_stage=1) + legs(9, zero_stage=0))
    for name in tasks:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-unbroken", 9)
    assert all("lora_" in key for key in stored(tmp_path / "lora/checkpoints/step-9"))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "lm/model").lm_head.weight
    assert torch.equal(exported, stored(tmp_path / "lm/checkpoints/step-9")["weight/model.embed_tokens.weight"])


def test_dropout_and_batch_norm_go_on_as_they_would_have(tmp_path):
    class Dropping(Normed):
        def build_model(self):
            return nn.Sequential(nn.Dropout(0.5), super().build_model())

    for output, steps in (("unbroken", 5), ("resumed", 3), ("resumed", 5)):
        fit(tmp_path / output, steps, task=Dropping())
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 5, tolerance=1e-7)


@pytest.mark.parametrize(
    "row",
    [
        lambda value: BatchEncoding({"input_ids": [1, value]}),
        lambda value: make_dataclass("Row", ["x"])(torch.tensor(value)),
        lambda value: (Image.new("L", (2, 2), value), 0),
    ],
)
def test_the_fingerprint_sees_into_any_row(row):
    same, again, other = (Nested().data_fingerprint([row(value)]) for value in (1, 1, 2))
    assert same == again != other


def test_the_loss_scale_goes_from_engine_to_engine(tmp_path):
    class Steep(Nested):
        def loss(self, model, batch):
            return 200 * super().loss(model, batch)["loss"]

    for steps, stage in ((3, 0), (5, 2), (7, 3), (16, 0)):
        fit(tmp_path, steps, "plan.precision=fp16", f"plan.zero_stage={stage}", task=Steep())
    lines = reference.metrics(tmp_path)
    assert 5 < lines[-1]["train/skipped_steps"] < 16
    assert all(line["train/loss_scale"] == 4096 / 2 ** line["train/skipped_steps"] for line in lines)


@pytest.mark.parametrize("stage", [0, 3])
def test_format_1_opens(tmp_path, stage):
    """tests/data/format_1 is `fit(folder, 2)`, as stored by the release that brought the format. Never remake it."""
    shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "old")
    first = reference.metrics(tmp_path / "old")
    fit(tmp_path / "old", 5, f"plan.zero_stage={stage}")
    fit(tmp_path / "unbroken", 5)
    assert reference.metrics(tmp_path / "old")[:2] == first
    assert_same_run(tmp_path / "old", tmp_path / "unbroken", 5)


def test_format_2_opens(tmp_path):
    """tests/data/format_2 is `fit(folder, 2, RADAM)`, stored in the same way. Never remake it."""
    shutil.copytree(ROOT / "tests/data/format_2", tmp_path / "old")
    first = reference.metrics(tmp_path / "old")
    fit(tmp_path / "old", 5, RADAM)
    fit(tmp_path / "unbroken", 5, RADAM)
    assert reference.metrics(tmp_path / "old")[:2] == first
    assert_same_run(tmp_path / "old", tmp_path / "unbroken", 5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "state.json").write_text("{"),
        lambda folder: (folder / "part-00000.safetensors").unlink(),
        lambda folder: (path := folder / "part-00000.safetensors").write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda folder: (path := folder / "state.json").write_text(path.read_text().replace('s": 4', 's": 5')),
    ],
    ids=["unreadable", "missing", "one byte", "edited"],
)
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(tmp_path, damage, capsys):
    fit(tmp_path / "run", 4)
    damage(tmp_path / "run/checkpoints/step-4")
    fit(tmp_path / "run", 5)
    printed = capsys.readouterr()
    assert "step-4 is damaged" in printed.err and "Resuming after step 2" in printed.out
    fit(tmp_path / "unbroken", 5)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 5)


def test_a_newer_format_is_refused_and_kept(tmp_path):
    fit(tmp_path, 2)
    (tmp_path / "checkpoints/step-2/state.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(trainer.BadInput, match="newer release"):
        fit(tmp_path, 4)
    assert (tmp_path / "checkpoints/step-2/part-00000.safetensors").exists()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_change_to_the_result_is_refused_by_its_key_and_a_finished_run_is_left_alone(tmp_path, tiny_lm, capsys):
    rows = models.write_jsonl(tmp_path / "rows.jsonl", models.token_rows())
    recipe = {"task": "causal_lm", "model": {"name": tiny_lm}, "data": {"train": rows}, "output": tmp_path / "run"}
    trainer.fit(recipe, overrides=QUIET)
    before = contents(tmp_path / "run")
    for change in ("train.lr=1", "train.seed=1", "train.batch_size=2", "model.lora_rank=2", "data.max_length=50"):
        with pytest.raises(trainer.BadInput, match=f"^{change.partition('=')[0]} was"):
            trainer.fit(recipe, overrides=[*QUIET, change, "train.epochs=2"])
    moved = rows.rename(tmp_path / "moved.jsonl")
    assert trainer.fit(recipe, overrides=[*QUIET, f"data.train={moved}", "plan.zero_stage=1"]).steps == 1
    assert "already finished" in capsys.readouterr().out
    models.write_jsonl(rows, models.token_rows()[::-1])
    with pytest.raises(trainer.BadInput, match=r"data\.train holds other rows"):
        trainer.fit(recipe, overrides=QUIET)
    assert contents(tmp_path / "run") == before


def test_a_users_model_that_changed_shape_is_refused(tmp_path):
    fit(tmp_path, 2)
    task = Nested()
    model = task.build_model()
    model.unused = nn.Linear(2, 2)
    task.build_model = lambda: model
    with pytest.raises(trainer.BadInput, match=r"model: .*unused"):
        fit(tmp_path, 4, task=task)


LINEAR = reference.TRAIN | {"save_every": 1, "keep": 9}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    """A finished run of six steps, which has kept them all."""
    return trainer.fit({"train": LINEAR, "output": tmp_path_factory.mktemp("trunk")}, Nested(), QUIET).output


def branch(output, origin, *overrides, task=None):
    recipe = {"train": LINEAR, "output": output, "resume_from": origin}
    return trainer.fit(recipe, task or Nested(), [*QUIET, *overrides])


def test_a_branch_with_an_unchanged_recipe_equals_the_unbroken_run(trunk, tmp_path):
    before = contents(trunk)
    branch(tmp_path, trunk / "checkpoints/step-2")
    assert contents(trunk) == before
    for key in ("step", "train/loss", "train/lr"):
        assert [line[key] for line in reference.metrics(tmp_path)] == [
            line[key] for line in reference.metrics(trunk)[2:]
        ]
    torch.testing.assert_close(*(stored(run / "checkpoints/step-6") for run in (tmp_path, trunk)), atol=0, rtol=0)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_branch_with_a_new_rate_equals_a_plain_loop_that_changes_it_there(trunk, tmp_path, stage, capsys):
    task = Nested()
    model, rows = task.build_model(), task.dataset("train")
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW([{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in trained])
    for step, (lr, clip) in enumerate([(0, 1), (1e-3, 1), *[(0.02, 0.5)] * 6]):
        batch = rows[step % 3 * 6 :][:6]
        (task.loss(model, task.collate(batch))["loss"] / len(batch)).backward()
        nn.utils.clip_grad_norm_(trained, clip)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    origin = shutil.copytree(trunk, tmp_path / "trunk") / "checkpoints/step-2"
    keys = ["train.lr=0.02", "train.schedule=constant", "train.clip=0.5", f"plan.zero_stage={stage}"]
    branch(tmp_path / "run", origin, *keys, "train.max_steps=4")
    shutil.rmtree(tmp_path / "trunk")  # run again, it needs only its own checkpoints
    branch(tmp_path / "run", origin, *keys, "train.max_steps=8")
    assert [line["step"] for line in reference.metrics(tmp_path / "run")] == [3, 4, 5, 6, 7, 8]
    torch.testing.assert_close(
        load_file(tmp_path / "run/model/model.safetensors"), model.state_dict(), atol=1e-4, rtol=0
    )
    with pytest.raises(trainer.BadInput, match=r"resume_from was trunk/checkpoints/step-2 and is now"):
        branch(tmp_path / "run", origin.with_name("step-3"), *keys)


class Reversed(Nested):
    def dataset(self, split):
        return super().dataset(split)[::-1]


@pytest.mark.parametrize(
    ("inside", "overrides", "task", "message"),
    [
        ("", [], Nested, "is at step 6, but this run ends at step 6"),
        ("checkpoints/step-9", [], Nested, "has not kept step-9. It has step-6, step-5"),
        ("model", [], Nested, "has no checkpoint"),
        ("", ["train.batch_size=2"], Nested, "train.batch_size was 6 and is now 2"),
        ("", ["train.epochs=3"], Reversed, "data.train holds other rows"),
        ("", ["output={}", "overwrite=true"], Nested, "output must be another folder"),
    ],
)
def test_what_a_branch_refuses(trunk, tmp_path, inside, overrides, task, message):
    with pytest.raises(trainer.BadInput, match=message):
        branch(tmp_path / "run", trunk / inside, *(each.format(trunk) for each in overrides), task=task())
    assert not (tmp_path / "run").exists()


def test_a_changed_rate_is_offered_a_branch_and_an_extended_run_says_where_its_rate_restarts(trunk, tmp_path, capsys):
    recipe = {"train": LINEAR, "output": shutil.copytree(trunk, tmp_path / "run")}
    with pytest.raises(trainer.BadInput, match=f"train.lr was .* resume_from={tmp_path}/run"):
        trainer.fit(recipe, Nested(), [*QUIET, "train.lr=1e-4"])
    trainer.fit(recipe, Nested(), [*QUIET, "train.max_steps=11"])
    assert "the rate restarts at 0.0005." in capsys.readouterr().out
    assert reference.metrics(tmp_path / "run")[6]["train/lr"] == pytest.approx(0.0005)


def test_a_users_file_in_a_steps_folder_outlives_a_save_that_fails(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("Input/output error")

    def on_step(metrics):
        if metrics["step"] == 1:
            (tmp_path / "checkpoints/step-2").mkdir(parents=True)
            (tmp_path / "checkpoints/step-2/notes.txt").write_text("mine")
            monkeypatch.setattr("os.fsync", fail)

    with pytest.raises(trainer.TrainerError, match="could not be written"):
        trainer.fit({"train": {"max_steps": 2}, "output": tmp_path}, Nested(), QUIET, on_step)
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]
