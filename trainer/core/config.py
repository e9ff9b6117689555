"""The settings that the core trains by: `Train` decides the result, and `Settings` only speed and memory."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

GIB = 2**30
Precision = Literal["fp32", "bf16", "fp16"]
Offload = Literal["none", "optimizer", "all"]

T = TypeVar("T")

# From the progress after the warm-up, 0 to 1, to the rate's place between train.min_lr (0) and train.lr (1).
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _whole_or_share(value: float) -> float:
    if value >= 1 and value % 1:
        raise ValueError("it should be a whole number, or a share below 1")
    return value if value % 1 else int(value)


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(word: str) -> str:
        if word not in choices:
            raise ValueError(f"it should be one of {', '.join(map(repr, choices))}")
        return word

    return AfterValidator(check)


# Count: an int from 0. Positive: an int from 1. Amount: a float from 0. Word: text in any letter case.
Number = Annotated[T, BeforeValidator(_no_truth_value)]
Count = Annotated[Number[int], Field(ge=0)]
Positive = Annotated[Number[int], Field(gt=0)]
Amount = Annotated[Number[float], Field(ge=0)]
CountOrShare = Annotated[Amount, AfterValidator(_whole_or_share)]
Word = Annotated[T, BeforeValidator(lowered)]
CHECKED = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Train(BaseModel):
    """The recipe's `train` keys."""

    model_config = CHECKED

    batch_size: Positive = 32  # rows per optimizer step, over all devices; gradient accumulation follows from it
    lr: Amount = 2e-5
    min_lr: Amount = 0  # where the schedule ends
    schedule: Annotated[Word[str], one_of(SCHEDULES)] = "linear"
    warmup_steps: CountOrShare = 0
    epochs: Annotated[Number[float], Field(gt=0)] = 1
    max_steps: Positive | None = None  # when set, replaces epochs
    optimizer: str = "adamw"  # adamw, adamw_8bit or package.module:Class
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    weight_decay: Amount = 0.0
    clip: Amount = 1.0  # 0 does not clip
    seed: Count = 0
    shuffle: bool = True
    eval_every: CountOrShare | None = None  # there is always an evaluation at the start and at the end
    monitor: Annotated[str, Field(min_length=1)] = "eval/loss"  # the metric that `patience` and `export: best` go by
    monitor_mode: Word[Literal["min", "max"]] = "min"
    patience: Positive | None = None  # evaluations without a new best, after which the run finishes
    export: Word[Literal["last", "best"]] = "last"
    save_every: Count = 500  # 0 writes no checkpoints
    keep: Positive = 2

    @model_validator(mode="after")
    def _agree(self) -> "Train":
        if self.min_lr > self.lr:
            raise ValueError(f"train.min_lr, {self.min_lr}, is above train.lr, {self.lr}. Lower it")
        if not self.eval_every and (self.patience or self.export == "best"):
            key = "train.patience" if self.patience else "train.export=best"
            raise ValueError(f"{key} compares evaluations, so it needs train.eval_every")
        return self


@dataclass(frozen=True)
class Settings:
    """How to run: the recipe's `plan` keys, as the planner chose them or as they were set by hand."""

    engine: str  # accelerate or deepspeed
    zero_stage: int = 0  # 0 on Accelerate; 1 to 3 on DeepSpeed
    offload: Offload = "none"  # what DeepSpeed keeps in host RAM
    pin_memory: bool = False
    precision: Precision = "fp32"
    checkpointing: bool = False  # activation checkpointing
    micro_batch: int = 1  # in the task's `size_unit`
    compile: bool = False
    half_weights: bool = False  # 16-bit weights and gradients beside fp32 masters, as DeepSpeed always has them
    paged_share: float = 0.0  # the fraction of AdamW's state that lies in host RAM
    offload_activations: bool = False  # the inputs of checkpointed blocks wait in host RAM

    def settings(self) -> dict[str, Any]:
        """These keys alone, also of a Plan."""
        return {each.name: getattr(self, each.name) for each in fields(Settings)}
