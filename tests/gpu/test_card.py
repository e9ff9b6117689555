"""The most telling checks come first. Each notes its figures before it judges them, for the report."""

import json
import re
import shutil
from contextlib import contextmanager
from functools import cache

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import trainer
from benchmarks import outside
from tests.gpu.conftest import REHEARSAL
from tests.support import models, reference
from tests.support.processes import torchrun
from tests.support.tasks import Dropping
from trainer.config import Hardware
from trainer.core.config import Settings
from trainer.core.engine import INITIAL_SCALE_POWER
from trainer.engines.paged_adamw import PagedAdamW
from trainer.monitor.memory import MemoryMonitor
from trainer.runtime import cards
from trainer.runtime.cards import find_card

CARD = find_card(Hardware(card="cpu" if REHEARSAL else None))
HERE = ["hardware.count=1", "wandb.mode=disabled", "train.save_every=0", *["hardware.card=cpu"] * REHEARSAL]
TINY = models.PYTHIA_2P8B | models.SMALL | {"intermediate_size": 64}
MEDIUM = models.PYTHIA_2P8B | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
MEDIUM |= {"num_hidden_layers": 24}  # pythia-410m
MEDIUM, LARGE, LENGTH = (TINY, TINY, 32) if REHEARSAL else (MEDIUM, models.PYTHIA_2P8B, 1024)
# (a card to stand in for, its machine's GiB of RAM); None is this card, with no cap
CAPS = [("rtx4090d", 32), (None, None), ("lovelace_46gb", 16), ("v100_16gb", 55.9)]
DEVICE, STEPS = ("cpu", 3) if REHEARSAL else ("cuda", 8)
LAYOUTS = [{"half_weights": False}, {"zero_stage": 2, "paged_share": 0.5}, {"offload": "optimizer"}, {"offload": "all"}]
H100_TFLOPS = 989  # NVIDIA's dense bf16 figure for the SXM card
ZERO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
# The same first loss scale as ours: from DeepSpeed's own, a peer may skip its first updates and end on another loss.
ZERO |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "initial_scale_power": INITIAL_SCALE_POWER}}
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}}  # DeepSpeed's, compiled
GROUPED, RECOMPUTED = {"grouped": True}, {"gradient_checkpointing": True}
PADDING_FREE = {"peer": "trl", "padding_free": True, "gradient_checkpointing": False}


def offload(stage, **more):
    where = {f"offload_{part}": {"device": "cpu"} for part in ("optimizer", "param")[: stage - 1]}
    return {"deepspeed": ZERO | more | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 5e7, **where}}}


# Each peer's likely best settings, over fp32 master weights as ours are. They may take any amount of host RAM.
RESIDENT_PEERS = {
    "HF Trainer, batch 8, grouped": GROUPED | {"micro_batch": 8},
    "TRL, batch 16, padding-free": PADDING_FREE | {"micro_batch": 16},
    "TRL, batch 32, padding-free, checkpointing": PADDING_FREE | RECOMPUTED | {"micro_batch": 32},
    "HF Trainer, batch 4": {"micro_batch": 4},
}
OFFLOADED_PEERS = {
    "TRL, ZeRO-2 offload, batch 32, checkpointing": PADDING_FREE
    | RECOMPUTED
    | offload(2, **ADAMW)
    | {"micro_batch": 32},
    "HF Trainer, ZeRO-2 offload, batch 8, grouped": GROUPED | offload(2, **ADAMW) | {"micro_batch": 8},
    "HF Trainer, ZeRO-3 offload, batch 8, checkpointing": RECOMPUTED | offload(3, **ADAMW) | {"micro_batch": 8},
    "HF Trainer, ZeRO-2 offload with torch's AdamW, batch 16, checkpointing": RECOMPUTED
    | offload(2, zero_force_ds_cpu_optimizer=False)
    | {"micro_batch": 16},
}


def few(cases):
    return list(cases)[-1:] if REHEARSAL else list(cases)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A shape's folder, with random weights. They are made once, on the card, which is much faster."""
    folders = {}

    def saved(shape):
        if (key := json.dumps(shape)) not in folders:
            folders[key] = tmp_path_factory.mktemp("model")
            with torch.device("cpu" if REHEARSAL else "cuda"):
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.float16)
            model.save_pretrained(folders[key])
            del model
            torch.cuda.empty_cache()
        return folders[key]

    return saved


def run(folder, model, rows, *overrides):
    """A run in its own processes, with its host memory measured from outside."""
    data = [f"data.train={models.write_jsonl(folder / 'rows.jsonl', rows)}", f"data.max_length={LENGTH}", "data.eval=0"]
    own = [f"model.name={model}", "train.warmup_steps=0", "train.epochs=1"]
    outcome = outside.train_into(folder / "run", "pythia_2p8b", *HERE, *data, *own, *overrides)
    shutil.rmtree(folder / "run/model")
    return outcome


def full_rows(count):
    return [{"input_ids": ids} for ids in np.random.default_rng(0).integers(0, 256, (count, LENGTH)).tolist()]


def dolly_like_rows(count):
    """Dolly's lengths, with a median of 129 tokens and a mean of 193, and its 40% of supervised tokens."""
    rng, rows = np.random.default_rng(0), []
    for length in rng.lognormal(np.log(129), 0.9, count).clip(8, LENGTH).astype(int):
        ids, prompt = rng.integers(0, 256, length).tolist(), int(0.6 * length)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def grouped_rows(count):
    """As group_by_length deals all of Dolly: batches of 8 rows of nearly one length. It cannot on so few rows."""
    pool, batches = sorted(dolly_like_rows(14_800), key=lambda row: len(row["input_ids"])), count // 8
    starts = np.random.default_rng(0).permutation((np.arange(batches) + 0.5) / batches * (len(pool) - 8))
    return [row for start in starts.astype(int) for row in pool[start : start + 8]]


def warm(outcome, key):
    """The first two steps warm the card up."""
    return float(np.mean([line[key] for line in outcome.metrics[2:]]))


def peaks(outcome):
    free, total = (0, 0) if REHEARSAL else torch.cuda.mem_get_info()  # a run's figure includes this process's context
    return {
        "plan": {key: outcome.plan[key] for key in Settings.__dataclass_fields__},
        "device": {
            "predicted": outcome.plan["device"]["peak_gib"],
            "measured": max(line["memory/device_gib"] for line in outcome.metrics) - (total - free) / 2**30,
        },
        "allocated": {  # the device's, less its runtime, which a card's file only estimates
            "predicted": outcome.plan["device"]["peak_gib"] - outcome.plan["device"]["parts"].get("runtime", 0),
            "measured": max(line.get("memory/allocated_gib", 0) for line in outcome.metrics),
        },
        "host": {"predicted": outcome.plan["host"]["peak_gib"], "measured": outcome.peak_gib},
        "step seconds": {"predicted": outcome.plan["step_seconds"], "measured": warm(outcome, "train/step_seconds")},
    }


def needs(precision):
    if precision == "bf16" and CARD.is_gpu and not CARD.has_bf16:
        pytest.skip("this card has no bf16")


def fit_tiny(output, model, rows, **plan):
    task = {"task": "causal_lm", "model": {"name": model}, "data": {"train": rows, "max_length": 64}}
    settings = {"train": reference.TRAIN, "plan": plan | {"micro_batch": 64}, "output": output}
    return trainer.fit(task | settings, overrides=HERE)


def follows_plain_torch(layout, precision, model_folder, rows, output, report):
    needs(precision)
    model = AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="eager")
    expected = reference.train(model, models.token_rows(), reference.language_loss)
    result = fit_tiny(output, model_folder, rows, precision=precision, **layout)
    losses = {"plain torch": expected.losses[-1], "measured": result.metrics["train/loss"]}
    report[f"last loss, {precision}, {layout}"] = losses
    weights = AutoModelForCausalLM.from_pretrained(output / "model").state_dict()
    reference.assert_follows(expected, output, weights, *{"bf16": (1e-1, 2e-2), "fp16": (2e-2, 6e-3)}[precision])


def capped(card, host_gib):
    """The overrides with which this card stands in for `card`, and the GiB that are then left to the allocator."""
    if card is None:
        return [], None
    wanted = find_card(Hardware(card=card))
    if REHEARSAL:
        return ["plan.precision=fp16", "plan.half_weights=true", "plan.paged_share=0.9"], None
    needs(wanted.precision)
    if wanted.memory_gib > CARD.memory_gib + 0.5 or psutil.virtual_memory().available < host_gib * 2**30:
        pytest.skip(f"this machine cannot stand in for a {card} with {host_gib} GiB of RAM")
    limits = [f"hardware.device_gib={wanted.memory_gib}", f"hardware.host_gib={host_gib}"]
    return [*limits, f"plan.precision={wanted.precision}"], wanted.memory_gib - CARD.runtime_gib


@pytest.fixture(scope="module")
def flagship(saved, tmp_path_factory):
    """The pythia_2p8b recipe under a cap, run once for all the tests that look at it."""

    @cache
    def flagship(card, host_gib):
        folder, (overrides, _) = tmp_path_factory.mktemp("flagship"), capped(card, host_gib)
        same = ["train.shuffle=false", "train.schedule=constant"]
        return folder, run(folder, saved(LARGE), dolly_like_rows(STEPS * 32), *same, *overrides)

    return flagship


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_weights_with_paging_follow_plain_torch(precision, tiny_lm, token_file, tmp_path, report):
    follows_plain_torch({"half_weights": True, "paged_share": 0.5}, precision, tiny_lm, token_file, tmp_path, report)


@pytest.mark.parametrize("pin", few([True, False]))
def test_paging_on_real_streams_changes_no_bit(pin):
    def masters(share):
        torch.manual_seed(0)
        sizes = [size // (2**14 if REHEARSAL else 1) for size in (2**27, 2**25 + 1, 2**20)]
        parameters = [torch.nn.Parameter(torch.randn(size, device=DEVICE).bfloat16()) for size in sizes]
        optimizer = PagedAdamW(parameters, lr=1e-3)
        optimizer.allocate(parameters, share, pin)
        for _ in range(5):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return [optimizer.read(p, slot).cpu() for p in parameters for slot in ("weight", "exp_avg_sq")]

    resident = masters(0)
    for share in (0.001, 0.2, 1):
        torch.testing.assert_close(masters(share), resident, rtol=0, atol=0)


@pytest.mark.parametrize(("card", "host_gib"), few(CAPS))
def test_pythia_2p8b_takes_the_memory_and_time_of_its_plan(card, host_gib, flagship, report):
    outcome = flagship(card, host_gib)[1]
    found = peaks(outcome) | {"tokens per second": warm(outcome, "train/tokens_per_second")}
    report[f"pythia_2p8b on Dolly's lengths, as on a {card or CARD.name}"] = found
    assert found["host"]["measured"] <= outcome.plan["host"]["limit_gib"]
    if not REHEARSAL:  # on short rows, a run stays below the memory that is planned for full ones
        assert found["device"]["measured"] <= outcome.plan["device"]["limit_gib"]
        assert found["allocated"]["measured"] <= 1.05 * found["allocated"]["predicted"]
        assert found["step seconds"]["predicted"] == pytest.approx(found["step seconds"]["measured"], rel=0.2)


@pytest.mark.skipif(REHEARSAL, reason="only a card can say that it was waited for")
@pytest.mark.parametrize(
    "layout", [{"half_weights": True, "paged_share": 0.5, "checkpointing": True}, {"zero_stage": 1}]
)
def test_nothing_waits_for_the_card_in_a_micro_batch(layout, tiny_lm, token_file, tmp_path, monkeypatch):
    phase = MemoryMonitor.phase

    @contextmanager
    def strict(self, name):
        torch.cuda.set_sync_debug_mode("error" if name in ("forward", "backward") else "default")
        with phase(self, name):
            yield

    monkeypatch.setattr(MemoryMonitor, "phase", strict)
    try:
        assert fit_tiny(tmp_path, tiny_lm, token_file, **layout).steps == 6
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(REHEARSAL, reason="a CPU has no MFU")
@pytest.mark.parametrize(("card", "host_gib"), CAPS)
def test_pythia_2p8b_on_full_rows(card, host_gib, saved, tmp_path, report):
    outcome = run(tmp_path, saved(LARGE), full_rows(4 * 32), *capped(card, host_gib)[0])
    found = peaks(outcome) | {"MFU": warm(outcome, "train/mfu")}
    if re.search("H[12]00", CARD.name):  # it has no file, so train/mfu is a share of a timed product
        timed = cards.timed_speeds(CARD, torch.bfloat16, 1).peak
        found["MFU of the data sheet"] = found["MFU"] * timed / (H100_TFLOPS * 1e12)
    report[f"pythia_2p8b on full rows, as on a {card or CARD.name}"] = found
    assert found["allocated"]["predicted"] == pytest.approx(found["allocated"]["measured"], rel=0.05)
    assert found["step seconds"]["predicted"] == pytest.approx(found["step seconds"]["measured"], rel=0.2)
    assert card or found.get("MFU of the data sheet", 1) >= 0.5


@pytest.mark.parametrize(("card", "host_gib"), few(CAPS))
def test_speed_beside_the_best_peer_under_the_same_cap(card, host_gib, flagship, saved, report):
    (folder, ours), cap_gib = flagship(card, host_gib), capped(card, host_gib)[1]
    work = {"model": str(saved(LARGE)), "batch_size": 32, "cap_gib": cap_gib}
    one_card = "" if REHEARSAL else f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    python = ["env", f"CUDA_VISIBLE_DEVICES={one_card}", "PYTORCH_ALLOC_CONF=expandable_segments:True"]
    python += [f"OMP_NUM_THREADS={psutil.cpu_count(logical=False)}", *torchrun("--nproc-per-node=1")]
    resident = 16 * ours.plan["parameters"] / 2**30 < (cap_gib or CARD.memory_gib)
    peers = (RESIDENT_PEERS if resident else {}) | (OFFLOADED_PEERS if card or not resident else {})
    rates, losses = {"ours": warm(ours, "train/tokens") / warm(ours, "train/step_seconds")}, {}
    for name in few(peers):
        settings = work | peers[name] | {"precision": "fp32" if REHEARSAL else ours.plan["precision"]}
        rows = grouped_rows(STEPS * 32) if settings.pop("grouped", False) else dolly_like_rows(STEPS * 32)
        settings["rows"] = str(models.write_jsonl(folder / "peer.jsonl", rows))
        tokens = sum(len(row["input_ids"]) for row in rows[2 * 32 :])
        try:
            theirs = outside.peer(settings | ({"ddp_backend": "gloo"} if REHEARSAL else {}), python)[1]
            rates[name], losses[name] = float(tokens / sum(theirs["seconds"][2:])), np.mean(theirs["losses"])
        except RuntimeError as error:
            rates[name] = "out of memory" if "OutOfMemory" in str(error) else f"failed: {str(error)[-3000:]}"
        report[f"tokens per second, as on a {card or CARD.name}"] = rates
    assert losses and not any(str(rate).startswith("failed") for rate in rates.values()), rates
    assert list(losses.values()) == pytest.approx(
        [np.mean([m["train/loss"] for m in ours.metrics])] * len(losses), rel=0.05
    )
    assert REHEARSAL or rates["ours"] >= 1.5 * max(rates[name] for name in losses)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("layout", few(LAYOUTS), ids=str)
def test_the_other_layouts_follow_plain_torch(layout, precision, tiny_lm, token_file, tmp_path, report):
    follows_plain_torch(layout, precision, tiny_lm, token_file, tmp_path, report)


def test_a_run_resumes_on_another_engine_and_recomputes_the_same_dropout(tmp_path):
    def losses(output, *legs):
        for steps, plan in legs:
            settings = {"train": {"batch_size": 6, "lr": 0.1, "schedule": "constant", "max_steps": steps}}
            settings |= {"plan": plan | {"precision": "fp32", "micro_batch": 6}, "output": output}
            trainer.fit(settings, Dropping(), [*HERE, "train.save_every=2"])
        return [line["train/loss"] for line in reference.metrics(output)]

    legs = [
        (2, {"zero_stage": 0}),
        (4, {"offload": "optimizer", "checkpointing": True}),
        (6, {"zero_stage": 3, "paged_share": 1}),
    ]
    assert losses(tmp_path / "a", *legs) == pytest.approx(losses(tmp_path / "b", (6, {"zero_stage": 0})), rel=1e-3)


@pytest.mark.parametrize(
    "plan", few(["half_weights: false", "zero_stage: 2, checkpointing: true, paged_share: 0.5", "offload: all"])
)
def test_memory_is_as_predicted(plan, saved, tmp_path, report):
    settings = [f"plan={{{plan}, micro_batch: {2 * LENGTH}}}", "train.batch_size=8"]
    count = 1 if REHEARSAL else min(2, torch.cuda.device_count())
    outcome = run(tmp_path, saved(MEDIUM), full_rows(24), *settings, f"hardware.count={count}")
    report[f"memory on {count}, {plan}"] = found = peaks(outcome)
    memory, error = (found["host"], 0.25) if REHEARSAL else (found["allocated"], 0.05)  # a tiny run is all runtime
    assert memory["predicted"] == pytest.approx(memory["measured"], rel=error)


@pytest.mark.skipif(REHEARSAL, reason="the figure is a card's")
def test_what_compiling_gains(flagship, saved, tmp_path, report):
    """The figure is the `compile_speedup` of this card's file."""
    plain = flagship(None, None)[1]
    same = ["train.shuffle=false", "train.schedule=constant", "plan.compile=true"]
    compiled = run(tmp_path, saved(LARGE), dolly_like_rows(STEPS * 32), *same)
    report["compile_speedup"] = warm(plain, "train/step_seconds") / warm(compiled, "train/step_seconds")
    report["seconds to compile"] = compiled.seconds - plain.seconds
    assert "torch.compile failed" not in compiled.output
    assert warm(compiled, "train/loss") == pytest.approx(warm(plain, "train/loss"), rel=0.02)
