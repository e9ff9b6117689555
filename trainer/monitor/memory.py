"""Measures the peak memory of each phase of a step, and explains an out-of-memory failure."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from trainer.core.config import GIB
from trainer.core.errors import DoesNotFit, GpuOutOfMemory
from trainer.core.group import Group
from trainer.planner.plan import Memory, Plan
from trainer.runtime import limits, reports

SAMPLE_SECONDS = 0.02  # on a busy CPU, each sample holds up a thread of the step for about 0.2 ms
SLOW_SAMPLE_SECONDS = 1.0
STEP_PHASES = ("forward", "backward", "optimizer")


class Peak(NamedTuple):
    """One rank's bytes in one phase."""

    allocated: int = 0  # GPU memory in tensors; torch's cache of free blocks does not count
    outside: int = 0  # GPU memory outside torch's allocator, such as the CUDA context
    host: int = 0


class MemoryMonitor:
    """The GPU's peaks come from torch's allocator. The host's are sampled, since nothing records them."""

    def __init__(self, plan: Plan, group: Group) -> None:
        self.plan, self.group = plan, group
        self._on_gpu = group.device.type == "cuda"
        self._phase = "loading"
        self._host: dict[str, int] = {}
        self._device: dict[str, int] = {}
        self._helpers = 0  # host bytes of the launcher, the data workers and wandb's service
        self._highest = 0  # this rank's host bytes, at their peak over the whole run
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample_often, daemon=True)
        self._thread.start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.group.watchdog.heartbeat()
        self._phase = name
        self._leave_kill_message()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            # CUDA's own libraries allocate outside torch, and raise their own error messages.
            if isinstance(error, torch.OutOfMemoryError) or re.search("error: out of memory|_ALLOC_FAILED", str(error)):
                memory = self.plan.device if self._on_gpu else self.plan.host
                measured = torch.cuda.max_memory_allocated() if self._on_gpu else self._machine_peak()
                raise GpuOutOfMemory(self._explain(memory, measured, "ran out (OOM)"), self.plan.settings()) from None
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise DoesNotFit(self._explain(self.plan.host, self._machine_peak(), "ran out")) from None
            raise
        self._sample()
        if self._on_gpu:
            self._device[name] = max(self._device.get(name, 0), torch.cuda.max_memory_allocated())

    def take_peaks(self) -> dict[str, Peak]:
        """This rank's peak in each phase since the last call."""
        allocated, own, self._device, self._host = self._device, self._host.copy(), {}, {}
        outside = _outside_allocator(self.plan) if self._on_gpu else 0
        return {name: Peak(allocated.get(name, 0), outside, peak + self._helpers) for name, peak in own.items()}

    def metrics(self) -> dict[str, float]:
        """The peaks since the last call, over all ranks: the fullest GPU, and the fullest machine's sum."""
        return self.summarise(self.group.gather(self.take_peaks()))

    def summarise(self, ranks: list[dict[str, Peak]]) -> dict[str, float]:
        device, machine = {}, {}
        for name in set().union(*ranks):
            peaks = [rank.get(name, Peak()) for rank in ranks]
            by_machine: Counter[str] = Counter()
            for peak, hostname in zip(peaks, self.group.hosts, strict=True):
                by_machine[hostname] += peak.host
            device[name] = max(peak.allocated + peak.outside for peak in peaks) / GIB
            machine[name] = max(by_machine.values()) / GIB
        metrics = {
            "memory/device_gib": max(device.values()),
            "memory/host_gib": max(machine.values()),
            "memory/predicted_device_gib": self.plan.device.peak_gib,
            "memory/predicted_host_gib": self.plan.host.peak_gib,
            **{f"memory/{name}_gib": (device if self._on_gpu else machine)[name] for name in STEP_PHASES},
        }
        if self._on_gpu:
            metrics["memory/allocated_gib"] = max(peak.allocated for rank in ranks for peak in rank.values()) / GIB
        return metrics

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _sample(self) -> None:
        now = limits.resident()
        self._host[self._phase] = max(self._host.get(self._phase, 0), now)
        self._highest = max(self._highest, now)

    def _sample_often(self) -> None:
        due = 0.0
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample()
            if time.monotonic() > due:
                self._helpers = limits.held_by_helpers(with_launcher=self.group.is_local_main)
                self._leave_kill_message()
                due = time.monotonic() + SLOW_SAMPLE_SECONDS

    def _machine_peak(self) -> int:
        return self._highest * self.group.local_size + self._helpers

    def _leave_kill_message(self) -> None:
        """Linux kills a process that runs out of RAM with no warning, so the explanation is written in advance."""
        fate = "ran out, if it was the kernel that killed it,"
        reports.post_kill_message(self._explain(self.plan.host, self._machine_peak(), fate))

    def _explain(self, memory: Memory, measured: int, fate: str) -> str:
        plan, cures = self.plan, []
        if self._phase in ("forward", "backward", "evaluation"):
            if plan.micro_batch > 1:
                cures.append(f"plan.micro_batch={plan.micro_batch // 2}")
            if not plan.checkpointing:
                cures.append("plan.checkpointing=true")
        lower = 0.85 * min(memory.limit_gib or memory.peak_gib, max(memory.peak_gib, measured / GIB))
        cures.append(f"hardware.{'host' if memory is plan.host else 'device'}_gib={lower:.1f}")
        return (
            f"The {memory.name} {fate} in the {self._phase} phase: {measured / GIB:.2f} GiB measured so far, "
            f"{memory.peak_gib:.2f} predicted, {memory.limit_gib:.2f} allowed.\nAnother program may have taken "
            f"some. Run again with {' or '.join(cures)}; the run resumes from its last checkpoint."
        )


def _outside_allocator(plan: Plan) -> int:
    """The CUDA context and NCCL's buffers. It is capped, since the driver also counts other programs' memory."""
    free, total = torch.cuda.mem_get_info()
    return int(min(total - free - torch.cuda.memory_reserved(), 2 * plan.device.parts.get("runtime", 0) * GIB))
