"""The trained model, out of any engine and into the run's `model/`."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from trainer import shards
from trainer.checkpoint import read_sound
from trainer.engines.base import Engine


def export(engine: Engine, folder: Path) -> None:
    """All ranks call it; the first one writes. The weights pass through files, so that they are never all in RAM."""
    if engine.group.rank > 0:
        deque(_weights(engine), maxlen=0)
        return
    model = engine.model
    with (
        engine.group.watchdog.patient(),
        shards.whole_or_absent(folder) as draft,
        TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch,
    ):
        weights = shards.map_shards(shards.write_shards(_weights(engine), Path(scratch)))
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        state = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) not in names and isinstance(tensor, Tensor):
                state[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            elif names.get(id(tensor)) in weights:
                state[key] = weights[names[id(tensor)]]  # tied weights are one tensor under each name
        engine.objective.task.export_model(model, state, draft)


def _weights(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in engine.model.named_parameters():
        if parameter.requires_grad or engine.objective.task.saves_frozen:
            dtype = engine.objective.compute_dtype if parameter.is_floating_point() else parameter.dtype
            yield name, read_sound(engine, name, "weight").to(dtype)
