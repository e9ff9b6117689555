"""torch's own parser reads the settings. Only the GPU is a stand-in."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trainer.runtime import allocator

MIB = 2**20
OFFLOAD = {"pin_memory": True, "offload": "optimizer", "offload_activations": False}
current = torch._C._accelerator_getAllocatorSettings


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    allocator.configure("expandable_segments:False")


@pytest.mark.parametrize("vgpu", [False, True])
def test_expandable_segments_last_as_long_as_the_run_where_they_work(monkeypatch, capsys, vgpu):
    def empty(*_, **__):
        if vgpu and "True" in current():
            raise RuntimeError("CUDA driver error: operation not supported")

    monkeypatch.setattr(torch, "empty", empty)
    with allocator.expandable_segments(torch.device("cuda")):
        assert current() == f"expandable_segments:{not vgpu}"
    assert current() == "expandable_segments:False"
    assert ("operation not supported" in capsys.readouterr().err) == vgpu


def test_the_users_own_settings_are_kept(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    with allocator.expandable_segments(torch.device("cuda")):
        allocator.stop_rounding_pinned(SimpleNamespace(**OFFLOAD))
        assert current() == "max_split_size_mb:128,pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64"


@pytest.mark.parametrize(
    ("change", "new_torch", "exact"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"offload": "none"}, True, False),
        ({"offload_activations": 1}, True, False),
    ],
)
def test_the_plan_counts_the_rounding_that_the_run_has(monkeypatch, change, new_torch, exact):
    monkeypatch.setattr(allocator, "CAN_PIN_EXACTLY", new_torch)
    settings = SimpleNamespace(**OFFLOAD | change)
    allocator.stop_rounding_pinned(settings)
    assert ("pinned_max_round_threshold_mb:64" in current()) == exact
    taken = [allocator.pinned_bytes(size * MIB, settings) / MIB for size in (0, 33, 64, 65)]
    assert taken == [0, 64, 64, 65 if exact else 128]


def test_torch_still_has_the_names_and_the_rule_of_rounding_that_are_relied_on():
    header = (Path(torch.__file__).parent / "include/ATen/core/CachingHostAllocator.h").read_text()
    assert "size <= pinned_max_round_threshold()" in header and "size > pinned_max_cached_size()" in header
    for key in ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"):
        with pytest.raises(ValueError):  # a key that it does not know would be skipped
            allocator.configure(f"{key}:many")
    assert allocator.CAN_PIN_EXACTLY and callable(torch.accelerator.empty_host_cache)
