"""Checks a user's DeepSpeed JSON, for the doctor and before a run.

An error stops DeepSpeed, or a run of this trainer. A warning is for a key that does nothing, or costs more than it
seems. The installed DeepSpeed is asked what it accepts, so no copy of its schema is kept here.
"""

import contextlib
import copy
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from trainer.config import Config, PlanConfig
from trainer.core.config import Settings, Train
from trainer.core.errors import BadInput, first_line, nearest
from trainer.engines.deepspeed import require_deepspeed
from trainer.engines.deepspeed.config import OFFLOADED
from trainer.planner import deepspeed_json
from trainer.planner.deepspeed_json import RECIPE_OWNS, STAGE, ZERO, normalized, value_of
from trainer.planner.plan import Plan
from trainer.utils import files
from trainer.utils.schema import Finding, flatten

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ANY_BATCH = {"train_micro_batch_size_per_gpu": 1}  # DeepSpeed accepts no config without a batch size
CHECKPOINTING_FIX = "Remove it, and turn checkpointing on in the model or its trainer: here, plan.checkpointing=true."


def check_file(path: Path) -> list[Finding]:
    try:
        own = files.read_json(path)
    except BadInput as error:
        return [Finding("error", str(path), str(error), "Name a file that holds one JSON object.")]
    try:
        require_deepspeed()
    except BadInput as error:
        return [Finding("error", "deepspeed", str(error), "Then check the file again.")]
    found, config = [*_syntax(path), *_batch(own), *_precision(own), *_settings(own)], normalized(own)
    for key, sentence in deepspeed_json.refused(config, None):
        fix = "Another trainer may take the file as it is."
        found.append(Finding("error", key, f"A run of this trainer refuses it: {sentence}", fix))
    for key, reason in deepspeed_json.ignored(config, value_of(config, STAGE)):
        found.append(
            Finding("warning", key, f"A run of this trainer ignores it: {reason}.", "Remove it, for use here.")
        )
    if not any(finding.level == "error" for finding in found):
        found += _when_merged(own)
    return found


def check_recipe(recipe: Config) -> list[str]:
    """The warnings about a recipe's `deepspeed`. It raises BadInput for the errors."""
    require_deepspeed()
    own, config = recipe.deepspeed, normalized(recipe.deepspeed)
    found = list(_settings({key: value for key, value in own.items() if key not in RECIPE_OWNS}))
    _refuse(finding for finding in found if finding.level == "error")
    _refuse(sentence for _, sentence in deepspeed_json.refused(config, recipe.plan.zero_stage))
    agreed = {"train_batch_size": recipe.train.batch_size, "gradient_clipping": recipe.train.clip}
    ignored = [
        (key, f"the recipe owns the batch size and the optimizer. Set {owner}")
        for key, owner in RECIPE_OWNS.items()
        if own.get(key, "auto") not in ("auto", agreed.get(key))
    ]
    ignored += deepspeed_json.ignored(config, value_of(config, STAGE))
    warnings = [f"deepspeed: {finding}" for finding in found if finding.level == "warning"]
    return warnings + [f"The `deepspeed` config's {key} is ignored: {reason}." for key, reason in ignored]


def check_plan(plan: Plan, merged: dict[str, Any]) -> None:
    """Before the model is loaded: the user's JSON turns off nothing that the plan chose, and DeepSpeed accepts it."""
    require_deepspeed()
    chosen: list[tuple[str, str, Any]] = []
    if plan.precision != "fp32":
        chosen.append(("precision", f"{plan.precision}.enabled", True))
    chosen += [("offload", f"{ZERO}.offload_{part}.device", "cpu") for part in OFFLOADED[plan.offload]]
    _refuse(
        f"{key} is {value_of(merged, key)}, but plan.{choice} is {getattr(plan, choice)}. Remove the key, or set "
        f"another plan.{choice}."
        for choice, key, value in chosen
        if value_of(merged, key) != value
    )
    _refuse(_refusals(merged))


def _refuse(errors: Iterable[Finding | str]) -> None:
    if lines := [f"deepspeed: {error}" for error in errors]:
        raise BadInput("\n".join(lines))


def _when_merged(own: dict[str, Any]) -> list[Finding]:
    """What DeepSpeed would say of the file laid over a generated config, at each stage that it leaves open."""
    fixed, found = deepspeed_json.fix_plan_keys(PlanConfig(), own, "fp32"), set[Finding]()
    open_stages = [3] if fixed.offload == "all" else [1, 2, 3]
    for stage in [fixed.zero_stage] if fixed.zero_stage else open_stages:
        settings = Settings(
            "deepspeed", stage, fixed.offload or "none", False, fixed.precision or "fp32", False, 1, False
        )
        found.update(_refusals(deepspeed_json.generate(settings, Train(), 1, 10**9, own)))
    return sorted(found, key=str)


def _settings(own: dict[str, Any]) -> list[Finding]:
    config = {key: value for key, value in deepspeed_json.without_auto(own).items() if key not in BATCH_KEYS}
    flat = flatten(normalized(config))
    return [*_refusals(config), *_unknown_keys(config), *_idle(flat), *_costly(flat)]


def _syntax(path: Path) -> Iterator[Finding]:
    try:
        json.loads(path.read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        yield Finding(
            "warning",
            str(path),
            f"Line {error.lineno} is not strict JSON ({error.msg}). DeepSpeed's own reader is lenient, but "
            "transformers and Accelerate refuse such a file.",
            "Remove the trailing comma, comment or byte-order mark there.",
        )


def _batch(config: dict[str, Any]) -> Iterator[Finding]:
    given = {key: config[key] for key in BATCH_KEYS if config.get(key, "auto") != "auto"}
    wrong = [key for key, value in given.items() if type(value) not in (int, float) or value < 1 or value % 1]
    for key in wrong:
        yield Finding("error", key, f"It is {given[key]!r}, but must be a whole number above 0.", "Correct it.")
    total, micro, steps = (given.get(key) for key in BATCH_KEYS)
    if not config.keys() & BATCH_KEYS[:2]:
        yield Finding("error", BATCH_KEYS[0], "DeepSpeed needs it or a micro-batch size.", 'Set one, or "auto".')
    elif not wrong and total and total % (product := (micro or 1) * (steps or 1)):
        yield Finding(
            "error",
            BATCH_KEYS[0],
            f"It must equal the micro-batch x gradient_accumulation_steps x the devices, but {total} is not a "
            f"multiple of {product}.",
            "Set two of the three, and let DeepSpeed derive the other.",
        )


def _precision(config: dict[str, Any]) -> Iterator[Finding]:
    flat = flatten(config)
    if not any(flat.get(f"{name}.enabled") for name in ("fp16", "bf16", "bfloat16", "torch_autocast", "amp")):
        yield Finding(
            "warning",
            "bf16.enabled",
            "Mixed precision is off, so activations take twice the memory, and the GPU runs at a part of its speed.",
            "Enable bf16, or fp16 on a V100.",
        )


def _idle(flat: dict[str, Any]) -> Iterator[Finding]:
    """Settings that DeepSpeed accepts and then does nothing with."""
    stage = flat.get(STAGE, 0)
    offloads = {part: flat.get(f"{ZERO}.offload_{part}.device", "none") for part in ("optimizer", "param")}
    if any(key.startswith("activation_checkpointing") for key in flat):
        message = "It does nothing unless the model itself calls DeepSpeed's checkpoint function, which few do."
        yield Finding("warning", "activation_checkpointing", message, CHECKPOINTING_FIX)
    needs = {f"{ZERO}.offload_{part}": 3 if part == "param" else 1 for part, to in offloads.items() if to != "none"}
    needs |= {key: 3 for key in flat if key.startswith(f"{ZERO}.stage3_")}
    for key, least in needs.items():
        if stage in range(least):
            message = f"It does nothing below stage {least}, and the stage is {stage}."
            yield Finding("warning", key, message, "Remove it, or raise zero_optimization.stage.")
    for part, to in offloads.items():
        section = f"{ZERO}.offload_{part}"
        if to == "none" and flat.get(f"{section}.pin_memory"):
            yield Finding("warning", section, "It does nothing without a device.", 'Set its device to "cpu".')
        if to == "nvme" and not flat.get(f"{section}.nvme_path"):
            yield Finding("error", f"{section}.nvme_path", "NVMe offload needs a folder.", "Name one on a fast disk.")
    on_nvme = "nvme" in offloads.values()
    for key in (key for key in ("aio.block_size", "aio.queue_depth") if flat.get(key) == 0):
        yield Finding("error" if on_nvme else "warning", key, "At 0, nothing can be read or written.", "Remove it.")
    if not on_nvme and any(key.startswith("aio.") for key in flat):
        yield Finding("warning", "aio", "It does nothing without NVMe offload.", "Remove it.")


def _costly(flat: dict[str, Any]) -> Iterator[Finding]:
    stage = flat.get(STAGE, 0)
    for name in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
        if isinstance(size := flat.get(f"{ZERO}.{name}"), int | float) and size > 1e8:
            yield Finding(
                "warning",
                f"{ZERO}.{name}",
                f"A bucket can take {4 * size / 2**30:.1f} GiB in fp32 on every device, and overlap_comm doubles "
                "the one for gradients. On a small model that is more than ZeRO saves.",
                "Set it to 3e7 or less.",
            )
    if stage != 1 and (dtype := flat.get("data_types.grad_accum_dtype")) in ("fp32", "float32", "float"):
        message = f"In {dtype}, the gradients of a 16-bit run take twice the memory that a plan allows for them."
        yield Finding("warning", "data_types.grad_accum_dtype", message, "Remove it if memory is tight.")
    offloaded = flat.get(f"{ZERO}.offload_optimizer.device") == "cpu"
    if stage == 3 and isinstance(size := flat.get(f"{ZERO}.sub_group_size", 1e9), int | float) and size > 2e8:
        message = f"Each optimizer step needs a temporary of up to {4 * size / 1e9:.0f} GB, at {size:.0e} elements."
        level = "warning" if f"{ZERO}.sub_group_size" in flat else "note"
        yield Finding(level, f"{ZERO}.sub_group_size", message, "Set it to 1e8.")  # type: ignore[arg-type]
    if offloaded:
        message = "Offload holds 18 to 20 bytes of host RAM for each parameter: about 50 GiB for a 2.8B model."
        yield Finding("note", f"{ZERO}.offload_optimizer", message, "`plan RECIPE deepspeed=FILE` itemises it.")
    if offloaded and flat.get(f"{ZERO}.offload_optimizer.pin_memory", True):
        yield Finding(
            "warning",
            f"{ZERO}.offload_optimizer.pin_memory",
            "Pinning, which is on by default, rounds each block up to a power of two, and a large block can fail.",
            "Set it to false if host RAM is tight.",
        )
    if stage == 3 and flat.get(f"{ZERO}.offload_param.device") == "cpu":
        message = "DeepSpeed pins offloaded parameters whatever this says. This trainer follows plan.pin_memory."
        yield Finding("note", f"{ZERO}.offload_param.pin_memory", message, "Allow for it in host RAM.")


# What the installed DeepSpeed makes of a config


def _parse(config: dict[str, Any]) -> Any:
    from deepspeed.runtime.config import DeepSpeedConfig

    return DeepSpeedConfig(config)


def _refusals(config: dict[str, Any]) -> Iterator[Finding]:
    """DeepSpeed's errors. It stops at the first, so sections are added one by one, from ZeRO's, which others need."""
    accepted: dict[str, Any] = dict(ANY_BATCH)
    faults: list[tuple[str, str]] = []
    for name in sorted(config, key=lambda name: name != ZERO):
        try:
            _parse(copy.deepcopy(accepted | {name: config[name]}))
            accepted[name] = config[name]
        except ValidationError as error:
            for fault in error.errors():
                reason = "it has no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
                faults.append((".".join([name, *map(str, fault["loc"])]), reason))
        except Exception as error:  # DeepSpeed raises assertions and errors of every kind
            faults.append((name, first_line(error)))
    for key, reason in (*faults, *_late_refusals(_parse(copy.deepcopy(accepted)))):
        yield Finding("error", key, f"DeepSpeed refuses it: {reason}.", "Correct it, or remove it.")


def _late_refusals(parsed: Any) -> Iterator[tuple[str, str]]:
    """Values that DeepSpeed's config classes accept, but that its engine then rejects."""
    from deepspeed.runtime.config import DtypeEnum

    zero = parsed.zero_config
    if zero.stage and zero.legacy_stage1:
        yield f"{ZERO}.legacy_stage1", "that version of stage 1 has been removed"
    if zero.stage < 3 and zero.allgather_bucket_size % 2:
        yield f"{ZERO}.allgather_bucket_size", "it must be even"
    try:
        is_float = not parsed.grad_accum_dtype or DtypeEnum(parsed.grad_accum_dtype) is not DtypeEnum.int8
    except (ValueError, TypeError):
        is_float = False
    if not is_float:
        yield "data_types.grad_accum_dtype", "it must be fp32, bf16 or fp16"
    if parsed.steps_per_print == 0:
        yield "steps_per_print", "it must be above 0"
    has_workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG") in (":4096:8", ":16:8")
    if parsed.deterministic_mode and not (has_workspace and torch.cuda.is_available()):
        yield "deterministic_mode", "it needs an NVIDIA GPU, and CUBLAS_WORKSPACE_CONFIG=:4096:8"


def _unknown_keys(config: dict[str, Any]) -> Iterator[Finding]:
    """The keys that DeepSpeed never looks up."""
    top = _Watched(ANY_BATCH)
    _parse(top)
    unknown = [(name, top.asked) for name in config if name not in top.asked]
    for name, section in config.items():
        if name in top.asked and isinstance(section, dict):
            watched = _Watched(section | {"no such key": 0})
            with contextlib.suppress(Exception):  # this section refuses unknown keys by itself
                _parse(ANY_BATCH | {name: watched})
                if watched.asked:
                    unknown += [(f"{name}.{key}", watched.asked) for key in section if key not in watched.asked]
    for key, known in unknown:
        hint = f"Remove it, or move it to its section.{nearest(key.rpartition('.')[2], known)}"
        fix = CHECKPOINTING_FIX if "checkpointing" in key else hint
        yield Finding("warning", key, "DeepSpeed has no such key, and ignores it in silence.", fix)


class _Watched(dict[str, Any]):
    """Remembers the keys that it is asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def keys(self) -> Any:
        return self  # so that `key in config.keys()` is seen too

    def __copy__(self) -> "_Watched":
        return self
