"""A task's own DataLoader, scheduler and after_step, and what a run says of its rows."""

import copy
import json
import os
import random
import re
import resource
import signal
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import trainer
from tests.support import reference
from tests.support.docs import example
from trainer.cli import commands

ROWS = [torch.tensor([number / 10, 1.0]) for number in range(12)]
on_both_engines = pytest.mark.parametrize("stage", [0, pytest.param(2, marks=pytest.mark.needs("engines/deepspeed"))])


class Line(trainer.Task):
    def __init__(self, train=ROWS, held_out=None, **_):
        self.splits = {"train": train, "eval": held_out}

    def build_model(self):
        return nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 1))

    def dataset(self, split):
        return self.splits[split]

    def loss(self, model, batch):
        return {"loss": (model(batch)[:, 0] - batch[:, 0]).square().sum(), "input": batch[:, 0].sum()}


class Lazy:
    def __init__(self, read, length=12):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def fit(output, task, *overrides, **train):
    recipe = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}, "output": output}
    trainer.fit(recipe | {"train": {"batch_size": 4, "lr": 0.1} | train}, task, overrides)
    return reference.metrics(output)


def column(lines, key):
    return [line.get(key) for line in lines]


def drawn(index):
    return torch.tensor([random.random() + np.random.rand(), torch.rand(()).item()])


def test_a_loader_gives_one_result_with_any_workers_and_across_a_resume(tmp_path):
    def run(name, workers, **train):
        sampler = WeightedRandomSampler([1.0] + [0.0] * 11, 6)  # always the first row
        task = Line(DataLoader(Lazy(drawn), sampler=sampler, num_workers=workers), Lazy(drawn, 3))
        return fit(tmp_path / name, task, schedule="constant", **{"epochs": 3} | train)

    alone = run("alone", 0)
    assert column(alone, "train/rows") == [4, 2] * 3 and len(set(column(alone, "train/input"))) == 6
    run("resumed", 2, max_steps=3)
    resumed = run("resumed", 1)
    assert column(resumed, "train/loss") == column(alone, "train/loss")
    assert resumed[-1]["eval/loss"] == alone[-1]["eval/loss"]
    assert column(run("seeded", 0, seed=1), "train/input") != column(alone, "train/input")


class Shuffler:
    """A sampler with a generator of its own, and a count of its passes."""

    def __init__(self):
        self.rng, self.passes = np.random.default_rng(), 0

    def __iter__(self):
        self.passes += 1
        return iter(self.rng.permutation(12)[: 4 * self.passes])


def test_a_sampler_with_state_and_no_length_resumes(tmp_path):
    def run(name, steps):
        return fit(tmp_path / name, Line(DataLoader(ROWS, sampler=Shuffler())), schedule="constant", max_steps=steps)

    with pytest.raises(trainer.BadInput, match=r"sampler has no length.*train\.max_steps"):
        run("a", None)
    run("a", 2)
    assert column(run("a", 6), "train/input") == column(run("b", 6), "train/input")


class ShufflingInPlace:
    def __init__(self):
        self.order, self.passes = list(range(12)), []

    def __len__(self):
        return 12

    def __iter__(self):
        random.shuffle(self.order)
        self.passes.append([index / 10 for index in self.order])
        return iter(self.order)


def test_the_checks_before_a_run_use_up_no_pass_of_its_sampler(tmp_path):
    for epochs in (1, 2):  # the second run resumes, and so makes other checks
        sampler = ShufflingInPlace()
        lines = fit(tmp_path / "shuffled", Line(DataLoader(ROWS, sampler=sampler), ROWS[:2]), epochs=epochs)
    assert column(lines, "train/input") == pytest.approx(np.reshape(sampler.passes, (6, 4)).mean(1).tolist())
    once = fit(tmp_path / "once", Line(DataLoader(ROWS, sampler=iter(range(12)))), max_steps=3)
    assert column(once, "train/input") == pytest.approx([0.15, 0.55, 0.95])


def test_a_worker_init_fn_gets_the_users_dataset_and_a_seed_that_follows_the_runs(tmp_path):
    def start(_):
        info = get_worker_info()
        info.dataset.read = lambda _: torch.tensor([1 + info.seed % 1000 / 1000, 1.0])

    def first_input(seed):
        loader = DataLoader(Lazy(ROWS.__getitem__, 4), num_workers=1, worker_init_fn=start)
        return fit(tmp_path / str(seed), Line(loader), max_steps=1, seed=seed)[0]["train/input"]

    assert len({value for value in map(first_input, (1, 2)) if value >= 1}) == 2


def test_a_loader_is_not_a_stream_of_batches_and_what_it_loses_is_named(tmp_path, capsys):
    loader = DataLoader(ROWS, 3, drop_last=True, sampler=DistributedSampler(ROWS, 2, 1, shuffle=False))
    lines = fit(tmp_path / "a", Line(loader), max_steps=7, shuffle=True)
    assert column(lines, "train/input") == pytest.approx([0.15, 0.55, 0.95] * 2 + [0.15])
    said = capsys.readouterr().err
    assert [said.count(name) for name in ("its batch_size", "drop_last", "train.shuffle is not used")] == [1, 1, 1]

    lines = fit(tmp_path / "b", Line(DataLoader(ROWS, batch_sampler=[[11, 9], [7, 5, 1]])))
    assert column(lines, "train/input") == pytest.approx([0.8, 0.1]) and "batch_sampler" in capsys.readouterr().err
    with pytest.raises(trainer.BadInput, match="batch_size=None"):
        fit(tmp_path / "c", Line(DataLoader(ROWS, batch_size=None)))


def test_workers_open_their_own_files_and_outlive_a_signal_to_all(tmp_path):
    opened = []

    def read(index):
        opened[:] = opened or [os.getpid()]  # as a dataset opens its file at the first row
        if torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGTERM)
        return torch.tensor([float(opened == [os.getpid()]), 0])

    assert column(fit(tmp_path, Line(Lazy(read)), "hardware.workers=1"), "train/input") == [1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "A data worker was killed by SIGKILL"),
        (lambda: time.sleep(1000), r"A data worker hangs.*hardware\.timeout_s"),
        (lambda: 1 / 0, r"^data: row 9 .* ZeroDivisionError"),
    ],
)
def test_a_worker_that_fails_ends_the_run_with_its_cause(tmp_path, monkeypatch, fault, message):
    def read(index):
        return fault() if index == 9 and torch.utils.data.get_worker_info() else ROWS[index]

    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.5)  # torch's wait at the end
    patience = ["hardware.timeout_s=1"] if "hangs" in message else []
    with pytest.raises(trainer.TrainerError, match=message):
        fit(tmp_path, Line(Lazy(read)), "hardware.workers=1", *patience, shuffle=False)


def test_batches_arrive_without_shared_memory_and_one_that_cannot_be_sent_is_an_error(tmp_path):
    def forbid_shared_memory(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # /dev/shm holds files

    loader = DataLoader(ROWS, collate_fn=torch.stack, num_workers=1, worker_init_fn=forbid_shared_memory)
    assert column(fit(tmp_path / "a", Line(loader)), "train/input") == pytest.approx([0.15, 0.55, 0.95])

    task = Line()
    task.collate = lambda rows: (torch.stack(rows), lambda: None)
    task.loss = lambda model, batch: model(batch[0]).sum()
    with pytest.raises(AttributeError, match="pickle"):
        fit(tmp_path / "b", task, "hardware.workers=1")


def test_a_run_reads_few_rows_of_a_lazy_dataset_before_its_first_step(tmp_path):
    read = []
    fit(tmp_path, Line(Lazy(lambda index: read.append(index) or drawn(index), 10_000), ROWS), max_steps=1)
    assert len(read) <= 200


def test_waiting_for_rows_is_logged_and_said_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trainer.monitor.logger.WAITING_SECONDS", 0)
    monkeypatch.setattr("trainer.monitor.logger.WAITING_FRACTION", 1e-4)  # however busy the machine is
    lines = fit(tmp_path, Line(Lazy(lambda index: time.sleep(0.005) or ROWS[index])))
    assert all(0.02 <= line["train/data_seconds"] < line["train/step_seconds"] for line in lines)
    assert capsys.readouterr().err.count("Set hardware.workers=2") == 1


LAZY = Lazy(lambda index: torch.tensor([index / 100, 0.0]), 100)


@pytest.mark.parametrize(
    ("train", "held_out", "said"),
    [
        (ROWS[:8], ROWS[8:], None),
        (ROWS[:8], [row.clone() for row in ROWS[5:]], "3 of the 7 eval rows are"),
        (Subset(LAZY, range(60)), Subset(LAZY, range(50, 100)), "At least 10 of the 50 eval rows are"),
        (*(DataLoader(ROWS, sampler=SubsetRandomSampler(part)) for part in (range(8), range(8, 12))), None),
        (Lazy(drawn), Lazy(drawn), None),
        (ROWS + ROWS[:1] * 16 + [torch.zeros(2)] * 4, [torch.zeros(2)], "At least 1 of the 1 eval rows is"),
    ],
)
def test_rows_in_both_splits_are_counted(tmp_path, capsys, monkeypatch, train, held_out, said):
    monkeypatch.setattr("trainer.checks.ROWS_IN_MEMORY", 16)
    fit(tmp_path, Line(train, held_out), max_steps=1)
    found = re.search(r"warning: (.*) also among the training rows", capsys.readouterr().err)
    assert (found and found[1]) == said


def test_the_rows_of_a_step_are_those_that_it_trained_on(tmp_path, capsys):
    lines = fit(tmp_path / "run", Line(), epochs=2)
    (tmp_path / "recipe.yaml").write_text(f"task: {__file__}:Line\ntrain: {{batch_size: 4, epochs: 2}}")
    capsys.readouterr()
    commands._dispatch(["data", str(tmp_path / "recipe.yaml"), "--step", "5", "--json"])
    printed = capsys.readouterr()
    indices = json.loads(printed.out)["indices"]
    assert np.mean(indices) / 10 == pytest.approx(lines[4]["train/input"])
    assert "Step 5, in epoch 2" in printed.err and f"Row {indices[0]} (counted from 0): [2] torch" in printed.err
    with pytest.raises(trainer.BadInput, match="at step 6"):
        commands._dispatch(["data", str(tmp_path / "recipe.yaml"), "--step", "7"])


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--lr 5e-6", "set train.lr"),
        ("--batch-size=8", "set train.batch_size"),
        ("--bf16", "set plan.precision"),
        ("--model gpt2", "set model.name"),
        ("--metric_for_best_model f1", "set train.monitor"),
    ],
)
def test_a_flag_gets_the_name_of_its_key(flag, hint):
    with pytest.raises(trainer.BadInput, match=hint):
        commands._dispatch(["digits", *flag.split()])


def test_fractions_of_epochs_and_of_terms_and_float64_values_are_exact(tmp_path):
    class Stamps(Line):
        def loss(self, model, stamps):
            gap = (stamps[:, 1] - stamps[:, 0]).float()
            return {"loss": model(gap[:, None].expand(-1, 2)).square().sum() / 256, "gap": gap.sum() / 256}

        def loss_terms(self, dataset):
            return [1 / 256] * len(dataset)

    stamps = [torch.tensor([1.7e9 + row, 1.7e9 + row + 0.5], dtype=torch.float64) for row in range(50)]
    lines = fit(tmp_path, Stamps(stamps, stamps[:2]), batch_size=1, epochs=1.1)
    assert len(lines) == 55 and lines[-1]["train/gap"] == lines[-1]["eval/gap"] == 0.5


def scheduled(make):
    task = Line()
    task.lr_scheduler = make
    return task


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, steps: lr_scheduler.StepLR(optimizer, 2, 0.5),
        lambda optimizer, steps: get_cosine_schedule_with_warmup(optimizer, 2, 6),
    ],
)
def test_a_scheduler_sets_each_steps_rate_also_after_a_resume(tmp_path, make):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.1), []
    scheduler = make(optimizer, 6)
    for _ in range(6):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    fit(tmp_path, scheduled(make), max_steps=3)
    assert column(fit(tmp_path, scheduled(make), max_steps=6), "train/lr") == expected


def test_what_a_scheduler_cannot_do_is_refused_or_named(tmp_path, capsys):
    with pytest.raises(trainer.BadInput, match=r"ReduceLROnPlateau\.step needs an argument"):
        fit(tmp_path, scheduled(lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer)))
    with pytest.raises(trainer.BadInput, match=r"Task\.lr_scheduler.*9 steps"):
        fit(tmp_path, scheduled(lambda optimizer, _: lr_scheduler.OneCycleLR(optimizer, 1, 5)), max_steps=9)
    fit(tmp_path, scheduled(lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 1, steps)), warmup_steps=1)
    said = capsys.readouterr().err
    assert "also changes betas" in said and "not used: train.warmup_steps" in said


def from_the_docs(name):
    names = {"trainer": trainer, "Line": Line, "__name__": __name__}
    exec(example(f"class {name}("), names)
    return names[name]


@on_both_engines
def test_the_moving_average_is_saved_and_exported_and_survives_errors(tmp_path, stage):
    weights, faults = {}, {2, 3, 4}

    class Watched(from_the_docs("Averaged")):
        def after_step(self, model, metrics):
            if metrics["step"] == 2 and 2 in faults:
                raise ZeroDivisionError(faults.remove(2))
            weights[metrics["step"]] = model[1].weight.clone()
            return super().after_step(model, metrics)

    def on_step(metrics):
        if metrics["step"] == 3 and 3 in faults:
            raise KeyboardInterrupt(faults.remove(3))  # which saves nothing, so step 2 is resumed twice
        if metrics["step"] == 4 and 4 in faults:
            raise ZeroDivisionError(faults.remove(4))

    train = {"batch_size": 4, "lr": 0.1, "epochs": 2}
    recipe = {"train": train, "plan": {"zero_stage": stage}, "output": tmp_path}
    quiet = ["hardware.card=cpu", "wandb.mode=disabled"]
    for error in (ZeroDivisionError, KeyboardInterrupt, ZeroDivisionError):
        with pytest.raises(error):
            trainer.fit(recipe, Watched(), quiet, on_step)
    trainer.fit(recipe, Watched(), quiet, on_step)
    torch.manual_seed(0)
    expected = Line().build_model()[1].weight.detach()
    for weight in weights.values():
        expected = 0.9 * expected + 0.1 * weight
    assert len(weights) == 6 and column(reference.metrics(tmp_path), "step") == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors")["ema_1_weight"], expected)


@on_both_engines
@pytest.mark.needs("tasks/causal_lm")
def test_samples_are_those_of_the_model_at_each_evaluation(tmp_path, tiny_lm, token_file, stage, capsys):
    task = from_the_docs("Sampling")({"name": str(tiny_lm)}, {"train": str(token_file), "eval": 2})
    fit(tmp_path, task, f"plan.zero_stage={stage}", "plan.checkpointing=true", lr=0.01, max_steps=3, eval_every=2)
    samples = dict(re.findall(r"^(\d) (['\"].*)$", capsys.readouterr().out, re.MULTILINE))
    model, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokens = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=8, do_sample=False)
    assert list(samples) == ["2", "3"] and samples["3"] == repr(tokenizer.decode(tokens[0]))


class WithAverage(Line):
    def build_model(self):
        model = super().build_model()
        model.average = nn.Parameter(torch.ones(2, 2), requires_grad=False)
        return model


class DriftsAfterStep(WithAverage):
    def after_step(self, model, metrics):
        model.average.data.mul_(0.999)  # in bf16, that rounds back to 1


class DriftsInLoss(WithAverage):
    def loss(self, model, batch):
        if model.training:
            model.average.data = model.average.data * 0.999  # as MoCo's own code has it
        return super().loss(model, batch)


@on_both_engines
@pytest.mark.parametrize("task", [DriftsAfterStep, DriftsInLoss])
def test_a_moving_average_in_frozen_weights_is_not_rounded_to_16_bits(tmp_path, stage, task):
    plan = ["plan.precision=bf16", f"plan.zero_stage={stage}", "plan.micro_batch=64"]
    for steps in (1, 3):
        fit(tmp_path, task(), *plan, max_steps=steps)
    (part,) = tmp_path.glob("checkpoints/step-3/*.safetensors")  # the export is in bf16
    average = load_file(part)["weight/average"]
    torch.testing.assert_close(average, torch.full((2, 2), 0.999**3))


def test_a_deep_copy_of_the_model_runs_on_its_own_weights(tmp_path):
    class Copying(Line):
        def build_model(self):
            blocks = [nn.Sequential(nn.Linear(2, 2), norm(2)) for norm in (nn.LayerNorm, nn.BatchNorm1d)]
            return nn.Sequential(*blocks)

        def after_step(self, model, metrics):
            copied = copy.deepcopy(model).eval()
            for block in copied:
                block[1].weight.zero_(), block[1].bias.fill_(7)
            return {f"block/{number}": block(torch.ones(2, 2)).mean() for number, block in enumerate(copied)}

    plan = ["plan.precision=bf16", "plan.half_weights=true", "plan.checkpointing=true"]
    (line,) = fit(tmp_path, Copying(), *plan, max_steps=1)
    assert line["block/0"] == line["block/1"] == 7


def test_freezing_a_weight_in_after_step_is_refused_and_loses_no_step(tmp_path):
    class Freezing(Line):
        freezes = True

        def after_step(self, model, metrics):
            model[1].bias.requires_grad_(not (Freezing.freezes and metrics["step"] == 2))

    with pytest.raises(trainer.BadInput, match=r"requires_grad of 1\.bias"):
        fit(tmp_path, Freezing())
    assert (tmp_path / "checkpoints/step-2").exists()
    Freezing.freezes = False
    assert column(fit(tmp_path, Freezing()), "step") == [1, 2, 3]
