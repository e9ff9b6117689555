"""Every key of a recipe, with its type and default, and the Plan that is made from them."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trainer.utils.schema import Amount, Auto, Count, CountOrShare, Positive, Section, Size, Word, one_of

# Count: an int from 0. Positive: from 1. Amount: a float from 0. Size: above 0. Word: any letter case. Auto: or `auto`.

GIB = 2**30
Precision = Literal["fp32", "bf16", "fp16"]
Offload = Literal["none", "optimizer", "all"]

# From the progress after the warm-up, 0 to 1, to the rate's place between train.min_lr (0) and train.lr (1).
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


class Train(Section):
    batch_size: Positive = 32  # rows per optimizer step, over all devices; gradient accumulation follows from it
    lr: Amount = 2e-5
    min_lr: Amount = 0  # where the schedule ends
    schedule: Annotated[Word[str], one_of(SCHEDULES)] = "linear"
    warmup_steps: CountOrShare = 0
    epochs: Size = 1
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


class Hardware(Section):
    """None stands for `auto`: detected."""

    card: Auto[str] = None
    count: Auto[Positive] = None  # devices over all machines; with card cpu, processes
    machines: Auto[Positive] = None
    device_gib: Auto[Size] = None
    host_gib: Auto[Size] = None  # of each machine
    disk_gib: Auto[Size] = None
    workers: Auto[Count] = None  # processes of each rank that make a split's batches; auto is the task's own number
    timeout_s: Size = 600


class PlanConfig(Section):
    """The recipe's `plan`. None stands for `auto`: the planner chooses."""

    engine: Auto[Word[str]] = None  # planner/layouts.py checks these three
    zero_stage: Auto[Annotated[Count, Field(le=3)]] = None
    offload: Auto[Word[Offload]] = None
    pin_memory: Auto[bool] = None
    precision: Auto[Word[Precision]] = None
    checkpointing: Auto[bool] = None
    micro_batch: Auto[Positive] = None
    half_weights: Auto[bool] = None  # 16-bit weights and gradients beside exact fp32 masters
    paged_share: Auto[Annotated[Amount, Field(le=1)]] = None  # of the optimizer's state, in host RAM
    offload_activations: Auto[bool] = None  # the inputs of checkpointed blocks wait in host RAM
    compile: Auto[bool] = None
    force: bool = False  # run even when the plan does not fit

    @model_validator(mode="after")
    def _agree(self) -> "PlanConfig":
        if self.half_weights and self.precision == "fp32":
            raise ValueError("plan.half_weights=true contradicts plan.precision=fp32. Set bf16 or fp16, or drop one")
        if self.offload_activations and self.checkpointing is False:
            raise ValueError(
                "plan.offload_activations=true contradicts plan.checkpointing=false: what it offloads is the inputs "
                "of checkpointed blocks. Drop one"
            )
        return self

    def fixed(self) -> dict[str, Any]:
        """The choices that the user took from the planner."""
        return self.model_dump(exclude={"compile", "force"}, exclude_none=True)


class Wandb(Section):
    project: str = "lean-trainer"
    entity: str | None = None
    name: str | None = None  # default: the run folder's
    mode: Word[Literal["auto", "online", "offline", "disabled"]] = "auto"


class Config(Section):
    task: str | None = None  # None when `fit` is handed a Task
    model: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    train: Train = Train()
    hardware: Hardware = Hardware()
    plan: PlanConfig = PlanConfig()
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    wandb: Wandb = Wandb()
    output: Annotated[str, Field(min_length=1)]
    overwrite: bool = False  # start afresh in a run folder of ours
    resume_from: Annotated[str, Field(min_length=1)] | None = None  # another run's folder, or one of its checkpoints


@dataclass(frozen=True)
class Settings:
    """The recipe's `plan`, decided."""

    engine: str
    zero_stage: int
    offload: Offload
    pin_memory: bool
    precision: Precision
    checkpointing: bool
    micro_batch: int
    compile: bool
    half_weights: bool = field(default=False, kw_only=True)  # a stored plan may lack the keys that have defaults
    paged_share: float = field(default=0.0, kw_only=True)
    offload_activations: bool = field(default=False, kw_only=True)

    def settings(self) -> dict[str, Any]:
        """These keys alone, also of a Plan."""
        return {each.name: getattr(self, each.name) for each in fields(Settings)}


@dataclass(frozen=True)
class Memory:
    """The fullest device, a machine's RAM or the disk, at its peak."""

    name: str
    peak_gib: float
    limit_gib: float | None  # None for the disk of another machine
    margin: float  # the share of the limit that is left free, for the prediction's error
    phase: str
    parts: dict[str, float]

    @property
    def short_gib(self) -> float:
        """How much larger the limit would have to be."""
        return 0.0 if self.limit_gib is None else max(0.0, self.peak_gib / (1 - self.margin) - self.limit_gib)


@dataclass(frozen=True)
class Plan(Settings):
    fits: bool
    card: str
    count: int
    parameters: int
    trainable: int
    size_unit: str  # of `micro_batch`
    device: Memory
    host: Memory
    disk: Memory
    deepspeed: dict[str, Any] | None
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suggestions: list[list[str]] = field(default_factory=list)
    on_full_rows: bool = True  # the data is not read: the times assume full rows, and only max_steps gives the steps
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    steps: int | None = None
    seconds: float | None = None
    peak_tokens_per_second: float | None = None  # at an MFU of 1; None on a CPU

    @property
    def in_memory(self) -> bool:
        """Whether it fits, the disk aside."""
        return not (self.device.short_gib or self.host.short_gib)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        """Jupyter shows the table."""
        from trainer.planner.table import as_html

        return as_html(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Plan":
        memories: dict[str, Any] = {name: Memory(**values[name]) for name in ("device", "host", "disk")}
        half = {"half_weights": values["zero_stage"] > 0 and values["precision"] != "fp32"}  # before it was a key
        return cls(**half | values | memories)
