"""The commands `export` and `predict`, and a run's last lines."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import trainer
from tests.support import models
from tests.support.processes import ROOT, Job
from tests.support.reference import metrics
from tests.support.tasks import Nested, Normed, named
from trainer.cli import commands, export

HERE = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}}
TRAIN = {"schedule": "constant", "lr": 1e-2, "batch_size": 4, "save_every": 2, "max_steps": 4}
ANSWERS = {"a=1": "yes", "--b": "no"}
IDS = torch.arange(20)[None]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def fit(output, recipe, task=None, on_step=None, **train):
    return trainer.fit(HERE | recipe | {"train": TRAIN | train, "output": output}, task, on_step=on_step).output


def exported(run, out, *options):
    assert export.main([str(run), str(out), *options]) == 0
    return Path(out)


def contents(folder):
    """peft writes its set of layers in any order."""
    return {
        path.name: sorted(path.read_text().replace(",", "").split()) if "adapter_c" in path.name else path.read_bytes()
        for path in folder.iterdir()
    }


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in ANSWERS.items()
    ]
    return models.write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows * 2)


@pytest.fixture(scope="module")
def language(tiny_lm, chats):
    def recipe(**model):
        return {"task": "causal_lm", "model": {"name": tiny_lm} | model, "data": {"train": chats, "max_length": 64}}

    return recipe


@pytest.fixture(scope="module")
def lora_run(language, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("lora") / "my run", language(lora_rank=8), max_steps=40, save_every=20)


@pytest.mark.parametrize("kind", ["full", "random", "lora", "images", "tied", "buffers"])
def test_a_step_is_exported_as_a_run_of_that_length_exports_it(kind, language, tmp_path):
    recipe = {
        "full": language() | {"plan": {"precision": "bf16"}},
        "random": language(init="random"),
        "lora": language(lora_rank=2),
        "images": {
            "task": "image_classification",
            "model": {"size": "tiny", "image_size": 8},
            "data": {"train": "synthetic", "synthetic_rows": 16},
        },
        "tied": {"task": named(Nested), "plan": {"precision": "bf16"}},
        "buffers": {"task": named(Normed)},
    }[kind]
    expected = contents(fit(tmp_path / "run", recipe, max_steps=2) / "model")
    run = fit(tmp_path / "run", recipe)
    assert contents(exported(run, tmp_path / "second", "--step", "2")) == expected != contents(run / "model")
    assert contents(exported(run, tmp_path / "last")) == contents(run / "model")


def test_a_task_finds_its_files_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "width.txt").write_text("3")
    (tmp_path / "own.py").write_text(
        "import pathlib, torch\nfrom tests.support.tasks import Normed\n"
        "class Own(Normed):\n"
        "    def export_model(self, model, state, folder):\n"
        "        (folder / 'width.txt').write_text(pathlib.Path('width.txt').read_text())\n"
        "        torch.save(model.state_dict(), folder / 'model.pt')\n"
    )
    monkeypatch.chdir(tmp_path)
    expected = torch.load(fit("runs/own", {"task": "own.py:Own"}, max_steps=2) / "model/model.pt")
    fit("runs/own", {"task": "own.py:Own"})
    monkeypatch.chdir("runs")
    out = exported("own", "out", "--step", "2")
    assert (out / "width.txt").read_text() == "3"
    torch.testing.assert_close(torch.load(out / "model.pt"), expected, rtol=0, atol=0)


def test_a_released_run_that_was_handed_its_task(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "run")
    expected = load_file(Path(shutil.move(run / "model", tmp_path)) / "model.safetensors")
    whole = exported(run, tmp_path / "whole", f"task={named(Nested)}")
    torch.testing.assert_close(load_file(whole / "model.safetensors"), expected, rtol=0, atol=0)
    assert not capsys.readouterr().err
    del expected["head.weight"]  # tied
    torch.testing.assert_close(load_file(exported(run, tmp_path / "bare") / "model.safetensors"), expected)
    assert "task=FILE.py:Nested" in capsys.readouterr().err
    with pytest.raises(trainer.BadInput, match="no longer builds the model"):
        exported(run, tmp_path / "other", f"task={named(Normed)}")
    assert not (tmp_path / "other").exists()


def test_an_export_overwrites_nothing_and_names_the_steps_that_are_kept(lora_run, tmp_path):
    for name in ("out", "new.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    for out in (tmp_path / "out", tmp_path / "out/notes.txt", lora_run / "model/inside"):
        with pytest.raises(trainer.BadInput, match="Name a"):
            exported(lora_run, out)
    with pytest.raises(trainer.BadInput, match="It has 20, 40"):
        exported(lora_run, tmp_path / "new", "--step", "3")
    with pytest.raises(trainer.BadInput, match="not a run folder"):
        exported(tmp_path, tmp_path / "new")
    exported(lora_run, tmp_path / "new")
    assert contents(tmp_path / "out") == contents(tmp_path / "new.partial") == {"notes.txt": b"mine"}

    damaged = shutil.copytree(lora_run, tmp_path / "damaged")
    (damaged / "checkpoints/step-20/part-00000.safetensors").write_bytes(b"")
    with pytest.raises(trainer.BadInput, match="step-20 is damaged"):
        exported(damaged, tmp_path / "none", "--step", "20")


def test_a_built_in_task_needs_no_data_to_export(lora_run, tmp_path, capsys):
    assert contents(exported(lora_run, tmp_path / "out", "data.train=gone.jsonl")) == contents(lora_run / "model")
    assert not capsys.readouterr().err


def test_an_export_that_was_killed_goes_on(lora_run, tmp_path):
    program = (
        "import os, shutil, signal, sys; from trainer.cli import export; copy = shutil.copytree\n"
        "shutil.copytree = lambda *paths: (copy(*paths), os.kill(os.getpid(), signal.SIGTERM))\n"
        "export.main(sys.argv[1:])"
    )
    assert Job([sys.executable, "-c", program, lora_run, tmp_path / "out"]).wait().status != 0
    assert any((tmp_path / "out").iterdir())
    assert contents(exported(lora_run, tmp_path / "out")) == contents(lora_run / "model")


def test_a_users_files_in_the_model_folder_outlast_a_longer_run(tmp_path):
    model = fit(tmp_path, {}, Nested(), max_steps=2) / "model"
    before = contents(model)
    (model / "mine.safetensors").write_text("mine")
    after = contents(fit(tmp_path, {}, Nested()) / "model")
    assert after.pop("mine.safetensors") == b"mine" and after.keys() == before.keys() and after != before


def test_a_checkpoint_that_its_run_deletes_meanwhile_is_named(tmp_path, monkeypatch):
    run = fit(tmp_path / "run", {}, Nested())
    monkeypatch.setattr("trainer.core.checkpoint.damage_of", shutil.rmtree)  # just after it is found whole
    with pytest.raises(trainer.BadInput, match=r"train\.keep"):
        exported(run, tmp_path / "out", "--step", "2")
    assert not (tmp_path / "out").exists()


def test_a_merged_model_has_the_adapters_logits_and_both_answer_as_taught(lora_run, tiny_lm, tmp_path, capsys):
    run = shutil.copytree(lora_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    folder = exported(run, tmp_path / "merged", "--merge")
    merged, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    logits = merged(IDS).logits
    torch.testing.assert_close(logits, AutoPeftModelForCausalLM.from_pretrained(run / "model")(IDS).logits, **CLOSE)
    assert (logits - AutoModelForCausalLM.from_pretrained(tiny_lm)(IDS).logits).abs().max() > 0.1
    assert not any(report.values()) and merged.config.tie_word_embeddings and not list(folder.glob("adapter*"))
    assert AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<end>") in merged.generation_config.eos_token_id

    logging.disable_progress_bar()  # as the command does, through the environment
    for source in (run, folder):
        capsys.readouterr()
        commands.predict([str(source), *ANSWERS])
        assert capsys.readouterr() == ("yes\nno\n", "")
    commands.predict(["--json", str(run), "a=1", "--max-tokens", "2", "--jsno", "-hello", "--", "--json"])
    printed = capsys.readouterr()
    [first, _, _, _] = json.loads(printed.out)["answers"]
    assert first == "ye" and "did not end by itself" in printed.err and "Did you mean --json?" in printed.err


def test_an_adapter_is_merged_into_a_base_that_has_moved(language, tiny_lm, tmp_path, capsys):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    run = fit(tmp_path / "run", language(name=base, lora_rank=2), max_steps=2)
    expected = load_file(exported(run, tmp_path / "before", "--merge") / "model.safetensors")
    moved = f"model.name={base.rename(tmp_path / 'moved')}"
    merged = load_file(exported(run, tmp_path / "after", "--merge", moved) / "model.safetensors")
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    shutil.rmtree(run / "checkpoints")
    exported(run, tmp_path / "copied", moved)
    assert f"{moved} is not used" in capsys.readouterr().err


def test_the_last_lines_tell_the_losses_the_reason_and_a_command(language, tmp_path, capsys, monkeypatch):
    other = models.write_jsonl(tmp_path / "other.jsonl", models.token_rows())
    recipe = language()
    recipe["data"] |= {"eval": other}
    monkeypatch.chdir(ROOT)
    run = fit(tmp_path / "it's a run", recipe, max_steps=50, eval_every=1, patience=2, export="best", lr=0.05)
    lines, (ended, done, loss, command) = metrics(run), capsys.readouterr().out.splitlines()[-4:]
    best = min(lines, key=lambda line: line["eval/loss"])
    assert f"step {len(lines)} of 50" in ended and "train.patience" in ended and f"step {best['step']}" in done
    assert f"was {lines[0]['eval/initial_loss']:.4g} " in loss
    assert f"is {best['eval/loss']:.4g} at step {best['step']}" in loss
    assert shlex.split(command.removeprefix("Try it: "))[:3] == ["./launch.sh", "predict", str(run)]
    expected = contents(run / "model")
    shutil.rmtree(run / "model")
    assert contents(exported(run, tmp_path / "best")) == expected

    fit(tmp_path / "asked", {}, Nested(), on_step=lambda metrics: True)
    printed = capsys.readouterr().out
    assert "step 1 of 4: on_step" in printed and "Try it" not in printed
    with pytest.raises(trainer.BadInput, match="your own code"):
        commands.predict([str(tmp_path / "asked"), "x"])

    class Streamed(Nested):
        def dataset(self, split):
            return iter(super().dataset(split))

    for batch_size, steps in ((4, 4), (1, len(Nested().dataset("train")))):  # its last step is short, or whole
        fit(tmp_path / f"streamed{steps}", {}, Streamed(), max_steps=99, batch_size=batch_size, save_every=0)
        assert f"step {steps} of 99: the stream ended." in capsys.readouterr().out
