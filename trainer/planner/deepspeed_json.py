"""Merges a user's own DeepSpeed JSON into a run's config, and checks it, for `doctor` and before a run.

An error is for a key that would stop DeepSpeed or this trainer. A warning is for a key that does nothing, or costs more
than it seems to. The checks ask the installed DeepSpeed what it accepts, so no copy of its schema is kept here.
"""

import copy
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from trainer.config import Config, PlanConfig
from trainer.core.config import Precision, Settings, Train
from trainer.core.errors import BadInput, first_line, nearest
from trainer.engines.deepspeed import require_deepspeed
from trainer.engines.deepspeed.config import OFFLOADED, base_config
from trainer.utils import files
from trainer.utils.schema import Finding, flatten, merge

ZERO = "zero_optimization"
STAGE = f"{ZERO}.stage"
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ANY_BATCH = {"train_micro_batch_size_per_gpu": 1}  # DeepSpeed accepts no config without a batch size
FLOATS = ("fp32", "float32", "float", "bf16", "bfloat16", "fp16", "float16", "half")
CHECKPOINTING_FIX = "Remove it, and turn it on in the model or its trainer: here, plan.checkpointing=true."

# DeepSpeed keys that are ignored in a user's JSON, each with the recipe key that decides it instead.
RECIPE_OWNS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "plan.micro_batch",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "optimizer": "train.lr",
    "scheduler": "train.schedule",
    "gradient_clipping": "train.clip",
}
# For each key, the only value that a run allows, and why. Any other value is ignored, with a warning.
FIXED = {
    "zero_force_ds_cpu_optimizer": (False, "the optimizer is the recipe's, and needs no compiler"),
    "zero_allow_untested_optimizer": (True, "the optimizer is the recipe's"),
    "prescale_gradients": (False, "the loop scales the gradients"),
    "gradient_predivide_factor": (1, "the loop scales the gradients"),
    "gradient_allreduce_op": ("mean", "the loop needs the mean of the ranks' gradients"),
    "fp16.auto_cast": (False, "the loop casts the batch"),
    "data_types.param_dtype": (None, "plan.precision decides it"),
    "data_types.buffer_dtype": (None, "buffers keep the model's own dtype"),
    "data_types.keep_in_fp32_modules": ([], "plan.precision decides the weights' dtype"),
    f"{ZERO}.compute_grad_norm": (True, "the norm is logged, and shows an overflow"),
    f"{ZERO}.ignore_unused_parameters": (True, "a model may have parameters that a batch does not reach"),
    f"{ZERO}.stage3_module_granularity_threshold": (0, "the plan is for weights that are gathered module by module"),
    **{f"{name}.enabled": (False, "the recipe's `wandb` does the logs") for name in ("wandb", "tensorboard", "comet")},
}
FIXED_AT_STAGE_1 = {
    f"{ZERO}.overlap_comm": (False, "stage 1 exchanges the gradients once, at the end of a step"),
    "data_types.grad_accum_dtype": (None, "stage 1 sums the gradients in the weights' dtype"),
}
# A run refuses these features, since neither the memory model nor saved checkpoints account for them.
MUST_BE_OFF = f"""
    torch_autocast.enabled amp.enabled
    bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states fp16.fp16_master_weights_and_grads
    {ZERO}.offload_optimizer.super_offload {ZERO}.zenflow {ZERO}.reflow {ZERO}.legacy_stage1
    {ZERO}.zero_quantized_weights {ZERO}.zero_quantized_nontrainable_weights {ZERO}.zero_quantized_gradients
    expert_parallel.enabled quantization.subchannel.enabled compile.deepcompile hybrid_engine.enabled
    autotuning.enabled data_efficiency.data_routing.random_ltd.enabled
""".split()
MUST_BE_ONE_GPU = f"""
    {ZERO}.zero_hpz_partition_size tensor_parallel.autotp_size tensor_parallel.tp.tp_size sequence_parallel_size
""".split()

# Merging the user's JSON into a run's config


def generate(settings: Settings, train: Train, count: int, parameters: int, own: dict[str, Any]) -> dict[str, Any]:
    """Builds the DeepSpeed config for `settings`, then overrides it with the allowed keys of `own`, the user's JSON."""
    config = normalized(own)
    dropped = {*RECIPE_OWNS, *_ignored(config, settings.zero_stage)}
    return merge(base_config(settings, train, count, parameters), _without(config, dropped))


def fix_plan_keys(requested: PlanConfig, own: dict[str, Any], default_precision: Precision) -> PlanConfig:
    """Returns the recipe's `plan` keys plus those that the user's JSON implies. Raises BadInput if the two conflict."""
    flat = flatten(normalized(own))
    stage = flat.get(STAGE)
    offloaded = _offloaded(flat, stage or requested.zero_stage)
    fixed: dict[str, Any] = {"engine": "deepspeed"}
    if stage:
        fixed["zero_stage"] = stage
    if offloaded:
        fixed["offload"] = "all" if "param" in offloaded else "optimizer"
    elif flat.get(f"{ZERO}.offload_optimizer.device") == "none" or (stage and not requested.offload):
        fixed["offload"] = "none"
    if pin_keys := flat.keys() & {f"{ZERO}.offload_{part}.pin_memory" for part in offloaded}:
        fixed["pin_memory"] = any(flat[key] for key in pin_keys)
    turned_off = {name for name in ("bf16", "fp16") if flat.get(f"{name}.enabled") is False}
    if half := next((name for name in ("bf16", "fp16") if flat.get(f"{name}.enabled")), None):
        fixed["precision"] = half
    elif len(turned_off) == 2 or (default_precision in turned_off and not requested.precision):
        fixed["precision"] = "fp32"
    for key, value in fixed.items():
        if (asked := getattr(requested, key)) not in (None, value):
            raise BadInput(f"plan.{key} is {asked}, but the `deepspeed` config makes it {value}. Drop one.")
    return PlanConfig.parse(requested.model_dump() | fixed, "plan")


def normalized(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` without its "auto" values, and with legacy keys and aliases renamed as in a generated config."""
    config = _typed(_without_auto(config))
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if isinstance(config.get(ZERO), bool):  # legacy form: true means stage 1
        bucket = config.get("allgather_size")
        config[ZERO] = _without_auto({"stage": int(config[ZERO]), "allgather_bucket_size": bucket})
    if isinstance(config.get(ZERO), dict):
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        # DeepSpeed accepts some keys with or without the "stage3_" prefix, but refuses both spellings at once.
        aliases = {name: field.alias for name, field in DeepSpeedZeroConfig.model_fields.items() if field.alias}
        config[ZERO] = zero = {aliases.get(key, key): value for key, value in config[ZERO].items()}
        pin = _without_auto({"pin_memory": zero.pop("cpu_offload_use_pin_memory", None)})
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if zero.pop(old, False):
                zero.setdefault(new, {"device": "cpu", **pin})
    return config


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Drops null and "auto" values. DeepSpeed never sees "auto", since the calling trainer fills it in first."""
    kept = {key: value for key, value in config.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _typed(value: Any) -> Any:
    """Converts values to the types that DeepSpeed expects: "true" to a bool, and "8" or the float 1e9 to an int."""
    if isinstance(value, dict):
        return {key: item if key.endswith(("_name", "_path")) else _typed(item) for key, item in value.items()}
    if isinstance(value, str):
        return int(value) if value.isdecimal() else {"true": True, "false": False}.get(value.lower(), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _without(config: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    """Returns `config` without the dotted `keys`. Empty sections go too, or merging would clear the generated ones."""
    kept = {key: value for key, value in config.items() if f"{prefix}{key}" not in keys}
    kept |= {key: _without(value, keys, f"{prefix}{key}.") for key, value in kept.items() if isinstance(value, dict)}
    return {key: value for key, value in kept.items() if value != {}}


def _value(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _offloaded(flat: dict[str, Any], stage: Any) -> list[str]:
    parts = OFFLOADED["all" if stage in (None, 3) else "optimizer"]  # DeepSpeed ignores offload_param below stage 3
    return [part for part in parts if flat.get(f"{ZERO}.offload_{part}.device") == "cpu"]


def _ignored(config: dict[str, Any], stage: Any) -> dict[str, str]:
    """Returns the keys of `config` whose values a run at `stage` overrides, each with the reason."""
    rules = FIXED | FIXED_AT_STAGE_1 if stage == 1 else FIXED
    return {key: reason for key, (fixed, reason) in rules.items() if _value(config, key) not in (None, fixed)}


# The checks


def check_file(path: Path) -> list[Finding]:
    """Checks a JSON file for `doctor`. It may be for another trainer, so batch sizes and optimizer are checked too."""
    try:
        own = files.read_json(path)
    except BadInput as error:
        return [Finding("error", str(path), str(error), "Name a file that holds one JSON object.")]
    try:
        require_deepspeed()
    except BadInput as error:
        return [Finding("error", "deepspeed", str(error), "Then check the file again.")]
    found = [*_batch_errors(own), *_findings(own, requested_stage=None)]
    try:
        json.loads(path.read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        message = f"Line {error.lineno} is not strict JSON ({error.msg}), so transformers and Accelerate refuse it."
        found.append(Finding("warning", str(path), message, "Remove the trailing comma, comment or byte-order mark."))
    if not any(_value(own, f"{name}.enabled") for name in ("fp16", "bf16", "bfloat16", "torch_autocast", "amp")):
        message = "Mixed precision is off, so activations take twice the memory, and the GPU is several times slower."
        found.append(Finding("warning", "bf16.enabled", message, "Enable bf16, or fp16 on a V100."))
    if any(finding.level == "error" for finding in found):
        return found
    # A run merges the file into a generated config, so check that result at every ZeRO stage that the file allows.
    fixed, merged_errors = fix_plan_keys(PlanConfig(), own, "fp32"), set[Finding]()
    open_stages = [3] if fixed.offload == "all" else [1, 2, 3]
    for stage in [fixed.zero_stage] if fixed.zero_stage else open_stages:
        settings = Settings("deepspeed", stage, fixed.offload or "none", precision=fixed.precision or "fp32")
        merged_errors.update(_deepspeed_errors(generate(settings, Train(), 1, 10**9, own)))
    return found + sorted(merged_errors, key=str)


def check_recipe(recipe: Config) -> list[str]:
    """Checks the recipe's `deepspeed` section. Returns the warnings, and raises BadInput if there are errors."""
    require_deepspeed()
    own = recipe.deepspeed
    found = list(_findings({key: own[key] for key in own if key not in RECIPE_OWNS}, recipe.plan.zero_stage))
    _refuse(finding for finding in found if finding.level == "error")
    warnings = [f"deepspeed: {finding}" for finding in found if finding.level == "warning"]
    agreed = {"train_batch_size": recipe.train.batch_size, "gradient_clipping": recipe.train.clip}
    for key, owner in RECIPE_OWNS.items():
        if own.get(key, "auto") not in ("auto", agreed.get(key)):
            warnings.append(f"deepspeed: {key} is ignored, since the recipe decides it. Set {owner}.")
    return warnings


def check_merged(settings: Settings, merged: dict[str, Any]) -> None:
    """Checks, before the model loads, that `merged` keeps the plan's offload and precision and DeepSpeed accepts it."""
    require_deepspeed()
    offloaded = OFFLOADED[settings.offload]
    needed: dict[str, Any] = {f"{ZERO}.offload_{part}.device": ("cpu", "offload") for part in offloaded}
    if settings.precision != "fp32":
        needed[f"{settings.precision}.enabled"] = (True, "precision")
    _refuse(
        f"{key} is {_value(merged, key)}, but plan.{choice} is {getattr(settings, choice)}. Remove the key, or set "
        f"another plan.{choice}."
        for key, (value, choice) in needed.items()
        if _value(merged, key) != value
    )
    _refuse(_deepspeed_errors(merged))


def _refuse(errors: Iterable[Finding | str]) -> None:
    if lines := [f"deepspeed: {error}" for error in errors]:
        raise BadInput("\n".join(lines))


def _findings(own: dict[str, Any], requested_stage: int | None) -> Iterator[Finding]:
    written = {key: value for key, value in _without_auto(own).items() if key not in BATCH_KEYS}
    yield from _deepspeed_errors(written)
    yield from _unknown_keys(written)
    config = normalized(written)
    flat = flatten(config)
    yield from _idle_keys(flat)
    yield from _costly_keys(flat)

    refused = [key for key in MUST_BE_OFF if _value(config, key) not in (None, False)]
    refused += [key for key in MUST_BE_ONE_GPU if flat.get(key, 1) not in (0, 1)]
    refused += [key for key, value in flat.items() if key.endswith(".device") and value == "nvme"]
    if flat.get(f"{ZERO}.offload_optimizer.ratio", 1) != 1:
        refused.append(f"{ZERO}.offload_optimizer.ratio")
    for key in refused:
        yield Finding("error", key, f"This trainer does not support {_value(config, key)} there.", "Remove it.")
    if flat.get(STAGE) == 0:
        yield Finding("error", STAGE, "This trainer does not run stage 0.", "Set 1 to 3, or plan.engine=accelerate.")
    if _offloaded(flat, flat.get(STAGE) or requested_stage) == ["param"]:
        yield Finding("error", f"{ZERO}.offload_param", "This trainer needs offload_optimizer with it.", "Set both.")
    for key, reason in _ignored(config, flat.get(STAGE)).items():
        yield Finding("warning", key, f"In this trainer, {key} is ignored: {reason}.", "Remove it.")


def _batch_errors(config: dict[str, Any]) -> Iterator[Finding]:
    given = {key: config[key] for key in BATCH_KEYS if config.get(key, "auto") != "auto"}
    wrong = [key for key, value in given.items() if type(value) not in (int, float) or value < 1 or value % 1]
    for key in wrong:
        yield Finding("error", key, f"It is {given[key]!r}, but must be a whole number above 0.", "Correct it.")
    total, micro_batch, steps = (given.get(key, 1) for key in BATCH_KEYS)
    if not config.keys() & BATCH_KEYS[:2]:
        yield Finding("error", "train_batch_size", "DeepSpeed needs it or a micro-batch size.", 'Set one, or "auto".')
    elif not wrong and "train_batch_size" in given and total % (micro_batch * steps):
        message = f"It is {total}, no multiple of the micro-batch x gradient_accumulation_steps, {micro_batch * steps}."
        yield Finding("error", "train_batch_size", message, "Set two of the three, and let DeepSpeed derive the other.")


def _idle_keys(flat: dict[str, Any]) -> Iterator[Finding]:
    """Reports settings that DeepSpeed accepts but that have no effect."""
    if any(key.startswith("activation_checkpointing") for key in flat):
        message = "It does nothing unless the model itself calls DeepSpeed's checkpoint function, which few do."
        yield Finding("warning", "activation_checkpointing", message, CHECKPOINTING_FIX)
    least_stages = {key: 3 for key in flat if key.startswith(f"{ZERO}.stage3_")}
    for section, least in ((f"{ZERO}.offload_optimizer", 1), (f"{ZERO}.offload_param", 3)):
        target = flat.get(f"{section}.device", "none")
        if target != "none":
            least_stages[section] = least
        elif flat.get(f"{section}.pin_memory"):
            yield Finding("warning", section, "It does nothing without a `device`.", 'Set that to "cpu".')
        if target == "nvme" and not flat.get(f"{section}.nvme_path"):
            yield Finding("error", f"{section}.nvme_path", "NVMe offload needs a folder.", "Name one on a fast disk.")
    for key, least in least_stages.items():
        if flat.get(STAGE, 0) in range(least):
            yield Finding("warning", key, f"It does nothing below stage {least}.", f"Remove it, or raise {STAGE}.")
    on_nvme = "nvme" in flat.values()
    for key in ("aio.block_size", "aio.queue_depth"):
        if flat.get(key) == 0:
            yield Finding("error" if on_nvme else "warning", key, "At 0, nothing is read or written.", "Remove it.")
    if not on_nvme and any(key.startswith("aio.") for key in flat):
        yield Finding("warning", "aio", "It does nothing without NVMe offload.", "Remove it.")


def _costly_keys(flat: dict[str, Any]) -> Iterator[Finding]:
    stage = flat.get(STAGE, 0)
    for name in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
        if isinstance(size := flat.get(f"{ZERO}.{name}"), int | float) and size > 1e8:
            message = (
                f"A bucket can take {4 * size / 2**30:.1f} GiB in fp32 on every GPU, and overlap_comm doubles the one "
                "for gradients. On a small model that is more than ZeRO saves."
            )
            yield Finding("warning", f"{ZERO}.{name}", message, "Set it to 3e7 or less.")
    if stage != 1 and flat.get("data_types.grad_accum_dtype") in ("fp32", "float32", "float"):
        message = "In fp32, the gradients of a 16-bit run take twice the memory that a plan allows for them."
        yield Finding("warning", "data_types.grad_accum_dtype", message, "Remove it if memory is tight.")
    sub_group = f"{ZERO}.sub_group_size"
    if stage == 3 and isinstance(size := flat.get(sub_group, 1e9), int | float) and size > 2e8:
        message = f"Each optimizer step needs a temporary of up to {4 * size / 1e9:.0f} GB, at {size:.0e} elements."
        yield Finding("warning" if sub_group in flat else "note", sub_group, message, "Set it to 1e8.")
    offload = f"{ZERO}.offload_optimizer"
    if flat.get(f"{offload}.device") == "cpu":
        message = "Offload holds 18 to 20 bytes of host RAM for each parameter: about 50 GiB for a 2.8B model."
        yield Finding("note", offload, message, "`plan RECIPE deepspeed=FILE` itemises it.")
        if flat.get(f"{offload}.pin_memory", True):
            message = "Pinning, which is on by default, rounds each block up to a power of two; a large one can fail."
            yield Finding("warning", f"{offload}.pin_memory", message, "Set it to false if host RAM is tight.")
    if stage == 3 and flat.get(f"{ZERO}.offload_param.device") == "cpu":
        message = "DeepSpeed pins offloaded parameters whatever this says. This trainer follows plan.pin_memory."
        yield Finding("note", f"{ZERO}.offload_param.pin_memory", message, "Allow for it in host RAM.")


# Asking the installed DeepSpeed


def _deepspeed_errors(config: dict[str, Any]) -> list[Finding]:
    """Lists what DeepSpeed rejects. It stops at its first error, so sections are added one at a time, ZeRO's first."""
    from deepspeed.runtime.config import DeepSpeedConfig

    accepted: dict[str, Any] = dict(ANY_BATCH)
    faults: dict[str, str] = {}
    for name in sorted(config, key=lambda name: name != ZERO):
        try:
            DeepSpeedConfig(copy.deepcopy(accepted | {name: config[name]}))
            accepted[name] = config[name]
        except ValidationError as error:
            for fault in error.errors():
                key = ".".join([name, *map(str, fault["loc"])])
                faults[key] = "it has no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
        except Exception as error:  # DeepSpeed raises assertions and errors of every kind
            faults[name] = first_line(error)

    # DeepSpeed's config classes accept the values below, but its engine rejects them later.
    parsed = DeepSpeedConfig(copy.deepcopy(accepted))
    if parsed.zero_config.stage < 3 and parsed.zero_config.allgather_bucket_size % 2:
        faults[f"{ZERO}.allgather_bucket_size"] = "it must be even"
    if str(parsed.grad_accum_dtype or "fp32").removeprefix("torch.") not in FLOATS:
        faults["data_types.grad_accum_dtype"] = "it must be fp32, bf16 or fp16"
    if parsed.steps_per_print == 0:
        faults["steps_per_print"] = "it must be above 0"
    has_workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG") in (":4096:8", ":16:8")
    if parsed.deterministic_mode and not (has_workspace and torch.cuda.is_available()):
        faults["deterministic_mode"] = "it needs an NVIDIA GPU, and CUBLAS_WORKSPACE_CONFIG=:4096:8"
    return [Finding("error", key, f"DeepSpeed refuses it: {why}.", "Correct it.") for key, why in faults.items()]


def _unknown_keys(config: dict[str, Any]) -> Iterator[Finding]:
    """Reports keys that DeepSpeed never reads. It has no list of valid keys, so its lookups are recorded instead."""
    from deepspeed.runtime.config import DeepSpeedConfig

    top = _Watched(ANY_BATCH)
    DeepSpeedConfig(top)
    unknown = [(name, top.asked) for name in config if name not in top.asked]
    for name, section in config.items():
        if name in top.asked and isinstance(section, dict):
            watched = _Watched(section | {"no such key": 0})
            with suppress(Exception):  # if the made-up key raises, DeepSpeed itself checks this section's keys
                DeepSpeedConfig(ANY_BATCH | {name: watched})
                if watched.asked:
                    unknown += [(f"{name}.{key}", watched.asked) for key in section if key not in watched.asked]
    for key, known in unknown:
        hint = f"Remove it, or move it to its section.{nearest(key.rpartition('.')[2], known)}"
        fix = CHECKPOINTING_FIX if "checkpointing" in key else hint
        yield Finding("warning", key, "DeepSpeed has no such key, and ignores it in silence.", fix)


class _Watched(dict[str, Any]):
    """A dict that records in `asked` every key that is looked up."""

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
        return self  # so that `key in config.keys()` is recorded too

    def __copy__(self) -> "_Watched":
        return self
