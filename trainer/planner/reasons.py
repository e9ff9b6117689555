"""Why each choice of a plan was made, in a sentence."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.config import Wishes
from trainer.hardware.limits import Machine
from trainer.objective import DTYPES
from trainer.optimizer import MOMENTS
from trainer.planner.profile import Profile
from trainer.plans import GIB, Plan
from trainer.terminal import counted


def give_reasons(
    plan: Plan, wishes: Wishes, profile: Profile, machine: Machine, passed_over: list[Plan], rows: int
) -> Iterator[str]:
    """`rows` is a device's share of a step."""
    if fixed := wishes.fixed():
        yield f"Kept as you set them: {', '.join(f'{key}={value}'.lower() for key, value in fixed.items())}."
    if wishes.precision is None:
        yield _precision(plan, machine)
    if len(wishes.layouts()) > 1:
        yield _layout(plan, passed_over)
    if plan.offload != "none" and machine.card.is_gpu and wishes.pin_memory is None:
        yield _pinning(plan)
    yield _checkpointing(plan, profile, chosen=wishes.checkpointing is None)
    if wishes.micro_batch is None:
        yield _micro_batch(plan, profile)
    yield _zero_saving(plan, profile, rows)
    if profile.method == "measured":
        yield f"Activations are measured on real rows: a trace fails ({profile.obstacle})."


def _precision(plan: Plan, machine: Machine) -> str:
    return {
        "fp32": "fp32, because there is no GPU.",
        "bf16": f"bf16 over fp32 master weights, because a {plan.card} computes in it and it needs no loss scale.",
        "fp16": f"fp16 with loss scaling, because capability {machine.card.capability} has no bf16.",
    }[plan.precision]


def _layout(plan: Plan, passed_over: list[Plan]) -> str:
    if not plan.in_memory:
        return "No engine, stage or offload fits; this one comes nearest."
    if plan.engine == "accelerate":
        return "Accelerate, because the model's states fit unsharded, which is fastest."
    offload = {"none": "no offload", "optimizer": "the optimizer offloaded", "all": "everything offloaded"}
    chosen = f"DeepSpeed ZeRO-{plan.zero_stage} with {offload[plan.offload]}"
    if not passed_over:
        return f"{chosen}, the fastest of those that you left open."
    rival = passed_over[-1]
    memory = rival.device if rival.device.limit_gib else rival.host
    name = "Accelerate" if rival.engine == "accelerate" else f"ZeRO with {offload[rival.offload]}"
    return (
        f"{chosen}, because {name} does not fit: it needs {memory.peak_gib:.1f} of {memory.limit_gib:.1f} GiB of "
        f"{memory.name} before any activations, and {memory.margin:.0%} is kept free."
    )


def _pinning(plan: Plan) -> str:
    if plan.pin_memory:
        return "Offloaded memory is pinned, for faster copies, because it fits with the allocator's rounding."
    return "Nothing is pinned, because the allocator's rounding would not fit in host RAM."


def _checkpointing(plan: Plan, profile: Profile, chosen: bool) -> str:
    blocks = " and ".join(f"{count} {name}" for name, count in profile.blocks.items())
    if not blocks:
        return (
            "Checkpointing would save nothing: the model has no repeated blocks. Task.checkpoint_blocks can name some."
        )
    if not plan.checkpointing:
        why = ", because it is not needed" if chosen and plan.fits else ""
        return f"No checkpointing{why}; it would recompute {blocks} blocks."
    without = profile.cost(replace(plan, checkpointing=False)).peak / GIB
    return (
        f"Checkpointing recomputes {blocks} blocks, which cuts activations from {without:.1f} to "
        f"{profile.cost(plan).peak / GIB:.1f} GiB."
    )


def _micro_batch(plan: Plan, profile: Profile) -> str:
    why = "the most that fit, for BatchNorm's sake" if profile.has_batch_norm else "more would not fit, or gain little"
    return f"Micro-batches of {counted(plan.micro_batch, plan.size_unit)} a device: {why}."


def _zero_saving(plan: Plan, profile: Profile, rows: int) -> str:
    """Sharding divides the model's states among the devices, and nothing else."""
    states = (
        plan.trainable * 4 * (2 + len(MOMENTS)) + (plan.parameters - plan.trainable) * DTYPES[plan.precision].itemsize
    )
    if plan.count == 1 and plan.size_unit != "rows":
        return "On one device ZeRO has nothing to shard; only offload can move the model's states."
    saving = states * (1 - 1 / plan.count) / GIB
    sentence = f"ZeRO could save at most {saving:.1f} GiB a device, of {states / GIB:.1f} GiB of model states"
    plain = profile.cost(replace(plan, checkpointing=False))
    whole = plain.peak / max(plan.micro_batch, profile.row_size) * rows * profile.row_size / GIB
    if plan.size_unit == "rows" and whole > max(states / GIB, 0.1):
        return (
            f"Activations dominate: a device's whole share of a step would take about {whole:.1f} GiB of them. "
            f"{sentence}, and does not shrink activations; micro-batches and checkpointing do."
        )
    return f"{sentence}, and none of the activations."
