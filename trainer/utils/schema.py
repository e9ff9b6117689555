"""Validates recipe keys with pydantic, and turns its errors into messages that name the key and the fix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, WrapValidator

from trainer.core import secrets
from trainer.core.config import CHECKED, Number, lowered
from trainer.core.errors import BadInput, nearest

# What HF Trainer's and TRL's arguments are called here.
HF_NAMES = {
    "learning_rate": "train.lr",
    "lr_scheduler_type": "train.schedule",
    "warmup_ratio": "train.warmup_steps, which below 1 is a fraction of the run",
    "num_train_epochs": "train.epochs",
    "max_grad_norm": "train.clip",
    "optim": "train.optimizer",
    "per_device_train_batch_size": "train.batch_size, a whole step's rows; the planner chooses plan.micro_batch",
    "gradient_accumulation_steps": "train.batch_size, a whole step's rows on all GPUs; gradient accumulation follows",
    "gradient_checkpointing": "plan.checkpointing",
    "torch_compile": "plan.compile",
    "eval_steps": "train.eval_every",
    "save_steps": "train.save_every",
    "save_total_limit": "train.keep",
    "load_best_model_at_end": "train.export=best",
    "early_stopping_patience": "train.patience",
    "metric_for_best_model": "train.monitor",
    "greater_is_better": "train.monitor_mode=max",
    "resume_from_checkpoint": "the same output to resume a run, or resume_from to branch from it",
    "dataloader_num_workers": "hardware.workers",
    "dataloader_pin_memory": "plan.pin_memory",
    "per_device_eval_batch_size": "train.batch_size, which evaluation uses too",
    "output_dir": "output",
    "overwrite_output_dir": "overwrite",
    "model_name_or_path": "model.name",
    "max_seq_length": "data.max_length",
    "lora_r": "model.lora_rank",
    "load_in_4bit": "model.quantize=nf4",
    "report_to": "wandb.mode",
    "run_name": "wandb.name",
    **dict.fromkeys(("bf16", "fp16", "mixed_precision"), "plan.precision"),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), "train.optimizer_args"),
}
V = TypeVar("V")
Size = Annotated[Number[float], Field(gt=0)]  # a float above 0
Auto = Annotated[V | None, BeforeValidator(lambda value: None if lowered(value) == "auto" else value)]


def should_be(expected: str) -> WrapValidator:
    """Makes a validator that gives one error for a union type, where pydantic would give one for each member."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"it should be {expected}") from None

    return WrapValidator(validate)


class Section(BaseModel):
    model_config = CHECKED

    @classmethod
    def parse(cls, values: Any, prefix: str = "") -> Self:
        """Validates `values`. It raises a BadInput with a line for each bad key, which it calls `prefix.key`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = {fault["loc"][:2]: _describe(cls, fault, prefix) for fault in error.errors()}
            raise BadInput("\n".join(faults.values())) from None


def _describe(root: type[BaseModel], fault: Mapping[str, Any], prefix: str) -> str:
    # Find the error's section and key. Deeper parts of `loc`, such as a list index, are left out of the message.
    sections = {name: type(f.default) for name, f in root.model_fields.items() if isinstance(f.default, BaseModel)}
    location = [str(part) for part in fault["loc"]]
    section = root
    if len(location) > 1 and location[0] in sections:
        prefix, section = location[0], sections[location[0]]
        del location[0]
    start = f"{prefix}." if prefix else ""
    name = location[0] if location else ""
    key = start + name if name else prefix

    if fault["type"] == "missing":
        return f"{key} is missing. Set it in the recipe, or add {key}=... to the command."
    if fault["type"] == "extra_forbidden":
        if name in HF_NAMES:
            return f"{key} is not a key. That name is HF Trainer's: here, set {HF_NAMES[name]}."
        home = next((other for other in sections if name in sections[other].model_fields), None)
        hint = f" Did you mean {home}.{name}?" if home else nearest(name, section.model_fields)
        return f"{key} is not a key.{hint} The keys here are {', '.join(start + own for own in section.model_fields)}."
    reason = fault["msg"].removeprefix("Value error, ").removesuffix(".").replace("Input should", "it should")
    if fault["type"] == "value_error" and isinstance(fault["input"], dict):  # this message already names its keys
        return f"{reason}."
    if fault["type"] == "model_type":
        reason = "it should hold keys, indented below it"
    return f"{key} is {secrets.mask({key: fault['input']})[key]!r:.80}, but {reason}."


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested dicts into dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flat = {}
    for key, value in tree.items():
        is_section = isinstance(value, dict) and value
        flat.update(flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value})
    return flat


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merges `over` into a copy of `base`, recursively. An empty dict in `over` clears that section of `base`."""
    merged = dict(base)
    for key, value in over.items():
        both = value and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


@dataclass(frozen=True)
class Finding:
    """One result of checking a machine or a DeepSpeed config."""

    level: Literal["error", "warning", "note"]
    key: str
    message: str
    fix: str = "Nothing to do."

    def __str__(self) -> str:
        return f"{self.key}: {self.message} {self.fix}"
