"""Each workaround for Accelerate or DeepSpeed is still needed, and still finds what it changes."""

import importlib
import inspect
import weakref
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import trainer
from tests.engines.awkward import cpu_group, engine_for
from tests.support.processes import QUIET
from tests.support.tasks import Nested


def test_accelerate_keeps_one_state_for_a_process_and_reads_it_from_the_environment(monkeypatch):
    from accelerate import Accelerator

    from trainer.engines.accelerate import forget_accelerator, make_accelerator

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    forget_accelerator()
    assert Accelerator(cpu=True).mixed_precision == "bf16"
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="no")
    group = SimpleNamespace(rank=0, size=1, local_size=1, device=torch.device("cpu"))
    assert make_accelerator(group).mixed_precision == "no"
    forget_accelerator()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("runtime.zero.partition_parameters", "_ds_zero_init_dtype"),
        ("runtime.zero.partition_parameters", "get_accelerator().pin_memory("),
        ("runtime.zero.stage_1_and_2", "self.process_gradients("),
        ("runtime.zero.stage3", "self.check_overflow("),
        ("runtime.zero.stage3", "self.reduce_ready_partitions_and_remove_grads("),
        ("runtime.engine", "overlapping_partition_gradients_reduce_epilogue()"),
        ("runtime.engine", "is_fp16_supported()"),
        ("runtime.fp16.loss_scaler", "self.raise_error_at_min_scale"),
        ("runtime.zero.parameter_offload", ".fetch_sub_module("),
        ("comm.torch", "= build_shm_op()"),
    ],
)
def test_deepspeed_still_reads_the_names_that_are_set(module, name):
    assert name in inspect.getsource(importlib.import_module(f"deepspeed.{module}"))


@pytest.mark.parametrize("stage", [2, 3])
def test_the_places_of_the_parameters_hold_their_weights_and_the_patches_end_with_the_run(stage):
    import deepspeed

    from trainer.engines.deepspeed import compat

    group, accelerator = cpu_group(), deepspeed.get_accelerator()
    before, expected = accelerator.pin_memory, dict(Nested().build_model().named_parameters())
    engine = engine_for(Nested(), group, stage)
    for name, parameter in engine.trainable.items():
        place = compat.locate(engine.zero, stage, parameter, 0)
        assert torch.equal(place.tensor[place.span], expected[name].flatten())
    engine.close()
    group.watchdog.stop()
    assert accelerator.pin_memory == before


def test_the_group_that_deepspeed_uses_has_each_runs_timeout(monkeypatch, request):
    monkeypatch.setattr("deepspeed.utils.groups._WORLD_GROUP", None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one that outlives the runs
    request.addfinalizer(dist.destroy_process_group)
    for hours in (5, 7):
        group = cpu_group()
        group.collective_timeout = timedelta(hours=hours)
        engine = engine_for(Nested(), group, 2)
        timeout = engine.zero.dp_process_group._get_backend(group.device).options._timeout
        engine.close()
        assert timeout == timedelta(hours=hours)


def test_an_engine_that_fails_to_start_leaves_no_patch_and_no_process_group(monkeypatch):
    import deepspeed

    group, before = cpu_group(), deepspeed.get_accelerator().pin_memory
    monkeypatch.setattr(deepspeed, "initialize", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:  # which holds the engine, as a notebook does
        engine_for(Nested(), group, 2)
    assert failure.tb and deepspeed.get_accelerator().pin_memory == before and not dist.is_initialized()


@pytest.mark.parametrize(("stage", "offload"), [(0, "none"), (1, "none"), (2, "optimizer"), (3, "none"), (3, "all")])
def test_fit_lets_go_of_the_model_and_its_weights(stage, offload, tmp_path):
    class Watched(Nested):
        def loss(self, model, batch):
            alive.update((id(each), each) for each in [*model.modules(), *model.parameters()])
            return super().loss(model, batch)

    alive = weakref.WeakValueDictionary()
    plan = {"zero_stage": stage, "offload": offload, "checkpointing": True}
    trainer.fit({"train": {"max_steps": 2, "batch_size": 4}, "plan": plan, "output": tmp_path}, Watched(), QUIET)
    assert not list(alive.values())
