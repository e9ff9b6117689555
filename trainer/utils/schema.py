"""Typed recipe keys on pydantic, with messages that name the key and the cure."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainer.errors import BadInput, nearest
from trainer.utils import secrets

# What HF Trainer's and TRL's arguments are called here.
HF_NAMES = {
    "learning_rate": "train.lr",
    "lr_scheduler_type": "train.schedule",
    "warmup_ratio": "train.warmup_steps, which below 1 is a share of the run",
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

T = TypeVar("T")
S = TypeVar("S", bound="Section")


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _lower(value: Any) -> Any:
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


Number = Annotated[T, BeforeValidator(_no_truth_value)]
Count = Annotated[Number[int], Field(ge=0)]
Positive = Annotated[Number[int], Field(gt=0)]
Amount = Annotated[Number[float], Field(ge=0)]
Size = Annotated[Number[float], Field(gt=0)]
CountOrShare = Annotated[Amount, AfterValidator(_whole_or_share)]
Word = Annotated[T, BeforeValidator(_lower)]
Auto = Annotated[T | None, BeforeValidator(lambda value: None if _lower(value) == "auto" else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls: type[S], values: Any, prefix: str = "") -> S:
        """Checks `values`, and names each faulty key, as `prefix.key`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = {fault["loc"][:2]: _describe(cls, fault, prefix) for fault in error.errors()}
            raise BadInput("\n".join(faults.values())) from None


def _describe(root: type[Section], fault: Mapping[str, Any], prefix: str) -> str:
    section, path = root, [prefix] if prefix else []
    for part in map(str, fault["loc"]):
        path.append(part)
        field = section.model_fields.get(part)
        inner = field and field.annotation
        if not (isinstance(inner, type) and not get_args(inner) and issubclass(inner, Section)):
            break
        section = inner
    key = ".".join(path)
    if fault["type"] == "extra_forbidden" and path[-1] in HF_NAMES:
        return f"{key} is not a key. That name is HF Trainer's: here, set {HF_NAMES[path[-1]]}."
    if fault["type"] == "extra_forbidden":
        beside = [".".join([*path[:-1], name]) for name in section.model_fields]
        elsewhere = [known for known in _dotted_keys(root) if known.endswith(f".{path[-1]}")]
        names = [f" Did you mean {known}?" for known in elsewhere] or [nearest(path[-1], section.model_fields)]
        return f"{key} is not a key.{names[0]} The keys here are {', '.join(beside)}."
    if fault["type"] == "missing":
        return f"{key} is missing. Set it in the recipe, or add {key}=... to the command."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(fault["input"], dict) and fault["type"] == "value_error":
        return f"{reason}."
    if fault["type"] == "model_type":
        reason = "it should hold keys, indented below it"
    return f"{key} is {secrets.mask({key: fault['input']})[key]!r:.80}, but {reason}."


def _dotted_keys(root: type[Section]) -> list[str]:
    sections = {name: field.default for name, field in root.model_fields.items()}
    return [f"{name}.{key}" for name, value in sections.items() if isinstance(value, Section) for key, _ in value]
