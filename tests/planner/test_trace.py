import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import trainer
from tests.support import models
from tests.support.tasks import Normed
from trainer.core.config import Settings
from trainer.core.objective import evaluating
from trainer.planner import kernels
from trainer.planner.profile import IMPORTS_BYTES, Profile
from trainer.planner.trace import Budget, Meter, trace
from trainer.runtime import limits
from trainer.runtime.fusing import fused_objective
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.loading import Splits

aten = torch.ops.aten


def allocator_peak(objective, batch):
    """From the CPU allocator's own records."""
    for parameter in objective.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with profile(profile_memory=True) as profiler:
        loss = objective(batch)["loss"]
        if loss.requires_grad:
            loss.backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


def unabridged(task, settings, rows):
    """The cost on real tensors, with nothing skipped or extended."""
    objective = fused_objective(task, task.build_model().train(), settings, torch.device("cpu"))
    return trace(objective, task.collate(rows), Meter(Budget(), on_gpu=False), []).cost()


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen2", "bloom"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_two_fake_blocks_predict_eight_real_ones(kind, checkpointing, tmp_path):
    models.language_model(kind, num_hidden_layers=8).save_pretrained(tmp_path)
    task = CausalLM({"name": str(tmp_path)}, {"train": "unused", "max_length": 64})
    settings = Settings("accelerate", 0, "none", False, "fp32", checkpointing, 1024, False)
    found = Profile(Splits(task, 0), on_gpu=False)
    predicted = found.cost(settings).peak
    assert not found.obstacle
    objective = fused_objective(task, task.build_model().train(), settings, torch.device("cpu"))
    assert predicted == pytest.approx(allocator_peak(objective, task.collate([found.row] * 16)), rel=0.05)


def plain(precision="fp32", checkpointing=False, micro_batch=1, half_weights=False):
    return Settings(
        "accelerate", 0, "none", False, precision, checkpointing, micro_batch, False, half_weights=half_weights
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_work_of_a_transformer_is_the_textbooks_with_or_without_skipped_blocks(checkpointing, tmp_path):
    layers, width, inner, vocabulary, length, tokens = 8, 32, 64, 261, 64, 256
    models.language_model("gpt_neox", num_hidden_layers=layers).save_pretrained(tmp_path)
    task = CausalLM({"name": str(tmp_path)}, {"train": "unused", "max_length": length})
    settings = plain(checkpointing=checkpointing, micro_batch=tokens)
    found = Profile(Splits(task, 0), on_gpu=False)
    cost = found.cost(settings)
    linear, last = 2 * tokens * (4 * width**2 + 2 * width * inner), 2 * tokens * width * inner
    attention = 2 * 2 * tokens * length / 2 * width
    again = linear - last + attention  # a block's last product saves nothing that its input does not hold
    head = 3 * 2 * tokens * (1 - 1 / length) * width * vocabulary
    assert cost.flops == pytest.approx(layers * (3 * linear + 3.5 * attention + checkpointing * again) + head, rel=0.01)
    assert cost.attention_flops == layers * (3.5 + checkpointing) * attention
    whole = unabridged(task, settings, [found.row] * 4)
    assert (cost.kernels, cost.traffic) == pytest.approx((whole.kernels, whole.traffic), rel=0.02)


def test_traffic_is_what_operations_without_flops_read_and_write():
    x, row, picks = torch.ones(100, 10), torch.ones(10), torch.zeros(5, dtype=torch.long)
    for func, args, traffic in [
        (aten.add.Tensor, (x, row.expand(100, 10)), 4000 + 40 + 4000),
        (aten.mul_.Tensor, (x, 2), 4000 + 4000),
        (aten.zeros_like.default, (x,), 4000),
        (aten.embedding.default, (x, picks), 40 + 200 + 200),
        (aten.empty_like.default, (x,), 0),
        (aten.mm.default, (x, x.T), 0),
    ]:
        assert kernels.work_of(func, args, {}, func(*args)).traffic == traffic, func


@pytest.mark.parametrize("groups", [1, 4, 32])
@pytest.mark.parametrize(("layer", "side"), [(nn.Conv2d, 7), (nn.ConvTranspose2d, 16)])
def test_a_convolution_counts_the_products_within_its_groups(layer, side, groups):
    class Convolved(trainer.Task):
        def build_model(self):
            return layer(32, 64, 3, stride=2, groups=groups)

        def dataset(self, split):
            return [torch.ones(32, 16, 16)]

        def loss(self, model, batch):
            return model(batch.requires_grad_(model.training)).sum()

    cost = Profile(Splits(Convolved(), 0), on_gpu=True).cost(plain(micro_batch=2))
    forward = 2 * 2 * side**2 * 3**2 * groups * (32 // groups) * (64 // groups)
    assert (cost.flops, cost.convolution_flops, cost.attention_flops) == (3 * forward, 3 * forward, 0)


def test_a_loss_that_needs_fp32_weights_spoils_no_other_cost():
    class InFloat(Normed):
        def build_model(self):
            return nn.Linear(8, 1)

        def loss(self, model, batch):
            with torch.autocast("cpu", enabled=False):
                return model(batch[0].float()).sum()

    found, half = Profile(Splits(InFloat(), 0), on_gpu=True), plain("bf16", half_weights=True)
    assert not found.works_with(half) and found.works_with(plain("bf16"))
    assert found.cost(plain("bf16")).peak > 0 and (found.method, found.obstacle) == ("traced", "")
    assert Profile(Splits(Normed(), 0), on_gpu=True).works_with(half)


def test_an_indexed_sum_into_fp32_needs_fp32_weights():
    class Graph(Normed):
        def build_model(self):
            return nn.Embedding(2, 8)

        def loss(self, model, batch):
            nodes = (batch[1] > 0).long()
            return torch.zeros(2, 8).index_add_(0, nodes, model(nodes)).sum()

    found = Profile(Splits(Graph(), 0), on_gpu=True)
    assert not found.works_with(plain("bf16", half_weights=True)) and found.method == "traced"


def language_task(folder, max_length, **shape):
    small = {"vocab_size": 261, "hidden_size": 32, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}
    model = {"name": str(models.write_shape(folder, small | shape)), "init": "random"}
    return CausalLM(model, {"train": "unused", "max_length": max_length})


def operations(monkeypatch):
    """A list that gains an item for each operation that a trace runs."""
    calls, run = [], kernels.run
    monkeypatch.setattr(kernels, "run", lambda func, *rest: calls.append(func) or run(func, *rest))
    return calls


def test_attention_dropout_costs_a_gpu_nothing_even_when_it_is_recomputed(tmp_path):
    peaks = []
    for dropout in (0.0, 0.1):
        shape = {"model_type": "gpt2", "n_layer": 4, "n_head": 4, "attn_pdrop": dropout}
        found = Profile(Splits(language_task(tmp_path, 512, **shape), 0), on_gpu=True)
        peaks.append(found.cost(plain("fp16", checkpointing=True, micro_batch=512)).peak)
        assert (found.method, found.obstacle) == ("traced", "")
    assert peaks[0] == peaks[1] > 0


HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        ({"model_type": "mamba", "num_hidden_layers": 4, "state_size": 8}, 128),
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 8} | HEADS | LINEAR, 256),
    ],
)
def test_recurrent_and_hybrid_models_are_predicted_from_a_part_of_their_work(shape, length, tmp_path, monkeypatch):
    task, settings = language_task(tmp_path, length, **shape), plain(micro_batch=2 * length)
    found, calls = Profile(Splits(task, 0), on_gpu=False), operations(monkeypatch)
    cost, traced = found.cost(settings), len(calls)
    assert (found.method, found.obstacle) == ("traced", "")
    rows = [found.row, {name: part[1:] for name, part in found.row.items()}]  # padded, as the planner assumes
    whole = unabridged(task, settings, rows)
    assert traced < 0.6 * (len(calls) - traced)
    for name in ("peak", "late_peak", "flops", "kernels", "traffic"):
        assert getattr(cost, name) == pytest.approx(getattr(whole, name), rel=0.05), name


class Looping(trainer.Task):
    """A recurrent cell in a Python loop. Its rows' widest axis is not the one that it loops over."""

    def __init__(self, steps, width=8):
        self.steps, self.width = steps, width

    def build_model(self):
        return nn.ModuleDict({"read": nn.Linear(self.width, 64), "keep": nn.Linear(64, 64)})

    def dataset(self, split):
        return [torch.ones(self.steps, self.width)] if split == "train" else None

    def loss(self, model, batch):
        state = batch.new_zeros(len(batch), 64)
        for step in batch.unbind(1):
            state = torch.tanh(model["read"](step) + model["keep"](state))
        return state.sum()


def test_a_loop_of_any_length_is_traced_within_a_budget(monkeypatch):
    task, settings, calls = Looping(steps=1000, width=1100), plain(micro_batch=8), operations(monkeypatch)
    found = Profile(Splits(task, 0), on_gpu=False)
    predicted = found.cost(settings).peak
    assert found.method == "traced" and len(calls) < 12_000  # the loop itself has over 20,000
    batch = task.collate([found.row] * 8)
    objective = fused_objective(task, task.build_model(), settings, torch.device("cpu"))
    assert predicted == pytest.approx(allocator_peak(objective, batch) + batch.nbytes, rel=0.05)


def test_scores_that_grow_with_the_square_of_a_long_loop_are_extended_as_such():
    class Attending(Looping):
        def loss(self, model, batch):
            keys = model["read"](batch)
            return super().loss(model, batch) + (keys @ keys.mT).softmax(-1).square().sum()

    task, settings, batch = Attending(steps=512), plain(), torch.ones(1, 512, 8)
    measured = allocator_peak(fused_objective(task, task.build_model(), settings, torch.device("cpu")), batch)
    assert Profile(Splits(task, 0), on_gpu=False).cost(settings).peak == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(("width", "hidden"), [(16, 64), (128, 32)])
def test_what_an_lstms_kernel_keeps_is_counted(width, hidden):
    class Recurrent(Looping):
        def build_model(self):
            return nn.LSTM(width, hidden, 2, batch_first=True)

        def loss(self, model, batch):
            return model(batch)[0].sum()

    task, settings, batch = Recurrent(200, width), plain(micro_batch=8), torch.ones(8, 200, width)
    cost = Profile(Splits(task, 0), on_gpu=False).cost(settings)
    measured = allocator_peak(fused_objective(task, task.build_model(), settings, torch.device("cpu")), batch)
    assert cost.peak == pytest.approx(measured + batch.nbytes, rel=0.1)
    assert cost.flops == 3 * 2 * 8 * 200 * 4 * hidden * (width + 3 * hidden)


def test_a_loop_that_no_shorter_row_ends_gets_an_estimate():
    class Endless(Looping):
        def loss(self, model, batch):
            state = model["read"](batch)
            while True:
                state = state.detach() + 1

    found = Profile(Splits(Endless(steps=4), 0), on_gpu=False)
    assert found.cost(plain()).peak > 0 and "too many operations" in found.warnings()[0]


def test_a_model_that_needs_values_is_measured_and_one_that_cannot_run_is_estimated_from_above(tmp_path):
    class Branching(CausalLM):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return loss if loss.item() > 0 else None

    class Broken(CausalLM):
        def loss(self, model, batch):
            raise RuntimeError("it needs a GPU")

    models.language_model("qwen2").save_pretrained(tmp_path)
    arguments = {"name": str(tmp_path)}, {"train": "unused", "max_length": 513}  # a whole chunk of the head
    traced, measured, estimated = (Profile(Splits(kind(*arguments), 0), True) for kind in (CausalLM, Branching, Broken))
    for checkpointing in (False, True):
        settings = plain("fp16", checkpointing, micro_batch=4 * 513)
        peak = traced.cost(settings).peak
        assert 0.98 * peak < measured.cost(settings).peak < 1.1 * peak
        assert peak < estimated.cost(settings).peak < 5 * peak
    assert (traced.method, measured.method, estimated.method) == ("traced", "measured", "unknown")
    assert "it needs a GPU" in estimated.warnings()[0] and "estimate" in estimated.warnings()[0]


class Filtered(trainer.Task):
    """A CNN+Transformer with a filter on points, so that one shape depends on values, and checkpoints of its own."""

    def __init__(self, reentrant=True, side=32, width=32):
        self.reentrant, self.side, self.width = reentrant, side, width

    def build_model(self):
        width = self.width
        blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4)]
        layers = {"cnn": nn.Conv2d(3, width, 3, 2, 1), "points": nn.Linear(4, width), "blocks": nn.Sequential(*blocks)}
        return nn.ModuleDict(layers)

    def dataset(self, split):
        points = torch.linspace(0, 1, 800)[:, None].repeat(1, 4)
        return [(torch.ones(3, self.side, self.side), points)] * 8 if split == "train" else None

    def loss(self, model, batch):
        points = torch.stack([model.points(each[each[:, 3] > 0.75]).amax(0) for each in batch[1]])
        x = model.cnn(batch[0]).flatten(2).mT + points[:, None]
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant) if model.training else block(x)
        return x.square().mean((1, 2)).sum()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_filter_and_checkpoints_of_the_models_own_are_measured_without_its_products(reentrant, monkeypatch):
    monkeypatch.setattr(kernels, "MOST_REAL_FLOPS", 0)
    task, settings = Filtered(reentrant), plain(micro_batch=4)
    found = Profile(Splits(task, 0), on_gpu=False)
    cost, batch = found.cost(settings), task.collate([found.row] * 4)
    assert (found.method, found.warnings()) == ("measured", [])
    measured = allocator_peak(fused_objective(task, task.build_model(), settings, torch.device("cpu")), batch)
    assert cost.peak == pytest.approx(measured, rel=0.1)
    whole = unabridged(task, settings, [found.row] * 4)
    assert (cost.flops, cost.late_peak) == pytest.approx((whole.flops, whole.late_peak), rel=0.05)


def test_the_plans_checkpoints_can_lie_inside_the_models_own_under_autocast():
    found = Profile(Splits(Filtered(side=8), 0), on_gpu=True)
    assert found.cost(plain("bf16", checkpointing=True)).peak > 0 and found.method == "measured"


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, keep: x[keep],
        lambda x, keep: x[torch.where(keep)],
        lambda x, keep: x.masked_select(keep[..., None]).view(-1, 64),
    ],
)
def test_a_filter_in_a_model_too_large_to_run_counts_as_keeping_everything(pick, monkeypatch):
    class Picking(Looping):
        def loss(self, model, batch):
            return model["keep"](pick(model["read"](batch), batch[..., 0] > 0)).square().sum()

    monkeypatch.setattr(limits, "free_host_gib", lambda: 0)
    task, settings = Picking(steps=500), plain(micro_batch=4)
    found = Profile(Splits(task, 0), on_gpu=False)
    cost, whole = found.cost(settings), unabridged(task, settings, [found.row] * 4)  # whose mask is all true
    assert (cost.peak, cost.flops) == pytest.approx((whole.peak, whole.flops), rel=0.05)
    assert "keeping every element" in found.warnings()[0]


class Encoding(trainer.Task):
    def __init__(self, train, held_out, masked=False):
        self.lengths, self.masked = {"train": train, "eval": held_out}, masked

    def build_model(self):
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=True), 3)

    def dataset(self, split):
        return [torch.ones(length, 16) for length in self.lengths[split]]

    def collate(self, rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def loss(self, model, batch):
        return model(batch, src_key_padding_mask=batch[..., 0] == 0 if self.masked else None).sum()


@pytest.mark.parametrize("masked", [False, True])
def test_evaluation_is_planned_with_its_own_longest_row_and_its_own_kernels(masked):
    task, settings = Encoding([8, 8, 32, 8], [8] * 50 + [512] + [8] * 50, masked), plain(micro_batch=2)
    found = Profile(Splits(task, 0), on_gpu=False)
    cost = found.cost(settings)
    assert len(found.row) == 32 and not found.warnings()
    objective = fused_objective(task, task.build_model(), settings, torch.device("cpu"))
    with evaluating(objective):
        measured = allocator_peak(objective, torch.ones(2, 512, 16))
    assert measured > 10 * cost.peak and 0.97 * measured < cost.evaluation_peak < 1.15 * measured


def test_the_two_rows_that_a_run_rehearses_are_planned_with_no_eval_split():
    task, settings = Encoding([512] * 4, []), plain(micro_batch=1)
    objective = fused_objective(task, task.build_model(), settings, torch.device("cpu"))
    with evaluating(objective):
        measured = allocator_peak(objective, torch.ones(2, 512, 16))
    assert Profile(Splits(task, 0), on_gpu=False).cost(settings).evaluation_peak == pytest.approx(measured, rel=0.05)


def test_an_eval_set_in_memory_is_counted():
    class Large(Encoding):
        def dataset(self, split):
            return torch.ones(2**12 if split == "eval" else 2, 2**10, 16)

    before = limits.resident()
    assert Profile(Splits(Large([], []), 0), on_gpu=False).data_bytes > before - IMPORTS_BYTES + 0.8 * 2**28
