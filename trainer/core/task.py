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
    rows_interact = False  # True if a row's loss depends on the rest of its batch, as in a contrastive loss
    loader_workers = 0  # processes that fetch, augment and collate rows ahead of the step; 0 uses the main process
    saves_frozen = True  # checkpoints and the export hold the frozen weights too
    maps_weights = False  # True if `build_model` memory-maps its weights from files, so that they take no host RAM
    skeleton_bound: str | None = None  # if `build_skeleton` has to guess the model's size, the recipe key that sets it

    # True promises that every batch runs the same modules in the same order, and that the model and `loss` never edit
    # a weight, register a gradient hook or call autograd. The engines then skip some slow checks.
    static_graph = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.static_graph = vars(cls).get("static_graph", False)  # not inherited: a subclass may change the loss

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the model, on the CPU. Every rank calls it, with the same seed."""

    @abstractmethod
    def dataset(self, split: str) -> Rows | Iterable[Any] | None:
        """Returns the rows of "train" or "eval": anything with len and [], an iterable to stream, or a DataLoader.

        Return None for no evaluation. Both calls run under the same seed, so a random train/eval split is consistent.
        For the same reason, draw synthetic rows for both splits at once, and return a different slice for each.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Any]:
        """Returns the loss SUMMED over the batch, or a dict of summed metrics that includes "loss".

        The loop divides each by the step's target count (by default, its rows), and logs train/NAME or eval/NAME.
        """

    # Training

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Returns dicts of "params" with their own "lr_scale" or "weight_decay". Other parameters use the recipe's."""
        return []

    def lr_scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        """Returns a torch scheduler to replace train.schedule. `optimizer` is a stand-in: one group, at train.lr."""
        return None

    def after_step(self, model: Any, metrics: dict[str, Any]) -> Mapping[str, float] | None:
        """Runs on every rank after each step's update and scheduled evaluation, before a save. Its result is logged.

        It runs under autocast and without gradients, and also after a skipped update (train/grad_norm is not finite).
        Keep state, such as a moving average, in the model's buffers, which keep their dtype and are saved. `loss` can
        read them when `model.training` is false, though an evaluation sees only the edits of earlier steps.
        With `half_weights`, `model` has the 16-bit weights. ZeRO-3 shards the weights, so it refuses such a task.
        """
        return None

    @property
    def has_after_step(self) -> bool:
        return getattr(self.after_step, "__func__", None) is not Task.after_step

    @property
    def may_edit_weights(self) -> bool:
        """Whether the task may edit weights in place, as pruning does. An update or save then starts from the edit."""
        return self.has_after_step or not self.static_graph

    def score(self, outputs: Any) -> Mapping[str, float]:
        """Computes metrics that are not sums, such as F1, from the "outputs" that `loss` returned for all eval rows."""
        return {}

    @property
    def has_score(self) -> bool:
        return getattr(self.score, "__func__", None) is not Task.score

    def checkpoint_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the modules to which activation checkpointing and torch.compile are applied."""
        return find_blocks(model)

    # Batches

    def collate(self, rows: list[Any]) -> Any:
        return default_collate(rows)

    def augment(self, row: Any, rng: np.random.Generator) -> Any:
        """Returns an augmented training row. `rng` depends only on the seed, the epoch and the row."""
        return row

    def row_sizes(self, dataset: Rows) -> Sequence[int] | np.ndarray:
        """Returns each row's size in `size_unit`, such as its token count, for packing rows into micro-batches."""
        return np.ones(len(dataset), dtype=np.int64)

    def loss_terms(self, dataset: Rows) -> Sequence[int] | np.ndarray:
        """Returns each row's target count, such as its supervised tokens. The loss is divided by a step's total."""
        return np.ones(len(dataset), dtype=np.int64)

    def row_keys(self, dataset: Rows) -> Sequence[Hashable] | np.ndarray | None:
        """Returns a cheap key for each row, to detect rows that are in both splits. With None, the rows are hashed."""
        return None

    def describe_row(self, dataset: Rows, index: int) -> str:
        """Returns a one-line summary of a row, for the `data` command to print."""
        parts = leaves(dataset[index])
        return ", ".join(f"{list(p.shape)} {p.dtype}" if getattr(p, "ndim", 0) else f"{p!s:.80}" for p in parts)

    # For the planner of `trainer.fit`. The loop uses none of these.

    def build_skeleton(self) -> nn.Module:
        """Returns the model on the meta device, so that it has shapes but no weights."""
        with torch.device("meta"):
            return self.build_model()

    def largest_row(self) -> tuple[Any, int] | None:
        """Returns the row that needs the most memory, and its size. With None, the planner searches the data."""
        return None

    def reading_bytes(self) -> int:
        """Returns the temporary host RAM that `dataset` needs while it runs, beyond the rows that it returns."""
        return 0

    def decoding_bytes(self) -> int:
        """Returns the host RAM needed to fetch one row, such as to decode an image. It is counted for each worker."""
        return 0

    def loading_bytes(self) -> int:
        """With `maps_weights`, returns the host RAM that `build_model` needs for weights that it cannot memory-map."""
        return 0

    def lighter_settings(self) -> list[dict[str, Any]]:
        """Returns recipe overrides that save memory but change the result, to suggest when the run does not fit."""
        # An override's value may be a `range`. The planner then suggests the largest value in it that fits.
        return []

    def plan_warnings(self) -> list[str]:
        """Returns warnings to show with the plan, such as for a recipe setting that the task cannot honour."""
        return []

    # For the run folder of `trainer.fit`

    def notes(self) -> dict[str, Any]:
        """Returns JSON for the run to store: what the task has learnt from its data or model, such as class names."""
        return {}

    def recall(self, notes: dict[str, Any] | None) -> bool | None:
        """Restores a stored run's `notes` (None for a new run). Returns True if that changes what `dataset` gives."""
        return False

    def adapt_to_data(self, rows: Rows) -> bool:
        """Does slow, data-dependent setup after planning. Returns True if the model's shape changed, to plan again."""
        return False

    def data_fingerprint(self, dataset: Rows) -> str:
        """Hashes the data, so that a resume can detect a change. For a lazy dataset, it reads only a few rows."""
        return content.fingerprint(dataset)

    def file_digests(self) -> dict[str, str]:
        """Returns hashes, by recipe key, of data that `data_fingerprint` does not read, such as a stream's files."""
        return {}

    def export_model(self, model: nn.Module, state: dict[str, Tensor], folder: Path) -> None:
        """Writes the trained weights in `state` to `folder`. Do not read `model`'s weights, which may be sharded."""
        distinct = {id(tensor): key for key, tensor in state.items()}
        # safetensors refuses two keys on one storage, so a tied weight is copied for each of its other names.
        tensors = {key: tensor if distinct[id(tensor)] == key else tensor.clone() for key, tensor in state.items()}
        save_file(tensors, folder / "model.safetensors")
