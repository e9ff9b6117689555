"""What a GPU needs of a micro-batch, checked without one: its kernel's arguments, no waits, no recompiling."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tasks.language import batch_of, objective_of, own_model, rows_of, task_of
from trainer.tasks.causal_lm import packing


def plain_attention(query, key, value, lengths, scale, window):
    """Of [tokens, heads, width], through one mask over the whole pack."""
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(row))[:, None] - torch.arange(len(row))
    seen = (row[:, None] == row) & (behind >= 0) & (behind < (window or len(row)))
    shared = torch.arange(query.shape[1]) * key.shape[1] // query.shape[1]
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()[:, shared]) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value.float()[:, shared])


@pytest.fixture
def flash(monkeypatch):
    """Stands in for the GPU's kernel, below torch's own varlen_attn. It lists the key heads of each call."""
    key_heads = []

    def forward(query, key, value, starts, key_starts, longest, longest_key, dropout, causal, debug, **options):
        lengths, left = starts.diff().tolist(), options["window_size_left"]
        assert starts.dtype == torch.int32 and torch.equal(starts, key_starts) and starts[-1] == len(query)
        assert longest == longest_key == max(lengths) and options["window_size_right"] == 0
        assert query.dtype == key.dtype == value.dtype != torch.float32
        key_heads.append(key.shape[1])
        attended = plain_attention(query, key, value, lengths, options["scale"], left + 1)
        return torch.empty_like(query).copy_(attended), torch.zeros(query.shape[1], len(query)), *torch.zeros(3, 2)

    monkeypatch.setattr(packing, "_has_flash", lambda device: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield key_heads


def assert_attends_plainly(dtype, window=None):
    torch.manual_seed(0)
    lengths = [7, 2, 12]
    parts = [torch.randn(sum(lengths), heads, 8).to(dtype) for heads in (4, 2, 2)]
    attended, _ = packing.attention(
        None,
        *(part.transpose(0, 1)[None] for part in parts),
        None,
        scaling=0.2,
        sliding_window=window,
        **packing.collate(rows_of(*lengths), packs=True)["inputs"],
    )
    torch.testing.assert_close(attended[0].float(), plain_attention(*parts, lengths, 0.2, window), atol=0.02, rtol=0)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("takes_groups", sorted({False, packing.FLASH_TAKES_GROUPS}))
def test_flash_gets_the_whole_pack_and_grouped_keys_as_they_are(window, takes_groups, flash, monkeypatch):
    monkeypatch.setattr(packing, "FLASH_TAKES_GROUPS", takes_groups)
    assert_attends_plainly(torch.bfloat16, window)
    assert flash == [2 if takes_groups else 4]


@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 2), (torch.float16, 4)])  # fp16 is traced for a V100
def test_rows_taken_in_turn_repeat_keys_only_where_a_kernel_needs_it(dtype, heads, monkeypatch):
    key_heads, sdpa = set(), F.scaled_dot_product_attention

    def watched(query, key, *args, **kwargs):
        key_heads.add(key.shape[1])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    assert_attends_plainly(dtype)
    assert key_heads == {heads}


@pytest.mark.parametrize("path", ["varlen", "row by row"])
def test_further_packs_compile_nothing(path, tmp_path, request):
    calls = request.getfixturevalue("flash") if path == "varlen" else None
    own_model("llama", tmp_path)
    task, graphs = task_of(tmp_path), []
    objective = objective_of(task, precision="bf16")

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    packs = [batch_of(task, rows_of(*lengths)) for lengths in [(5, 9, 7), (3, 11), (40,), (2, 2, 6, 13), (21, 17)]]
    expected = [objective(pack)["loss"].item() for pack in packs]
    torch.compiler.reset()
    for block in task.checkpoint_blocks(objective.model):
        block.forward = torch.compile(block.forward, backend=counting, dynamic=True, fullgraph=path == "varlen")
    counts = []
    for pack, loss in zip(packs, expected, strict=True):
        assert objective(pack)["loss"].item() == pytest.approx(loss)
        counts.append(len(graphs))
    torch.compiler.reset()
    assert counts[0] == counts[-1] > 0
    assert calls is None or len(calls) == 2 * 2 * len(packs)


class NoWaits(TorchDispatchMode):
    """Refuses every operation for which a GPU would have to send a value, or a count, to the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, func
        return func(*args, **(kwargs or {}))


class NoReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), func
        return func(*args, **(kwargs or {}))


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *itertools.product(["gpt2", "gemma2", "phi3", "mixtral", "qwen2_moe", "lfm2", "bloom"], [{}]),
        ("llama", DYNAMIC_ROPE),
    ],
)
def test_a_micro_batch_never_waits_for_the_device(kind, changes, tmp_path):
    """On real tensors, since transformers skips its own look at the values for fake ones."""
    own_model(kind, tmp_path, **changes)
    task = task_of(tmp_path)
    objective, batch = objective_of(task, checkpointing=True).train(), batch_of(task, rows_of(5, 30, 9))
    with NoWaits(), NoReads():
        objective(batch)["loss"].backward()
