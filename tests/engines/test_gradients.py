"""Whatever the loss reaches, an engine gives a plain loop's update, or stops with a message."""

import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engines import awkward
from tests.support.processes import Job, torchrun
from trainer.engines.deepspeed.guards import gradient_order

# (task, ZeRO stage, offload, precision, checkpointing, paged share)
TWO_RANKS = [
    *(("Heads", stage, offload) for stage in (1, 2) for offload in ("none", "optimizer")),
    *((task, 0) for task in ("Heads", "NoTargets", "Sparse", "Complex")),
    *((task, 2) for task in ("Reordered", "NoTargets", "Reentrant", "Sparse", "Empty")),
    *((task, 1) for task in ("NoTargets", "Reentrant", "Clamped")),
    ("Clamped", 2, "optimizer"),
    ("Strided", 3),
    ("Heads", 2, "none", "bf16", False, 1.0),
    ("Slope", 0, "none", "fp32", True),
    ("Slope", 2, "none", "fp32", True),
]
STOPPED = {
    ("Heads", 3): "rank 0 is at the forward pass of model.0, and rank 1 at the forward pass of model.1",
    ("NoTargets", 3): "different paths",
    ("ReadOutside", 3): "a read of model.1.weight",
    ("Penalised", 3): "uses 0.weight outside its module's forward",
    ("Clamped", 3): "changes 0.weight in place",
    ("Reentrant", 0): "use_reentrant=False",
}
ONE_RANK = [
    *((task, 0) for task in ("NoTargets", "Double", "Empty", "Strided", "Penalised")),
    ("Heads", 0, "none", "fp32", False, 0.5),
    ("Heads", 0, "none", "fp16"),
    ("Heads", 3),
    ("Heads", 3, "all"),
    ("Reordered", 3),
    ("NoTargets", 3),
    ("NoTargets", 3, "all"),
    ("Empty", 1),
    ("FrozenOdd", 3),
    ("Shaped", 3),
    ("Clamped", 2, "none", "fp16"),
]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    (folder / "cases.json").write_text(json.dumps([*TWO_RANKS, *STOPPED]))
    Job(torchrun("--nproc-per-node=2", awkward.__file__, folder / "cases.json", folder / "results.pt")).succeed()
    return torch.load(folder / "results.pt")


def assert_as_plain_loop(found, case):
    expected = awkward.plain_loop(getattr(awkward, case[0])())
    tolerance = 5e-3 if {"bf16", "fp16"} & set(case) else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("case", TWO_RANKS, ids=str)
def test_two_ranks_follow_a_plain_loop(case, on_two_ranks):
    assert_as_plain_loop(on_two_ranks[case], case)


@pytest.mark.parametrize("case", STOPPED, ids=str)
def test_what_an_engine_cannot_follow_gets_a_message(case, on_two_ranks):
    assert STOPPED[case] in on_two_ranks[case]


@pytest.mark.parametrize("case", ONE_RANK, ids=str)
def test_micro_batches_follow_a_plain_loop(case):
    assert_as_plain_loop(awkward.alone(getattr(awkward, case[0])(), *case[1:]), case)


@pytest.mark.parametrize("task", [awkward.Detached, awkward.ReadLate])
@pytest.mark.parametrize("declared", [False, True])
def test_zero_3_never_reads_an_absent_weight_as_empty(task, declared):
    task = task()
    task.static_graph = declared
    assert ".weight outside its module's forward" in awkward.alone(task, 3)


def test_zero_3_gives_an_absent_weights_whole_size():
    assert_as_plain_loop(awkward.alone(awkward.Counted(), 3), ("Counted", 3))


def test_a_static_graph_is_not_inherited():
    class Declared(awkward.Heads):
        static_graph = True

    class Changed(Declared):
        pass

    assert Declared.static_graph and not Changed.static_graph


def test_the_predicted_order_of_gradients_is_autograds():
    head, body, unused, embed = (nn.Linear(2, 2, bias=False) for _ in range(4))
    arrived = []
    for layer in (head, body, unused, embed):
        layer.weight.register_post_accumulate_grad_hook(arrived.append)
    loss = embed(head(checkpoint(body, embed(torch.ones(2)), use_reentrant=False))).sum()
    predicted = gradient_order(loss)
    loss.backward()
    assert list(map(id, predicted)) == list(map(id, arrived)) and len(arrived) == 3
