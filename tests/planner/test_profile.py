"""The plan is of the model that trains, and planning leaves nothing behind."""

import functools
import queue
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainer
from tests.planner.test_trace import allocator_peak, plain
from tests.support import models
from tests.support.processes import QUIET
from trainer.planner.profile import Profile
from trainer.runtime import limits
from trainer.runtime.fusing import fused_objective
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.image_classification.task import ImageClassification
from trainer.tasks.loading import Splits


def profiled(task, settings=None):
    found = Profile(Splits(task, 0), on_gpu=False)
    assert found.cost(settings or plain(micro_batch=2)).peak > 0
    return found


def counts(model):
    parameters = list(model.parameters())
    return [p.numel() for p in parameters if p.requires_grad], [p.numel() for p in parameters if not p.requires_grad]


def test_a_subclass_of_the_language_task_is_planned_as_its_own_model(tmp_path):
    class Shallow(CausalLM):
        def build_model(self):
            model = super().build_model()
            del model.model.layers[1:]
            model.resize_token_embeddings(300)
            model.get_input_embeddings().requires_grad_(False)
            model.extra = nn.Linear(3, 7, bias=False)
            return model

    models.language_model("qwen2").save_pretrained(tmp_path)
    task = Shallow({"name": str(tmp_path)}, {"train": "unused", "max_length": 16})
    found = profiled(task)
    assert (found.trainable, found.frozen) == counts(task.build_model())
    assert all(p.is_meta for p in found.skeleton.parameters())
    embeddings = sum(p.numel() for p in found.skeleton.parameters() if len(p) == 300)
    assert (found.method, found.built_bytes) == ("traced", (3 * 7 + embeddings) * 4)


def test_a_subclass_of_the_image_task_is_planned_as_its_own_model_with_no_weights():
    class Probe(ImageClassification):
        def build_model(self):
            model = super().build_model().requires_grad_(False)
            model.head = nn.Linear(64, 10)
            return model

    task = Probe({"size": "tiny", "image_size": 16}, {"train": "synthetic"})
    found = profiled(task)
    assert found.method == "traced", found.obstacle
    assert all(p.is_meta for p in found.skeleton.parameters()) and "_train_source" not in vars(task)
    assert (found.trainable, found.frozen) == counts(task.build_model())


class Small(trainer.Task):
    def build_model(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(5)))

    def dataset(self, split):
        return [torch.full([64, 8], float(row)) for row in range(4)]

    def loss(self, model, batch):
        return model(batch).sum()


@functools.lru_cache
def ramp(width):
    return torch.arange(float(width))


TABLE, TABLE_WIDTH, TABLES = None, 0, {}


def table(width):
    global TABLE, TABLE_WIDTH
    if width != TABLE_WIDTH:
        TABLE, TABLE_WIDTH = torch.ones(width), width
    return TABLE * TABLES.setdefault(width, [torch.ones(width)])[0]


class Keeping(nn.Linear):
    scale = None

    def forward(self, inputs):
        if Keeping.scale is None:
            Keeping.scale = torch.tensor(2.0) * torch.ones(8)
        return super().forward(inputs) * Keeping.scale * ramp(8) * table(8)


def test_planning_leaves_no_tensor_in_a_cache_a_class_a_global_or_the_task():
    held = []

    class Caching(Small):
        def __init__(self):
            self.seen, self.teacher = {}, nn.Linear(8, 8)

        @functools.cached_property
        def offset(self):
            return torch.ones(8)

        def build_model(self):
            model = Keeping(8, 8)
            model.start = ramp(8) + self.offset
            return model

        def loss(self, model, batch):
            held.append(self.seen.setdefault("ones", torch.ones(8)))
            return (model(batch) + model.start + self.teacher(batch) + held[0]).sum()

    task = Caching()
    found = profiled(task)
    found.cost(plain(micro_batch=4))
    assert (found.method, found.warnings()) == ("traced", [])
    assert (ramp.cache_info().currsize, Keeping.scale, TABLE, TABLE_WIDTH, TABLES) == (0, None, None, 0, {})
    assert (held, task.seen, task.teacher.weight.grad, "offset" in vars(task)) == ([], {}, None, False)
    assert task.loss(task.build_model(), torch.ones(1, 8)).isfinite()


def test_a_tensor_that_cannot_be_taken_back_is_refused_when_the_run_meets_it(tmp_path):
    kept = queue.Queue()

    class Queueing(Small):
        def loss(self, model, batch):
            kept.put(torch.ones(8))
            return (model(batch) + kept.queue[0]).sum()

    with pytest.raises(trainer.BadInput, match="kept a tensor from planning"):
        trainer.fit({"output": tmp_path / "run"}, Queueing(), QUIET)


def test_a_small_run_takes_three_traces():
    """One row for the time, the chosen micro-batch for the memory, and one row of evaluation."""
    batches = []

    class Counted(Small):
        def loss(self, model, batch):
            batches.append((len(batch), model.training))
            return super().loss(model, batch)

    found = trainer.plan({"train": {"batch_size": 4}, "hardware": {"card": "cpu"}}, Counted())
    assert batches == [(1, True), (found.micro_batch, True), (1, False)]


def test_a_module_that_build_model_imports_keeps_its_values(tmp_path, monkeypatch):
    class Importing(Small):
        def build_model(self):
            import late_constants  # noqa: F401

            return super().build_model()

    (tmp_path / "late_constants.py").write_text("import torch\nMEAN = torch.ones(3)\n")
    monkeypatch.syspath_prepend(tmp_path)
    task = Importing()
    profiled(task)
    task.build_model()
    assert sys.modules.pop("late_constants").MEAN.tolist() == [1, 1, 1]


@pytest.mark.parametrize("needs_values", [False, True])
def test_planning_disturbs_no_generator_and_no_model_that_was_built_before(needs_values):
    class Drawing(Small):
        def __init__(self):
            self.rng, self.model = np.random.default_rng(1), super().build_model()

        def build_model(self):
            return self.model

        def loss(self, model, batch):
            noise = self.rng.random() + random.random() + np.random.rand() + torch.rand(())
            return self.model(batch).sum() * (noise.item() if needs_values else noise)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    task, before = Drawing(), states()
    assert profiled(task, plain(checkpointing=True)).method == ("measured" if needs_values else "traced")
    assert states() == before and task.rng.random() == np.random.default_rng(1).random()
    assert not any("forward" in vars(module) or module._forward_hooks for module in task.model.modules())
    assert all(p.grad is None and not p._post_accumulate_grad_hooks for p in task.model.parameters())


def test_a_plan_reads_at_most_a_hundred_rows_of_lazy_splits_and_takes_the_largest():
    lengths = []

    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return 5000

        def __getitem__(self, index):
            lengths.append(1 + index % 97)
            return torch.ones(lengths[-1], 8)

    class OnDisk(Small):
        def dataset(self, split):
            return Lazy()

    assert "Rows differ in size" in trainer.plan({}, OnDisk()).warnings[0] and 50 < len(lengths) <= 100
    assert len(profiled(OnDisk()).row) == max(lengths)


def test_a_loaders_collate_fn_makes_the_traced_batch_and_its_workers_take_ram(monkeypatch):
    monkeypatch.setattr(limits, "resident", lambda: 0)

    class Loaded(Small):
        def dataset(self, split):
            def collate(rows):
                return {split: torch.stack([torch.ones(2**17, 8) for _ in rows])}

            return torch.utils.data.DataLoader(range(4), collate_fn=collate, num_workers=2 if split == "train" else 0)

        def loss(self, model, batch):
            return model(*batch.values()).sum()

    recipe = {"train": {"batch_size": 4}, "plan": {"micro_batch": 4, "checkpointing": False}}
    batch = 4 * 2**22 / 2**30
    own, alone = trainer.plan(recipe, Loaded()), trainer.plan(recipe | {"hardware": {"workers": 0}}, Loaded())
    assert not own.warnings and own.host.parts["activations"] > 6 * batch  # the input, and five layers' outputs
    assert own.host.parts["runtime"] - alone.host.parts["runtime"] == pytest.approx(0.07 + 0.01, abs=0.001)
    assert own.host.parts["data"] - alone.host.parts["data"] == pytest.approx(2 * 4 * batch, abs=0.001)


@pytest.mark.parametrize("tied", [False, True])
def test_zero_3_counts_a_tied_gradient_once_as_it_is_reduced(tied):
    """On two ranks, torch's profiler shows three copies at most of the largest weight, tied or not."""

    class Embedded(Small):
        def build_model(self):
            model = nn.Sequential(nn.Embedding(2**19, 64), nn.Linear(64, 64), nn.Linear(64, 2**19, bias=False))
            model[2].weight = model[0 if tied else 2].weight
            return model

        def dataset(self, split):
            return [torch.tensor([1])] * 4

    settings = {"zero_stage": 3, "precision": "fp32", "checkpointing": False}
    recipe = {"train": {"batch_size": 2}, "plan": settings, "hardware": {"card": "cpu", "count": 2}}
    parts = trainer.plan(recipe, Embedded()).host.parts
    copies = (parts["activations"] + parts["buffers"]) * 2**30 / 2 / (2**19 * 64 * 4)
    assert copies == pytest.approx(3 + tied, abs=0.2)  # a trace adds a tied weight's two gradients into a third


def test_a_lazy_module_is_named():
    class Lazy(Small):
        def build_model(self):
            return nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(1))

    with pytest.raises(trainer.BadInput, match=r"lazy module: 1\.weight"):
        trainer.plan({}, Lazy())


@pytest.mark.parametrize("functional", [False, True])
def test_sparse_gradients_are_traced(functional):
    class Sparse(Small):
        def build_model(self):
            return nn.Embedding(10, 8, sparse=not functional)

        def loss(self, model, batch):
            return F.embedding(batch.long(), model.weight, sparse=True).sum()

    assert profiled(Sparse()).method == "traced"


def test_complex_parameters_are_known():
    class Complex(Small):
        def build_model(self):
            return nn.Linear(8, 2, dtype=torch.cfloat)

        def loss(self, model, batch):
            return model(batch.cfloat()).abs().sum()

    found = profiled(Complex())
    assert (found.complex_elements, found.method, found.warnings()) == (18, "traced", [])


def test_a_loss_that_takes_gradients_is_traced_whole():
    class Penalised(Small):
        __module__ = CausalLM.__module__  # as in a fork, which keeps its tasks beside the built-in ones

        def loss(self, model, batch):
            inputs = batch.requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return slope.square().sum()

    task, settings = Penalised(), plain(micro_batch=16)
    found, batch = Profile(Splits(task, 0), on_gpu=False), torch.ones(16, 64, 8)
    assert (
        found.loss_calls_autograd(settings)
        and not found.warnings()
        and not profiled(Small()).loss_calls_autograd(settings)
    )
    measured = allocator_peak(fused_objective(task, task.build_model(), settings, torch.device("cpu")), batch)
    assert found.cost(settings).peak == pytest.approx(measured + batch.nbytes, rel=0.1)


def test_a_row_with_a_constant_loss_is_not_the_one_that_is_measured():
    class Sometimes(Small):
        least = 1

        def loss(self, model, batch):
            return model(batch).sum() if batch.max() == self.least else torch.zeros(())

    class Never(Sometimes):
        least = 9

    settings = plain(micro_batch=2)
    assert profiled(Sometimes()).cost(settings).peak == pytest.approx(profiled(Small()).cost(settings).peak, rel=0.02)
    assert "depends on no trained parameter" in profiled(Never()).warnings()[0]


def test_a_compiled_model_is_traced_as_it_is_written():
    def refuse(graph, inputs):
        raise AssertionError("planning compiles nothing")

    class Compiled(Small):
        def build_model(self):
            return torch.compile(super().build_model(), backend=refuse)

    found, settings = profiled(Compiled()), plain(micro_batch=2)
    assert found.is_compiled and found.method == "traced"
    assert found.cost(settings) == profiled(Small()).cost(settings)
