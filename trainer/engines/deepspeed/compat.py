"""Patches to DeepSpeed, and uses of its private API. tests/engines/test_compat.py checks that they still apply.

The only others are in `ReductionOrder`, in guards.py. `zero` is the optimizer that deepspeed.initialize returns.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.zero import parameter_offload
from deepspeed.utils import groups
from torch import Tensor, nn

from trainer.core.config import Settings
from trainer.core.engine import LossScale
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.precision import held_as
from trainer.core.torch_utils import pinned
from trainer.core.utils import environment, patched, swap
from trainer.engines.any_optimizer import Place


@contextmanager
def adapted(settings: Settings, group: Group) -> Iterator[None]:
    """Patches DeepSpeed for the length of a run."""
    accelerator = deepspeed.get_accelerator()
    pin = accelerator.pin_memory

    def pin_as_planned(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # DeepSpeed pins ZeRO-3's offloaded weights whatever its config says, and crashes if pinning fails.
        return pinned(tensor, lambda t: pin(t, *args, **kwargs)) if settings.pin_memory else tensor

    ranks = {"RANK": group.rank, "WORLD_SIZE": group.size, "LOCAL_RANK": group.device.index or 0}
    with ExitStack() as patches:
        patches.enter_context(environment({name: str(value) for name, value in ranks.items()}))
        patches.enter_context(patched(accelerator, "pin_memory", pin_as_planned))
        # On a CPU, DeepSpeed would compile a shared-memory all-reduce. Skip it, so that a run needs no compiler.
        patches.enter_context(patched(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None))
        # ZeRO-3 replaces F.linear and never restores it. This no-op patch restores it at the end of the run.
        patches.enter_context(patched(nn.functional, "linear", nn.functional.linear))
        # ZeRO-3's global stack of running modules keeps any module that exits by an exception, which leaks the model.
        # Activation checkpointing ends every recomputation with an exception, so give each run its own stack.
        patches.enter_context(patched(parameter_offload, "FWD_MODULE_STACK", []))
        if group.device.type == "cpu":  # DeepSpeed refuses fp16 on some CPUs, but torch can run it on all of them
            patches.enter_context(patched(accelerator, "is_fp16_supported", lambda: True))
        yield


@contextmanager
def process_group(group: Group) -> Iterator[None]:
    """Gives DeepSpeed a process group, even for one rank. The clone that it would make itself loses our timeout."""
    with ExitStack() as undo:
        if not dist.is_initialized():
            undo.enter_context(patched(sys, "excepthook", sys.excepthook))  # init_process_group replaces the hook
            backend = dist.get_default_backend_for_device(group.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
            undo.enter_context(patched(groups, "_WORLD_GROUP", None))
        groups._WORLD_GROUP = groups._WORLD_GROUP or dist.new_group(timeout=group.collective_timeout)
        groups._WORLD_GROUP.set_timeout(group.collective_timeout)  # the group may be left from an earlier run
        yield


def shard_weights(objective: Objective, settings: Settings, config: dict[str, Any]) -> None:
    """Shards the weights for ZeRO-3, each in the dtype that `held_as` chooses for it."""
    for parameter in objective.parameters():
        parameter.data = parameter.data.contiguous()
        parameter._ds_zero_init_dtype = held_as(parameter, settings, objective.task)  # type: ignore[attr-defined]
    # Do not pin these shards. The optimizer copies them to its own pinned buffers, and torch would keep both pinned.
    with patched(deepspeed.get_accelerator(), "pin_memory", lambda tensor: tensor):
        deepspeed.zero.Init(module=objective, config_dict_or_path=config)


def leave_overflow_to_the_loop(zero: Any, stage: int) -> None:
    zero.loss_scaler.raise_error_at_min_scale = False  # checks.py stops the run on repeated overflows, with advice
    if stage == 3:  # skip ZeRO-3's overflow check: it copies all the gradients, and their norm shows an overflow anyway
        swap(zero, "check_overflow", lambda: None)


def fp32_shards(zero: Any, stage: int) -> list[Tensor]:
    """Returns this rank's flat fp32 shard of each parameter group. These are the tensors that the optimizer steps."""
    return zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups


def running_sums(zero: Any, stage: int) -> dict[Any, Tensor]:
    """Returns the tensors in which ZeRO-2 or ZeRO-3 accumulates this step's gradients."""
    deepspeed.get_accelerator().synchronize()  # offloaded gradients may still be on their way to host RAM
    if stage == 3:  # skip parameters with no gradient yet, since their buffers still hold the last step's
        shards = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return {number: shards[number] for number in sorted(zero._offload_boundary_param_ids)}
    if zero.cpu_offload:
        return {number: total for number, total in enumerate(zero.accumulated_grads_in_cpu) if total is not None}
    return {
        (number, at): total for number, sums in zero.all_grad_tensors.items() for at, total in enumerate(sums or ())
    }


def link_state(zero: Any, stage: int) -> None:
    """Lets DeepSpeed's safe_get and safe_set functions reach optimizer state before step 1, as a resume needs."""
    if stage < 3:
        zero._lazy_init_hp_params_optimizer_state()


def locate(zero: Any, stage: int, parameter: Any, rank: int) -> Place | None:
    if stage == 3:
        number, start, size = zero.grad_position[zero.get_param_id(parameter)]
        held = min(size, parameter.ds_numel - rank * size)  # the rest is padding
        return Place(fp32_shards(zero, 3)[number], slice(start, start + held), rank * size) if held > 0 else None
    if (mapping := getattr(parameter, "_hp_mapping", None)) is None:
        return None
    address, shard = mapping.get_hp_fragment_address(), fp32_shards(zero, stage)[mapping.param_group_index]
    return Place(shard, slice(address.start, address.start + address.numel), mapping.lp_fragment_address.start)


def own_shard(parameter: Any, whole: Tensor, rank: int) -> Tensor:
    """Returns this rank's padded shard of `whole`. ZeRO-3's safe_set_full functions fail on uneven shards."""
    length = parameter.ds_tensor.numel()
    part = whole.flatten()[rank * length :][:length]
    return nn.functional.pad(part, (0, length - len(part)))


def write_shard(parameter: Any, shard: Tensor) -> None:
    """Writes this rank's shard of the model's weight. No safe_set function can write a 16-bit or frozen weight."""
    parameter.ds_tensor.data.copy_(shard)
    if parameter.numel():  # ZeRO-3 keeps small weights gathered, and that copy is now stale
        parameter.partition(has_been_updated=False)


def loss_scale(zero: Any) -> LossScale:
    scaler = zero.loss_scaler
    good_steps = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window if scaler.dynamic else 0
    return LossScale(scaler.cur_scale, good_steps)


def set_loss_scale(zero: Any, scale: LossScale) -> None:
    if (scaler := zero.loss_scaler).dynamic:
        scaler.cur_scale, scaler.last_overflow_iter = scale.value, scaler.cur_iter - scale.good_steps - 1


def before_collectives(zero: Any, objective: nn.Module, reach: Callable[[str], None]) -> None:
    """Patches ZeRO-3, which has no hook for it, to call `reach` with a description before each collective."""
    modules = {module: name for name, module in objective.named_modules()}
    weights: Mapping[Tensor, str] = {weight: name for name, weight in objective.named_parameters()}

    def watch(owner: Any, method: str, describe: Callable[..., str]) -> None:
        def watched(*args: Any, **kwargs: Any) -> Any:
            reach(describe(*args, **kwargs))
            return original(*args, **kwargs)

        original = swap(owner, method, watched)

    def fetching(module: nn.Module, forward: bool) -> str:
        return f"the {'forward' if forward else 'backward'} pass of {modules.get(module) or 'the loss'}"

    watch(zero.parameter_offload.get_param_coordinator(), "fetch_sub_module", fetching)
    watch(zero, "reduce_ready_partitions_and_remove_grads", lambda p: f"the gradient of {weights[p]}")
    watch(zero, "overlapping_partition_gradients_reduce_epilogue", lambda: "the end of the backward pass")
    for weight, name in weights.items():  # covers a weight that is read outside its module's forward
        watch(weight, "all_gather", lambda *_, name=name, **__: f"a read of {name}")
    objective.register_forward_hook(lambda *_: reach("the end of the loss"), prepend=True)
