"""A run's settings. `Train` says what to do, and `Settings` how to run it: on which engine, and in how much memory."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

GIB = 2**30
Precision = Literal["fp32", "bf16", "fp16"]
Offload = Literal["none", "optimizer", "all"]

T = TypeVar("T")

# Each maps the progress after warm-up (0 to 1) to a factor, where 1 means train.lr and 0 means train.min_lr.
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


def _whole_or_fraction(value: float) -> float:
    if value >= 1 and value % 1:
        raise ValueError("it should be a whole number, or a fraction below 1")
    return value if value % 1 else int(value)


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(word: str) -> str:
        if word not in choices:
            raise ValueError(f"it should be one of {', '.join(map(repr, choices))}")
        return word

    return AfterValidator(check)


Number = Annotated[T, BeforeValidator(_no_truth_value)]  # pydantic would otherwise accept `true` as 1
Count = Annotated[Number[int], Field(ge=0)]
Positive = Annotated[Number[int], Field(gt=0)]
Amount = Annotated[Number[float], Field(ge=0)]
CountOrFraction = Annotated[Amount, AfterValidator(_whole_or_fraction)]  # below 1, it is a fraction of the whole
Word = Annotated[T, BeforeValidator(lowered)]  # case-insensitive text
CHECKED = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)  # an unknown key is an error


class Train(BaseModel):
    """The hyperparameters. In a recipe file, they are the `train` keys."""

    model_config = CHECKED

    batch_size: Positive = 32  # rows per optimizer step, over all GPUs; gradient accumulation follows from it
    lr: Amount = 2e-5
    min_lr: Amount = 0  # where the schedule ends
    schedule: Annotated[Word[str], one_of(SCHEDULES)] = "linear"
    warmup_steps: CountOrFraction = 0
    epochs: Annotated[Number[float], Field(gt=0)] = 1
    max_steps: Positive | None = None  # when set, replaces epochs
    optimizer: str = "adamw"  # adamw, adamw_8bit or package.module:Class
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    weight_decay: Amount = 0.0
    clip: Amount = 1.0  # gradients are clipped to this norm; 0 turns clipping off
    seed: Count = 0
    shuffle: bool = True
    eval_every: CountOrFraction | None = None  # in steps, or a fraction of the run; the last step is always evaluated
    save_every: Count = 500  # steps; 0 writes no checkpoints
    keep: Positive = 2  # how many of the newest checkpoints `checkpoint.prune` should keep

    @model_validator(mode="after")
    def _rates_agree(self) -> "Train":
        if self.min_lr > self.lr:
            raise ValueError(f"train.min_lr, {self.min_lr}, is above train.lr, {self.lr}. Lower it")
        return self


@dataclass(frozen=True)
class Settings:
    """How to run: the recipe's `plan` keys, as the planner chose them or as they were set by hand."""

    engine: str  # accelerate or deepspeed
    zero_stage: int = 0  # 0 on Accelerate; 1 to 3 on DeepSpeed
    offload: Offload = "none"  # what DeepSpeed keeps in host RAM
    pin_memory: bool = False  # faster copies between host RAM and the GPU
    precision: Precision = "fp32"
    checkpointing: bool = False  # activation checkpointing
    micro_batch: int = 1  # the largest micro-batch on one GPU, in the task's `size_unit` (rows or tokens)
    compile: bool = False  # torch.compile, on each of the model's repeated blocks
    half_weights: bool = False  # 16-bit weights and gradients, with fp32 masters; DeepSpeed needs it in bf16 or fp16
    paged_share: float = 0.0  # the fraction of AdamW's state that is kept in host RAM
    offload_activations: bool = False  # with activation checkpointing, keep each block's inputs in host RAM

    def settings(self) -> dict[str, Any]:
        """Returns the fields of `Settings` as a dict, leaving out any that a subclass adds."""
        return {each.name: getattr(self, each.name) for each in fields(Settings)}
