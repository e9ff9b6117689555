"""The head's logits stay in fp32, and its loss takes few passes over them."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tasks.language import batch_of, gradients, own_model, rows_of, task_of
from trainer.tasks.causal_lm import head


@pytest.mark.parametrize("way", ["chunks", "full logits"])
@pytest.mark.parametrize("half_weights", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_offset_shared_by_the_logits_costs_no_precision(dtype, half_weights, way, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "TILE_ELEMENTS", 100 * 32)
    own = own_model("gpt_neox", tmp_path)
    norm = own.gpt_neox.final_layer_norm
    with torch.no_grad():  # one feature is always 64, and adds 4,096 to every logit
        norm.weight[0], norm.bias[0], own.get_output_embeddings().weight[:, 0] = 0, 64, 64
    task, rows = task_of(tmp_path), rows_of(20, 31)
    task.method = task.method if way == "chunks" else replace(task.method, logit_transform=None)
    model = task.build_model()
    model.load_state_dict(own.state_dict())
    model.to(dtype if half_weights else torch.float32)

    ids = [torch.tensor([row["input_ids"]]) for row in rows]
    expected = sum(F.cross_entropy(own(row).logits[0, :-1], row[0, 1:], reduction="sum") for row in ids)
    expected.backward()
    with torch.autocast("cpu", dtype):
        loss = task.loss(model, batch_of(task, rows))
        with torch.no_grad():
            assert task.loss(model, batch_of(task, rows)) == loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=2e-3)
    found, right = (each.get_output_embeddings().weight.grad.float() for each in (model, own))
    assert (found - right).norm() < 0.02 * right.norm()


def test_a_head_with_a_bias_has_its_gradients(tmp_path):
    own, task = own_model("phi", tmp_path, intermediate_size=48), task_of(tmp_path)
    ids = torch.tensor([rows_of(12)[0]["input_ids"]])
    (own(ids, labels=ids).loss * 11).backward()
    for method in (task.method, replace(task.method, logit_transform=None)):
        task.method = method
        model = task.build_model()
        task.loss(model, batch_of(task, rows_of(12))).backward()
        torch.testing.assert_close(gradients(model), gradients(own), atol=1e-3, rtol=1e-3)


class Passes(TorchDispatchMode):
    """Lists the operations that go through a whole tensor of `shape`."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.names = shape, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        shapes = [sorted(leaf.shape) for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        name = func.overloadpacket.__name__
        if self.shape in shapes and not func.is_view and name not in ("gather", "scatter_", "device", "empty_like"):
            self.names.append(name)
        return result


class HeadAlone(head.Linear):
    def get_output_embeddings(self):
        return self


def test_a_chunk_takes_three_products_and_two_passes():
    with FakeTensorMode():
        model = HeadAlone(2048, 50304, bias=False, dtype=torch.bfloat16)
        tokens = head.chunk_tokens(model.weight)
        hidden = torch.empty(1, tokens, 2048, dtype=torch.bfloat16, requires_grad=True)
        with Passes([tokens, 50304]) as passes:
            indices = torch.arange(tokens)
            head.cross_entropy(model, {"hidden": hidden}, indices, indices, head.LogitTransform(), summed=True)[
                0
            ].backward()
    assert passes.names == ["mm", "log_softmax", "exp", "mm", "addmm_"]


@pytest.mark.parametrize(
    ("vocabulary", "width", "least"), [(50304, 2560, 1024), (151936, 1536, 512), (262144, 5376, 256)]
)
def test_a_chunk_fills_a_gpu_within_half_a_gibibyte(vocabulary, width, least):
    tokens = head.chunk_tokens(torch.empty(vocabulary, width, dtype=torch.bfloat16, device="meta"))
    assert least <= tokens <= 2**29 / (6 * vocabulary)


def test_the_head_is_installed_in_place_and_keeps_its_name(tmp_path):
    """A run folder holds a hash of each layer's name and class name."""
    model, task = own_model("llama", tmp_path), task_of(tmp_path)
    layers = [(name, module, type(module).__name__) for name, module in model.named_modules()]
    task.loss(task.method.install(model), batch_of(task, rows_of(5)))
    assert [(name, module, type(module).__name__) for name, module in model.named_modules()] == layers
    assert isinstance(model.lm_head, head.Linear) and model.lm_head.weight is model.model.embed_tokens.weight
    assert not any("forward" in vars(module) for module in model.modules())
