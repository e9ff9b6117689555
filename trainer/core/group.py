"""Communication between the ranks of a run, and helpers that raise one rank's error on all of them."""

import atexit
import copy
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.core.errors import TrainerError

T = TypeVar("T")


class Watchdog:
    """Receives this rank's progress reports. This base class ignores them; the one in `fit` ends a run that hangs."""

    training = False  # set once training starts; before that, a long pause on all ranks may just be loading

    def heartbeat(self) -> None:
        """Reports that this rank has made progress."""

    def long_task(self) -> AbstractContextManager[None]:
        """Marks a block that may rightly take longer than the timeout, such as writing a checkpoint."""
        return nullcontext()

    def stop(self) -> None:
        """Stops watching, at the end of the run."""


class Group:
    """This process's rank and device among those that torchrun started, if any. `device_type` is cuda or cpu."""

    def __init__(self, device_type: str, timeout_s: float = 600) -> None:
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.device = torch.device("cpu")
        if device_type == "cuda":
            # Slurm may show each rank only its own GPU, as number 0.
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.timeout_s = timeout_s
        self.collective_timeout = timedelta(seconds=timeout_s + 60)  # so that the watchdog's clearer error comes first
        self.watchdog = Watchdog()
        self._connect()
        self.hosts = self.gather(socket.gethostname())
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.is_local_main = self.hosts.index(self.hosts[self.rank]) == self.rank

    def gather(self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order. It also acts as a barrier."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def agree(self, number: int) -> bool:
        """Whether every rank has this same `number`. It takes one collective, where `gather` takes two."""
        numbers = [torch.tensor([number]) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(numbers, torch.tensor([number]), group=self._cpu_group)
        return all(other.item() == number for other in numbers)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns rank 0's `tensor` on every rank."""
        if self.size > 1:
            tensor = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(tensor, src=0)
        return tensor

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. All ranks must call it, and each gets the result (by pickle) or the error."""
        result: Any = None
        with failing_together(self), self.watchdog.long_task():
            if self.rank == 0:
                result = work()
        return self.gather(result)[0]

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Runs the block first on one rank of each machine, which fills the caches, and then on the other ranks."""
        for is_my_turn in (self.is_local_main, not self.is_local_main):
            with failing_together(self), self.watchdog.long_task():
                if is_my_turn:
                    yield

    def _connect(self) -> None:
        """Joins the process group, creating it if needed. It stays open until exit, so a later run can reuse it."""
        if self.size == 1:
            return
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(self.device), timeout=self.collective_timeout)
            atexit.register(disconnect)
        # Small messages go by gloo, so that they take no GPU memory.
        self._cpu_group: Any = dist.new_group(backend="gloo", timeout=self.collective_timeout)


def disconnect() -> None:
    """Destroys the process group at exit, since its threads would abort the process if they outlived Python."""
    if dist.is_initialized():
        dist.destroy_process_group()
    time.sleep(0.1)  # DDP and DeepSpeed keep their groups alive, so give those threads time to finish


class HeldError:
    """Holds this rank's first error until all ranks can raise it, so that none is left waiting in a collective.

    With only one rank, the error is raised at once.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.error: Exception | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.group.size == 1:
                raise
            self.error = self.error or error

    def raise_on_all_ranks(self) -> None:
        """Raises on every rank if any rank holds an error. All ranks must call it together."""
        relayed = [error for error in self.group.gather(self._copy_for_others()) if error]
        if relayed:
            error = self.error or relayed[0]
            vars(error)["on_all_ranks"] = True
            raise error

    def _copy_for_others(self) -> TrainerError | None:
        """Returns the held error in a form to send. A user's exception may not pickle, so it is sent as text."""
        if self.error is None:
            return None
        if isinstance(self.error, TrainerError):
            error = copy.copy(self.error)
        else:
            error = TrainerError(f"rank {self.group.rank} failed:\n{''.join(traceback.format_exception(self.error))}")
        error.relayed = True
        return error


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block fails on any rank, it fails on all."""
    held = HeldError(group)
    with held.holding():
        yield
    held.raise_on_all_ranks()


def is_on_all_ranks(error: object, group: Group) -> bool:
    """Whether every rank has raised this error. If not, the others may be waiting in a collective."""
    return group.size == 1 or "on_all_ranks" in vars(error)
