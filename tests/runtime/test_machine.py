"""Only the cards are faked."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trainer import recipe
from trainer.cli.doctor import has_kernels
from trainer.config import Hardware
from trainer.runtime import cards, limits, setup
from trainer.runtime.cards import find_card

GIB = 2**30


def install(monkeypatch, name, capability, gib, used_gib=0):
    card = SimpleNamespace(name=name, major=capability[0], minor=capability[1], total_memory=gib * GIB, uuid="0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(limits, "_used_bytes", lambda index: used_gib * GIB)
    return limits.describe_machine(recipe.load({}))


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (("Tesla V100-SXM2-16GB", (7, 0), 15.78), ("v100_16gb", "fp16", True)),
        (("Tesla V100S-PCIE-32GB", (7, 0), 31.74), ("v100_32gb", "fp16", True)),
        (("NVIDIA GeForce RTX 4090 D", (8, 9), 23.6), ("rtx4090d", "bf16", False)),
        (("NVIDIA L40", (8, 9), 44.5), ("lovelace_46gb", "bf16", True)),
        (("NVIDIA L40S", (8, 9), 44.5), ("l40s", "bf16", True)),
        (("NVIDIA L20", (8, 9), 44.5), ("l20", "bf16", True)),
        (("NVIDIA GeForce RTX 4090", (8, 9), 23.6), ("rtx4090", "bf16", False)),
        (("NVIDIA GeForce RTX 3090", (8, 6), 23.6), ("rtx3090", "bf16", False)),
        (("NVIDIA A100-SXM4-40GB", (8, 0), 39.5), ("a100_40gb", "bf16", True)),
        (("NVIDIA A100 80GB PCIe", (8, 0), 79.2), ("a100_80gb", "bf16", True)),
        (("NVIDIA H100 80GB HBM3", (9, 0), 79.2), ("h100", "bf16", True)),
        (("Tesla T4", (7, 5), 14.6), ("t4", "fp16", True)),
        (("NVIDIA GeForce RTX 2080 Ti", (7, 5), 10.6), ("NVIDIA GeForce RTX 2080 Ti", "fp16", False)),
        (("NVIDIA H100 PCIe", (9, 0), 79.1), ("NVIDIA H100 PCIe", "bf16", True)),
    ],
)
def test_a_card_is_recognised_or_taken_as_it_is(monkeypatch, installed, expected):
    machine = install(monkeypatch, *installed)
    assert (machine.card.name, machine.card.precision, machine.card.peer_to_peer) == expected
    assert (machine.count, machine.device_gib) == (2, pytest.approx(installed[2]))


def test_what_other_programs_hold_is_not_free(monkeypatch):
    """Of the 30 GiB in use, 1.2 may be the run's own context and NCCL's buffers."""
    assert install(monkeypatch, "NVIDIA L40S", (8, 9), 44, used_gib=30).device_gib == pytest.approx(15.2)


def test_a_run_is_limited_only_by_its_own_cards_and_not_by_its_own_contexts(monkeypatch):
    install(monkeypatch, "NVIDIA L40S", (8, 9), 44)
    monkeypatch.setattr(limits, "_used_bytes", lambda index: 30 * GIB * index)
    assert limits.running_machine(recipe.load({}), count=1, machines=1).device_gib == 44
    monkeypatch.setattr(limits, "_used_bytes", lambda index: 1.2 * GIB)  # the context, and NCCL's buffers
    assert limits.running_machine(recipe.load({}), count=2, machines=1).device_gib == pytest.approx(44)


@pytest.mark.parametrize(("before", "after"), [({}, "1"), ({"NCCL_P2P_DISABLE": "0"}, "0")])
def test_a_4090_starts_without_peer_to_peer_unless_the_user_chose(monkeypatch, before, after):
    install(monkeypatch, "NVIDIA GeForce RTX 4090 D", (8, 9), 23.6)
    monkeypatch.setattr(os, "environ", dict(before))
    setup.prepare_environment(Hardware())
    assert os.environ["NCCL_P2P_DISABLE"] == after


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 5000\nshmem 100"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100"),
    ],
)
def test_a_limit_on_any_enclosing_control_group_counts(tmp_path, line, folder, limit, stat):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit).write_text("max\n")
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(stat)
    (tmp_path / "membership").write_text(f"3:cpu:/other\n{line}\n")
    assert list(limits._cgroup_rooms(tmp_path, tmp_path / "membership")) == [600]


def test_tf32_and_the_allocators_cap_last_as_long_as_the_run(monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    install(monkeypatch, "NVIDIA L40S", (8, 9), 40)
    caps = [0.9]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: caps[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", caps.append)
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as a caller may have
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    memory = SimpleNamespace(limit_gib=11, parts={"runtime": 1})
    plan = SimpleNamespace(precision="fp32", pin_memory=False, device=memory, host=memory)
    group = SimpleNamespace(device=torch.device("cuda"), local_size=1)
    with setup.as_planned(recipe.load({"hardware": {"device_gib": 11}}), plan, group):
        assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32 and caps == [0.9, 0.25, 0.9]
    for precision in ("highest", "high", "medium"):
        torch.set_float32_matmul_precision(precision)
        with setup.as_planned(recipe.load({}), plan, group):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == precision
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # for the CPU alone
    with setup.as_planned(recipe.load({}), plan, group):
        pass
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision) == ("bf16", "ieee")


def test_slurms_allocation_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "256")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert limits.free_host_gib() == 0.5


def test_which_builds_have_kernels_for_a_card():
    cuda_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
    assert not has_kernels(cuda_13, (7, 0))
    assert has_kernels(cuda_13, (8, 9)) and has_kernels(["sm_70", "sm_90a"], (7, 0))


@pytest.mark.parametrize(("masks", "share"), [("", 0.25), ("0x3,0xC,0x30,0xC0", 1)])
def test_the_speed_of_cpus_that_srun_bound_to_one_rank_is_not_divided(monkeypatch, masks, share):
    monkeypatch.setenv("SLURM_CPU_BIND_LIST", masks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(cards, "_time", lambda *_: (1e9, 1e9))
    cpu = find_card(Hardware(card="cpu"))
    assert (
        cards.timed_speeds(cpu, torch.float32, 4).products == share * cards.timed_speeds(cpu, torch.float32, 1).products
    )


@pytest.mark.parametrize(("precision", "flag"), [("bf16", "avx512_bf16"), ("fp16", "avx512_fp16")])
def test_a_cpu_is_known_to_have_16_bit_arithmetic_or_to_lack_it(precision, flag):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if flag not in flags and ("avx2" not in flags or {"avx512f", "avx_ne_convert", "avx_vnni"} & flags):
        pytest.skip("the flags of this CPU do not say")
    assert cards.has_arithmetic(precision) == (flag in flags)
