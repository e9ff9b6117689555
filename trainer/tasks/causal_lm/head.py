"""The output head and its loss, on supervised tokens only and in chunks, so that the full logits never exist."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional as F

from trainer.hardware.cpu_linear import product

CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's output: cap * tanh(x * scale / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def probe_logits(model: Any, inputs: dict[str, Any]) -> Logits | None:
    """Finds that out by having the head of a weightless `model` return known values. None if it is otherwise."""
    head = model.get_output_embeddings()
    known = torch.linspace(-100, 100, head.weight.shape[0] if type(head) is nn.Linear else 2).view(1, 1, -1)
    known[..., 0] = 2**-10  # where tanh is still a straight line
    if type(head) is not nn.Linear:
        model(**inputs)
        return None
    with mock.patch.object(head, "forward", lambda _: known.clone()):
        found = model(**inputs).logits
    if isinstance(found, FakeTensor) or found.shape != known.shape:
        return None
    caps = [value for key, value in vars(model.config.get_text_config()).items() if "softcap" in key.replace("_", "")]
    for cap in (None, *caps):
        logits = Logits(float(f"{found[0, 0, 0] / known[0, 0, 0]:.7g}"), cap)
        if torch.allclose(logits.apply_(known.clone()), found.float(), rtol=1e-5):
            return logits
    return None


def summed_loss(model: Any, inputs: dict[str, Any], places: Tensor, targets: Tensor, logits: Logits | None) -> Tensor:
    """The cross entropy of `targets`, which follow the tokens at `places` of the flattened input."""
    if logits is None:
        scores = model(**inputs).logits.flatten(0, 1).index_select(0, places)
        return F.cross_entropy(scores.float(), targets, reduction="sum")
    head, losses = model.get_output_embeddings(), []

    def loss_in_place_of_logits(hidden: Tensor) -> Tensor:
        supervised = hidden.flatten(0, -2).index_select(0, places)
        return _ChunkedLoss.apply(supervised, head.weight, head.bias, targets, logits, torch.is_grad_enabled())

    # The loss is made inside the head's own call, where ZeRO-3 has gathered its weight.
    with (
        mock.patch.object(head, "forward", loss_in_place_of_logits),
        head.register_forward_hook(lambda *call: losses.append(call[2].sum())),
    ):
        model(**inputs)
    return losses[0]


class _ChunkedLoss(torch.autograd.Function):
    """Makes each chunk's gradients as soon as its loss, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logits: Logits, learning: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        wanted: Any = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        d_hidden, d_weight, d_bias = (torch.zeros_like(part) if learning and need else None for part, need in wanted)
        # Sums over many tokens are held scaled down, since no loss scale can save these from fp16's overflow.
        ctx.shrink = min(1.0, 256 / max(len(targets), 1)) if dtype == torch.float16 else 1.0
        loss = torch.zeros(1, 1, 1, device=hidden.device)
        for start in range(0, len(targets), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            part, d_scores = _cross_entropy(product(hidden[chunk], weight, bias), targets[chunk], logits, learning)
            loss += part
            if d_hidden is not None:
                d_hidden[chunk] = product(d_scores, weight.T)
            if d_weight is not None:
                d_weight.addmm_(d_scores.T, hidden[chunk], alpha=ctx.shrink)
            if d_bias is not None:
                d_bias += d_scores.sum(0) * ctx.shrink
            del d_scores
        ctx.gradients = [d_hidden, d_weight, d_bias]
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor, gradients = d_loss.reshape(()), vars(ctx).pop("gradients")
        factors = (factor, factor / ctx.shrink, factor / ctx.shrink)
        scaled = (None if part is None else part.mul_(by) for part, by in zip(gradients, factors, strict=True))
        return *scaled, None, None, None


def _cross_entropy(scores: Tensor, targets: Tensor, logits: Logits, learning: bool) -> tuple[Tensor, Tensor]:
    """The summed loss and, when `learning`, its gradient by `scores`. It works in place: they are large."""
    values, picks = logits.apply_(scores.float()), targets[:, None]
    slope = (values / logits.cap).square_().neg_().add_(1) if logits.cap and learning else None
    values.sub_(values.amax(1, keepdim=True))
    picked = values.gather(1, picks)
    total = values.exp_().sum(1, keepdim=True)
    if learning:
        values.mul_(logits.scale / total).scatter_add_(1, picks, torch.full_like(picked, -logits.scale))
        scores.copy_(values if slope is None else values.mul_(slope))
    return (total.log() - picked).sum(), scores
