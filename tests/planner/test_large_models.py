"""LoRA on one GPU, for models of 8B to 32B parameters: what fits, and what is suggested when it does not."""

import pytest
import torch

import trainer
from tests.planner.test_trace import allocator_peak, plain
from tests.support import models
from trainer.planner.plan import refusal
from trainer.planner.profile import Profile
from trainer.runtime.fusing import fused_objective
from trainer.tasks.loading import Splits

GIB = 2**30
NF4 = "model.quantize=nf4"
SHALLOW = models.LLAMA_8B | {"num_hidden_layers": 8, "vocab_size": 32000}  # which is quicker to trace


@pytest.fixture
def plan(tmp_path):
    def plan(shape, card, length, *more):
        model = {"name": models.write_shape(tmp_path, shape), "lora_rank": 16}
        recipe = {"task": "causal_lm", "model": model, "data": {"train": "unused", "max_length": length}}
        return trainer.plan(recipe | {"hardware": {"card": card, "count": 1, "host_gib": 32}}, overrides=more)

    return plan


def sizes(shape):
    """By hand: the weights of the blocks' linear layers, of the two embeddings, and of an adapter of rank 16."""
    width, inner, layers = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    keys = width * shape["num_key_value_heads"] // shape["num_attention_heads"]
    sides = [width, keys, keys, width, inner, inner, inner]
    return layers * width * sum(sides), 2 * width * shape["vocab_size"], layers * 16 * (7 * width + sum(sides))


@pytest.mark.parametrize(
    ("shape", "card", "length", "nf4", "offloads"),
    [
        ("LLAMA_8B", "v100_16gb", 8192, True, False),
        ("QWEN_14B", "v100_16gb", 2048, True, False),
        ("QWEN_32B", "rtx4090d", 1024, True, True),
        ("LLAMA_8B", "rtx4090d", 40960, True, True),
        ("LLAMA_8B", "rtx4090d", 14336, False, True),
    ],
)
def test_it_fits_with_no_weight_offloaded(plan, shape, card, length, nf4, offloads):
    shape = getattr(models, shape)
    found, (linear, embeddings, adapter) = plan(shape, card, length, *[NF4] * nf4), sizes(shape)
    assert (found.fits, found.offload, found.offload_activations, found.warnings) == (True, "none", offloads, [])
    assert found.trainable == adapter and found.parameters == pytest.approx(linear + embeddings + adapter, rel=1e-4)
    bits = 4 + 8 / 64 + 32 / 64 / 256 if nf4 else 16  # as the QLoRA paper counts them
    weights = linear * bits / 8 + 2 * (embeddings + adapter)
    assert found.device.parts["weights"] == pytest.approx(weights / GIB, rel=0.002)
    if offloads:  # the first block's input needs no gradient, and stays
        inputs = (shape["num_hidden_layers"] - 1) * found.micro_batch * shape["hidden_size"] * 2
        paged = found.paged_share * 10 * adapter
        assert found.host.parts["pinned"] == pytest.approx((inputs + paged) / GIB, rel=0.01)


@pytest.mark.parametrize(("shape", "billions"), [("QWEN3_30B_A3B", 30.5), ("GPT_OSS_20B", 20.9)])
def test_a_mixture_of_experts_fits_a_4090d_in_4_bits(plan, shape, billions):
    found = plan(getattr(models, shape), "rtx4090d", 2048, NF4, "train.batch_size=2", "plan.checkpointing=true")
    assert (found.fits, found.offload) == (True, "none")
    assert found.parameters == pytest.approx(billions * 1e9, rel=0.003)  # as their makers count them


def test_a_refusal_of_a_mixture_offers_experts_in_4_bits(plan):
    small = models.GPT_OSS_20B | {"num_hidden_layers": 6, "vocab_size": 32000}
    keys = ["model.lora_targets=[q_proj,experts.down_proj]", "hardware.host_gib=8", "train.batch_size=1"]
    found = plan(small, "rtx4090d", 8, *keys)  # widened, its experts alone take 8.9 GiB of host RAM
    assert not found.fits and found.suggestions == [[NF4, "model.lora_targets=all-linear"]]


def test_a_refusal_names_the_longest_rows_that_fit(plan):
    small = SHALLOW, "rtx4090d"
    limits = ["hardware.device_gib=8", "plan.engine=accelerate", "plan.half_weights=true", "plan.checkpointing=true"]
    found = plan(*small, 32768, *limits)
    (longest,) = (int(each[0].split("=")[1]) for each in found.suggestions if each[0].startswith("data.max_length"))
    assert not found.fits and f"data.max_length={longest}  # the longest that fits" in refusal(found)
    assert plan(*small, longest, *limits).fits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.planner.choice.suggest", lambda planner: [])  # which would only take time
        assert not plan(*small, longest + 64, *limits).fits


def test_qlora_is_suggested_where_lora_is_not_enough(plan):
    found = plan(SHALLOW, "v100_16gb", 512, "model.lora_rank=0", "hardware.device_gib=4", "hardware.host_gib=4")
    assert not found.fits and found.suggestions == [["model.lora_rank=16", NF4]]


def test_dequantizing_takes_the_time_of_its_bytes(plan):
    """Each of three passes reads half a byte a weight where it read two, and writes and reads a 16-bit copy too."""
    fixed = ["plan.checkpointing=true", "plan.half_weights=true", "train.batch_size=1", "plan.engine=accelerate"]
    whole, quantized = (plan(SHALLOW, "rtx4090d", 2048, *fixed, *more) for more in ([], [NF4]))
    expected = 3 * 2.5 * sizes(SHALLOW)[0] / (0.8 * 1008e9)
    assert expected < quantized.step_seconds - whole.step_seconds < 1.7 * expected  # peft also copies each result


def test_a_dequantized_layer_is_counted_as_the_allocator_sees_it(tmp_path):
    models.language_model("qwen2", hidden_size=128, intermediate_size=4096, num_hidden_layers=2).save_pretrained(
        tmp_path
    )
    task = trainer.CausalLM({"name": str(tmp_path), "lora_rank": 2, "quantize": "nf4"}, {"train": "x", "max_length": 4})
    found, settings = Profile(Splits(task, 0), on_gpu=False), plain(checkpointing=True, micro_batch=4)
    objective = fused_objective(task, task.build_model().train(), settings, torch.device("cpu"))
    measured = allocator_peak(objective, task.collate([found.row]))
    assert measured > 4 * 128 * 4096 and found.cost(settings).peak == pytest.approx(measured, rel=0.05)


@pytest.mark.needs("engines/deepspeed")
def test_4_bit_weights_are_kept_off_zero_3(plan):
    with pytest.raises(trainer.BadInput, match="ZeRO-3 cannot shard or offload 4-bit weights"):
        plan(SHALLOW, "rtx4090d", 64, NF4, "plan.zero_stage=3")
