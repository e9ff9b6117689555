"""Computes the output head and its loss in chunks, on target tokens only, so that the full logits never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional as F

CHUNK_TOKENS = 512
CHUNK_BYTES = 2**29
TILE_ELEMENTS = 2**20  # how many of a 16-bit head's weights are cast to fp32 at a time on a CPU


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft-capping that a model applies to its head's output: cap * tanh(x * scale / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Linear(nn.Linear):
    """The output head. It has the same class name as torch's, since a resumed run identifies layers by that name."""

    def forward(self, hidden: Tensor, chunked: Callable[..., Tensor] | None = None) -> Tensor:
        """Returns fp32 logits, or calls `chunked`, which must run here because ZeRO-3 gathers the weight only here."""
        if chunked:
            return chunked(hidden, self.weight, self.bias)
        logits = _FullLogits.apply(*_autocast(hidden.reshape(-1, hidden.shape[-1]), self.weight), self.bias)
        return logits.view(*hidden.shape[:-1], -1)


def install(model: Any) -> None:
    """Changes the head's nn.Linear layers to `Linear` in place, which keeps their names, tied weights and hooks."""
    if (head := model.get_output_embeddings()) is not None:
        for part in head.modules():  # peft may have wrapped the head, so search inside it
            if type(part) is nn.Linear:
                part.__class__ = Linear


def find_transform(model: Any, inputs: dict[str, Any]) -> LogitTransform | None:
    """Infers the model's logit scale and cap by making the head output known values. None if it does anything else."""
    head = model.get_output_embeddings()
    known = torch.linspace(-1000, 1000, len(head.weight)).view(1, 1, -1)
    known[..., 0] = 2**-10  # soft-capping barely changes a logit this small, so its output / input is the scale
    with head.register_forward_hook(lambda *_: known.clone()):
        found = model(**inputs).logits
    scale = float(f"{found[0, 0, 0] / known[0, 0, 0]:.7g}")
    caps = [value for key, value in vars(model.config.get_text_config()).items() if "softcap" in key.replace("_", "")]
    for cap in (None, *caps):
        transform = LogitTransform(scale, cap)
        if found.shape == known.shape and torch.allclose(transform.apply_(known.clone()), found, rtol=1e-5):
            return transform
    return None


def cross_entropy(
    model: Any, inputs: dict[str, Any], indices: Tensor, targets: Tensor, transform: LogitTransform | None, summed: bool
) -> tuple[Tensor, Any]:
    """Returns (loss, model output). `targets[i]` is the token that follows position `indices[i]` of the flat input."""
    install(model)  # resizing the vocabulary, or peft, may have made a new head
    head = model.get_output_embeddings()
    # If the head is in modules_to_save, peft may call either its trained copy or the original, so check both.
    layers = [head.original_module, *head.modules_to_save.values()] if hasattr(head, "modules_to_save") else [head]
    if transform is None or not all(isinstance(layer, Linear) for layer in layers):
        output = model(**inputs)
        logits = output.logits.flatten(0, 1).index_select(0, indices)
        output.logits = None  # frees the full logits, which are large
        return F.cross_entropy(logits.float(), targets, reduction="sum" if summed else "none"), output

    def chunked(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        hidden = hidden.flatten(0, -2).index_select(0, indices)
        function = _SummedLoss if summed else _TokenLosses
        return function.apply(hidden, weight, bias, targets, transform, torch.is_grad_enabled()).view(1, -1, 1)

    # The head returns losses in place of logits. A hook copies them before the model can scale or cap them.
    losses = []
    with (
        head.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"chunked": chunked}), with_kwargs=True),
        head.register_forward_hook(lambda _, args, result: losses.append(result.flatten().clone())),
    ):
        output = model(**inputs)
    return losses[0].sum() if summed else losses[0], output


def chunk_tokens(weight: Tensor) -> int:
    """Returns the tokens per chunk. Each chunk updates the head's whole gradient, so a wide head gets larger chunks.

    The size depends on the dtype and not the device, so that the planner's trace on the CPU matches a GPU run.
    """
    vocabulary, width = weight.shape
    wanted, logit_bytes = CHUNK_TOKENS, 4
    if weight.dtype.itemsize == 2:
        wanted, logit_bytes = CHUNK_TOKENS * max(1, width // 512), 4 + 2  # fp32 logits, and their 16-bit gradient
    affordable = CHUNK_BYTES // (vocabulary * logit_bytes)
    return min(wanted, max(128, affordable // 128 * 128))


class _SummedLoss(torch.autograd.Function):
    """The summed loss. `forward` also computes each chunk's gradients, so that no logits are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, transform: LogitTransform, learning: bool
    ) -> Tensor:
        wanted = [learning and needed for needed in ctx.needs_input_grad[:3]]
        losses, ctx.gradients = _in_chunks(*_autocast(hidden, weight), bias, targets, transform, wanted)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # with no other reference, autograd need not copy the gradients
        return *(None if part is None else part.mul_(d_loss * scale) for part, scale in gradients), None, None, None


class _TokenLosses(torch.autograd.Function):
    """Per-token losses. The head's gradient depends on how they are weighted, so `backward` recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, transform: LogitTransform, learning: bool
    ) -> Tensor:
        hidden, rounded_weight = _autocast(hidden, weight)
        wanted = [learning and ctx.needs_input_grad[0], False, False]
        losses, [(d_hidden, _), *_] = _in_chunks(hidden, rounded_weight, bias, targets, transform, wanted)
        for_head = (hidden, weight, bias, targets) if any(ctx.needs_input_grad[1:]) else ()
        ctx.save_for_backward(d_hidden, *for_head)
        ctx.transform = transform
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, *for_head = ctx.saved_tensors
        d_weight = d_bias = None
        if for_head:
            hidden, weight, bias, targets = for_head
            wanted = [False, *ctx.needs_input_grad[1:3]]
            _, gradients = _in_chunks(hidden, weight.to(hidden.dtype), bias, targets, ctx.transform, wanted, d_losses)
            _, d_weight, d_bias = (None if part is None else part.mul_(scale) for part, scale in gradients)
        if d_hidden is not None:
            d_hidden = d_hidden * (d_losses[:, None] * ctx.transform.scale)
        return d_hidden, d_weight, d_bias, None, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    targets: Tensor,
    transform: LogitTransform,
    wanted: Sequence[bool],
    token_weights: Tensor | None = None,
) -> tuple[Tensor, list[tuple[Tensor | None, float]]]:
    """Returns each token's loss, and the `wanted` gradients of the weighted sum w.r.t. `hidden`, `weight` and `bias`.

    Each gradient comes with a factor still to be applied, so that the caller can fold it into its own multiplication.
    """
    d_hidden = torch.zeros_like(hidden) if wanted[0] else None
    d_weight = torch.zeros_like(weight) if wanted[1] else None
    d_bias = torch.zeros_like(bias) if wanted[2] else None
    # In fp16, a gradient summed over many tokens could overflow, so it is scaled down here and back up by the caller.
    # The loss scaler cannot prevent that, since `_SummedLoss` sums in `forward`, before the loss scale is applied.
    shrink = 256 / max(len(targets), 256) if weight.dtype == torch.float16 else 1.0
    losses = hidden.new_empty(len(targets), dtype=torch.float32)
    size = chunk_tokens(weight)
    for start in range(0, len(targets), size):
        chunk = slice(start, start + size)
        logits = transform.apply_(_fp32_logits(hidden[chunk], weight, bias))
        gradient_dtype = weight.dtype if any(wanted) else None
        losses[chunk], d_logits = _cross_entropy_(logits, targets[chunk, None], transform.cap, gradient_dtype)
        if token_weights is not None:
            d_logits.mul_(token_weights[chunk, None])
        if d_hidden is not None:
            d_hidden[chunk] = d_logits @ weight
        if d_weight is not None:
            d_weight.addmm_(d_logits.T, hidden[chunk], alpha=shrink)
        if d_bias is not None:
            d_bias += d_logits.sum(0) * shrink
        del logits, d_logits  # free them before the next chunk's are allocated
    scale = transform.scale
    return losses, [(d_hidden, scale), (d_weight, scale / shrink), (d_bias, scale / shrink)]


def _cross_entropy_(logits: Tensor, targets: Tensor, cap: float | None, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Returns each token's loss and, given a `dtype`, its gradient w.r.t. the uncapped logits. Overwrites `logits`."""
    cap_slope = (logits / cap).square_().neg_().add_(1) if cap and dtype else None
    # Makes only two passes over the logits, log_softmax and exp, since memory bandwidth is the limit on a GPU.
    log_probs = torch.log_softmax(logits, 1, out=logits).gather(1, targets)
    if dtype is None:
        return -log_probs[:, 0], None
    gradient = torch.exp(logits, out=logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype))
    gradient.scatter_(1, targets, log_probs.expm1().to(dtype))  # the softmax, minus 1 at the target
    return -log_probs[:, 0], gradient if cap_slope is None else gradient.mul_(cap_slope)


def _autocast(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Casts both tensors to the dtype that nn.Linear would use: autocast's if it is on, or else the weight's."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return hidden.to(dtype), weight.to(dtype)


def _fp32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear with an fp32 result, for two matrices of one dtype. It records no gradient."""
    with torch.autocast(hidden.device.type, enabled=False):
        if weight.dtype.itemsize > 2:
            return F.linear(hidden, weight, bias)
        if hidden.is_cuda or isinstance(hidden, FakeTensor):  # the planner's fake tensors follow the GPU's path
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:  # the CPU has no 16-bit matmul with an fp32 result, so cast the weight one tile at a time
            hidden = hidden.float()
            logits = hidden.new_empty(len(hidden), len(weight))
            rows = max(1, TILE_ELEMENTS // weight.shape[1])
            for columns, tile in zip(logits.split(rows, dim=1), weight.split(rows), strict=True):
                columns.copy_(F.linear(hidden, tile.float()))
    return logits if bias is None else logits.add_(bias)


class _FullLogits(torch.autograd.Function):
    """`_fp32_logits`, with gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _fp32_logits(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        rounded = d_logits.to(weight.dtype)
        d_hidden = rounded @ weight if ctx.needs_input_grad[0] else None
        d_weight = rounded.T @ hidden if ctx.needs_input_grad[1] else None
        d_bias = d_logits.sum(0) if ctx.needs_input_grad[2] else None
        return d_hidden, d_weight, d_bias
