"""Streams and events as vector clocks.

Every operation runs at once, in the order of the calls. A clock says, for each stream, how many of its operations are
certain to have finished on a real GPU. Two accesses to one address race if one writes and the later's clock does not
cover the earlier.
"""

import math
import traceback
from collections import Counter
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tests.simulated_gpu import counts, device

FOLDER = str(Path(__file__).parent)
PACKAGE = str(Path(__file__).parents[2] / "trainer")


class Download(NamedTuple):
    """A copy to pinned memory that the host has not waited for."""

    stream_id: int
    time: int
    target: Tensor
    values: Tensor


host_clock = Counter()  # what the host has waited for
downloads: list[Download] = []
waits_raise = False  # after torch.cuda.set_sync_debug_mode("error")


class Stream:
    all: ClassVar[list["Stream"]] = []

    def __init__(self, *_, **__):
        self.cuda_stream = self.stream_id = len(self.all)
        self.device = torch.device("cuda", device.index.value)
        self.clock = Counter()
        self.all.append(self)

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock

    def record_event(self, event=None):
        return (event or Event()).record(self)

    def synchronize(self):
        wait(self.clock, "stream.synchronize")

    def query(self):
        return not self.clock - host_clock

    def enqueue(self, name, reads, writes):
        self.clock[self.stream_id] += 1
        if len(self.all) > 1:
            self.clock |= host_clock
            for tensor in reads:
                self._access(name, tensor, writes=False)
            for tensor in writes:
                self._access(name, tensor, writes=True)

    def _access(self, name, tensor, writes):
        if not tensor.numel():
            return
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        stop = start + (last + 1) * tensor.itemsize
        accesses = vars(tensor.untyped_storage()).setdefault("accesses", {})  # they end with the storage
        for (other, other_start, other_stop, wrote), (time, other_name) in accesses.items():
            overlaps = other_start < stop and start < other_stop
            if overlaps and (wrote or writes) and time > self.clock[other]:
                race = f"{name} on stream {self.stream_id} after {other_name} on stream {other}"
                counts.races[f"{race}, at {_place(_callers())}"] += 1
        accesses[self.stream_id, start, stop, writes] = self.clock[self.stream_id], name


class Event:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def record(self, stream=None):
        self.clock = (stream or current()).clock.copy()
        return self

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        wait(self.clock, "event.synchronize")

    def query(self):
        _catch_up(self.clock)
        return True

    def elapsed_time(self, other):
        return 1.0


class StreamContext:
    """A class, since DeepSpeed enters one of these many times."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before = current()
        device.native.set_stream((self.stream or self.before).stream_id)

    def __exit__(self, *_):
        device.native.set_stream(self.before.stream_id)


def current(*_, **__):
    return Stream.all[device.native.get_stream()]


def synchronize(*_, **__):
    everything = Counter()
    for stream in Stream.all:
        everything |= stream.clock
    wait(everything, "cuda.synchronize")


def launch(name, reads, writes, flops=0):
    """Counts one kernel, and puts it on the current stream."""
    counts.launches.append(counts.Launch(name, sum(map(_distinct_bytes, reads + writes)), flops))
    current().enqueue(name, reads, writes)


def wait(clock, cause):
    """The host blocks until the GPU has reached `clock`."""
    callers = _callers()
    where = f"{cause} at {_place(callers)}"
    counts.waits[where] += 1
    in_autograd = torch._C._current_graph_task_id() != -1
    if in_autograd or any(frame.name in ("forward", "backward") for frame in callers):
        counts.waits_in_passes[where] += 1
    device.require(not waits_raise, f"called a synchronizing CUDA operation ({cause})")
    _catch_up(clock)


def start_download(target, source):
    """The values arrive only once something has waited for them, so that a read which comes too early is wrong."""
    stream = current()
    values = device.on_host(source).clone()
    downloads.append(Download(stream.stream_id, stream.clock[stream.stream_id], target.data, values))


def finish_downloads(clock):
    due = [each for each in downloads if each.time <= clock[each.stream_id]]
    downloads[:] = [each for each in downloads if each.time > clock[each.stream_id]]
    for download in due:
        download.target.copy_(download.values)


def _catch_up(clock):
    host_clock.update(clock - host_clock)
    finish_downloads(host_clock)


def _distinct_bytes(tensor):
    """An expanded dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _callers():
    """The stack, innermost first, without torch's frames, the simulator's, and modes that only pass a call on."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    outside = (frame for frame in frames if not frame.filename.startswith(FOLDER) and "/torch/" not in frame.filename)
    return [frame for frame in outside if frame.name != "__torch_function__"]


def _place(callers):
    """The last line of the package, and then the last line of all."""
    ours = [frame for frame in callers if frame.filename.startswith(PACKAGE)]
    lines = (f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in ours[:1] + callers[:1])
    return " > ".join(dict.fromkeys(lines))
