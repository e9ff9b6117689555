"""The output head and its loss, on supervised tokens only and in chunks, so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.compat import FakeTensor

CHUNK_TOKENS = 512
CHUNK_BYTES = 2**29

TILE_ELEMENTS = 2**20  # the elements of the head's weight that a CPU holds in fp32 at a time


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's output: cap * tanh(x * scale / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Linear(nn.Linear):
    """The head. It keeps the name of torch's class, by which a resumed run knows its layers."""

    def forward(self, hidden: Tensor, chunked: Callable[..., Tensor] | None = None) -> Tensor:
        """fp32 logits, or the result of `chunked`. That runs inside `forward`, where ZeRO-3 has gathered the weight."""
        return (chunked or full_logits)(hidden, self.weight, self.bias)


def install(model: Any) -> None:
    """Each linear layer of the head becomes a `Linear` in place, and keeps its names, its tied weight and its hooks."""
    head = model.get_output_embeddings()
    for part in head.modules() if head is not None else ():  # peft may have wrapped it
        if type(part) is nn.Linear:
            part.__class__ = Linear


def probe_logits(model: Any, inputs: dict[str, Any]) -> Logits | None:
    """What the model does to its head's output, found by having the head return known values, large ones too."""
    head = model.get_output_embeddings()
    if type(head) not in (nn.Linear, Linear):
        return None
    known = torch.linspace(-1000, 1000, len(head.weight)).view(1, 1, -1)
    known[..., 0] = 2**-10  # where tanh is still a straight line
    with head.register_forward_hook(lambda *_: known.clone()):
        found = model(**inputs).logits
    caps = [value for key, value in vars(model.config.get_text_config()).items() if "softcap" in key.replace("_", "")]
    for cap in (None, *caps):
        logits = Logits(float(f"{found[0, 0, 0] / known[0, 0, 0]:.7g}"), cap)
        if found.shape == known.shape and torch.allclose(logits.apply_(known.clone()), found, rtol=1e-5):
            return logits
    return None


def cross_entropy(
    model: Any, inputs: dict[str, Any], places: Tensor, targets: Tensor, logits: Logits | None, summed: bool
) -> tuple[Tensor, Any]:
    """The losses of `targets`, which follow the tokens at `places` of the flat input; and the model's output."""
    install(model)  # it does nothing, unless resizing the vocabulary or peft has made a new head
    head = model.get_output_embeddings() if logits else None
    copies = getattr(head, "modules_to_save", None)  # peft hands each call to a trained copy, or to the original
    layers = [head.original_module, *copies.values()] if head and copies else [head]
    if head is None or not all(isinstance(layer, Linear) for layer in layers):
        output = model(**inputs)
        scores = output.logits.flatten(0, 1).index_select(0, places)
        output.logits = None  # they are large
        return F.cross_entropy(scores.float(), targets, reduction="sum" if summed else "none"), output

    def chunked(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        supervised = hidden.flatten(0, -2).index_select(0, places)
        function = _SummedLoss if summed else _TokenLosses
        return function.apply(supervised, weight, bias, targets, logits, torch.is_grad_enabled()).view(1, -1, 1)

    # The result is taken after the head's own hooks, and before the model scales or caps it as it would logits.
    results = []
    with (
        head.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {**kwargs, "chunked": chunked}), with_kwargs=True
        ),
        head.register_forward_hook(lambda _, args, result: results.append(result.flatten().clone())),
    ):
        output = model(**inputs)
    return results[0].sum() if summed else results[0], output


def chunk_tokens(weight: Tensor) -> int:
    """The tokens in a chunk. Each chunk moves the head's whole gradient, so a wide 16-bit head takes larger ones.

    A 16-bit head implies a GPU. The device itself is not consulted, so the planner's CPU trace gets the run's chunks.
    """
    vocabulary, width = weight.shape
    half = weight.dtype.itemsize == 2
    wanted = CHUNK_TOKENS * (max(1, width // 512) if half else 1)
    affordable = CHUNK_BYTES // (vocabulary * (6 if half else 4))  # fp32 logits, and their 16-bit gradient
    return min(wanted, max(128, affordable // 128 * 128))


class _SummedLoss(torch.autograd.Function):
    """Computes each chunk's gradients along with its loss, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logits: Logits, learning: bool
    ) -> Tensor:
        wanted = [learning and need for need in ctx.needs_input_grad[:3]]
        losses, ctx.gradients = _in_chunks(*as_computed(hidden, weight), bias, targets, logits, wanted)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        return *(None if part is None else part.mul_(d_loss * by) for part, by in gradients), None, None, None


class _TokenLosses(torch.autograd.Function):
    """Per-token losses. A trained head's gradient depends on their later weighting, so it recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logits: Logits, learning: bool
    ) -> Tensor:
        hidden, computed = as_computed(hidden, weight)
        wanted = [learning and ctx.needs_input_grad[0], False, False]
        losses, [(d_hidden, _), *_] = _in_chunks(hidden, computed, bias, targets, logits, wanted)
        ctx.logits = logits
        ctx.save_for_backward(d_hidden, *((hidden, weight, bias, targets) if any(ctx.needs_input_grad[1:]) else ()))
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, *again = ctx.saved_tensors
        d_weight = d_bias = None
        if again:
            hidden, weight, bias, targets = again
            wanted = [False, *ctx.needs_input_grad[1:3]]
            _, gradients = _in_chunks(hidden, weight.to(hidden.dtype), bias, targets, ctx.logits, wanted, d_losses)
            _, d_weight, d_bias = (None if part is None else part.mul_(by) for part, by in gradients)
        if d_hidden is not None:
            d_hidden = d_hidden * (d_losses[:, None] * ctx.logits.scale)
        return d_hidden, d_weight, d_bias, None, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logits: Logits,
    wanted: list[bool],
    factors: Tensor | None = None,
) -> tuple[Tensor, list[tuple[Tensor | None, float]]]:
    """Each token's loss, and the `wanted` gradients of their sum, weighted by `factors`.

    The gradients are those of `hidden`, `weight` and `bias`. Each comes with a scale that the caller must apply.
    """
    parts: Any = zip((hidden, weight, bias), wanted, strict=True)
    d_hidden, d_weight, d_bias = (torch.zeros_like(part) if want else None for part, want in parts)
    # Sums over many tokens are held scaled down, since no loss scale can save these from fp16's overflow.
    shrink = min(1.0, 256 / max(len(targets), 1)) if weight.dtype == torch.float16 else 1.0
    losses, size = hidden.new_empty(len(targets), dtype=torch.float32), chunk_tokens(weight)
    for start in range(0, len(targets), size):
        chunk = slice(start, start + size)
        scores = logits.apply_(fp32_logits(hidden[chunk], weight, bias))
        dtype = weight.dtype if any(wanted) else None
        losses[chunk], d_scores = _cross_entropy_(scores, targets[chunk, None], logits.cap, dtype)
        if factors is not None:
            d_scores.mul_(factors[chunk, None])
        if d_hidden is not None:
            d_hidden[chunk] = F.linear(d_scores, weight.T)
        if d_weight is not None:
            d_weight.addmm_(d_scores.T, hidden[chunk], alpha=shrink)
        if d_bias is not None:
            d_bias += d_scores.sum(0) * shrink
        del scores, d_scores
    return losses, [(d_hidden, logits.scale), (d_weight, logits.scale / shrink), (d_bias, logits.scale / shrink)]


def _cross_entropy_(
    scores: Tensor, picks: Tensor, cap: float | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Each token's loss and, given a `dtype`, its gradient with respect to the uncapped scores. It works in place."""
    slope = (scores / cap).square_().neg_().add_(1) if cap and dtype else None
    # Two passes over the scores, since a GPU's time goes to reading them.
    picked = torch.log_softmax(scores, 1, out=scores).gather(1, picks)
    if dtype:
        scores = torch.exp(scores, out=scores if dtype == scores.dtype else torch.empty_like(scores, dtype=dtype))
        scores.scatter_(1, picks, picked.expm1().to(dtype))
    return -picked[:, 0], scores if slope is None else scores.mul_(slope)


def as_computed(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the dtype that a linear layer would multiply them in."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return hidden.to(dtype), weight.to(dtype)


def fp32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear with fp32 output, for two matrices of one dtype. Use it only where no gradient is recorded."""
    with torch.autocast(hidden.device.type, enabled=False):
        if weight.dtype.itemsize > 2:
            return F.linear(hidden, weight, bias)
        # The CPU has no such kernel. The planner's fake tensors do, and it takes the same memory as the tiles.
        if hidden.is_cuda or isinstance(hidden, FakeTensor):
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            logits = _in_tiles(hidden.float(), weight)
    return logits if bias is None else logits.add_(bias)


def full_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, with gradients."""
    logits = _FullLogits.apply(*as_computed(hidden.reshape(-1, hidden.shape[-1]), weight), bias)
    return logits.view(*hidden.shape[:-1], -1)


def _in_tiles(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = hidden.new_empty(len(hidden), len(weight))
    rows = max(1, TILE_ELEMENTS // weight.shape[1])
    for columns, tile in zip(logits.split(rows, dim=1), weight.split(rows), strict=True):
        columns.copy_(F.linear(hidden, tile.float()))
    return logits


class _FullLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return fp32_logits(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, for_bias = ctx.needs_input_grad
        rounded = gradient.to(weight.dtype)
        return (
            F.linear(rounded, weight.T) if for_hidden else None,
            F.linear(rounded.T, hidden.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
