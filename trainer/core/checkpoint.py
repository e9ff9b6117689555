"""Checkpoints that any engine, on any number of ranks, can write and read. See docs/reference/checkpoints.md."""

import hashlib
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.core import terminal
from trainer.core.engine import Engine, LossScale
from trainer.core.errors import BadInput, TrainerError, first_line
from trainer.core.torch_utils import whole_shape

FORMAT = 2  # the newest format. It adds any optimizer's state to format 1, which the built-in fp32 AdamW still writes
STATE = "state.json"
ROW_ORDER = ("batch_size", "shuffle", "seed")  # the `Train` keys that decide which rows each step takes
PART_BYTES = 2**27  # a file of tensors is closed once it reaches this size


def save(engine: Engine, folder: Path, metrics: dict[str, Any], position: dict[str, Any]) -> None:
    """Writes a checkpoint to `folder`/step-N. All ranks must call it, and rank 0 writes the files.

    It holds the model's weights and buffers, and the optimizer's state. To save anything else, make it a buffer of the
    model. The step's `metrics` are stored too: after a crash, a logger can read them back with `metrics_of`.
    `position` is from `BatchLoader.position`. It is only a record: a resume finds its rows from the step.
    """
    step = metrics["step"]
    engine.group.on_first_rank(lambda: _require_none_later(folder, step))
    engine.broadcast_buffers()
    optimizer_json: dict[str, Any] = {}
    if engine.group.rank > 0:
        for _ in _tensors(engine, optimizer_json):
            pass  # reading a tensor is a collective under ZeRO, so every rank must take part
        return
    scale = engine.loss_scale()
    with engine.group.watchdog.long_task(), atomic_folder(folder / f"step-{step}", _own_files) as draft:
        paths = write_parts(_tensors(engine, optimizer_json), draft)
        state = {
            "format": FORMAT if optimizer_json else 1,
            "step": step,
            "updates": engine.updates,
            "missed": engine.missed,
            "position": position,
            "row_order": {key: getattr(engine.train_config, key) for key in ROW_ORDER},
            "loss_scale": scale and asdict(scale),
            "random": {"seed": engine.train_config.seed},  # no RNG state is needed, since every step reseeds
            "metrics": {key: value if math.isfinite(value) else None for key, value in metrics.items()},
            "files": {path.name: checksum(path) for path in paths},
            **({"optimizer": optimizer_json} if optimizer_json else {}),
        }
        (draft / STATE).write_text(json.dumps(state | {"checksum": _state_checksum(state)}, indent=1))


def _require_none_later(folder: Path, step: int) -> None:
    """A later step would be resumed in place of this one, and `prune` would delete this one first."""
    if later := [path for path in stored(folder) if step_of(path) > step]:
        raise BadInput(f"Step {step} is not saved, since {later[0]} is later. Resume from it, or use another folder.")


def prune(folder: Path, keep: int, spared: int | None = None) -> None:
    """Deletes all checkpoints but the `keep` with the highest steps, and the one of step `spared`."""
    for old in stored(folder)[keep:]:
        if step_of(old) != spared:
            remove(old)


def remove(path: Path) -> None:
    """Deletes a checkpoint's files, but keeps any files that a user has added to its folder."""
    for file in _own_files(path):
        file.unlink()
    if not any(path.iterdir()):
        path.rmdir()


def _set_aside(path: Path, why: str) -> Path:
    return path.rename(path.with_name(f"{why}-{path.name}-{int(time.time())}"))


def _own_files(path: Path) -> list[Path]:
    return [*path.glob(STATE), *path.glob("part-[0-9]*.safetensors")]


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a checkpoint's parsed state.json and its memory-mapped tensors."""
    state = json.loads((path / STATE).read_text())
    return state, map_parts(path / name for name in state["files"])


def load(engine: Engine, path: Path) -> int:
    """Loads a checkpoint into the engine, and returns its step number."""
    state, tensors = read_checkpoint(path)
    _require_same_model(engine, tensors, path)
    for key, saved in state.get("row_order", {}).items():
        if saved != getattr(engine.train_config, key):
            raise BadInput(f"{path} was saved with train.{key}={saved}. With another, rows would be skipped or repeat.")
    for slot, name in _entries(engine):
        engine.write(name, slot, tensors[f"{slot}/{name}"])
    for key, buffer in _buffers(engine).items():
        buffer.resize_(tensors[key].shape).copy_(tensors[key])
    for name, outline in state.get("optimizer", {}).items():
        engine.load_other_state(name, _join(outline, tensors))
    engine.updates, engine.missed = state["updates"], Counter(state.get("missed", {}))
    if state["loss_scale"] and engine.loss_scale():
        engine.set_loss_scale(LossScale(**state["loss_scale"]))
    return state["step"]


def _require_same_model(engine: Engine, tensors: dict[str, Tensor], path: Path) -> None:
    """Checks that the tensors' names and shapes match the model. Buffers may grow, so only their names must match."""
    shapes = {name: whole_shape(p) for name, p in engine.model.named_parameters()}
    expected = {f"{slot}/{name}": shapes[name] for slot, name in _entries(engine)}
    found = {key for key in tensors if not key.startswith("optimizer/")}
    differing = found ^ {*expected, *_buffers(engine)}
    differing |= {key for key in found & expected.keys() if tensors[key].shape != expected[key]}
    if differing:
        raise BadInput(
            f"{path} was saved from another model: {min(differing)} differs. "
            "Undo the change to the model, or train into another output folder."
        )


def metrics_of(path: Path) -> dict[str, Any] | None:
    metrics = json.loads((path / STATE).read_text()).get("metrics")
    return metrics and {key: math.inf if value is None else value for key, value in metrics.items()}


def stored(folder: Path) -> list[Path]:
    """Lists the checkpoints in `folder`, newest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and _own_files(path))
    return sorted(found, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def latest_valid(folder: Path) -> Path | None:
    """Returns the newest checkpoint that passes its checksums, or None.

    Call it on one rank only, since it also deletes half-written checkpoints and renames damaged ones.
    """
    for draft in folder.glob("step-*.partial"):
        rmtree(draft)
    for path in stored(folder):
        if not (damage := damage_of(path)):
            return path
        aside = _set_aside(path, "damaged")
        terminal.warn(f"Checkpoint {path.name} is damaged ({damage}), so it is skipped. It is kept as {aside}.")
    return None


def damage_of(path: Path) -> str | None:
    """Describes what is wrong with a checkpoint, or returns None if it passes its checksums."""
    try:
        state = json.loads((path / STATE).read_text())
        if state["format"] > FORMAT:
            raise BadInput(f"{path} has format {state['format']}, from a newer release. Upgrade lean-trainer.")
        if state.pop("checksum") != _state_checksum(state):
            return f"{STATE} has changed"
        for name, written in state["files"].items():
            if written != checksum(path / name):
                return f"{name} has changed"
    except BadInput:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        return first_line(error)
    return None


def _state_checksum(state: dict) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def _entries(engine: Engine) -> Iterator[tuple[str, str]]:
    """Yields each (slot, parameter name) to save. A slot is "weight", or optimizer state such as "exp_avg"."""
    for name, parameter in engine.saved_parameters().items():
        slots = ("weight", *engine.slots) if parameter.requires_grad else ("weight",)
        yield from ((slot, name) for slot in slots)


def _buffers(engine: Engine) -> dict[str, Tensor]:
    return {f"buffer/{name}": buffer for name, buffer in engine.saved_buffers().items()}


def _tensors(engine: Engine, optimizer_json: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields every (key, tensor) to save, and fills `optimizer_json` with the optimizer's non-tensor state."""
    for slot, name in _entries(engine):
        engine.group.watchdog.heartbeat()
        yield f"{slot}/{name}", read_finite(engine, name, slot)
    yield from ((key, buffer.clone()) for key, buffer in _buffers(engine).items())
    for name, state in engine.other_state():
        engine.group.watchdog.heartbeat()
        optimizer_json[name], tensors = _split(state, f"optimizer/{name}")
        yield from ((key, tensor.to("cpu", copy=True)) for key, tensor in tensors.items())


def read_finite(engine: Engine, name: str, slot: str) -> Tensor:
    """Reads a tensor to save. A trained one with NaN or inf raises, as saving it could get a good checkpoint pruned."""
    tensor = engine.read(name, slot)
    numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if name in engine.trainable and tensor.numel() and not all(map(math.isfinite, numbers.aminmax())):
        raise TrainerError(f"{name} is not finite, so nothing was saved. Lower train.lr, and start a new run.")
    return tensor


def _split(state: Any, prefix: str) -> tuple[Any, dict[str, Tensor]]:
    """Splits a `state_dict` into a JSON outline and named tensors, so that it can be stored without pickle."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[key := f"{prefix}/{len(tensors)}"] = value
            return {"tensor": key}
        if isinstance(value, Mapping):  # stored as pairs, since JSON would turn integer keys into strings
            return {"dict": [[key, outline(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(outline, value))}
        return value

    return outline(state), tensors


def _join(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The reverse of `_split`."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _join(item, tensors) for key, item in content}
    return (list if kind == "list" else tuple)(_join(item, tensors) for item in content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_parts(tensors: Iterable[tuple[str, Tensor]], folder: Path, part_bytes: int | None = None) -> list[Path]:
    """Writes numbered safetensors files, each as soon as it is full, so that only one file's tensors are in RAM."""
    paths: list[Path] = []
    part: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def flush() -> None:
        paths.append(folder / f"part-{len(paths):05}.safetensors")
        save_file(part, paths[-1], {"format": "pt"})
        part.clear()
        addresses.clear()

    size = 0
    for key, tensor in tensors:
        part[key] = tensor.cpu().contiguous()
        if part[key].data_ptr() in addresses:  # safetensors refuses tied weights
            part[key] = part[key].clone()
        addresses.add(part[key].data_ptr())
        size += tensor.nbytes
        del tensor  # free it before the generator gathers the next tensor
        if size >= (part_bytes or PART_BYTES):
            flush()
            size = 0
    if part:
        flush()
    return paths


def map_parts(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Memory-maps the tensors in the files, so that the OS can reclaim their host RAM at any time."""
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def spill(tensors: Iterable[tuple[str, Tensor]], scratch: str | Path) -> dict[str, Tensor]:
    """Writes the tensors to files in `scratch` and returns them memory-mapped, so that they need not fit in RAM.

    The files are unlinked at once, so their disk space is freed as soon as the mapped tensors are dropped.
    """
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
        return map_parts(write_parts(tensors, Path(own)))


@contextmanager
def atomic_folder(folder: Path, own_files: Callable[[Path], Iterable[Path]] = Path.iterdir) -> Iterator[Path]:
    """Yields a temporary folder to write in, then syncs it to disk and renames it to `folder`.

    Only then are the `own_files` of an earlier `folder` deleted. Its other files, which a user added, are kept.
    """
    draft = folder.with_name(f"{folder.name}.partial")
    try:
        rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for path in draft.rglob("*.safetensors"):  # safetensors makes its files owner-only, ignoring the umask
            with suppress(OSError):  # some file systems do not support chmod
                path.chmod(draft.stat().st_mode & 0o666)
        for path in (*draft.iterdir(), draft):
            _sync(path)
        earlier = _set_aside(folder, "replaced") if folder.exists() else None
        draft.rename(folder)
        _sync(folder.parent)
        if earlier:
            for file in set(earlier.iterdir()) - set(own_files(earlier)):
                file.rename(folder / file.name)
            rmtree(earlier, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise TrainerError(
            f"{folder} could not be written: {first_line(error)}. Earlier checkpoints are intact. "
            "If the disk is full, free some space, then run the same command again."
        ) from None
    finally:
        rmtree(draft, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
