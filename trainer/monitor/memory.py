"""Measures the peak memory of each phase of a step, and explains an out-of-memory failure."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from trainer.core.batching import BatchLoader
from trainer.core.config import GIB
from trainer.core.errors import DoesNotFit, GpuOutOfMemory
from trainer.core.group import Group
from trainer.planner.plan import Plan
from trainer.runtime import limits, reports

SAMPLE_SECONDS = 0.02  # on a busy CPU, each sample delays one of the training threads by about 0.2 ms
# Counting other processes' memory is slow, so do it at most once a second, and for at most 2% of the time.
SLOW_SAMPLE_SECONDS, SLOW_SAMPLE_TIME_FRACTION = 1.0, 0.02
CUDA_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class MemoryMonitor:
    """Tracks peak memory by phase. GPU peaks come from torch's allocator, and a thread samples host RAM."""

    def __init__(self, plan: Plan, group: Group) -> None:
        self.plan, self.group = plan, group
        self._on_gpu = group.device.type == "cuda"
        self._phase = "loading"
        self.reset_peaks()
        self._other_processes = 0  # host bytes of the launcher, the data workers and wandb's service
        self._highest = 0  # this rank's host bytes, at their peak over the whole run
        self._cures: list[str] = []  # overrides to suggest after an OOM in a forward or backward pass
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample_often, daemon=True)
        self._thread.start()

    def prepare_advice(self, loader: BatchLoader, model: nn.Module) -> None:
        """Picks the overrides to suggest after an OOM: a smaller micro-batch, and activation checkpointing."""
        largest_row = int(loader.sizes.max())
        used = min(self.plan.micro_batch, largest_row * math.ceil(loader.train_config.batch_size / self.group.size))
        if used > largest_row and not loader.task.rows_interact:
            self._cures.append(f"plan.micro_batch={max(used // 2, largest_row)}")
        if not self.plan.checkpointing and loader.task.checkpoint_blocks(model):
            self._cures.append("plan.checkpointing=true")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.group.watchdog.heartbeat()
        self._phase = name
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if _is_out_of_gpu_memory(error):
                raise GpuOutOfMemory(self._explain("ran out (OOM)", self._on_gpu), self.plan.settings()) from None
            # torch's CPU allocator raises a plain RuntimeError, so only the message shows that memory ran out.
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise DoesNotFit(self._explain("ran out")) from None
            raise
        self._sample()
        if self._on_gpu:
            self._allocated[name] = max(self._allocated[name], torch.cuda.max_memory_allocated())

    def reset_peaks(self) -> None:
        self._allocated: Counter[str] = Counter()  # peak GPU bytes in tensors by phase, without cached free blocks
        self._host: Counter[str] = Counter()  # this process's peak resident bytes, by phase

    def metrics(self) -> dict[str, float]:
        """Returns the peaks since the last call: of the fullest GPU, and of the fullest machine's host RAM."""
        outside = _outside_allocator(self.plan) if self._on_gpu else 0
        ranks = self.group.gather((self._allocated, outside, dict(self._host), self._other_processes))
        self.reset_peaks()
        gpu: Counter[str] = Counter()
        machines: dict[str, Counter[str]] = defaultdict(Counter)  # by phase, the sum over each machine's ranks
        for machine, (allocated, outside, resident, others) in zip(self.group.hosts, ranks, strict=True):
            for phase in resident:
                gpu[phase] = max(gpu[phase], allocated[phase] + outside)
                machines[machine][phase] += resident[phase] + others
        host = {phase: max(sums[phase] for sums in machines.values()) for phase in gpu}

        peaks = {"device": max(gpu.values()), "host": max(host.values())}
        peaks |= {phase: (gpu if self._on_gpu else host)[phase] for phase in ("forward", "backward", "optimizer")}
        if self._on_gpu:
            peaks["allocated"] = max(max(allocated.values()) for allocated, *_ in ranks)
        gib = {name: peak / GIB for name, peak in peaks.items()}
        gib |= {"predicted_device": self.plan.device.peak_gib, "predicted_host": self.plan.host.peak_gib}
        return {f"memory/{name}_gib": value for name, value in gib.items()}

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _sample(self) -> None:
        now = limits.resident()
        self._host[self._phase] = max(self._host[self._phase], now)
        self._highest = max(self._highest, now)

    def _sample_often(self) -> None:
        """Samples host RAM, and keeps an OOM message ready for the launcher, as Linux's OOM killer gives no warning."""
        due, explained = 0.0, 0
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample()
            is_due = time.monotonic() > due
            if is_due:
                started = time.thread_time()
                self._other_processes = limits.held_by_helpers(with_launcher=self.group.is_local_main)
                took = time.thread_time() - started
                due = time.monotonic() + max(SLOW_SAMPLE_SECONDS, took / SLOW_SAMPLE_TIME_FRACTION)
            if is_due or self._highest > explained:
                explained = self._highest
                reports.post_kill_message(self._explain("probably ran out"))

    def _explain(self, fate: str, on_gpu: bool = False) -> str:
        memory = self.plan.device if on_gpu else self.plan.host
        in_host = self._highest * self.group.local_size + self._other_processes
        measured = (torch.cuda.max_memory_allocated() if on_gpu else in_host) / GIB
        lower_limit = 0.85 * min(memory.limit_gib or memory.peak_gib, max(memory.peak_gib, measured))
        cures = [f"hardware.{'device' if on_gpu else 'host'}_gib={lower_limit:.1f}"]
        if self._phase in ("forward", "backward", "evaluation"):
            cures = self._cures + cures
        return (
            f"The {memory.name} {fate} in the {self._phase} phase: {measured:.2f} GiB measured so far, "
            f"{memory.peak_gib:.2f} predicted, {memory.limit_gib:.2f} allowed.\nAnother program may have taken "
            f"some. Run again with {' or '.join(cures)}; the run resumes from its last checkpoint."
        )


def _is_out_of_gpu_memory(error: Exception) -> bool:
    if isinstance(error, torch.AcceleratorError):  # from CUDA itself, as when it pins memory or loads a kernel
        return getattr(error, "error_code", None) == CUDA_OUT_OF_MEMORY
    # cuBLAS and cuDNN allocate outside torch's allocator, and torch reports their failures only in the message.
    return isinstance(error, torch.OutOfMemoryError) or "_ALLOC_FAILED" in str(error)


def _outside_allocator(plan: Plan) -> int:
    """Returns the GPU bytes of the CUDA context and NCCL, capped since the driver's figure includes other programs."""
    free, total = torch.cuda.mem_get_info()
    return int(min(total - free - torch.cuda.memory_reserved(), 2 * plan.device.parts.get("runtime", 0) * GIB))
