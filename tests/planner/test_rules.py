"""Each rule of the choice and each cost in the time, on a model so plain that its figures can be had by hand."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainer

GIB = 2**30
CARD = "{capability: 8.9, memory_gib: 40, runtime_gib: 1.5, tflops: 100, bandwidth_gbs: 1000, link_gbs: 20, "


class Stack(trainer.Task):
    """Square layers of 2^26 weights. A row has `tokens` positions."""

    def __init__(self, layers=4, tokens=1, norm=nn.Identity):
        self.layers, self.tokens, self.norm = layers, tokens, norm

    def build_model(self):
        blocks = (nn.Sequential(nn.Linear(2**13, 2**13, bias=False), self.norm(2**13)) for _ in range(self.layers))
        return nn.Sequential(*blocks)

    def dataset(self, split):
        return [torch.ones(self.tokens, 1)] * 256 if split == "train" else None

    def loss(self, model, batch):
        return model(batch.flatten(0, 1).expand(-1, 2**13)).sum()


@pytest.fixture
def plan(tmp_path):
    def plan(task, *overrides, peer_to_peer=True):
        (card := tmp_path / "card.yaml").write_text(f"{CARD}peer_to_peer: {peer_to_peer}}}")
        return trainer.plan({"hardware": {"card": card, "count": 1, "host_gib": 512}}, task, overrides)

    return plan


def test_with_room_to_spare_nothing_is_recomputed_or_moved(plan):
    found = plan(Stack(tokens=64))
    assert (found.checkpointing, found.offload_activations, found.paged_share, found.offload) == (0, 0, 0, "none")


def test_the_micro_batch_doubles_while_that_pays_and_under_batch_norm_while_it_fits(plan):
    fixed = ["train.batch_size=256", "plan.half_weights=true", "plan.engine=accelerate"]
    found = plan(Stack(tokens=256), *fixed)
    half, double = (plan(Stack(tokens=256), *fixed, f"plan.micro_batch={found.micro_batch * n // 2}") for n in (1, 4))
    assert double.fits and found.step_seconds / double.step_seconds < 1.025 < half.step_seconds / found.step_seconds
    assert plan(Stack(tokens=256, norm=nn.BatchNorm1d), *fixed).micro_batch == 256 > found.micro_batch


def test_short_rows_page_less_than_full_ones_and_the_plan_still_fits_a_full_one(plan):
    class Texts(Stack):
        size_unit = "tokens"

        def dataset(self, split):
            return [torch.ones(n, 1) for n in [2048] + [self.tokens] * 255] if split == "train" else None

        def row_sizes(self, dataset):
            return [len(row) for row in dataset]

        def collate(self, rows):
            return torch.cat(rows)[None]

    full, short = (plan(Texts(tokens=tokens), "hardware.device_gib=5.5") for tokens in (2048, 16))
    assert short.fits and short.micro_batch == 2048 < full.micro_batch and short.paged_share < full.paged_share
    same = plan(
        Texts(tokens=2048),
        "hardware.device_gib=5.5",
        *(f"plan.{key}={value}" for key, value in short.settings().items()),
    )
    assert same.device.peak_gib == short.device.peak_gib


def test_rows_that_interact_stay_in_one_micro_batch_or_the_split_is_offered(plan):
    task, fixed = Stack(tokens=1024), ["train.batch_size=64", "plan.engine=accelerate", "plan.checkpointing=false"]
    assert plan(task, *fixed).micro_batch < 64
    task.rows_interact = True
    assert plan(task, *fixed).micro_batch == 64
    tight = [*fixed, "hardware.device_gib=6", "plan.offload_activations=false"]
    (offer,) = (each[0] for each in plan(task, *tight).suggestions if each[0].startswith("plan.micro_batch="))
    rows = int(offer.split("=")[1])
    assert plan(task, *tight, offer).fits and not plan(task, *tight, f"plan.micro_batch={rows + 1}").fits


@pytest.mark.parametrize(("more", "said"), [([], False), (["plan.micro_batch=8"], True), (["hardware.count=2"], True)])
def test_a_split_step_under_batch_norm_is_named(plan, more, said):
    assert any("BatchNorm" in reason for reason in plan(Stack(2, 2, nn.BatchNorm1d), *more).reasons) == said


@pytest.mark.needs("engines/deepspeed")
def test_a_task_with_after_step_is_refused_zero_3(plan):
    class Averaging(Stack):
        def after_step(self, model, metrics):
            return None

    with pytest.raises(trainer.BadInput, match="after_step needs the model's whole weights"):
        plan(Averaging(), "plan.zero_stage=3")


@pytest.mark.needs("engines/deepspeed")
def test_one_gpu_needs_no_zero_to_free_the_gradients_for_the_forward_pass(plan):
    tight = ["hardware.card=v100_16gb", "hardware.device_gib=7", "train.batch_size=1"]
    found, rival = (plan(Stack(tokens=2**15), *tight, *more) for more in ([], ["plan.zero_stage=1"]))
    assert found.engine == "accelerate" and found.paged_share <= rival.paged_share
    assert found.device.phase == "forward" and "gradients" not in found.device.parts


def test_heavy_paging_says_what_8_bit_moments_would_save(plan):
    paged, lean = (plan(Stack(), "hardware.device_gib=4.6", f"train.optimizer={n}") for n in ("adamw", "adamw_8bit"))
    (reason,) = (reason for reason in paged.reasons if "adamw_8bit" in reason)
    assert f"save {1 - lean.step_seconds / paged.step_seconds:.0%} of a step" in reason
    assert lean.paged_share < paged.paged_share and not any(
        "adamw_8bit would" in reason for reason in plan(Stack()).reasons
    )


def test_half_weights_must_gain_two_percent(plan):
    found, half = (plan(Stack(tokens=2**13), *more) for more in ([], ["plan.half_weights=true"]))
    assert not found.half_weights and 1 < found.step_seconds / half.step_seconds < 1.02


def test_a_loss_that_fails_on_half_weights_keeps_fp32_ones(plan):
    class InFloat(Stack):
        def loss(self, model, batch):
            with torch.autocast("cpu", enabled=False):
                return super().loss(model, batch)

    tight = "hardware.device_gib=5.5"  # where half weights page less
    found = plan(InFloat(), tight)
    assert plan(Stack(), tight).half_weights and found.fits and not found.half_weights


@pytest.mark.needs("engines/deepspeed")
def test_a_users_task_is_kept_off_zero_3_even_where_that_is_faster(plan):
    machine = ["hardware.count=8", "hardware.device_gib=16", "train.batch_size=8"]
    found, third = (plan(Stack(layers=48), *machine, *more) for more in ([], ["plan.zero_stage=3"]))
    assert found.fits and third.fits and found.zero_stage < 3 and third.step_seconds < 0.95 * found.step_seconds


@pytest.mark.needs("engines/deepspeed")
@pytest.mark.parametrize(
    ("reentrant", "count", "engine"), [(True, 2, "deepspeed"), (False, 2, "accelerate"), (True, 1, "accelerate")]
)
def test_a_reentrant_checkpoint_is_kept_off_ddp(plan, reentrant, count, engine):
    class Recomputed(Stack):
        def loss(self, model, batch):
            hidden = model[0](batch.flatten(0, 1).expand(-1, 2**13))
            return checkpoint(model[1], hidden, use_reentrant=reentrant).sum()

    found = plan(Recomputed(layers=2, tokens=1024), f"hardware.count={count}")
    assert found.fits and found.engine == engine
    assert any("use_reentrant" in reason for reason in found.reasons) == (engine == "deepspeed")


@pytest.mark.parametrize(("peer_to_peer", "link"), [(True, 20e9), (False, 10e9)])
def test_two_gpus_add_an_all_reduce_over_their_link(plan, peer_to_peer, link):
    """Each sends half of its fp32 gradients twice. A step of one row is too short to hide that."""
    fixed = ["plan.half_weights=false", "plan.micro_batch=1"]
    one, two = (
        plan(Stack(), *fixed, f"hardware.count={count}", f"train.batch_size={count}", peer_to_peer=peer_to_peer)
        for count in (1, 2)
    )
    assert two.step_seconds - one.step_seconds == pytest.approx(4 * two.parameters / link, rel=0.15)
    assert (one.device.parts["runtime"], two.device.parts["runtime"]) == (1.5, 1.9)


@pytest.mark.parametrize(("pinned", "link"), [(True, 20e9), (False, 10e9)])
def test_offloaded_activations_go_over_the_link_and_back(plan, pinned, link):
    fixed = ["plan.checkpointing=true", "plan.half_weights=true", "plan.micro_batch=8", f"plan.pin_memory={pinned}"]
    kept, moved = (plan(Stack(tokens=512), *fixed, f"plan.offload_activations={each}") for each in (False, True))
    inputs = 3 * 32 * 512 * 2**13 * 2  # of all blocks but the first, for 32 rows
    assert moved.step_seconds - kept.step_seconds == pytest.approx(2 * inputs / link, rel=0.01)


@pytest.mark.parametrize(("memory", "margin"), [("device", 0.08), ("host", 0.05), ("disk", 0.02)])
def test_a_plan_fits_only_with_its_margin(plan, memory, margin, monkeypatch):
    monkeypatch.setattr("trainer.runtime.limits.resident", lambda: 0)  # which varies, and counts as the task's data
    fixed = ["plan={engine: accelerate, half_weights: true, paged_share: 0, checkpointing: false, micro_batch: 1}"]
    least = getattr(plan(Stack(), *fixed), memory).peak_gib / (1 - margin)
    assert [plan(Stack(), *fixed, f"hardware.{memory}_gib={least * each}").fits for each in (0.995, 1.005)] == [0, 1]
