"""A run folder knows its run: what may change, what is refused, and what `overwrite` deletes."""

import json
import linecache
import os
import resource
import shutil
import signal
import sys
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset
from transformers import GPT2Config

import trainer
from tests.support import models, reference, tasks
from tests.support.processes import QUIET, ROOT
from tests.support.tasks import Nested
from trainer.runs import identity
from trainer.runs.task_code import TaskCode
from trainer.tasks import model_folder
from trainer.tasks.causal_lm.task import CausalLM

TRAIN = {"batch_size": 4, "lr": 0.01, "schedule": "constant", "save_every": 2}
SOURCE = '''
import functools
import torch
import trainer
from torch import nn

SCALE = 2
BROKEN = False


@functools.cache
def power():
    return 2


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[:, 0]


class Mine(trainer.Task):
    """A task."""

    def __init__(self, weight=1.0):
        self.factor, self.calls = weight, 0

    def build_model(self):
        return Net(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def dataset(self, split):
        return [(x, x.sum()) for x in torch.arange(24.0 if split == "train" else 9.0).view(-1, 3) / 24]

    def loss(self, model, batch):
        """Squared error."""
        self.calls += 1
        model.stepped = model.training or getattr(model, "stepped", False)
        if BROKEN and model.stepped and not model.training and len(batch[0]) == 3 and type(batch[0]) is torch.Tensor:
            raise KeyError("only in evaluation")
        known = "a" in {"a", "b", "c"}
        return known * self.factor * SCALE * torch.sum((model(batch[0]) - batch[1]) ** power())
'''


def mine(old="", new="", **arguments):
    """The task as a notebook makes it: with no file, and its source in Python's cache of lines."""
    assert old in SOURCE
    names, text = {"__name__": "__main__"}, SOURCE.replace(old, new)
    cell = f"<cell {hash(text)}>"
    linecache.cache[cell] = (len(text), None, text.splitlines(keepends=True), cell)
    exec(compile(text, cell, "exec"), names)
    return names["Mine"](**arguments)


def fit(output, task, *overrides, steps=4, on_step=None, **sections):
    recipe = {"train": TRAIN | {"max_steps": steps}, "output": output, "plan": {"micro_batch": 4}} | sections
    return trainer.fit(recipe, task, [*QUIET, *overrides], on_step)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def column(output, key="train/loss"):
    return [line.get(key) for line in reference.metrics(output)]


def edit_record(output, change):
    record = json.loads((output / "run.json").read_text())
    change(record)
    (output / "run.json").write_text(json.dumps(record))


def interrupt(output, task, *overrides, at=3, **sections):
    """Leaves the run unfinished and saved, as SIGTERM does."""

    def on_step(metrics):
        if metrics["step"] == at:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(trainer.Stopped, match="run the same command"):
        fit(output, task, *overrides, on_step=on_step, **sections)


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    """A plot, or a collection of the whole heap, takes longer than any of these runs."""
    monkeypatch.setattr("trainer.runtime.setup.gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr("trainer.monitor.logger.MetricsLogger._plot", lambda _: None)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    fit(output, mine())
    return output


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "named"),
    [
        (lambda: mine("nn.Tanh", "nn.ReLU"), "Mine.build_model"),
        (lambda: mine("torch.sum", "torch.nansum"), "Mine.loss"),
        (lambda: mine("[:, 0]", "[:, 0] + 1"), "Net.forward"),
        (lambda: mine("SCALE = 2", "SCALE = 3"), "SCALE"),
        (lambda: mine("return 2", "return 4"), "power"),
        (lambda: mine("    def loss", "    def augment(self, row, rng):\n        return row\n    def loss"), "Mine"),
        (lambda: mine(weight=2.0), "task.factor"),
    ],
)
def test_an_edited_task_never_gets_the_old_result(run, task, named):
    before = contents(run)
    with pytest.raises(trainer.BadInput, match=rf"task: its code has changed \(.*{named}"):
        fit(run, task())
    assert contents(run) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda edited: torch.tanh if edited else torch.relu,
        lambda edited: GPT2Config(n_layer=2 + edited),
        lambda edited: bytes(9999) + bytes([edited]),
        lambda edited: nn.Sequential(nn.Dropout(0.5 * edited), nn.Dropout(0.5 * (not edited))),
    ],
)
def test_a_librarys_function_config_or_layer_that_a_task_holds_counts(make):
    same, again, edited = (TaskCode(mine(weight=make(edited))).values for edited in (False, False, True))
    assert same == again != edited and same.keys() == edited.keys()


def test_a_corpus_of_bytes_that_a_task_holds_is_not_copied():
    task = mine(weight=bytes(2**24))
    tracemalloc.start()
    TaskCode(task)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24


def test_a_counter_in_a_layer_that_a_task_holds_hides_no_edit(tmp_path):
    class Counting(nn.LeakyReLU):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def task(slope):
        layer = Counting(slope)
        layer.calls = 0
        return mine("self.factor * SCALE", "self.factor(torch.ones(()))", weight=layer)

    fit(tmp_path, task(0.1), steps=1)
    with pytest.raises(trainer.BadInput, match=r"has changed \(task\.factor\)"):
        fit(tmp_path, task(0.2), steps=1)


@pytest.mark.parametrize("setting", ["plan.checkpointing=true", "plan.zero_stage=3"])
def test_what_a_run_does_to_a_model_that_the_task_holds_hides_no_edit(tmp_path, setting):
    def task(activation):
        held = mine("return Net(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))", "return self.net")
        held.net = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), activation()) for _ in range(2)), nn.Linear(3, 1))
        return held

    fit(tmp_path, task(nn.Tanh), setting, steps=1)
    assert fit(tmp_path, task(nn.Tanh), setting, steps=1).steps == 1
    with pytest.raises(trainer.BadInput, match=r"its code has changed \(task\.net"):
        fit(tmp_path, task(nn.ReLU), setting, steps=1)


def test_comments_the_files_place_and_a_tasks_own_counters_are_no_edit(run, tmp_path, capsys):
    text = "# Notes\n\n" + SOURCE.replace('"""Squared error."""', "# squared\n").replace("A task", "My task")
    (tmp_path / "elsewhere.py").write_text(text)
    assert trainer.fit(run / "recipe.yaml", overrides=[f"task={tmp_path}/elsewhere.py:Mine", f"output={run}"])
    used = mine()
    for output in (tmp_path / "other", tmp_path / "other", run):
        fit(output, used)
    printed = capsys.readouterr()
    assert printed.out.count("already finished") == 3 and "has changed" not in printed.err


@pytest.mark.parametrize(("stage", "eval_every", "saved"), [(0, 0, 4), (2, 2, 2)])
def test_a_step_is_saved_before_it_is_evaluated(tmp_path, finished, stage, eval_every, saved, capsys):
    settings = (f"plan.zero_stage={stage}", f"train.eval_every={eval_every}")
    with pytest.raises(KeyError, match="only in evaluation"):
        fit(tmp_path, mine("BROKEN = False", "BROKEN = True"), *settings)
    assert (tmp_path / f"checkpoints/step-{saved}").exists()
    with pytest.raises(trainer.BadInput, match="model: it has other layers"):
        fit(tmp_path, mine("nn.Tanh", "nn.ReLU"), *settings)
    fit(tmp_path, mine(), *settings, f"overwrite={bool(stage)}")  # which deletes no run that is being mended
    printed = capsys.readouterr()
    assert "code has changed (BROKEN)" in printed.err and f"Resuming after step {saved}" in printed.out
    assert column(tmp_path, "step") == [1, 2, 3, 4] and column(tmp_path, "eval/loss")[saved - 1]
    assert column(tmp_path) == pytest.approx(column(finished))
    assert column(tmp_path, "eval/loss")[-1] == pytest.approx(column(finished, "eval/loss")[-1])
    torch.testing.assert_close(*(load_file(output / "model/model.safetensors") for output in (tmp_path, finished)))


def test_a_deleted_model_is_exported_again_with_the_mode_of_other_files(run, finished):
    shutil.rmtree(run / "model")
    previous = os.umask(0o027)
    try:
        assert fit(run, mine()).steps == 4
    finally:
        os.umask(previous)
    for name in ("model/model.safetensors", "metrics.jsonl"):
        assert (run / name).read_bytes() == (finished / name).read_bytes()
        assert (run / name).stat().st_mode & 0o777 == 0o640
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(trainer.BadInput, match="has no checkpoint"):
        fit(run, mine())


def test_garbled_lines_of_the_metrics_stop_no_resume(run, capsys):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([lines[0], b"\0\xff{\n", b"[1]\n", lines[2], lines[3][9:]]))
    fit(run, mine(), steps=5)
    assert column(run, "step") == [1, 3, 4, 5] and "3 lines cannot be read" in capsys.readouterr().err


def test_a_full_disk_at_the_start_is_explained_and_loses_nothing(run, tmp_path):
    before, limits = contents(run), resource.getrlimit(resource.RLIMIT_FSIZE)

    class Filling(type(mine())):
        def build_model(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            return super().build_model()

    Filling.__name__ = "Mine"
    for output in (run, tmp_path / "new"):
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):  # noqa: PTH123
            try:
                with pytest.raises(trainer.TrainerError, match=r"run\.json could not be written"):
                    fit(output, Filling(), steps=6)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("own_fingerprint", [False, True])
def test_a_row_that_raises_is_named(tmp_path, own_fingerprint):
    class Torn(list):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 5 else 1 / 0

    task = mine()
    rows = Torn(task.dataset("train"))
    task.dataset = lambda _: rows
    if own_fingerprint:
        task.data_fingerprint = lambda _: "fixed"
    with pytest.raises(trainer.BadInput, match=r"row 5 .*ZeroDivisionError.*test_run_folder\.py"):
        fit(tmp_path, task)


def test_a_key_that_a_stored_run_lacks_counts_as_its_default(run, tmp_path):
    edit_record(run, lambda record: record["identity"].pop("train.clip"))
    with pytest.raises(trainer.BadInput, match=r"train\.clip was 1\.0 and is now 2\.0"):
        fit(run, mine(), "train.clip=2")
    (tmp_path / "mine.py").write_text(SOURCE)
    assert fit(run, None, f"task={tmp_path}/mine.py:Mine", "model.weight=1.0").steps == 4
    with pytest.raises(trainer.BadInput, match=r"model\.weight was 1\.0 and is now 2"):
        fit(run, None, f"task={tmp_path}/mine.py:Mine", "model.weight=2")


def test_a_key_that_a_fork_sets_free_stops_no_stored_run(run, monkeypatch):
    edit_record(run, lambda record: record["identity"].update({"train.clip": 0.5}))
    monkeypatch.setattr(identity, "MAY_CHANGE", identity.MAY_CHANGE | {"clip"})
    assert fit(run, mine(), "train.clip=0.5").steps == 4


def test_a_model_counts_by_its_content(tmp_path, tiny_lm, capsys):
    rows = models.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"Row {number}."} for number in range(4)])
    copy, output = shutil.copytree(tiny_lm, tmp_path / "copy"), tmp_path / "run"

    def fit_lm(name, *overrides, steps=2):
        sections = {"task": "causal_lm", "model": {"name": name}, "data": {"train": rows, "max_length": 16}}
        return trainer.fit(sections | {"train": {"max_steps": steps}, "output": output}, overrides=[*QUIET, *overrides])

    fit_lm(tiny_lm, steps=1)
    model = models.language_model("llama")
    (copy / "model.safetensors").unlink()
    model.save_pretrained(copy, max_shard_size="20KB")
    fit_lm(copy, f"model.tokenizer={tiny_lm}")
    assert "Resuming after step 1" in capsys.readouterr().out
    handed = CausalLM({"name": str(copy), "lora_dropout": 0.5}, {"train": str(rows), "max_length": 16})
    with pytest.raises(trainer.BadInput, match=r"model\.lora_dropout was 0\.0"):
        trainer.fit({"train": {"max_steps": 2}, "output": output}, handed, QUIET)
    edit_record(output, lambda record: record["identity"].pop("model.lora_dropout"))
    with pytest.raises(trainer.BadInput, match=r"model\.lora_dropout was 0\.0"):
        fit_lm(copy, "model.lora_dropout=0.5")
    model.lm_head.weight.data[100, 7] += 1
    model.save_pretrained(copy)
    with pytest.raises(trainer.BadInput, match=r"model\.name holds other weights"):
        fit_lm(copy, steps=3)
    models.language_model("llama", rms_norm_eps=0.1).save_pretrained(copy)
    with pytest.raises(trainer.BadInput, match=r"another config \(rms_norm_eps was 1e-06 and is now 0\.1"):
        fit_lm(copy)


def test_a_hub_id_and_its_local_copy_are_one_model(tmp_path, tiny_lm, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(tiny_lm, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pickled = shutil.copytree(tiny_lm, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny_lm / "model.safetensors"), pickled / "pytorch_model.bin")
    on_hub, here, other_format = (
        identity.describe_model(str(name), True) for name in ("someone/tiny", tiny_lm, pickled)
    )
    assert on_hub == here == other_format != identity.describe_model(str(tiny_lm), False)


def test_a_released_folder_is_still_finished(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "old")
    train = reference.TRAIN | {"schedule": "constant", "shuffle": True, "max_steps": 2}
    assert trainer.fit({"train": train, "output": tmp_path / "old"}, Nested(), QUIET).steps == 2
    printed = capsys.readouterr()
    assert "already finished" in printed.out and "an edit to the task's code cannot be seen" in printed.err


def test_overwrite_deletes_what_is_ours_once_the_new_run_is_sure_to_start(run, tmp_path, capsys):
    users = ["notes.txt", "deepspeed.json", "checkpoints/step-4-best", "checkpoints/step-2/notes", "model/README.md"]
    for name in users:
        (run / name).write_text("mine")
    before = contents(run)
    for task, more, message in (
        (mine(), ["hardware.host_gib=0.01"], "fit"),
        (mine("torch.sum", "torch.mean"), [], "mean"),
        (mine(), [f"model.start={run}/model/model.safetensors"], "overwrite would delete"),
    ):
        with pytest.raises(trainer.TrainerError, match=message):
            fit(run, task, "overwrite=true", *more)
    assert contents(run) == before
    fit(run, mine(weight=3.0), "overwrite=true", steps=1)
    assert column(run) == pytest.approx([3 * json.loads(before[run / "metrics.jsonl"].splitlines()[0])["train/loss"]])
    assert [path.parent.name for path in run.glob("checkpoints/*/state.json")] == ["step-1"]
    assert f"replaces the run in {run}: it is finished" in capsys.readouterr().out
    assert json.loads((run / "run.json").read_text())["wandb_id"] != json.loads(before[run / "run.json"])["wandb_id"]
    trainer.fit(run / "recipe.yaml", mine(weight=3.0), ["train.max_steps=6", "train.keep=1"])
    assert "Resuming after step 1" in capsys.readouterr().out
    assert [(run / name).read_text() for name in users] == ["mine"] * len(users)


def test_overwrite_resumes_an_unfinished_run_of_the_same_settings_and_replaces_any_other(run, finished, capsys):
    interrupt(run, mine(), "overwrite=true")
    before = contents(run)
    with pytest.raises(trainer.BadInput, match=r"differs only in task\.factor"):
        fit(run, mine(weight=2.0), "overwrite=true")
    assert contents(run) == before
    for task, more, reason in (
        (mine(), ["train.lr=1"], "train.lr was"),
        (mine("nn.Tanh", "nn.ReLU"), [], "its task's"),
    ):
        fit(other := shutil.copytree(run, run.with_name(reason)), task, "overwrite=true", *more, steps=3)
        assert f"replaces the run in {other}: {reason}" in capsys.readouterr().out
    fit(run, mine(), "overwrite=true", "plan.micro_batch=2")
    assert "Resuming after step 3" in capsys.readouterr().out and column(run) == pytest.approx(column(finished))


@pytest.mark.parametrize("name", ["recipe.yaml", "model", "model/config.json", "checkpoints/step-2/weights.pt"])
def test_a_users_file_stops_a_run_that_would_write_over_it(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(trainer.BadInput, match="would write over"):
        fit(tmp_path, mine(), "overwrite=true")
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_log_in_a_new_folder_stops_no_run_and_nor_does_a_later_file_with_an_exports_name(tmp_path):
    (tmp_path / "train.log").write_text("mine")
    interrupt(tmp_path, mine())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("mine")
    assert fit(tmp_path, mine()).steps == 4
    assert (tmp_path / "train.log").read_text() == (tmp_path / "model/config.json").read_text() == "mine"


@pytest.mark.parametrize(
    "skeleton", [lambda _: nn.Linear(3, 1), lambda model: model[0].requires_grad_(False) and model]
)
def test_a_model_that_is_not_the_planned_one_is_refused(tmp_path, skeleton):
    task = mine()
    task.build_skeleton = lambda: skeleton(task.build_model())
    with pytest.raises(trainer.BadInput, match="built has 21 parameters, of which 21 train, but the plan"):
        fit(tmp_path, task)


def test_a_released_run_refuses_other_rows(tmp_path):
    class Nested(tasks.Nested):
        def dataset(self, split):
            return super().dataset(split)[::-1]

    shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "old")
    train = reference.TRAIN | {"schedule": "constant", "shuffle": True, "max_steps": 3}
    with pytest.raises(trainer.BadInput, match=r"data\.train holds other rows"):
        trainer.fit({"train": train, "output": tmp_path / "old"}, Nested(), QUIET)


def test_a_module_that_a_method_imports_counts_too(tmp_path, monkeypatch):
    def fit_beside(body):
        (tmp_path / body).mkdir()
        (tmp_path / body / "beside.py").write_text(f"def two():\n    {body}\n")
        monkeypatch.syspath_prepend(tmp_path / body)
        try:
            return fit(tmp_path / "run", mine("return 2", "from beside import two; return two()"), steps=1)
        finally:
            del sys.modules["beside"]

    assert fit_beside("return 2").metrics == fit_beside("return (2)  # two").metrics
    with pytest.raises(trainer.BadInput, match=r"code has changed \(two\)"):
        fit_beside("return 3")


def test_code_that_cannot_be_compared_is_named(run, capsys):
    exec(SOURCE, typed := {"__name__": "__main__"})  # as at Python's prompt, which keeps no source
    assert fit(run, typed["Mine"]()).steps == 4
    assert "Mine.build_model has no source file, so an edit" in capsys.readouterr().err

    edit_record(
        run, lambda record: record.update(values=record.pop("constants"), source={"Mine.loss": "in another way"})
    )
    assert fit(run, mine()).steps == 4
    assert "An earlier release started the run, so an edit" in capsys.readouterr().err


def test_only_the_arguments_that_a_task_reads_count(tmp_path):
    def task(**arguments):
        return mine("self.factor * SCALE", "self.factor.scale", weight=SimpleNamespace(**arguments))

    assert (
        fit(tmp_path, task(scale=1, gpus=1), steps=1).metrics == fit(tmp_path, task(scale=1, gpus=2), steps=1).metrics
    )
    with pytest.raises(trainer.BadInput, match=r"code has changed \(task\.factor\.scale\)"):
        fit(tmp_path, task(scale=2, gpus=1), steps=1)


class Held(Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self._labels, self.reads = inputs, labels, []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.inputs[index], torch.tensor(self._labels[index])


def as_table(inputs, labels):
    return datasets.Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()}).with_format("torch")


@pytest.mark.parametrize(
    "make",
    [
        lambda inputs, labels: list(zip(inputs, labels, strict=True)),
        lambda inputs, labels: Subset(TensorDataset(inputs, labels), range(500)),
        lambda inputs, labels: Held(inputs, labels.tolist()),
        as_table,
    ],
)
def test_one_corrected_label_in_memory_is_seen(tmp_path, make):
    def task(corrected):
        labels = torch.zeros(500)
        labels[7] = corrected
        made = mine("self.calls += 1", "batch = list(batch.values()) if isinstance(batch, dict) else batch")
        made.dataset = {"train": make(torch.ones(500, 3), labels)}.get
        return made

    interrupt(tmp_path, task(0), at=1)
    with pytest.raises(trainer.BadInput, match=r"^data\.train.* (holds other rows|has changed)"):
        fit(tmp_path, task(1))
    assert fit(tmp_path, task(0), steps=2).steps == 2


def test_the_identity_reads_few_rows_of_a_lazy_dataset():
    rows = Held(torch.ones(5000, 3), np.zeros(5000))
    mine().data_fingerprint(rows)
    assert len(rows.reads) == 8


PROJECT = """
from pathlib import Path

import torch
import trainer

HERE = Path(__file__).parent


class Descent(torch.optim.SGD):
    pass


class Reads(trainer.Task):
    def __init__(self, model, data):
        self.start, self.rows, self.key = model["start"], data["rows"], data.get("api_key")
        self.connection = data.get("headers")

    def build_model(self):
        model = torch.nn.Linear(1, 1)
        model.weight.data = torch.load(self.start)
        return model

    def dataset(self, split):
        if split == "train":
            return (torch.tensor([float(line)]) for line in Path(self.rows).read_text().split())

    def loss(self, model, batch):
        with (HERE / "calls.log").open("a") as log, open("train.log", "a") as other:
            print(len(batch), file=log), print(len(batch), file=other)
        return model(batch).square().sum()
"""
RECIPE = """
task: t.py:Reads
model: {start: ./start.pt}
data: {rows: ./rows.txt, folder: ./images}
train: {optimizer: 't.py:Descent', max_steps: 2, batch_size: 2}
output: run
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    for name, text in {"t.py": PROJECT, "r.yaml": RECIPE, "rows.txt": "1\n" * 200, "train.log": ""}.items():
        (folder / name).write_text(text)
    torch.save(torch.ones(1, 1), folder / "start.pt")
    (folder / "images").mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_files_count_by_their_whole_content_wherever_they_lie(project, monkeypatch, capsys):
    trainer.fit("r.yaml", overrides=QUIET)
    monkeypatch.chdir(moved := project.rename(project.with_name("moved")))
    trainer.fit("r.yaml", overrides=QUIET)
    trainer.fit("r.yaml", overrides=[*QUIET, "train.max_steps=3"])
    printed = capsys.readouterr()
    assert "already finished" in printed.out and "Resuming after step 2" in printed.out
    assert "The file of train.log changed while the run ran" in printed.err and "has changed" not in printed.err

    (moved / "other").mkdir()
    torch.save(torch.zeros(1, 1), moved / "other/start.pt")
    (moved / "other/rows.txt").write_text("1\n" * 199 + "2\n")
    for key, name in (("model.start", "start.pt"), ("data.rows", "rows.txt")):
        with pytest.raises(trainer.BadInput, match=f"^{key} was .* and is now .*other/{name}"):
            trainer.fit("r.yaml", overrides=[*QUIET, "train.max_steps=4", f"{key}={moved}/other/{name}"])
    (moved / "rows.txt").write_text("1\n" * 199 + "2\n")
    with pytest.raises(trainer.BadInput, match=r"^data\.rows has changed"):
        trainer.fit("r.yaml", overrides=[*QUIET, "train.max_steps=4"])
    (moved / "rows.txt").write_text("1\n" * 200)
    (moved / "t.py").write_text(PROJECT.replace("    pass", "    kind = 2"))
    with pytest.raises(trainer.BadInput, match=r"code has changed \(Descent"):
        trainer.fit("r.yaml", overrides=[*QUIET, "train.max_steps=3"])


@pytest.mark.parametrize(("count", "edited"), [(1, "2"), (101, "22")])
def test_a_stream_counts_by_all_the_files_in_its_folder(project, count, edited):
    for number in range(count):
        (project / f"images/{number}.csv").write_text("1")
    trainer.fit("r.yaml", overrides=QUIET)
    (project / f"images/{count - 1}.csv").write_text(edited)
    with pytest.raises(trainer.BadInput, match=r"the folder of data\.folder has changed"):
        trainer.fit("r.yaml", overrides=QUIET)


def test_files_that_a_task_writes_never_cost_its_checkpoints(tmp_path, capsys):
    (samples := tmp_path / "samples").mkdir()
    (samples / "older.pt").touch()

    class Sampling(type(mine())):
        def after_step(self, model, metrics):
            (samples / f"{metrics['step']}.pt").touch()

    interrupt(tmp_path / "run", Sampling(), "overwrite=true")
    killed = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    fit(tmp_path / "run", Sampling(), "overwrite=true")
    assert "Resuming after step 3" in capsys.readouterr().out
    edit_record(killed, lambda record: record.update(state=["task.calls"]))  # before it could note what it wrote
    with pytest.raises(trainer.BadInput, match="differs only in samples"):
        fit(killed, Sampling(), "overwrite=true")
    assert (killed / "checkpoints/step-3").exists()


def test_overwrite_spares_the_base_of_a_task_that_is_handed_over(run, tiny_lm, token_file):
    base = shutil.copytree(tiny_lm, run / "model", dirs_exist_ok=True)
    task = CausalLM({"name": str(base), "lora_rank": 2}, {"train": str(token_file)})
    with pytest.raises(trainer.BadInput, match=r"overwrite would delete .* reads as model\.name"):
        fit(run, task, "overwrite=true")


def test_a_base_counts_by_every_weight(tmp_path):
    weights = torch.zeros(2**20)
    save_file({"weight": weights}, tmp_path / "model.safetensors")
    before = model_folder.digest(str(tmp_path), None)
    weights[40_000] = 1
    save_file({"weight": weights}, tmp_path / "model.safetensors")
    assert model_folder.digest(str(tmp_path), None) != before


def test_the_weights_at_a_handed_tasks_path_count(tmp_path):
    def task(name, value):
        (tmp_path / name).mkdir()
        torch.save(torch.tensor(value), tmp_path / name / "weights.pt")
        return mine("self.factor * SCALE", "SCALE", weight=str(tmp_path / name / "weights.pt"))

    fit(tmp_path / "run", task("a", 1.0), steps=1)
    assert fit(tmp_path / "run", task("copy", 1.0), steps=1).steps == 1
    with pytest.raises(trainer.BadInput, match=r"task\.factor has changed"):
        fit(tmp_path / "run", task("b", 2.0), steps=1)


@pytest.mark.needs("monitor/wandb")
def test_secrets_are_never_stored_or_shown_and_can_be_rotated(project, capsys):
    def keys(secret):
        url = f"https://me:{secret}@example.org/rows?sig={secret}&part=1"
        named = dict.fromkeys(("api_key", "password", "github_token", "api-key"), secret)
        data = named | {"headers": {"Authorization": f"Basic {secret}"}, "url": url, "pad_token": "PAD"}
        return {"data": data, "hardware.card": "cpu", "wandb.mode": "offline"}

    trainer.fit("r.yaml", overrides=keys("first-s3cret"))
    stored = contents(project / "run")
    assert any(path.suffix == ".wandb" and b"part=1" in data for path, data in stored.items())
    assert not [path for path, data in stored.items() if b"s3cret" in data]
    rotated = keys("other-s3cret") | {"wandb.mode": "disabled"}
    assert trainer.fit("r.yaml", overrides=rotated).steps == 2
    rotated["data"] |= {"url": rotated["data"]["url"].replace("part=1", "part=2")}
    with pytest.raises(trainer.BadInput, match=r"data\.url was .*sig=\*\*\*&part=1") as refusal:
        trainer.fit("r.yaml", overrides=rotated)
    with pytest.raises(trainer.BadInput, match=r"data\.pad_token was PAD and is now EOS"):
        trainer.fit("r.yaml", overrides=rotated | {"data.pad_token": "EOS", "data": {"url": "elsewhere"}})
    assert "s3cret" not in str(refusal.value) + "".join(capsys.readouterr())


def test_a_finished_run_exports_again_when_another_step_is_asked_for(tmp_path, capsys):
    def exported(*overrides):
        task = mine("(x, x.sum())", "(x, x.sum() if split == 'train' else -9 * x.sum() - 9)")
        fit(tmp_path, task, "train.eval_every=1", *overrides)
        step = json.loads((tmp_path / "run.json").read_text())["exported"]
        weight = load_file(tmp_path / f"checkpoints/step-{step}/part-00000.safetensors")["weight/0.weight"]
        assert torch.equal(load_file(tmp_path / "model/model.safetensors")["0.weight"], weight)
        return step

    assert exported() == 4 and column(tmp_path, "eval/loss") == sorted(column(tmp_path, "eval/loss"))
    assert exported("train.export=best") == 2
    assert "that step, 1, was not kept" in capsys.readouterr().err
    assert exported("train.export=last") == 4 and column(tmp_path, "step") == [1, 2, 3, 4]


def test_a_task_gets_its_notes_back(tmp_path):
    recalled = []

    def task():
        made = mine()
        made.notes, made.recall = (lambda: {"classes": ["b", "a"]}), recalled.append
        return made

    fit(tmp_path / "run", task(), steps=1)
    fit(tmp_path / "run", task(), steps=2)
    fit(tmp_path / "branch", task(), f"resume_from={tmp_path}/run", steps=3)
    assert recalled == [None, {"classes": ["b", "a"]}, {"classes": ["b", "a"]}]


def test_rows_that_vary_by_a_generator_of_their_own_stop_no_resume(tmp_path, capsys):
    class Augmented:
        def __init__(self, length):
            self.length = length

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            return torch.tensor(np.random.default_rng().random(3), dtype=torch.float32), torch.ones(())

    def task(length):
        made = mine()
        made.dataset = {"train": Augmented(length)}.get
        return made

    interrupt(tmp_path, task(20), at=1)
    with pytest.raises(trainer.BadInput, match="length has changed"):
        fit(tmp_path, task(21))
    fit(tmp_path, task(20), "overwrite=true", steps=2)
    assert "Resuming after step 1" in capsys.readouterr().out


def test_frozen_weights_that_no_checkpoint_holds_must_be_built_alike(tmp_path, monkeypatch):
    class Probe(type(mine())):
        saves_frozen = False

        def build_model(self):
            model = super().build_model()
            nn.init.constant_(model[0].weight.requires_grad_(False), float(os.environ["BASE"]))
            return model

    monkeypatch.setenv("BASE", "1")
    fit(tmp_path, Probe(), steps=1)
    assert fit(tmp_path, Probe(), steps=2).steps == 2
    monkeypatch.setenv("BASE", "2")
    with pytest.raises(trainer.BadInput, match="other frozen weights"):
        fit(tmp_path, Probe())


def test_a_run_that_a_bad_row_ended_goes_on_once_the_row_is_mended(project, capsys):
    longer = [*QUIET, "train.max_steps=5", "train.batch_size=20"]
    (project / "rows.txt").write_text("1\n" * 70 + "one\n" + "1\n" * 99)
    with pytest.raises(ValueError, match="could not convert"):
        trainer.fit("r.yaml", overrides=longer)
    (project / "rows.txt").write_text("1\n" * 170)
    with pytest.raises(trainer.BadInput, match=r"differs only in data\.rows"):
        trainer.fit("r.yaml", overrides=[*longer, "overwrite=true"])
    assert trainer.fit("r.yaml", overrides=longer).steps == 5
    printed = capsys.readouterr()
    assert "Resuming after step" in printed.out and "data.rows has changed. Bad input" in printed.err
    assert trainer.fit("r.yaml", overrides=longer).steps == 5 and "already finished" in capsys.readouterr().out


def test_a_project_with_a_chat_template_can_be_moved(tmp_path, tiny_lm, capsys):
    (first := tmp_path / "first").mkdir()
    turns = [{"role": "user", "content": "Tree?"}, {"role": "assistant", "content": "Oak."}]
    models.write_jsonl(first / "chats.jsonl", [{"messages": turns}] * 2)
    (first / "t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}")
    keys = {"task": "causal_lm", "model": {"name": str(tiny_lm), "chat_template": "t.jinja"}}
    (first / "r.yaml").write_text(json.dumps(keys | {"data": {"train": "chats.jsonl", "max_length": 32}}))
    trainer.fit(first / "r.yaml", overrides=[*QUIET, f"output={first}/run"])
    moved = first.rename(tmp_path / "moved")
    trainer.fit(moved / "r.yaml", overrides=[*QUIET, f"output={moved}/run"])
    assert "already finished" in capsys.readouterr().out
