"""Checks this machine for problems that would end a run. Run as a module, it is one rank of the all-reduce check."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.cpp_extension import CUDA_HOME

from trainer.cli import launcher
from trainer.config import Hardware
from trainer.core.config import GIB
from trainer.core.errors import TrainerError, first_line
from trainer.runtime import cards, limits, reports, setup
from trainer.runtime.group import WatchedGroup
from trainer.utils.schema import Finding


def check_machine() -> list[Finding]:
    checks = (_cards, _toolchain, _memory, _pinning, _disk, _all_reduce, _wandb)
    return [finding for check in checks for finding in check()]


def has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Whether torch's build runs on this GPU: sm_XY needs the same major version, but PTX runs on any later GPU."""
    built = [(kind, divmod(int(number.rstrip("af")), 10)) for kind, number in (a.split("_") for a in architectures)]
    return any(level <= capability and (kind == "compute" or level[0] == capability[0]) for kind, level in built)


def _cards() -> Iterator[Finding]:
    driver = cards.ask_driver("driver_version")
    reinstall = "`TRAINER_TORCH=auto ./launch.sh doctor` installs the build of torch that suits it (cu126 for a V100)."
    if driver:
        yield Finding("note", "driver", f"NVIDIA driver {driver}.")
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if driver and not hidden:
            yield Finding(
                "error", "cards", f"There is a driver, but torch {torch.__version__} can use no GPU.", reinstall
            )
        else:
            fix = "If this machine has one, check the driver, CUDA_VISIBLE_DEVICES and any `module load`."
            yield Finding("note", "cards", f"torch {torch.__version__} sees no GPU, so runs use the CPU.", fix)
        return
    card = cards.find_card(Hardware())
    count = torch.cuda.device_count()
    free = limits.free_gpu_gib(card, count)
    yield Finding(
        "note", "cards", f"{count} x {card.name}, {free:.1f} of {card.memory_gib:.1f} GiB free, {card.precision}."
    )
    for capability in {torch.cuda.get_device_capability(index) for index in range(count)}:
        if not has_kernels(torch.cuda.get_arch_list(), capability):
            message = f"torch {torch.__version__} has no kernels for capability {capability[0]}.{capability[1]}."
            yield Finding("error", "kernels", message, reinstall)


def _toolchain() -> Iterator[Finding]:
    compiler = cards.find_compiler()
    without = "Training, ZeRO and offload all work without it."
    if compiler:
        yield Finding("note", "compiler", f"{compiler}. Only plan.compile needs it.")
    else:
        yield Finding("note", "compiler", f"There is no C++ compiler. {without}", "Install g++ for plan.compile.")
    yield Finding("note", "CUDA_HOME", f"{CUDA_HOME or 'No CUDA toolkit is found'}. {without}")


def _memory() -> Iterator[Finding]:
    by_source = limits.host_limits()
    room = min(by_source.values())
    yield Finding(
        "warning" if room < 4 else "note",
        "ram",
        f"{'; '.join(f'{name} {gib:.1f} GiB' for name, gib in by_source.items())}. At about 20 bytes a parameter, "
        f"that is enough to offload {room * GIB / 20e9:.1f}B parameters.",
        "For larger models, ask for more RAM or set model.lora_rank.",
    )
    if torch.cuda.device_count() > 1 and shutil.disk_usage("/dev/shm").free < GIB:
        yield Finding("warning", "shm", "/dev/shm has under 1 GiB, so NCCL may hang.", "Use docker --shm-size=8g.")


def _pinning() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        yield Finding("note", "pinning", "With no GPU, nothing is pinned.")
        return
    try:
        torch.empty(2**24, dtype=torch.uint8, pin_memory=True)  # only 16 MiB: pinning a lot can crash the machine
        yield Finding("note", "pinning", "16 MiB could be pinned. If more cannot, a run goes on unpinned.")
    except RuntimeError as error:
        yield Finding("warning", "pinning", f"It fails: {first_line(error)}.", "Set plan.pin_memory=false.")


def _disk() -> Iterator[Finding]:
    free = shutil.disk_usage(Path.cwd()).free / GIB
    message = f"{free:.0f} GiB are free here. A checkpoint takes 11 GiB for each billion parameters that train."
    yield Finding("warning" if free < 10 else "note", "disk", message, "Point `output` at a larger disk if need be.")


def _all_reduce() -> Iterator[Finding]:
    setup.prepare_environment(Hardware())
    on_gpus = torch.cuda.device_count() > 1
    count, setting = torch.cuda.device_count() if on_gpus else 2, os.environ.get("NCCL_P2P_DISABLE")
    try:
        launcher.start_ranks(count, ["-m", __name__, "cuda" if on_gpus else "cpu"])
    except TrainerError as error:
        yield Finding("error", "all_reduce", str(error), "Check those, or train on one GPU with hardware.count=1.")
        return
    if os.environ.get("NCCL_P2P_DISABLE") != setting:
        yield Finding("warning", "all_reduce", "It works only with peer-to-peer off.", "Export NCCL_P2P_DISABLE=1.")
    else:
        yield Finding("note", "all_reduce", f"{count} ranks on the {'GPUs' if on_gpus else 'CPU'} agree on a sum.")


def _wandb() -> Iterator[Finding]:
    try:
        from trainer.monitor.wandb import logged_in, own_mode
    except ModuleNotFoundError:  # a fork may have deleted monitor/wandb.py, or wandb itself
        return
    if (mode := own_mode()) in ("offline", "dryrun", "disabled"):
        yield Finding("note", "wandb", f"Its own settings say {mode}.", "To log online, set wandb.mode=online.")
    elif logged_in():
        yield Finding("note", "wandb", "There is a login, so runs are logged online.")
    else:
        yield Finding("note", "wandb", "There is no login, so runs are logged offline.", "Run `wandb login`.")


if __name__ == "__main__":
    launcher.end_with_launcher()
    try:
        WatchedGroup(sys.argv[1], Hardware().timeout_s).watchdog.stop()
    except TrainerError as failure:
        reports.exit_with(failure)
