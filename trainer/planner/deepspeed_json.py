"""A user's own DeepSpeed JSON: the plan keys that it fixes, and which of its keys a run takes, ignores or refuses."""

from collections.abc import Iterator
from typing import Any

from trainer.config import PlanConfig
from trainer.core.config import Precision, Settings, Train
from trainer.core.errors import BadInput
from trainer.engines.deepspeed.config import OFFLOADED, base_config
from trainer.utils.schema import flatten, merge

ZERO = "zero_optimization"
STAGE = f"{ZERO}.stage"
# DeepSpeed takes each of these with or without "stage3_", but not both at once.
STAGE_3 = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "gather_16bit_weights_on_model_save",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
)
ALIASES = {name: f"stage3_{name}" for name in STAGE_3} | {
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"
}
# The recipe's `train` decides these, whatever a JSON says.
RECIPE_OWNS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "plan.micro_batch",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "optimizer": "train.lr",
    "scheduler": "train.schedule",
    "gradient_clipping": "train.clip",
}
# The one value that each of these can have here, and why. Any other is ignored, with a warning.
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
    "wandb.enabled": (False, "the recipe's `wandb` does the logging"),
    "tensorboard.enabled": (False, "the recipe's `wandb` does the logging"),
    "comet.enabled": (False, "the recipe's `wandb` does the logging"),
}
FIXED_AT_STAGE_1 = {
    f"{ZERO}.overlap_comm": (False, "stage 1 exchanges the gradients once, at the end of a step"),
    "data_types.grad_accum_dtype": (None, "stage 1 sums the gradients in the weights' dtype"),
}
# Any other value is refused: the memory model or the checkpoints could not follow it.
UNSUPPORTED = {
    "torch_autocast.enabled": False,
    "amp.enabled": False,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "fp16.fp16_master_weights_and_grads": False,
    f"{ZERO}.offload_optimizer.ratio": 1,
    f"{ZERO}.offload_optimizer.super_offload": False,
    f"{ZERO}.zenflow": None,
    f"{ZERO}.reflow": None,
    f"{ZERO}.zero_quantized_weights": False,
    f"{ZERO}.zero_quantized_nontrainable_weights": False,
    f"{ZERO}.zero_quantized_gradients": False,
    f"{ZERO}.zero_hpz_partition_size": 1,
    "tensor_parallel.autotp_size": 1,
    "tensor_parallel.tp.tp_size": 1,
    "sequence_parallel_size": 1,
    "expert_parallel.enabled": False,
    "quantization.subchannel.enabled": False,
    "compile.deepcompile": False,
    "hybrid_engine.enabled": False,
    "autotuning.enabled": False,
    "data_efficiency.data_routing.random_ltd.enabled": False,
}


def generate(settings: Settings, train: Train, count: int, parameters: int, own: dict[str, Any]) -> dict[str, Any]:
    """The JSON for `settings`, with the user's `own` laid over it."""
    config = normalized(own)
    dropped = {*RECIPE_OWNS, *(key for key, _ in ignored(config, settings.zero_stage))}
    return merge(base_config(settings, train, count, parameters), _without(config, dropped))


def fix_plan_keys(requested: PlanConfig, own: dict[str, Any], default_precision: Precision) -> PlanConfig:
    """The recipe's `plan` keys, with what the user's JSON decides."""
    config = normalized(own)
    flat = flatten(config)
    stage = flat.get(STAGE)
    offloaded = _offloaded(flat, stage or requested.zero_stage)
    fixed: dict[str, Any] = {"engine": "deepspeed"}
    if stage:
        fixed["zero_stage"] = stage
    if offloaded:
        fixed["offload"] = "all" if "param" in offloaded else "optimizer"
    elif flat.get(f"{ZERO}.offload_optimizer.device") == "none" or (stage and not requested.offload):
        fixed["offload"] = "none"
    if pins := [flat[key] for part in offloaded if (key := f"{ZERO}.offload_{part}.pin_memory") in flat]:
        fixed["pin_memory"] = any(pins)
    turned_off = {name for name in ("bf16", "fp16") if flat.get(f"{name}.enabled") is False}
    if half := next((name for name in ("bf16", "fp16") if flat.get(f"{name}.enabled")), None):
        fixed["precision"] = half
    elif len(turned_off) == 2 or (default_precision in turned_off and not requested.precision):
        fixed["precision"] = "fp32"
    for key, value in fixed.items():
        if getattr(requested, key) not in (None, value):
            raise BadInput(
                f"plan.{key} is {getattr(requested, key)}, but the `deepspeed` config makes it {value}. Drop one."
            )
    return PlanConfig.parse(requested.model_dump() | fixed, "plan")


def ignored(config: dict[str, Any], stage: Any) -> Iterator[tuple[str, str]]:
    """Each (dotted key, reason) of a normalized config that a run at `stage` overrules."""
    for key, (fixed, reason) in (FIXED | FIXED_AT_STAGE_1 if stage == 1 else FIXED).items():
        if value_of(config, key) not in (None, fixed):
            yield key, reason


def refused(config: dict[str, Any], requested_stage: int | None) -> Iterator[tuple[str, str]]:
    """Each (dotted key, sentence) for which a run refuses a normalized config."""
    flat = flatten(config)
    unsupported = [key for key, allowed in UNSUPPORTED.items() if value_of(config, key) not in (None, 0, allowed)]
    if flat.get(f"{ZERO}.offload_optimizer.ratio") == 0:  # for the other keys, 0 means off
        unsupported.append(f"{ZERO}.offload_optimizer.ratio")
    unsupported += [key for key, value in flat.items() if key.endswith(".device") and value == "nvme"]
    for key in unsupported:
        yield key, f"{key}={value_of(config, key)} is not supported here. Remove it."
    if flat.get(STAGE) == 0:
        yield STAGE, f"{STAGE} is 0. Set 1 to 3, or use plan.engine=accelerate alone."
    if _offloaded(flat, flat.get(STAGE) or requested_stage) == ["param"]:
        yield f"{ZERO}.offload_param", "offload_param without offload_optimizer is not supported here. Offload both."


def without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """A trainer fills in the "auto" values before DeepSpeed sees them."""
    kept = {key: value for key, value in config.items() if value not in ("auto", None)}
    return {key: without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def normalized(config: dict[str, Any]) -> dict[str, Any]:
    """`config` without its "auto" values, and with each key and value spelt as a generated config spells it."""
    config = _typed(without_auto(config))
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if isinstance(config.get(ZERO), bool):  # the oldest form
        config[ZERO] = without_auto({"stage": int(config[ZERO]), "allgather_bucket_size": config.get("allgather_size")})
    if isinstance(config.get(ZERO), dict):
        config[ZERO] = zero = {ALIASES.get(key, key): value for key, value in config[ZERO].items()}
        pin = without_auto({"pin_memory": zero.pop("cpu_offload_use_pin_memory", None)})
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if zero.pop(old, False):
                zero.setdefault(new, {"device": "cpu", **pin})
    return config


def value_of(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _offloaded(flat: dict[str, Any], stage: Any) -> list[str]:
    parts = OFFLOADED["all" if stage in (None, 3) else "optimizer"]  # DeepSpeed ignores offload_param below stage 3
    return [part for part in parts if flat.get(f"{ZERO}.offload_{part}.device") == "cpu"]


def _without(config: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    """`config` without `keys`. Empty sections are dropped too, or merging would clear the generated ones."""
    kept = {key: value for key, value in config.items() if f"{prefix}{key}" not in keys}
    kept |= {key: _without(value, keys, f"{prefix}{key}.") for key, value in kept.items() if isinstance(value, dict)}
    return {key: value for key, value in kept.items() if value != {}}


def _typed(value: Any) -> Any:
    """Converts values to the types that DeepSpeed means. JSON's 1e9, say, is a float, but it counts elements."""
    if isinstance(value, dict):
        return {key: item if key.endswith(("_name", "_path")) else _typed(item) for key, item in value.items()}
    if isinstance(value, str):
        return int(value) if value.isdecimal() else {"true": True, "false": False}.get(value.lower(), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
