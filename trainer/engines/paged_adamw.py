"""AdamW on exact fp32 master weights, for weights of any dtype, with any fraction of its state in host RAM."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.core.optimizer import MOMENTS, split_into_groups
from trainer.engines import paging

LARGEST_CHUNK = 2**23  # elements in one update; it bounds the staging buffers and the fp32 temporaries
# As in bitsandbytes' AdamW8bit, BLOCK elements share a scale, and a tensor below SMALLEST_8_BIT keeps fp32 moments.
BLOCK, SMALLEST_8_BIT = 256, 4096
Lag = tuple[slice, int | None]  # (a parameter's span, how many updates it has missed, or None if it skips this one)


class Piece(NamedTuple):
    """A span of a flattened parameter that is small enough to update at once."""

    parameter: Tensor
    span: slice
    lag: int = 0  # how many updates this span has missed for lack of a gradient


class Update(NamedTuple):
    """What the kernel needs to update one piece, all on the GPU."""

    piece: Piece
    master: Tensor
    gradient: Tensor
    state: dict[str, Tensor]


def state_dtypes(weight: torch.dtype, moments: torch.dtype = torch.float32) -> dict[str, torch.dtype]:
    """Returns the dtype of each state tensor. A bf16 weight is its master's top 16 bits; "remainder" is the rest."""
    master = {torch.bfloat16: {"remainder": torch.int16}, torch.float16: {"master": torch.float32}}
    return dict.fromkeys(MOMENTS, moments) | master.get(weight, {})


def state_width(weight: torch.dtype, moments: torch.dtype = torch.float32) -> int:
    """Returns the bytes of optimizer state for each element of a weight."""
    return sum(dtype.itemsize for dtype in state_dtypes(weight, moments).values())


def chunk_elements(total: int) -> int:
    return min(LARGEST_CHUNK, max(BLOCK, paging.power_of_two(total // 32)))


class PagedAdamW(torch.optim.Optimizer):
    """Runs torch's fused AdamW kernel (no compiler needed) piece by piece, with the state on the GPU or in host RAM."""

    slots: tuple[str, ...] = MOMENTS  # the state tensors that a checkpoint holds for each parameter
    moments = torch.float32
    follows_edits = True  # copy a task's in-place edits of 16-bit weights to the masters; costs a pass per update

    def __init__(self, groups: Any, lr: float, **options: Any) -> None:
        defaults = {"lr": lr, "lr_scale": 1.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(groups, defaults | options)
        self._pager: paging.Pager | None = None
        self._paged: set[Tensor] = set()
        self._lags: Mapping[Tensor, list[Lag]] = {}
        self._recut = False  # whether the pieces' boundaries may differ from those of the last step

    def allocate(self, parameters: Sequence[Tensor], paged_share: float = 0.0, pin: bool = False) -> None:
        """Allocates the state. This is not in `__init__`, since ZeRO first replaces the parameters with its shards."""
        sizes, device = [_flat(p).numel() for p in parameters], parameters[0].device
        self._chunk = chunk_elements(sum(sizes))
        chosen = compress(parameters, paging.choose_paged(sizes, paged_share))
        paged = [p for p in chosen if self._moments_dtype(p) == self.moments]
        self._paged = set(paged)
        if paged:
            self._pager = paging.Pager(device, self._chunk * max(state_width(p.dtype, self.moments) for p in paged))
        wanted = [(_flat(p).numel(), dtype) for p in paged for dtype in self._dtypes(p).values()]
        on_host = iter(paging.host_zeros(wanted, pin))
        for parameter, size in zip(parameters, sizes, strict=True):
            state = self.state[parameter]
            state["step"] = 0
            for slot, dtype in self._dtypes(parameter).items():
                if parameter in self._paged:
                    state[slot] = next(on_host)
                else:
                    state[slot] = torch.zeros(size, dtype=dtype, device=device)
            if "master" in state:
                self.write(parameter, "weight", parameter)

    def prepare(self, lr: float, updates: int, lags: Mapping[Tensor, list[Lag]]) -> None:
        """Sets up the next `step`: its learning rate, the count of earlier updates, and the spans that missed any."""
        self._recut = self._recut or bool(lags or self._lags)
        self._lags = lags
        for group in self.param_groups:
            group["lr"] = lr * group["lr_scale"]
        for state in filter(None, self.state.values()):
            state["step"] = updates

    @torch.no_grad()
    def step(self, closure: None = None, divisor: float = 1.0) -> None:  # type: ignore[override]
        """Updates the weights. The kernel divides the gradients by `divisor`, to unscale and clip them for free."""
        if self._recut:  # the pager tracks copies by start address, so finish them before the boundaries move
            self.finish_copies()
            self._recut = False
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            for chunk in self._chunks(parameters):
                with self._states_on_gpu(chunk) as states:
                    self._update(group, chunk, states, divisor)
            for parameter in parameters:
                self.state[parameter]["step"] += 1

    def read(self, parameter: Tensor, slot: str) -> Tensor:
        """Returns a moment or the master "weight" in fp32. It may be a view of the optimizer's own memory."""
        self.finish_copies()
        state, weight = self.state[parameter], _flat(parameter)
        if slot == "weight" and weight.itemsize == 2:
            flat = torch.empty(len(weight))  # in host RAM, since the GPU may be full
            for piece in self._pieces(parameter):
                beside = {name: part.cpu() for name, part in self._state(piece).items() if name not in MOMENTS}
                rounded = weight[piece.span].cpu()
                flat[piece.span] = self._master(rounded, beside).masked_fill(rounded.isnan(), math.nan)
        else:
            flat = weight if slot == "weight" else state[slot]
        return (flat.view(parameter.dtype) if parameter.is_complex() else flat).view(parameter.shape)

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        self.finish_copies()
        values = _flat(value.contiguous())
        for piece in self._pieces(parameter):
            span, state = piece.span, self._state(piece)
            if slot == "weight":
                master = values[span].to(parameter.device, torch.float32, copy=True)
                _store_master(master, _flat(parameter)[span], state)
            else:
                state[slot].copy_(values[span])

    def finish_copies(self) -> None:
        if self._pager:
            self._pager.finish()

    def _update(self, group: dict, chunk: list[Piece], states: list[dict[str, Tensor]], divisor: float) -> None:
        weights = [_flat(parameter)[span] for parameter, span, _ in chunk]
        gradients = [_flat(parameter.grad)[span].float() for parameter, span, _ in chunk]
        masters = list(map(self._master, weights, states))
        self._adamw(group, list(map(Update, chunk, masters, gradients, states)), divisor)
        for master, weight, state in zip(masters, weights, states, strict=True):
            _store_master(master, weight, state)

    def _adamw(self, group: dict, updates: list[Update], divisor: float) -> None:
        first = updates[0].master
        counts = [self._earlier_updates(update.piece) for update in updates]
        steps = first.new_full([len(counts)], counts[0])  # a list copied from the host would force a GPU sync
        for index, count in enumerate(counts):
            if count != counts[0]:
                steps[index].fill_(count)
        adamw(
            params=[update.master for update in updates],
            grads=[update.gradient for update in updates],
            exp_avgs=[update.state["exp_avg"] for update in updates],
            exp_avg_sqs=[update.state["exp_avg_sq"] for update in updates],
            max_exp_avg_sqs=[],
            state_steps=list(steps),
            grad_scale=None if divisor == 1 else first.new_full((), divisor),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def _master(self, weight: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Returns the fp32 master of a slice of a weight. A bf16 weight is its high bits, and "remainder" the rest."""
        if "remainder" in state:
            # master = (weight's bits << 16) + remainder. `shift` is an int32 tensor, so that the result has 32 bits.
            shift = torch.full([1], 2**16, dtype=torch.int32, device=weight.device)
            master = torch.addcmul(state["remainder"], weight.view(torch.int16), shift).view(torch.float32)
            # A weight that the task zeroed, plus its old negative remainder, gives the bits of a NaN. Read that as 0.
            return master.nan_to_num_(0.0, math.inf, -math.inf) if self.follows_edits else master
        if "master" in state and self.follows_edits:
            follow_edits(state["master"], weight)
        return state.get("master", weight)

    def _earlier_updates(self, piece: Piece) -> int:
        return self.state[piece.parameter]["step"] - piece.lag

    def _moments_dtype(self, parameter: Tensor) -> torch.dtype:
        return self.moments

    def _dtypes(self, parameter: Tensor) -> dict[str, torch.dtype]:
        return state_dtypes(parameter.dtype, self._moments_dtype(parameter))

    def _chunks(self, parameters: list[Tensor]) -> list[list[Piece]]:
        """Groups pieces into chunks to update at once. Paged and GPU chunks interleave, so compute overlaps copies."""
        placed = []  # pairs of a chunk's relative position (0 to 1) among the paged or the GPU chunks, and the chunk
        for paged in (True, False):
            pieces = [piece for p in parameters if (p in self._paged) == paged for piece in self._due_pieces(p)]
            runs = split_into_groups([paging.aligned(span.stop - span.start) for _, span, _ in pieces], self._chunk)
            rest = iter(pieces)
            placed += [(number / len(runs), list(islice(rest, len(run)))) for number, run in enumerate(runs)]
        return [chunk for _, chunk in sorted(placed, key=lambda pair: pair[0])]

    def _due_pieces(self, parameter: Tensor) -> list[Piece]:
        """Returns the parameter's pieces to update, leaving out the spans that skip this update."""
        pieces, done = [], 0
        for span, lag in sorted(self._lags.get(parameter, ()), key=lambda each: (each[0].start, each[0].stop)):
            pieces += self._pieces(parameter, done, span.start)
            if lag is not None:
                pieces += self._pieces(parameter, span.start, span.stop, lag)
            done = span.stop
        return pieces + self._pieces(parameter, done)

    def _pieces(self, parameter: Tensor, start: int = 0, stop: int | None = None, lag: int = 0) -> list[Piece]:
        stop = _flat(parameter).numel() if stop is None else stop
        return [Piece(parameter, slice(at, min(at + self._chunk, stop)), lag) for at in range(start, stop, self._chunk)]

    def _state(self, piece: Piece) -> dict[str, Tensor]:
        parameter, span, _ = piece
        return {slot: self.state[parameter][slot][span] for slot in self._dtypes(parameter)}

    @contextmanager
    def _states_on_gpu(self, chunk: list[Piece]) -> Iterator[list[dict[str, Tensor]]]:
        states = list(map(self._state, chunk))
        if self._pager and chunk[0].parameter in self._paged:
            with self._pager.staged([tensor for state in states for tensor in state.values()]) as copies:
                rest = iter(copies)
                yield [{slot: next(rest) for slot in state} for state in states]
        else:
            yield states


class PagedAdamW8bit(PagedAdamW):
    """PagedAdamW with bitsandbytes' 8-bit kernel. Each moment takes one byte per element, plus a scale per block."""

    slots = ()  # checkpoints get the 8-bit state from `saved_state` instead
    moments = torch.uint8

    def __init__(self, groups: Any, names: Mapping[str, Tensor], lr: float, **options: Any) -> None:
        super().__init__(groups, lr, **options)
        self._named = names

    def allocate(self, parameters: Sequence[Tensor], paged_share: float = 0.0, pin: bool = False) -> None:
        from bitsandbytes.functional import create_dynamic_map

        super().allocate(parameters, paged_share, pin)
        device = parameters[0].device
        self._codes = [create_dynamic_map(signed=signed).to(device) for signed in (True, False)]
        for parameter in parameters:  # the quantization scales are small, so they always stay on the GPU
            blocks = math.ceil(_flat(parameter).numel() / BLOCK)
            self.state[parameter]["scales"] = torch.zeros(2, blocks, device=device)

    def saved_state(self) -> Iterator[tuple[str, Any]]:
        """Yields each parameter's name and its state, in the format of a bitsandbytes `state_dict`."""
        self.finish_copies()
        for name, parameter in self._named.items():
            yield name, {"state": {0: self._by_stored_name(parameter)}}

    def load_state(self, name: str, state: Any) -> None:
        stored = state["state"].get(0, {})  # empty for a parameter that was never updated
        stored = stored.get("__bnb_optimizer_quant_state__", stored)
        self.finish_copies()
        for key, tensor in self._by_stored_name(self._named[name]).items():
            if key in stored:
                tensor.copy_(stored[key].flatten())
            else:
                tensor.zero_()

    def _by_stored_name(self, parameter: Tensor) -> dict[str, Tensor]:
        if not (state := self.state[parameter]):  # an empty parameter has no state
            return {}
        first, second = state["scales"]
        return {"state1": state["exp_avg"], "state2": state["exp_avg_sq"], "absmax1": first, "absmax2": second}

    def _moments_dtype(self, parameter: Tensor) -> torch.dtype:
        return self.moments if parameter.numel() >= SMALLEST_8_BIT else torch.float32

    def _adamw(self, group: dict, updates: list[Update], divisor: float) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        in_fp32 = []
        for update in updates:
            piece, master, gradient, state = update
            if state["exp_avg"].dtype == torch.float32:
                in_fp32.append(update)
                continue
            blocks = slice(piece.span.start // BLOCK, math.ceil(piece.span.stop / BLOCK))
            scales = self.state[piece.parameter]["scales"][:, blocks]
            optimizer_update_8bit_blockwise(
                "adam",
                gradient,
                master,
                state["exp_avg"],
                state["exp_avg_sq"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                beta3=0.0,
                alpha=0.0,
                eps=group["eps"],
                step=self._earlier_updates(piece) + 1,
                lr=group["lr"],
                qmap1=self._codes[0],
                qmap2=self._codes[1],
                absmax1=scales[0],
                absmax2=scales[1],
                weight_decay=group["weight_decay"],
                gnorm_scale=1 / divisor,
            )
        if in_fp32:
            super()._adamw(group, in_fp32, divisor)


def follow_edits(master: Tensor, weight: Tensor) -> None:
    """Copies `weight` into `master` wherever the task has edited the weight in place, as pruning does."""
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _flat(tensor: Any) -> Tensor:
    """Returns a flat view. A complex number counts as two real ones, as in torch's AdamW."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().view(-1)


def _store_master(master: Tensor, weight: Tensor, state: dict[str, Tensor]) -> None:
    """Stores the updated fp32 `master` in the weight and its state. For a bf16 weight, it overwrites `master`."""
    if "remainder" in state:
        # Round to bf16 by adding 0x8000. A cast could round a tie down, leaving a remainder too large for int16.
        halves = master.view(torch.int16)
        state["remainder"].copy_(halves[0::2])
        master.view(torch.int32).add_(0x8000)
        weight.view(torch.int16).copy_(halves[1::2])
    else:
        state.get("master", master).copy_(master)  # with no separate master this copies onto itself, which is free
        weight.copy_(master)
