"""The table of layouts, and which of them a recipe allows. No torch import, so that a bad recipe is refused quickly."""

from dataclasses import dataclass
from pathlib import Path

from trainer.config import Config, PlanConfig
from trainer.core.config import Offload, Settings
from trainer.core.errors import BadInput, nearest


@dataclass(frozen=True)
class Layout:
    """One way to spread the weights, the gradients and the optimizer's state over the GPUs and host RAM."""

    engine: str
    zero_stage: int
    offload: Offload
    name: str

    @property
    def takes_fp32_weights(self) -> bool:
        """Whether the model's weights can stay in fp32 under mixed precision."""
        return self.engine == "accelerate"

    @property
    def pages(self) -> bool:
        """Whether the optimizer's state can be paged to host RAM, that is, `plan.paged_share` can be above 0."""
        return self.offload == "none"


LAYOUTS = [  # simplest first
    Layout("accelerate", 0, "none", "Accelerate"),
    Layout("deepspeed", 1, "none", "DeepSpeed ZeRO-1"),
    Layout("deepspeed", 2, "none", "DeepSpeed ZeRO-2"),
    Layout("deepspeed", 3, "none", "DeepSpeed ZeRO-3"),
    Layout("deepspeed", 2, "optimizer", "DeepSpeed ZeRO-2 with the optimizer offloaded"),
    Layout("deepspeed", 1, "optimizer", "DeepSpeed ZeRO-1 with the optimizer offloaded"),
    Layout("deepspeed", 3, "optimizer", "DeepSpeed ZeRO-3 with the optimizer offloaded"),
    Layout("deepspeed", 3, "all", "DeepSpeed ZeRO-3 with everything offloaded"),
]
RULES = (
    "Accelerate is stage 0 with no offload. DeepSpeed is stages 1 to 3, offload=all needs stage 3, an offloaded "
    "optimizer is not paged, and DeepSpeed always has half weights in bf16 and fp16."
)
HAS_DEEPSPEED = (Path(__file__).parents[1] / "engines/deepspeed/engine.py").exists()  # a fork may delete the folder
ENGINES = ["accelerate", "deepspeed"] if HAS_DEEPSPEED else ["accelerate"]


def layout_of(settings: Settings) -> Layout:
    key = settings.engine, settings.zero_stage, settings.offload
    return next(layout for layout in LAYOUTS if (layout.engine, layout.zero_stage, layout.offload) == key)


def allowed_layouts(plan: PlanConfig) -> list[Layout]:
    """Returns the layouts that the recipe allows, simplest first. Raises BadInput if there are none."""
    needs_fp32_weights = plan.half_weights is False and plan.precision in ("bf16", "fp16")
    allowed = [
        layout
        for layout in LAYOUTS
        if layout.engine in ENGINES
        if all(getattr(plan, key) in (None, getattr(layout, key)) for key in ("engine", "zero_stage", "offload"))
        if (layout.pages or not plan.paged_share) and (layout.takes_fp32_weights or not needs_fp32_weights)
    ]
    if allowed:
        return allowed
    fixed = plan.model_dump(include={"engine", "zero_stage", "offload", "half_weights", "paged_share"})
    keys = " and ".join(f"plan.{key}={value}".lower() for key, value in fixed.items() if value is not None)
    raise BadInput(f"{keys} contradict each other. {RULES}")


def deepspeed_key(config: Config) -> str | None:
    """Returns the recipe key that explicitly asks for DeepSpeed, or None if no key does."""
    plan = config.plan
    keys = {
        "plan.engine=deepspeed": plan.engine == "deepspeed",
        "`deepspeed`": config.deepspeed,
        "plan.zero_stage": plan.zero_stage,
        "plan.offload": plan.offload not in (None, "none"),
    }
    return next((key for key, is_set in keys.items() if is_set), None)


def check_recipe(config: Config) -> None:
    if not HAS_DEEPSPEED and (key := deepspeed_key(config)):
        raise BadInput(f"The recipe's {key} needs trainer/engines/deepspeed/, which this copy lacks. Remove the key.")
    if (engine := config.plan.engine) and engine not in ENGINES:
        hint = nearest(engine, ENGINES)
        raise BadInput(f"plan.engine is {engine!r}, but it should be auto, {' or '.join(ENGINES)}.{hint}")
    allowed_layouts(config.plan)


def can_be_leaner(plan: PlanConfig) -> bool:
    """Whether the recipe leaves on auto any setting that the planner could change to save GPU memory."""
    may_page = plan.paged_share is None and plan.offload is None
    may_offload = plan.offload_activations is None and plan.checkpointing is True
    return may_page or may_offload or len(allowed_layouts(plan)) > 1 or None in (plan.checkpointing, plan.micro_batch)
