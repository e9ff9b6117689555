"""What an optimizer is like, learnt by stepping it on small parameters. The planner's choices rest on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config import Train
from trainer.engines.paged_adamw import BLOCK
from trainer.errors import BadInput, first_line, nearest
from trainer.modeling.quantized import require_bitsandbytes
from trainer.utils.importing import import_place
from trainer.utils.nested import leaves

NAMED = {"adamw": "torch.optim:AdamW", "adamw_8bit": "bitsandbytes.optim:AdamW8bit"}
SHAPE, STEPS = (64, 512), 7  # large enough for 8-bit state, and long enough for RAdam to leave its start
# These classes, and not their subclasses, are known to update each parameter without a look at any other.
SEPARABLE = {
    getattr(torch.optim, name, None)
    for name in "ASGD Adadelta Adafactor Adagrad Adam Adamax AdamW Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
}


@dataclass(frozen=True)
class Traits:
    build: Callable[..., Optimizer]  # from parameters or their groups, and `lr`
    state_bytes: float  # for each element of a parameter
    group_options: frozenset[str]
    pages: bool = False  # it is the built-in AdamW
    moments: torch.dtype = torch.float32  # of the built-in AdamW
    separable: bool = True  # it is known that one parameter's update does not depend on another's
    elementwise: bool = True  # in a trial, it made the same updates on flat shards, such as ZeRO would hand it
    state_like_weights: bool = True  # each tensor of its state is a scalar, or has its parameter's shape
    matrices_only: bool = False  # as Muon is; AdamW takes the other parameters

    @property
    def known_elementwise(self) -> bool:
        """A trial is no proof, so `auto` shards only these."""
        return self.separable and self.elementwise


_learnt: dict[Any, Traits] = {}


def traits(train: Train) -> Traits:
    """It refuses an optimizer, or an argument, that a run could not use."""
    for name in train.optimizer_args.keys() & {"lr", "weight_decay"}:
        raise BadInput(f"train.optimizer_args.{name} is the recipe's own key. Set train.{name} instead.")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in train.optimizer_args.items()}
    build = partial(_find(train.optimizer), **arguments)
    if (key := (build.func, repr(arguments))) not in _learnt:
        try:
            with torch.random.fork_rng([]):
                _learnt[key] = _learn(build, train.optimizer.lower())
        except Exception as error:  # the optimizer's own code
            raise BadInput(
                f"train.optimizer: {train.optimizer} cannot be used with the train.optimizer_args {arguments}: "
                f"{first_line(error)}."
            ) from None
    if train.weight_decay and "weight_decay" not in _learnt[key].group_options:
        raise BadInput(f"train.weight_decay is set, but {train.optimizer} has no weight decay. Set it to 0.")
    return _learnt[key]


def with_8_bit_moments(adamw: Traits) -> Traits:
    """Each block of a tensor has two fp32 scales, so ZeRO may not cut the tensor."""
    return replace(adamw, state_bytes=2 + 8 / BLOCK, moments=torch.uint8, elementwise=False)


def _find(name: str) -> Any:
    place, _, member = NAMED.get(name.lower(), name).rpartition(":")
    if not place:
        raise BadInput(
            f"train.optimizer is {name}, which is not known.{nearest(name, NAMED)} It can be {', '.join(NAMED)}, or "
            "package.module:Class, such as torch.optim:SGD."
        )
    if place.startswith("bitsandbytes."):
        require_bitsandbytes(f"train.optimizer: {name}")
    module = import_place(place, "train.optimizer")
    if not callable(found := getattr(module, member, None)):
        raise BadInput(f"train.optimizer: {place} has no class named {member}.{nearest(member, dir(module))}")
    return found


def _learn(build: partial[Optimizer], name: str) -> Traits:
    options = frozenset(build([torch.zeros(SHAPE, requires_grad=True)], lr=0.01).defaults)
    if name in NAMED and build.keywords.keys() <= {"betas", "eps"}:
        options = frozenset({"weight_decay", "betas", "eps"})
        adamw = Traits(build, 8, options, pages=True)
        return adamw if name == "adamw" else with_8_bit_moments(adamw)
    optimizer, whole = _trial(build, Tensor.unbind, together=True)
    state = list(leaves(optimizer.state_dict()))
    if odd := [leaf for leaf in state if not isinstance(leaf, Tensor | int | float | str | None)]:
        raise TypeError(f"its state holds a {type(odd[0]).__name__}, which a checkpoint cannot")
    tensors = [leaf for leaf in state if isinstance(leaf, Tensor) and leaf.ndim]
    try:
        _, in_shards = _trial(build, lambda tensor: tensor.flatten().tensor_split([5001, 40000]), together=False)
    except (ValueError, RuntimeError, AssertionError):
        in_shards = None
    state_like_weights = all(tensor.shape == SHAPE for tensor in tensors)
    agrees = in_shards is not None and bool((in_shards - whole).norm() <= 1e-4 * whole.norm())
    return Traits(
        build,
        state_bytes=sum(tensor.nbytes for tensor in tensors) / whole.numel(),
        group_options=options,
        separable=build.func in SEPARABLE or name in NAMED,
        elementwise=state_like_weights and agrees,
        state_like_weights=state_like_weights,
        matrices_only=in_shards is None,
    )


def _trial(build: partial[Optimizer], cut: Callable[[Tensor], Any], together: bool) -> tuple[Optimizer, Tensor]:
    """What a few steps do to two matrices that are `cut` into parameters, with one instance for all or for each.

    Tiny weights, a high rate and gradients that keep a direction make an optimizer that finds its own rate show it.
    """
    weights, *noises = torch.randn(1 + STEPS, 2, *SHAPE, generator=torch.Generator().manual_seed(0))
    weights = weights * 1e-6
    scale = torch.logspace(-2, 0, weights.numel()).view_as(weights)  # so that no two parts have one norm
    parts = [part.clone().requires_grad_() for part in cut(weights)]
    optimizers = [build(each, lr=1.0) for each in ([parts] if together else [[part] for part in parts])]
    for noise in noises:
        for part, gradient in zip(parts, cut((1 + noise) * scale), strict=True):
            part.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers[0], torch.cat([part.detach().flatten() for part in parts]) - weights.flatten()
