"""Any torch optimizer: what it is like, learnt by stepping it on small parameters, and running it on fp32 masters."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.core import terminal
from trainer.core.config import Train
from trainer.core.errors import BadInput, first_line, nearest
from trainer.core.group import Group
from trainer.core.torch_utils import map_tensors, require_bitsandbytes, whole_shape
from trainer.core.utils import import_place, leaves
from trainer.engines.paged_adamw import BLOCK, Lag, follow_edits

NAMED = {"adamw": "torch.optim:AdamW", "adamw_8bit": "bitsandbytes.optim:AdamW8bit"}
SHAPE, STEPS = (64, 512), 7  # of a trial: large enough for 8-bit state, and long enough for RAdam to warm up
# These classes, and not their subclasses, are known to update each parameter without a look at any other.
SEPARABLE = {
    getattr(torch.optim, name, None)
    for name in "ASGD Adadelta Adafactor Adagrad Adam Adamax AdamW Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
}

ALL = "*"  # the name of the instance that steps all the parameters


@dataclass(frozen=True)
class Traits:
    """What an optimizer is like. The engines and the planner choose by it."""

    build: Callable[..., Optimizer]  # from parameters or their groups, and `lr`
    state_bytes: float  # for each element of a parameter
    group_options: frozenset[str]
    pages: bool = False  # its state can lie in host RAM, as only the built-in AdamW's can
    moments: torch.dtype = torch.float32  # of the built-in AdamW
    separable: bool = True  # it is known that one parameter's update does not depend on another's
    elementwise: bool = True  # in a trial, it made the same updates on flat shards, such as ZeRO would hand it
    state_like_weights: bool = True  # each tensor of its state is a scalar, or has its parameter's shape
    matrices_only: bool = False  # as Muon is; AdamW takes the other parameters

    @property
    def known_elementwise(self) -> bool:
        """A trial is no proof, so the planner chooses ZeRO by itself only for these."""
        return self.separable and self.elementwise


_learnt: dict[Any, Traits] = {}


def traits(train: Train) -> Traits:
    """Those of `train.optimizer`. It refuses an optimizer, or an argument, that a run could not use."""
    for name in train.optimizer_args.keys() & {"lr", "weight_decay"}:
        raise BadInput(f"train.optimizer_args.{name} is the recipe's own key. Set train.{name} instead.")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in train.optimizer_args.items()}
    build = partial(_find(train.optimizer), **arguments)
    key = build.func, repr(arguments)
    if key not in _learnt:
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
    optimizers = [build(parts, lr=1.0)] if together else [build([part], lr=1.0) for part in parts]
    for noise in noises:
        for part, gradient in zip(parts, cut((1 + noise) * scale), strict=True):
            part.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers[0], torch.cat([part.detach().flatten() for part in parts]) - weights.flatten()


class Place(NamedTuple):
    """Where this rank's part of a parameter lies: in `span` of a tensor that the engine steps."""

    tensor: Tensor
    span: slice
    offset: int = 0  # of its first element, in the whole parameter


@dataclass
class Part:
    """What this rank holds of one parameter."""

    name: str
    place: Place
    options: dict[str, Any]
    master: Tensor  # what the user's optimizer steps; a view of the weight, if that is in fp32


class AnyOptimizer(Optimizer):
    """One instance of the user's optimizer steps all the parameters, as in a plain loop.

    Where that is known to give the same result, and under ZeRO, each parameter has an instance of its own. Then only
    one gradient at a time is widened to fp32, and the state is the same whichever rank holds it.
    """

    slots = ()  # all its state goes by `saved_state`

    def __init__(self, groups: list[dict], traits: Traits, parameters: Mapping[str, Tensor], group: Group) -> None:
        options = {p: {key: each[key] for key in each if key != "params"} for each in groups for p in each["params"]}
        self._options = {name: options[p] for name, p in parameters.items() if p in options}
        self._sizes = {name: whole_shape(p).numel() for name, p in parameters.items()}
        super().__init__(groups, {"lr": 0.0})
        self._traits, self._group = traits, group
        self._parts: dict[Tensor, Part] = {}
        self._instances: dict[str, tuple[Optimizer, list[Part]]] = {}  # by their parameter's name, or ALL
        self._loaded: dict[str, Any] = {}

    def allocate(self, places: Mapping[str, Place | None], lr: float, sharded: bool) -> None:
        self._sharded = sharded and self._group.size > 1
        self._flat = sharded or self._traits.known_elementwise  # the optimizer is given flat views of the weights
        members: dict[str, list[Part]] = {}
        no_matrices = []
        for name, options in self._options.items():
            if place := places[name]:
                weight = self._view(place.tensor, place)
                master = weight.float() if weight.itemsize == 2 else weight
                part = Part(name, place, options, master.requires_grad_())
                self._parts[place.tensor] = part
                if self._traits.matrices_only and weight.ndim != 2:
                    no_matrices.append(name)
                alone = sharded or self._traits.separable or name in no_matrices
                members.setdefault(name if alone else ALL, []).append(part)
        for name, parts in members.items():
            build = torch.optim.AdamW if name in no_matrices else self._traits.build
            self._instances[name] = _instance(build, parts, lr)
        if no_matrices:
            count = terminal.counted(len(no_matrices), "parameters")
            terminal.warn(f"train.optimizer takes only matrices, so AdamW updates {count}, such as {no_matrices[0]}.")

    def prepare(self, lr: float, updates: int, lags: Mapping[Tensor, list[Lag]]) -> None:
        self._lags = lags
        for optimizer, _ in self._instances.values():
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]

    @torch.no_grad()
    def step(self, closure: None = None, divisor: float = 1.0) -> None:  # type: ignore[override]
        due = {tensor for group in self.param_groups for tensor in group["params"] if tensor.grad is not None}
        for optimizer, parts in self._instances.values():  # ZeRO hands over one group at a time
            parts = [part for part in parts if part.place.tensor in due and not self._is_unreached(part.place)]
            for part in parts:
                self._follow_weight(part)
                part.master.grad = self._view(part.place.tensor.grad, part.place).to(part.master.dtype).div_(divisor)
            if parts:
                optimizer.step()
            for part in parts:
                self._view(part.place.tensor, part.place).copy_(part.master)
                part.master.grad = None

    def read(self, parameter: Tensor, slot: str) -> Tensor:
        self._follow_weight(self._parts[parameter])
        return self._parts[parameter].master.detach().view_as(parameter)

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        self._parts[parameter].master.detach().view_as(parameter).copy_(value)
        parameter.detach().copy_(value)

    def finish_copies(self) -> None:
        """There are none, since no state is paged."""

    def saved_state(self) -> Iterator[tuple[str, Any]]:
        """Each instance's `state_dict`, for the whole of its parameters. All ranks go through it together."""
        for name in self._options if self._sharded else self._instances:
            own = self._instances[name][0].state_dict() if name in self._instances else None
            if own and name == ALL:
                own = own | {"names": [part.name for part in self._instances[ALL][1]]}
            yield name, self._gather(name, own) if self._sharded else own

    def load_state(self, name: str, state: Any) -> None:
        """The stored run may have had one instance for all parameters where this has one for each, or the reverse."""
        optimizer, parts = self._instances.get(name) or self._instances.get(ALL) or (None, [])
        by_name = {part.name: part for part in parts}
        if name == ALL:
            names = state.pop("names", None) or self._names_of_all()
            if optimizer and names == list(by_name) and _members(state) == _members(optimizer.state_dict()):
                self._load(optimizer, parts, map_tensors(state, Tensor.clone))
                return
            for each, own in zip(names, _split_state(state), strict=True):
                self.load_state(each, own)
        elif optimizer and name in self._instances:
            self._load(optimizer, parts, self._shaped(state, parts[0]))
        elif optimizer and name in by_name:
            self._loaded[name] = self._shaped(state, by_name[name])
            if len(self._loaded) == len(parts):
                states = [self._loaded.pop(part.name) for part in parts]
                self._load(optimizer, parts, _join_states(states, _members(optimizer.state_dict())))

    def _names_of_all(self) -> list[str]:
        """Those that the one instance steps, in the model's order. A stored state with no "names" has that order."""
        return [name for name in self._options if ALL not in self._instances or name not in self._instances]

    def _load(self, optimizer: Optimizer, parts: list[Part], state: Any) -> None:
        optimizer.load_state_dict(state)
        for group, members in zip(optimizer.param_groups, _members(state), strict=True):
            group.update(parts[members[0]].options)  # this recipe's, and not the stored one's

    def _shaped(self, state: Any, part: Part) -> Any:
        """A copy of one parameter's stored state, for this rank's part of it, in the shape that its master has."""

        def shaped(tensor: Tensor) -> Tensor:
            if tensor.ndim and self._traits.state_like_weights and tensor.numel() == self._sizes[part.name]:
                tensor = tensor.flatten()[part.place.offset :][: part.master.numel()].view_as(part.master)
            return tensor.clone()

        return map_tensors(state, shaped)

    def _gather(self, name: str, own: Any) -> Any:
        """One parameter's whole `state_dict`, from the shards that the ranks hold."""
        # A rank may hold no part of this parameter, so it learns the state's structure from one that does.
        emptied = map_tensors(own, lambda t: (t[:0] if t.ndim else t).to("cpu", copy=True))
        outline = next(filter(None, self._group.gather(emptied)))
        pieces = (leaf for leaf in leaves(own) if isinstance(leaf, Tensor) and leaf.ndim)

        def assemble(like: Tensor) -> Tensor:
            whole = like.new_zeros(self._sizes[name], device=self._group.device)
            if (piece := next(pieces, None)) is not None:
                _, (part,) = self._instances[name]
                whole[part.place.offset :][: len(piece)] = piece
            torch.distributed.all_reduce(whole)
            return whole

        return map_tensors(outline, lambda t: assemble(t) if t.ndim else t)

    def _view(self, tensor: Any, place: Place) -> Tensor:
        # A scalar parameter is made flat too, or under ZeRO its stored state could not be told from a step count.
        flat = self._flat or (self._traits.elementwise and not tensor.ndim)
        return tensor.detach().view(-1)[place.span] if flat else tensor.detach()

    def _is_unreached(self, place: Place) -> bool:
        return (place.span, None) in self._lags.get(place.tensor, ())

    def _follow_weight(self, part: Part) -> None:
        if part.place.tensor.dtype != part.master.dtype:
            follow_edits(part.master.detach(), self._view(part.place.tensor, part.place))


def _instance(build: Callable[..., Optimizer], parts: list[Part], lr: float) -> tuple[Optimizer, list[Part]]:
    """An optimizer with a group for each set of options, and `parts` in the order in which it numbers them."""
    by_options: dict[str, list[Part]] = {}
    for part in parts:
        by_options.setdefault(repr(part.options), []).append(part)
    groups = [{"params": [part.master for part in alike], **alike[0].options} for alike in by_options.values()]
    return build(groups, lr=lr), [part for alike in by_options.values() for part in alike]


def _members(state: dict[str, Any]) -> list[list[int]]:
    """The numbers of the parameters in each group of a `state_dict`."""
    return [group["params"] for group in state["param_groups"]]


def _split_state(whole: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A `state_dict` for each parameter. Each has what belongs to no parameter."""
    shared = {key: value for key, value in whole["state"].items() if not isinstance(key, int)}
    for group in whole["param_groups"]:
        for number in group["params"]:
            own = {0: whole["state"][number]} if number in whole["state"] else {}
            yield whole | {"state": shared | own, "param_groups": [group | {"params": [0]}]}


def _join_states(states: list[dict[str, Any]], members: list[list[int]]) -> dict[str, Any]:
    """The reverse of `_split_state`. A group takes its values from its first parameter's."""
    own = {number: each["state"][0] for number, each in enumerate(states) if 0 in each["state"]}
    groups = [states[numbers[0]]["param_groups"][0] | {"params": numbers} for numbers in members]
    return states[0] | {"state": states[0]["state"] | own, "param_groups": groups}
