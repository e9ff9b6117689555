"""torch's private names still mean what the planner takes them to."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.planner import kernels


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket)
        return func(*args, **kwargs or {})


def test_public_functions_reach_the_kernels_that_are_counted():
    heads, layer = torch.ones(1, 2, 4, 8, requires_grad=True), nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    with Watching() as mode:
        F.scaled_dot_product_attention(heads, heads, heads).sum().backward()
        with torch.no_grad():
            tokens = heads[0]
            layer(tokens)
            layer.self_attn(tokens, tokens, tokens)
    assert {kernels.ATTENTION, kernels.FUSED_ENCODER_LAYER, kernels.FUSED_MULTI_HEAD} <= mode.seen
    assert kernels.ATTENTION_BACKWARD in mode.seen


def test_storages_with_no_address_are_told_apart():
    first, second = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    ids = [kernels.storage_id(tensor.untyped_storage()) for tensor in (first, first[1:], second)]
    assert ids[0] == ids[1] != ids[2]
