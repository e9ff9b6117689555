"""What this process has asked of its GPU."""

from collections import Counter
from typing import NamedTuple


class Launch(NamedTuple):
    name: str
    bytes: int  # read and written
    flops: int  # of a matrix product, and only when the GPU has shapes only


launches: list[Launch] = []
copied_bytes = Counter()  # over PCIe: "to device" and "from device"
attention = Counter()  # calls, by kernel: "flash", "varlen flash", "efficient" or "math"
waits = Counter()  # of the host for the GPU, by cause and place
waits_in_passes = Counter()  # those of them that were inside a forward or backward pass
races = Counter()  # by the two operations and the place


def clear():
    for count in (launches, copied_bytes, attention, waits, waits_in_passes, races):
        count.clear()
