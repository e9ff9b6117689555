"""Exports the trained model to a folder, from any engine or from a checkpoint."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trainer.core import terminal
from trainer.core.checkpoint import atomic_folder, read_checkpoint, read_finite, spill
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.task import Task
from trainer.core.utils import deepspeed_hidden
from trainer.planner.skeleton import build_on_meta

# The files that an export usually has. `remove` deletes these if the run is too old to have listed its exported files.
USUAL_FILES = (
    "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors",
    "config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json", "base_model.json",
    "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "training_format.json",
)  # fmt: skip


def export(engine: Engine, folder: Path) -> None:
    """Writes the engine's model to `folder`. All ranks must call it, but only the first one writes."""
    engine.broadcast_buffers()
    if engine.group.rank > 0:
        for _ in _weights(engine):
            pass  # this rank only sends its shards to the first
        return
    with engine.group.watchdog.long_task():
        new = folder.with_name(f".{folder.name}.new")
        _write(engine.objective.task, engine.model, _weights(engine), new)
        _replace(folder, new)


def remove(folder: Path) -> None:
    """Deletes the files that a run's export wrote in `folder`, and leaves any that the user has added."""
    if (listing := _listing(folder)).exists():
        written = set(json.loads(listing.read_text()))
        paths = [folder / name for name in _files_in(folder) if name in written]
    else:
        paths = [path for pattern in USUAL_FILES for path in folder.glob(pattern)]
    for path in paths:
        path.unlink()
    for inner in sorted({folder, *(path.parent for path in paths)}, reverse=True):
        with suppress(OSError):  # a folder that is not empty stays
            inner.rmdir()
    listing.write_text("[]")


def _replace(folder: Path, new: Path) -> None:
    remove(folder)
    names = _files_in(new)
    for path in (folder / name for name in names):
        if path.exists():
            numbered = (path.with_name(f"{path.name}.{number}") for number in count(1))
            kept = path.rename(next(other for other in numbered if not other.exists()))
            terminal.warn(f"The export has a {path.name} too, so the one that was there is now {kept}.")
    _listing(folder).write_text(json.dumps(names))
    if not folder.exists():
        new.rename(folder)
        return
    for name in names:
        os.renames(new / name, folder / name)


def _listing(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.json")


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def export_checkpoint(task: Task, checkpoint: Path, dtype: torch.dtype, folder: Path) -> None:
    """Writes the model that `export` would have written at the checkpoint's step, without starting an engine."""
    weights, buffers = _map_checkpoint(checkpoint)
    # A built-in `export_model` never reads the model's own weights, so save RAM by building it on the meta device.
    # A model with memory-mapped weights takes no RAM, so it is built normally.
    is_ours = type(task).export_model.__module__.startswith("trainer.")
    is_mapped = task.maps_weights and task.saves_frozen  # a LoRA base model may be quantized into RAM as it loads
    model = build_on_meta(task) if is_ours and not is_mapped else task.build_model()
    saved = {name: p for name, p in model.named_parameters() if task.saves_frozen or p.requires_grad}
    shapes = [{(name, tensor.shape) for name, tensor in side.items()} for side in (saved, weights)]
    if differences := shapes[0] ^ shapes[1]:
        raise BadInput(f"The task no longer builds the model of {checkpoint}: {min(differences)[0]} differs.")
    for name, tensor in (saved | dict(model.named_buffers())).items():
        if not tensor.is_meta:
            tensor.data = weights.get(name, buffers.get(name, tensor.data))
    _write(task, model, _tensors(weights, buffers, dtype), folder)


def export_tensors(checkpoint: Path, dtype: torch.dtype, folder: Path) -> None:
    """Writes the weights and buffers to a plain model.safetensors, for a run whose task cannot be loaded."""
    with atomic_folder(folder) as draft, TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch:
        tensors = spill(_tensors(*_map_checkpoint(checkpoint), dtype), scratch)
        save_file(tensors, draft / "model.safetensors")


def _write(task: Task, model: nn.Module, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    with atomic_folder(folder) as draft, TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch:
        given = spill(tensors, scratch)
        names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        state = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if names.get(id(tensor)) in given:
                state[key] = given[names[id(tensor)]]  # tied weights stay one tensor, under several keys
            elif isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
                state[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        with deepspeed_hidden():
            task.export_model(model, state, draft)


def _weights(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in engine.saved_parameters().items():
        dtype = engine.objective.compute_dtype if parameter.is_floating_point() else parameter.dtype
        yield name, read_finite(engine, name, "weight").to(dtype)


def _map_checkpoint(checkpoint: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Memory-maps a checkpoint's weights and buffers. They stay readable even if the run then deletes the files."""
    try:
        tensors = read_checkpoint(checkpoint)[1]
    except FileNotFoundError:
        raise BadInput(f"{checkpoint} has just been deleted by its run (train.keep). Export a later step.") from None
    weights, buffers = (
        {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        for prefix in ("weight/", "buffer/")
    )
    return weights, buffers


def _tensors(
    weights: dict[str, Tensor], buffers: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        yield name, weight.to(dtype) if weight.is_floating_point() else weight
    yield from buffers.items()
