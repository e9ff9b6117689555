"""Runs any torch optimizer on fp32 masters, after finding its properties by a trial on small parameters."""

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
from trainer.core.optimizer import elements
from trainer.core.torch_utils import map_tensors, require_bitsandbytes
from trainer.core.utils import import_place, leaves
from trainer.engines.paged_adamw import BLOCK, Lag, follow_edits

NAMED = {"adamw": "torch.optim:AdamW", "adamw_8bit": "bitsandbytes.optim:AdamW8bit"}
SHAPE, STEPS = (64, 512), 7  # `_trial` needs a matrix big enough for 8-bit state, and steps past RAdam's warm-up
# These classes (but not their subclasses) are known to update each parameter independently of all the others.
SEPARABLE = {
    getattr(torch.optim, name, None)
    for name in "ASGD Adadelta Adafactor Adagrad Adam Adamax AdamW Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
}

ALL = "*"  # the key of an optimizer instance that steps all the parameters, rather than just one


@dataclass(frozen=True)
class Traits:
    """An optimizer's properties, from which the engines and the planner decide how to run it."""

    build: Callable[..., Optimizer]  # creates the optimizer from parameters (or groups of them) and `lr`
    state_bytes: float  # bytes of optimizer state for each element of a parameter
    group_options: frozenset[str]
    pages: bool = False  # its state can be paged to host RAM, which is true only of the built-in AdamW
    moments: torch.dtype = torch.float32  # the dtype of the built-in AdamW's moments
    separable: bool = True  # it is known that one parameter's update does not depend on another's
    elementwise: bool = True  # in the trial, it made the same updates on flat shards (as under ZeRO) as on matrices
    state_like_weights: bool = True  # each tensor of its state is a scalar, or has its parameter's shape
    matrices_only: bool = False  # it takes only 2-D parameters, as Muon does, so AdamW updates the rest

    @property
    def known_elementwise(self) -> bool:
        """Whether it is known to work on shards. A trial is no proof, so only then does the planner choose ZeRO."""
        return self.separable and self.elementwise


_learnt: dict[Any, Traits] = {}


def traits(train: Train) -> Traits:
    """Returns the traits of `train.optimizer`. It refuses an optimizer or an argument that a run could not use."""
    for name in train.optimizer_args.keys() & {"lr", "weight_decay"}:
        raise BadInput(f"train.optimizer_args.{name} is the recipe's own key. Set train.{name} instead.")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in train.optimizer_args.items()}
    build = partial(_find(train.optimizer), **arguments)
    key = build.func, repr(arguments)
    if key not in _learnt:
        try:
            with torch.random.fork_rng([]):
                _learnt[key] = _learn(build, train.optimizer.lower())
        except Exception as error:  # a user's optimizer may raise any exception
            raise BadInput(
                f"train.optimizer: {train.optimizer} cannot be used with the train.optimizer_args {arguments}: "
                f"{first_line(error)}."
            ) from None
    if train.weight_decay and "weight_decay" not in _learnt[key].group_options:
        raise BadInput(f"train.weight_decay is set, but {train.optimizer} has no weight decay. Set it to 0.")
    return _learnt[key]


def with_8_bit_moments(adamw: Traits) -> Traits:
    """Returns the traits of 8-bit AdamW. Each block of elements shares two fp32 scales, so ZeRO cannot shard it."""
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
    """Steps the optimizer on two matrices, `cut` into parameters. Returns an instance, and the change in the weights.

    With `together`, one instance steps all the parameters; otherwise each has its own. Tiny weights, a high learning
    rate and consistent gradients expose an optimizer that adapts its own learning rate.
    """
    weights, *noises = torch.randn(1 + STEPS, 2, *SHAPE, generator=torch.Generator().manual_seed(0))
    weights = weights * 1e-6
    scale = torch.logspace(-2, 0, weights.numel()).view_as(weights)  # so that the parts' gradient norms all differ
    parts = [part.clone().requires_grad_() for part in cut(weights)]
    optimizers = [build(parts, lr=1.0)] if together else [build([part], lr=1.0) for part in parts]
    for noise in noises:
        for part, gradient in zip(parts, cut((1 + noise) * scale), strict=True):
            part.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers[0], torch.cat([part.detach().flatten() for part in parts]) - weights.flatten()


class Place(NamedTuple):
    """Locates this rank's shard of a parameter: it is `span` of `tensor`, which the optimizer steps."""

    tensor: Tensor
    span: slice
    offset: int = 0  # the index of the shard's first element in the flattened, unsharded parameter


@dataclass
class Part:
    """This rank's shard of one parameter, with its optimizer options and its fp32 master."""

    name: str
    place: Place
    options: dict[str, Any]
    master: Tensor  # what the user's optimizer steps; a view of the weight, if that is in fp32


class AnyOptimizer(Optimizer):
    """Runs the user's optimizer on fp32 masters. By default, one instance of it steps all the parameters.

    Under ZeRO, or if the optimizer is known to be separable, each parameter has an instance of its own. Then only one
    gradient at a time is upcast to fp32, and the state is the same whichever rank holds it.
    """

    slots = ()  # checkpoints get all this optimizer's state from `saved_state` instead

    def __init__(self, groups: list[dict], traits: Traits, parameters: Mapping[str, Tensor], group: Group) -> None:
        options = {p: {key: each[key] for key in each if key != "params"} for each in groups for p in each["params"]}
        self._options = {name: options[p] for name, p in parameters.items() if p in options}
        self._sizes = {name: elements(p) for name, p in parameters.items()}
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
        # ZeRO calls `step` once for each parameter group, so update only the tensors that have a gradient now.
        due = {tensor for group in self.param_groups for tensor in group["params"] if tensor.grad is not None}
        for optimizer, parts in self._instances.values():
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
        """Does nothing, since this optimizer pages no state to host RAM."""

    def saved_state(self) -> Iterator[tuple[str, Any]]:
        """Yields (name, whole `state_dict`) for each wrapped optimizer. All ranks iterate together, to gather it."""
        for name in self._options if self._sharded else self._instances:
            own = self._instances[name][0].state_dict() if name in self._instances else None
            if own and name == ALL:
                own = own | {"names": [part.name for part in self._instances[ALL][1]]}
            yield name, self._gather(name, own) if self._sharded else own

    def load_state(self, name: str, state: Any) -> None:
        """Loads one entry of `saved_state`, converting between one instance for all parameters and one for each."""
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
        """Returns the parameter names of the ALL instance in the model's order, for a stored state with no "names"."""
        return [name for name in self._options if ALL not in self._instances or name not in self._instances]

    def _load(self, optimizer: Optimizer, parts: list[Part], state: Any) -> None:
        optimizer.load_state_dict(state)
        for group, members in zip(optimizer.param_groups, _members(state), strict=True):
            group.update(parts[members[0]].options)  # use this recipe's options, not the checkpoint's

    def _shaped(self, state: Any, part: Part) -> Any:
        """Copies one parameter's stored state, sliced to this rank's shard and shaped like its master."""

        def shaped(tensor: Tensor) -> Tensor:
            if tensor.ndim and self._traits.state_like_weights and tensor.numel() == self._sizes[part.name]:
                tensor = tensor.flatten()[part.place.offset :][: part.master.numel()].view_as(part.master)
            return tensor.clone()

        return map_tensors(state, shaped)

    def _gather(self, name: str, own: Any) -> Any:
        """Assembles one parameter's unsharded `state_dict` from the shards on all ranks."""
        # A rank may hold no shard of this parameter, so it gets the state's structure from a rank that does.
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
        # Flatten a scalar parameter too, or a resume under ZeRO would mistake its 0-D state for a step count.
        flat = self._flat or (self._traits.elementwise and not tensor.ndim)
        return tensor.detach().view(-1)[place.span] if flat else tensor.detach()

    def _is_unreached(self, place: Place) -> bool:
        return (place.span, None) in self._lags.get(place.tensor, ())

    def _follow_weight(self, part: Part) -> None:
        if part.place.tensor.dtype != part.master.dtype:
            follow_edits(part.master.detach(), self._view(part.place.tensor, part.place))


def _instance(build: Callable[..., Optimizer], parts: list[Part], lr: float) -> tuple[Optimizer, list[Part]]:
    """Builds an optimizer with one group for each set of options. Also returns `parts` in the optimizer's order."""
    by_options: dict[str, list[Part]] = {}
    for part in parts:
        by_options.setdefault(repr(part.options), []).append(part)
    groups = [{"params": [part.master for part in alike], **alike[0].options} for alike in by_options.values()]
    return build(groups, lr=lr), [part for alike in by_options.values() for part in alike]


def _members(state: dict[str, Any]) -> list[list[int]]:
    """Returns the indices of the parameters in each group of a `state_dict`."""
    return [group["params"] for group in state["param_groups"]]


def _split_state(whole: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Splits a `state_dict` into one for each parameter. State that belongs to no parameter is repeated in each."""
    shared = {key: value for key, value in whole["state"].items() if not isinstance(key, int)}
    for group in whole["param_groups"]:
        for number in group["params"]:
            own = {0: whole["state"][number]} if number in whole["state"] else {}
            yield whole | {"state": shared | own, "param_groups": [group | {"params": [0]}]}


def _join_states(states: list[dict[str, Any]], members: list[list[int]]) -> dict[str, Any]:
    """The reverse of `_split_state`. Each group takes its hyperparameters from its first parameter's `state_dict`."""
    own = {number: each["state"][0] for number, each in enumerate(states) if 0 in each["state"]}
    groups = [states[numbers[0]]["param_groups"][0] | {"params": numbers} for numbers in members]
    return states[0] | {"state": states[0]["state"] | own, "param_groups": groups}
