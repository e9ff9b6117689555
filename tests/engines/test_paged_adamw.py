"""The optimizer against torch's own AdamW on fp32 weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainer
from tests.support import reference
from tests.support.processes import QUIET
from tests.support.tasks import Nested
from trainer.core.engine import LossScale
from trainer.engines import paging
from trainer.engines.gradients import gradient_norm
from trainer.engines.paged_adamw import PagedAdamW, PagedAdamW8bit

SHAPES = [(70, 130), (33,), (), (5, 1000), (64, 64)]


def loaded_optimizer(weights, dtype, share, **options):
    parameters = [nn.Parameter(weight.to(dtype, copy=True)) for weight in weights]
    optimizer = PagedAdamW(parameters, **options)
    optimizer.allocate(parameters, share)
    for parameter, weight in zip(parameters, weights, strict=True):
        optimizer.write(parameter, "weight", weight)
    return parameters, optimizer


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_fifty_small_steps_give_the_bits_of_fp32_adamw(stored, dtype, share):
    torch.manual_seed(0)
    weights = [(0.02 * torch.randn(shape)).to(stored) for shape in SHAPES]
    parameters, optimizer = loaded_optimizer(weights, dtype, share, lr=5e-6, weight_decay=0.1)
    plain = [nn.Parameter(weight.to(torch.float32, copy=True)) for weight in weights]
    adamw = torch.optim.AdamW(plain, lr=5e-6, weight_decay=0.1, fused=True)
    for _ in range(50):
        for ours, theirs in zip(parameters, plain, strict=True):
            ours.grad = torch.randn(ours.shape).to(dtype)
            theirs.grad = ours.grad.float() / 1024
        optimizer.step(divisor=1024)
        adamw.step()
    for ours, theirs in zip(parameters, plain, strict=True):
        assert torch.equal(optimizer.read(ours, "weight"), theirs)
        assert all(
            torch.equal(optimizer.read(ours, key), adamw.state[theirs][key]) for key in ("exp_avg", "exp_avg_sq")
        )
        # The weight is a nearest 16-bit number. On a tie it may be the other one than a cast gives.
        assert torch.equal((ours.float() - theirs).abs(), (theirs.to(dtype).float() - theirs).abs())


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 1), (torch.float16, 0.5), (torch.float32, 0)])
def test_8_bit_moments_follow_bitsandbytes_on_fp32_weights(dtype, share):
    from bitsandbytes.optim import AdamW8bit

    torch.manual_seed(0)
    plain = [nn.Parameter(0.02 * torch.randn(shape)) for shape in SHAPES]
    parameters = [nn.Parameter(weight.detach().to(dtype, copy=True)) for weight in plain]
    optimizer, theirs = PagedAdamW8bit(parameters, {}, 5e-6, weight_decay=0.1), AdamW8bit(plain, 5e-6, weight_decay=0.1)
    optimizer.allocate(parameters, share)
    for parameter, weight in zip(parameters, plain, strict=True):
        optimizer.write(parameter, "weight", weight)
    for _ in range(5):
        for parameter, weight in zip(parameters, plain, strict=True):
            parameter.grad = torch.randn(weight.shape).to(dtype)
            weight.grad = parameter.grad.float() / 1024
        optimizer.step(divisor=1024)
        theirs.step()
    for parameter, weight in zip(parameters, plain, strict=True):  # one step moves a weight by 5e-6
        torch.testing.assert_close(optimizer.read(parameter, "weight"), weight.detach(), atol=3e-8, rtol=0)


def test_a_weight_that_is_nan_is_read_as_nan():
    (parameter,), optimizer = loaded_optimizer([torch.ones(4)], torch.bfloat16, 0, lr=0)
    parameter.data[1] = torch.nan
    assert optimizer.read(parameter, "weight").isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_that_the_task_prunes_in_place_goes_on_from_zero(dtype):
    loaded = torch.linspace(-1, 1, 100)
    (parameter,), optimizer = loaded_optimizer([loaded], dtype, 1, lr=1e-3)
    parameter.data[::2] *= 0
    parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    loaded[::2] = 0
    torch.testing.assert_close(optimizer.read(parameter, "weight"), loaded - 1e-3, atol=1e-7, rtol=0)


def test_a_bf16_weight_and_its_remainder_hold_every_fp16_and_any_fp32_number():
    every_fp16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()
    any_fp32 = torch.randint(-(2**31), 2**31, [2**18], generator=torch.Generator().manual_seed(0)).int()
    values = torch.cat([every_fp16, any_fp32.view(torch.float32)])
    values = values[values.isfinite()]
    (parameter,), optimizer = loaded_optimizer([values], torch.bfloat16, 0, lr=0)
    assert torch.equal(optimizer.read(parameter, "weight").view(torch.int32), values.view(torch.int32))
    assert sum(each.nbytes for each in optimizer.state[parameter].values() if torch.is_tensor(each)) == 10 * len(values)


@given(st.lists(st.integers(1, 3 * 2**30), min_size=1, max_size=40), st.floats(0, 1))
def test_blocks_are_powers_of_two_and_no_tensors_overlap(sizes, share):
    paged = [size for size, chosen in zip(sizes, paging.choose_paged(sizes, share), strict=True) if chosen]
    assert share * sum(sizes) - 1 <= sum(paged) <= share * sum(sizes) + min(paged, default=0) + 1
    capacities, places = paging.pack_blocks(sizes)
    assert all(capacity.bit_count() == 1 for capacity in capacities)
    ends = [0] * len(capacities)
    for (block, offset), size in sorted(zip(places, sizes, strict=True)):
        assert ends[block] <= offset and offset + size <= capacities[block]
        ends[block] = offset + size


def test_the_norm_neither_overflows_in_fp16_nor_loses_digits_on_a_large_tensor():
    assert gradient_norm([torch.full([100, 100], 6e4, dtype=torch.float16)]) == pytest.approx(6e6, rel=1e-5)
    assert gradient_norm([torch.full([5000**2], 0.1), torch.ones(())]) == pytest.approx(250_001**0.5, rel=1e-5)


def test_the_loss_scale_follows_torchs_scaler():
    scaler, ours = torch.amp.GradScaler("cpu", init_scale=4096, growth_interval=1000), LossScale()
    weight = nn.Parameter(torch.zeros(1))
    sgd = torch.optim.SGD([weight])
    for overflow in [False] * 1200 + [True] * 2 + [False] * 1001:
        scaler.scale(weight.sum() * (torch.inf if overflow else 0)).backward()
        scaler.step(sgd)
        scaler.update()
        sgd.zero_grad()
        ours = ours.after(overflow)
        assert ours.value == scaler.get_scale()


def fit(output, task, steps, **plan):
    train = reference.TRAIN | {"schedule": "constant", "max_steps": steps}
    return trainer.fit({"train": train, "plan": plan, "output": output}, task, QUIET)


def test_a_checkpoint_passes_through_every_layout_unchanged(tmp_path):
    """From the second step on no gradient is due, so only the moments' decay and their pull remain, in fp32."""

    class Fading(Nested):
        scale = 1

        def loss(self, model, batch):
            return super().loss(model, batch)["loss"] * self.scale

    layouts = [
        {"precision": "bf16", "half_weights": True, "paged_share": 0.5},
        {"precision": "fp16", "half_weights": True, "paged_share": 1},
        {"precision": "bf16", "zero_stage": 2, "paged_share": 1},
        {"precision": "bf16", "half_weights": True},
        {"precision": "fp16", "zero_stage": 3, "paged_share": 0.5},
        {"precision": "bf16", "half_weights": False, "paged_share": 0.5},
    ]
    task = Fading()
    for output in ("moved", "plain"):
        fit(tmp_path / output, task, 1)
    task.scale = 0
    for steps, layout in enumerate(layouts, 2):
        fit(tmp_path / "moved", task, steps, **layout)
    fit(tmp_path / "plain", task, 7)
    stored = [load_file(tmp_path / name / "checkpoints/step-7/part-00000.safetensors") for name in ("moved", "plain")]
    for tensors in stored:  # a frozen matrix has no master, and is held in the run's precision
        del tensors["weight/frozen.weight"], tensors["weight/frozen.bias"]
    torch.testing.assert_close(*stored, rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", [{"half_weights": True}, {"zero_stage": 2}])
def test_half_weights_are_never_cast_and_round_no_input(tmp_path, layout):
    casts = []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            casts.extend(args[:1] * (func is torch.ops.aten._to_copy.default))
            return func(*args, **(kwargs or {}))

    class Prices(trainer.Task):
        def build_model(self):
            return nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Linear(8, 1))

        def dataset(self, split):
            return [(torch.ones(2), torch.tensor(100_001.0))] * 6

        def loss(self, model, batch):
            with Casts():
                predicted = model(batch[0])[:, 0]
            assert {p.dtype for p in model.parameters()} == {predicted.dtype}
            return {"loss": (predicted - batch[1]).abs().sum(), "price": batch[1].sum()}

    assert fit(tmp_path, Prices(), 1, precision="bf16", **layout).metrics["train/price"] == 100_001
    assert casts and not any(isinstance(tensor, nn.Parameter) and tensor.itemsize == 2 for tensor in casts)


def test_a_block_that_cannot_be_pinned_stays_pageable_with_one_warning(tmp_path, capsys):
    """With no card, torch really refuses every block."""
    if torch.cuda.is_available():
        pytest.skip("pinning works here")
    fit(tmp_path, Nested(), 6, paged_share=1, pin_memory=True)
    assert capsys.readouterr().err.count("goes on unpinned") == 1
    assert reference.metrics(tmp_path)[1]["train/loss"] == pytest.approx(reference.train_task(Nested()).losses[1])
