"""The Task: three methods to write, and optional ones with defaults that suit most models."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import default_collate

from trainer.core import content
from trainer.core.activations import find_blocks
from trainer.core.utils import leaves


class Rows(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Task(ABC):
    """What to train. A task knows nothing of engines, GPUs or precision."""

    size_unit = "rows"  # what `row_sizes` and `plan.micro_batch` count
    pads_rows = True  # `collate` pads, so every row of a micro-batch costs as much as its longest
    rows_interact = False  # a row's loss depends on the others in its batch, as a contrastive or batch Dice loss does
    loader_workers = 0  # processes that fetch, augment and collate rows ahead of the step; 0 uses the main process
    saves_frozen = True  # checkpoints and the export hold the frozen weights too
    maps_weights = False  # build_model maps its weights from files, at no cost in host RAM
    skeleton_bound: str | None = None  # if `build_skeleton` can only guess a size, the recipe key that sets it

    # True promises that every batch runs the same modules in one order, and that the model and `loss` edit no weight,
    # hook no gradient and do not call autograd. The engines then skip some slow checks.
    static_graph = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.static_graph = vars(cls).get("static_graph", False)  # not inherited: a subclass may change the loss

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model, on the CPU. Every rank calls it, with the same seed."""

    @abstractmethod
    def dataset(self, split: str) -> Rows | Iterable[Any] | None:
        """The rows of "train" or "eval": anything with len and [], an iterable to stream, or a DataLoader.

        None means no evaluation. Both splits are made under the same seed, so that a random split agrees.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Any]:
        """The loss SUMMED over the batch, or a dict of sums with a "loss".

        The loop divides each sum by the step's rows, or its `loss_terms`, and logs it as train/NAME or eval/NAME.
        """

    # Training

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Groups of "params" with an "lr_scale" or a "weight_decay" of their own. The rest get the recipe's."""
        return []

    def lr_scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        """A torch scheduler to replace train.schedule. `optimizer` is a stand-in with one group, at train.lr."""
        return None

    def after_step(self, model: Any, metrics: dict[str, Any]) -> Mapping[str, float] | None:
        """Runs on every rank after each step's update and scheduled evaluation, before a save. Its result is logged.

        Keep state, such as a moving average, in the model's buffers or frozen weights, since checkpoints hold those.
        With `half_weights` it sees the 16-bit weights. ZeRO-3, which shards them, refuses a task that defines it.
        """
        return None

    @property
    def has_after_step(self) -> bool:
        return getattr(self.after_step, "__func__", None) is not Task.after_step

    @property
    def may_edit_weights(self) -> bool:
        """Whether the task may change weights in place, as pruning does. The engine then copies that to the masters."""
        return self.has_after_step or not self.static_graph

    def score(self, outputs: Any) -> Mapping[str, float]:
        """Metrics that are not sums, such as F1, from the "outputs" that `loss` returned for every evaluated row."""
        return {}

    @property
    def has_score(self) -> bool:
        return getattr(self.score, "__func__", None) is not Task.score

    def checkpoint_blocks(self, model: nn.Module) -> list[nn.Module]:
        """The modules that are compiled, and that activation checkpointing runs again in the backward pass."""
        return find_blocks(model)

    # Batches

    def collate(self, rows: list[Any]) -> Any:
        return default_collate(rows)

    def augment(self, row: Any, rng: np.random.Generator) -> Any:
        """Varies a training row. `rng` depends on the seed, the epoch and the row alone."""
        return row

    def row_sizes(self, dataset: Rows) -> Sequence[int] | np.ndarray:
        """Each row's size in `size_unit`, such as its token count. Rows are packed into micro-batches by it."""
        return np.ones(len(dataset), dtype=np.int64)

    def loss_terms(self, dataset: Rows) -> Sequence[int] | np.ndarray:
        """Each row's number of targets, such as its supervised tokens. The loop divides the loss by a step's total."""
        return np.ones(len(dataset), dtype=np.int64)

    def row_keys(self, dataset: Rows) -> Sequence[Hashable] | np.ndarray | None:
        """A cheap key for each row, equal for equal rows, to count those in both splits. None compares the rows."""
        return None

    def describe_row(self, dataset: Rows, index: int) -> str:
        """One line by which to recognise a row, for the command `data`."""
        parts = leaves(dataset[index])
        return ", ".join(f"{list(p.shape)} {p.dtype}" if getattr(p, "ndim", 0) else f"{p!s:.80}" for p in parts)

    # For the planner of `trainer.fit`. The loop uses none of these.

    def build_skeleton(self) -> nn.Module:
        """The model on the meta device: its shapes, with no weights."""
        with torch.device("meta"):
            return self.build_model()

    def largest_row(self) -> tuple[Any, int] | None:
        """A row that takes as much memory as any can, and its size. None has the planner look in the data."""
        return None

    def reading_bytes(self) -> int:
        """The host RAM that `dataset` takes while it runs, beyond what it keeps."""
        return 0

    def decoding_bytes(self) -> int:
        """The host RAM that fetching one row takes, as a large image does. The plan counts it for each worker."""
        return 0

    def loading_bytes(self) -> int:
        """With `maps_weights`, the host RAM that `build_model` takes for weights that it cannot map."""
        return 0

    def lighter_settings(self) -> list[dict[str, Any]]:
        """Overrides that save memory but change the result, to suggest. For a range, the largest that fits is found."""
        return []

    def plan_warnings(self) -> list[str]:
        """What the task cannot do as the recipe says. The plan shows each."""
        return []

    # For the run folder of `trainer.fit`

    def notes(self) -> dict[str, Any]:
        """What the task has learnt from its data or its model, such as class names, as JSON. The run stores it."""
        return {}

    def recall(self, notes: dict[str, Any] | None) -> bool | None:
        """Gets a stored run's `notes` back, or None for a new run. True says that they change what `dataset` gives."""
        return False

    def adapt_to_data(self, rows: Rows) -> bool:
        """Slow work that may change the model's shape, done once the run fits. If True, the run is planned again."""
        return False

    def data_fingerprint(self, dataset: Rows) -> str:
        """Changes when the data does, so that a resume can refuse. Of a lazy dataset, it reads only a few rows."""
        return content.fingerprint(dataset)

    def file_digests(self) -> dict[str, str]:
        """Digests of what `data_fingerprint` does not see, such as the rest of a stream, by recipe key."""
        return {}

    def export_model(self, model: nn.Module, state: dict[str, Tensor], folder: Path) -> None:
        """Writes the trained weights, `state`. Those of `model` itself may be sharded: do not read them."""
        distinct = {id(tensor): key for key, tensor in state.items()}
        # safetensors refuses two keys on one storage, so a tied weight is copied for each of its other names.
        tensors = {key: tensor if distinct[id(tensor)] == key else tensor.clone() for key, tensor in state.items()}
        save_file(tensors, folder / "model.safetensors")
