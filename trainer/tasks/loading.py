"""Builds the Task that a recipe names, and opens its train and eval splits."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from trainer.config import Config
from trainer.core.content import digest, is_in_memory
from trainer.core.data import SAMPLER_BLOCK, Split, Stream, default_workers, read_row
from trainer.core.errors import BadInput, nearest
from trainer.core.task import Rows, Task
from trainer.core.torch_utils import seed_everything
from trainer.core.utils import import_place
from trainer.tasks.built_in import BUILT_IN, require_task


def load_task(config: Config) -> Task:
    found = find_task(config)
    return found(**_arguments(found, config))


def find_task(config: Config) -> type[Task]:
    task = require_task(config)
    place, _, name = (BUILT_IN[task].place if task in BUILT_IN else task).rpartition(":")
    members = vars(import_place(place, "task"))
    found = members.get(name)
    if not (inspect.isclass(found) and issubclass(found, Task)):
        hint = nearest(name, members) if found is None else ""
        raise BadInput(f"task: {place} has no subclass of trainer.Task named {name}.{hint}")
    if inspect.isabstract(found):
        raise BadInput(f"task: {name} does not define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _arguments(task: type[Task], config: Config) -> dict[str, Any]:
    """Returns the constructor's `model=` and `data=`. If it lacks one, that section's keys are passed as keywords."""
    signature = inspect.signature(task)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    arguments: dict[str, Any] = {}
    for name, section in (("model", config.model), ("data", config.data)):
        parameter = signature.parameters.get(name)
        if parameter is None and not takes_any:
            arguments |= section
        elif section or (parameter and parameter.default is parameter.empty):
            arguments[name] = section
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BadInput(f"The recipe's model and data do not suit {task.__name__}{signature}: {error}.") from None
    return arguments


class _Numbered:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return read_row(self.rows, index)


class Splits:
    """A task's train and eval splits, opened lazily. `on_open(split)` is called before any of its rows is read."""

    def __init__(
        self, task: Task, seed: int, workers: int | None = None, on_open: Callable[[Split], Any] | None = None
    ) -> None:
        self.task, self.seed, self._workers, self._on_open = task, seed, workers, on_open

    @cached_property
    def training(self) -> Split:
        split = self._open("train")
        if split is None:
            raise BadInput('data.train: the task\'s dataset("train") has no rows.')
        return split

    @cached_property
    def evaluation(self) -> Split | None:
        return self._open("eval")

    @property
    def train(self) -> Rows | Stream:
        return self.training.rows

    @property
    def eval(self) -> Rows | Stream | None:
        return self.evaluation.rows if self.evaluation else None

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        """Returns the collate function to plan with. If the task has a `largest_row`, no dataset is opened."""
        return self.task.collate if self.task.largest_row() else self.training.collate

    @property
    def workers(self) -> int:
        """Returns the number of data workers per rank, over both splits, for the planner."""
        if self.task.largest_row():
            return 2 * (default_workers(self.task) if self._workers is None else self._workers)
        return sum(split.workers for split in (self.training, self.evaluation) if split)

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        return self.read_fingerprints()

    def reopen(self) -> None:
        """Forgets both splits, so that `Task.dataset` is called again when they are next needed."""
        for name in ("training", "evaluation"):
            vars(self).pop(name, None)

    def read_fingerprints(self) -> dict[str, str | None]:
        seed_everything(self.seed)  # reading a row may use random numbers, as augmentation does
        splits = {"data.train": self.training, "data.eval": self.evaluation}
        return {key: None if split is None else self._fingerprint(split) for key, split in splits.items()}

    def _fingerprint(self, split: Split) -> str:
        # An overridden data_fingerprint may read the dataset's attributes, so `_Numbered` must not hide them.
        rows = split.known_rows
        is_default = getattr(self.task.data_fingerprint, "__func__", None) is Task.data_fingerprint
        fingerprint = self.task.data_fingerprint(_Numbered(rows) if is_default and not is_in_memory(rows) else rows)
        if split.sampler is None:
            return fingerprint
        first = next(split.draws(0, SAMPLER_BLOCK, shuffle=False))
        return digest([fingerprint, split.epoch_rows, first.indices])

    def _open(self, name: str) -> Split | None:
        split = Split(self.task, name, self.seed, self._workers)
        if split.is_empty:
            return None
        if self._on_open:
            self._on_open(split)
        return split
