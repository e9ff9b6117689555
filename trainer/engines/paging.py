"""Pages optimizer state: chooses the tensors to keep in host RAM, allocates them, and copies them through the GPU."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.core.torch_utils import pinned

ALIGNMENT = 64  # elements; kernels are vectorized only for tensors that start at such a multiple
BLOCK_BYTES = 2**30  # a power of two, since torch rounds each pinned allocation up to a power of two
STAGING_BUFFERS = 3  # so that copying in, updating and copying out can all overlap


def aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT) * ALIGNMENT


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def choose_paged(sizes: Sequence[int], fraction: float) -> list[bool]:
    """Chooses the tensors to keep in host RAM: at least `fraction` of the total size. The largest stay on the GPU."""
    room = (1 - fraction) * sum(sizes)
    paged = [True] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index] <= room:
            room -= sizes[index]
            paged[index] = False
    return paged


def pack_blocks(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Packs `sizes`, in bytes, into power-of-two blocks. Returns the blocks' sizes, and each item's (block, offset)."""
    capacities: list[int] = []
    used: list[int] = []
    places = [(0, 0)] * len(sizes)
    left = sum(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        block = next((block for block, taken in enumerate(used) if taken + size <= capacities[block]), len(used))
        if block == len(used):  # open a new block, sized by the bytes left to place so that little is wasted
            capacities.append(max(power_of_two(size), min(BLOCK_BYTES, power_of_two(left + 1) // 2)))
            used.append(0)
        places[index] = block, used[block]
        used[block] += size
        left -= size
    return capacities, places


def host_zeros(wanted: Sequence[tuple[int, torch.dtype]], pin: bool) -> list[Tensor]:
    """Allocates a flat zero tensor in host RAM for each (elements, dtype). If pinning fails, it stays pageable."""
    capacities, places = pack_blocks([aligned(elements) * dtype.itemsize for elements, dtype in wanted])
    blocks = [torch.empty(capacity, dtype=torch.uint8) for capacity in capacities]  # no RAM is used until written
    if pin:
        blocks = [pinned(block, lambda block: torch.empty_like(block, pin_memory=True)) for block in blocks]
    return [
        _view(blocks[block], offset, elements, dtype).zero_()
        for (elements, dtype), (block, offset) in zip(wanted, places, strict=True)
    ]


class Pager:
    """Copies state to the GPU on one stream and back on another, while the current stream updates it.

    The host never waits for a copy. On a CPU, torch's streams and events do nothing, so the same calls run in order.
    """

    def __init__(self, device: torch.device, staging_bytes: int) -> None:
        self._api: Any = torch.get_device_module(device)
        self._inbound, self._outbound = self._api.Stream(), self._api.Stream()
        buffers = [torch.empty(staging_bytes, dtype=torch.uint8, device=device) for _ in range(STAGING_BUFFERS)]
        # Pairs each buffer with the event that frees it. Even a new buffer's memory may be in use by a queued kernel.
        self._staging = deque((buffer, self._event(self._api.current_stream())) for buffer in buffers)
        self._written: dict[int, Any] = {}  # for each host address, the event that ends the last copy to it

    @contextmanager
    def staged(self, homes: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yields GPU copies of the flat host tensors `homes`, and copies them back when the `with` block ends."""
        main = self._api.current_stream()
        buffer, free = self._staging.popleft()
        copies, offset = [], 0
        for home in homes:
            copies.append(_view(buffer, offset, len(home), home.dtype))
            offset += aligned(len(home)) * home.itemsize

        for event in {free, *(self._written.get(home.data_ptr(), free) for home in homes)}:
            event.wait(self._inbound)
        arrived = self._copy(homes, copies, self._inbound)
        arrived.wait(main)
        yield copies
        self._event(main).wait(self._outbound)
        written = self._copy(copies, homes, self._outbound)

        self._staging.append((buffer, written))
        self._written.update((home.data_ptr(), written) for home in homes)

    def finish(self) -> None:
        """Waits for the copies, after which the host may read or write the state."""
        self._event(self._outbound).synchronize()

    def _copy(self, sources: list[Tensor], targets: list[Tensor], stream: Any) -> Any:
        with self._api.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        return self._event(stream)

    def _event(self, stream: Any) -> Any:
        event = self._api.Event()
        event.record(stream)
        return event


def _view(block: Tensor, offset: int, elements: int, dtype: torch.dtype) -> Tensor:
    return block[offset : offset + elements * dtype.itemsize].view(dtype)
