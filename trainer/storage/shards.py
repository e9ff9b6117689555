"""Tensors to and from numbered safetensors files, a piece at a time, so that no whole copy is ever held."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.errors import TrainerError, first_line

SHARD_BYTES = 2**27


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int | None = None) -> list[Path]:
    paths: list[Path] = []
    shard: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def flush() -> None:
        paths.append(folder / f"part-{len(paths):05}.safetensors")
        save_file(shard, paths[-1], {"format": "pt"})
        shard.clear()
        addresses.clear()

    size = 0
    for key, tensor in tensors:
        shard[key] = tensor.cpu().contiguous()
        if shard[key].data_ptr() in addresses:  # safetensors refuses tied weights
            shard[key] = shard[key].clone()
        addresses.add(shard[key].data_ptr())
        size += tensor.nbytes
        del tensor  # or it would live on while the next is gathered
        if size >= (shard_bytes or SHARD_BYTES):
            flush()
            size = 0
    if shard:
        flush()
    return paths


def map_shards(paths: Iterable[Path]) -> dict[str, Tensor]:
    """The tensors, mapped from their files: they take no memory that the kernel cannot take back."""
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def spill(tensors: Iterable[tuple[str, Tensor]], scratch: str | Path) -> dict[str, Tensor]:
    """The tensors, passed through files in `scratch`, so that they are never all in RAM.

    The files are deleted at once, so each one's space is free as soon as its mapped tensors are gone.
    """
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
        return map_shards(write_shards(tensors, Path(own)))


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft folder, which takes the name of `folder` once all of it is on disk."""
    draft = folder.with_name(f"{folder.name}.partial")
    try:
        rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for path in draft.rglob("*.safetensors"):  # the library makes them private, whatever the umask
            with suppress(OSError):  # not every file system has modes
                path.chmod(draft.stat().st_mode & 0o666)
        for path in (*draft.iterdir(), draft):
            _sync(path)
        rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        _sync(folder.parent)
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
