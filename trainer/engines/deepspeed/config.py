"""Translates `Settings` into DeepSpeed's JSON config."""

from typing import Any

from trainer.core.config import Settings, Train
from trainer.core.engine import INITIAL_SCALE_POWER, SCALE_WINDOW

OFFLOADED = {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}  # by `plan.offload`


def base_config(settings: Settings, train: Train, count: int, parameters: int) -> dict[str, Any]:
    """Returns DeepSpeed's config for `count` ranks and a model with this many trainable `parameters`."""
    # DeepSpeed's default buffers, of 5e8 and 1e9 elements, are allocated in full, and can cost more than ZeRO saves.
    bucket = min(max(parameters // 64, 2**16), 2**25)
    bucket -= bucket % 2  # DeepSpeed takes only an even size
    zero: dict[str, Any] = {
        "stage": settings.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "sub_group_size": min(max(parameters // count // 16, 2**20), 2**26),
        "overlap_comm": settings.zero_stage > 1 and count > 1 and settings.offload == "none",
    }
    if settings.zero_stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * bucket,
            "stage3_max_reuse_distance": bucket,
            "stage3_param_persistence_threshold": min(bucket // 64, 10**5),
        }
    for part in OFFLOADED[settings.offload]:
        zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": settings.pin_memory}
    generated = {
        # The loop makes the micro-batches itself, and their number varies by step, so the size here is a placeholder.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.clip,
        "zero_force_ds_cpu_optimizer": False,  # or offload would require DeepSpeed's AdamW, which needs a compiler
        "zero_allow_untested_optimizer": True,  # DeepSpeed refuses optimizer classes that it does not know
        "zero_optimization": zero,
    }
    if settings.precision == "bf16":
        generated["bf16"] = {"enabled": True}
    if settings.precision == "fp16":
        generated["fp16"] = {
            "enabled": True,
            "initial_scale_power": INITIAL_SCALE_POWER,
            "loss_scale_window": SCALE_WINDOW,
            "hysteresis": 1,
        }
    return generated
