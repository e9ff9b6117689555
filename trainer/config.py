"""A recipe's keys. Most `train` keys are in core/config.py, and each task defines its own `model` and `data` keys."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trainer.core.config import Amount, Count, Offload, Positive, Precision, Train, Word
from trainer.utils.schema import Auto, Section, Size


class TrainKeys(Train):
    """The recipe's `train` keys: those of the loop, plus those for early stopping and choosing the step to export."""

    monitor: Annotated[str, Field(min_length=1)] = "eval/loss"  # the metric for `patience` and `export: best`
    monitor_mode: Word[Literal["min", "max"]] = "min"
    patience: Positive | None = None  # stop early after this many evaluations without a new best
    export: Word[Literal["last", "best"]] = "last"

    @model_validator(mode="after")
    def _can_compare(self) -> "TrainKeys":
        if not self.eval_every and (self.patience or self.export == "best"):
            key = "train.patience" if self.patience else "train.export=best"
            raise ValueError(f"{key} compares evaluations, so it needs train.eval_every")
        return self


class Hardware(Section):
    """The recipe's `hardware` keys. None stands for `auto`, which means that the value is detected."""

    card: Auto[str] = None
    count: Auto[Positive] = None  # GPUs over all machines; with `card: cpu`, the number of processes
    machines: Auto[Positive] = None
    device_gib: Auto[Size] = None
    host_gib: Auto[Size] = None  # host RAM in each machine
    disk_gib: Auto[Size] = None
    workers: Auto[Count] = None  # data-loading processes per rank and split; auto uses the task's own number
    timeout_s: Size = 600


class PlanConfig(Section):
    """The recipe's `plan` keys. None stands for `auto`, which means that the planner chooses."""

    engine: Auto[Word[str]] = None  # planner/layouts.py validates engine, zero_stage and offload together
    zero_stage: Auto[Annotated[Count, Field(le=3)]] = None
    offload: Auto[Word[Offload]] = None
    pin_memory: Auto[bool] = None
    precision: Auto[Word[Precision]] = None
    checkpointing: Auto[bool] = None
    micro_batch: Auto[Positive] = None
    half_weights: Auto[bool] = None  # 16-bit weights and gradients, with fp32 master weights
    paged_share: Auto[Annotated[Amount, Field(le=1)]] = None  # the fraction of optimizer state in host RAM
    offload_activations: Auto[bool] = None  # activation checkpointing keeps its blocks' inputs in host RAM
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
        """Returns the keys that the user has set, which the planner must not change."""
        return self.model_dump(exclude={"compile", "force"}, exclude_none=True)


class Wandb(Section):
    project: str = "lean-trainer"
    entity: str | None = None
    name: str | None = None  # default: the run folder's name
    mode: Word[Literal["auto", "online", "offline", "disabled"]] = "auto"


class Config(Section):
    task: str | None = None  # None when `fit` is handed a Task
    model: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    train: TrainKeys = TrainKeys()
    hardware: Hardware = Hardware()
    plan: PlanConfig = PlanConfig()
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    wandb: Wandb = Wandb()
    output: Annotated[str, Field(min_length=1)]
    overwrite: bool = False  # replace the run that `output` already holds
    resume_from: Annotated[str, Field(min_length=1)] | None = None  # another run's folder, or one of its checkpoints
