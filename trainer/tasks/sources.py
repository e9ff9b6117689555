"""Where the built-in tasks' data comes from: folders, `datasets`' cache, held-out rows and weights."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import BadInput
from trainer.tasks.keys import Data, Source, matches
from trainer.utils import terminal


def files_below(folder: Path) -> Iterator[Path]:
    """In order of name. Links are followed, each folder is read once, and hidden files are skipped."""
    seen = set()
    for root, inner, names in os.walk(folder, followlinks=True):
        if (real := Path(root).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith("."))


def files_in(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (sorted(files_below(path)) if path.is_dir() else [path])]


def stamps(files: Iterable[Path]) -> list[Any]:
    """They change when a file does, and take no reading."""
    return [(str(file), file.exists() and (file.stat().st_size, file.stat().st_mtime_ns)) for file in files]


def warn_of_strays(key: str, strays: list[Path], kind: str) -> None:
    if strays:
        count = terminal.counted(len(strays), "files")
        terminal.warn(f"{key}: {count} left out, for not being {kind}. The first is {strays[0]}")


def without_eval(files: list[Path], data: Data) -> list[Path]:
    """A training source's files, but for those that data.eval names. If it names them all, they stay."""
    named = {path.resolve() for source in data.sources("eval") for path in matches(source.path)}
    if not named:
        return files
    resolved = zip(files, map(Path.resolve, files), strict=True)
    rest = [file for file, real in resolved if named.isdisjoint([real, *real.parents])]
    if 0 < len(rest) < len(files):
        terminal.say(f"data.train: {terminal.counted(len(files) - len(rest), 'files')} of data.eval left out.")
    return rest or files


def cached_table(generate: Callable[[], Iterator[dict[str, Any]]], inputs: Any, types: dict[str, str]) -> Any:
    """The rows of `generate`, mapped from `datasets`' cache. They are made again only if `inputs` change."""
    import datasets

    features = datasets.Features({column: datasets.Value(kind) for column, kind in types.items()})
    fingerprint = datasets.fingerprint.Hasher.hash(repr(inputs))
    try:
        return datasets.Dataset.from_generator(generate, features, fingerprint=fingerprint, writer_batch_size=256)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def hold_out(rows: np.ndarray, count: float | str | None, split: str) -> np.ndarray:
    """The part of `rows` for `split`, in their order. `count` may be a fraction. The seed plays no part."""
    count = count if isinstance(count, int | float) else 0
    count = max(1, round(count * len(rows))) if 0 < count < 1 else int(count)
    if count >= len(rows):
        raise BadInput(f"data.eval holds out {count} rows, but data.train has only {len(rows)}. Lower it.")
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[np.sort(order[:count] if split == "eval" else order[count:])]


def weighted(key: str, sources: list[Source], rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`rows`, each as often as its source's weight says: 2.5 is all of them twice, and then a seeded half.

    A source's rows lie below its entry in `ends`. Hold rows out first, so that no copy of one is trained on.
    """
    parts = []
    for source, own in zip(sources, np.split(rows, np.searchsorted(rows, ends[:-1])), strict=True):
        copies, fraction = divmod(source.weight, 1)
        some = np.sort(np.random.default_rng(0).choice(own, round(fraction * len(own)), replace=False))
        parts.append(np.concatenate([np.tile(own, int(copies)), some]))
        if source.weight != 1:
            count = terminal.counted(len(parts[-1]), "rows")
            terminal.say(f"{key}: with its weight of {source.weight:g}, {source} gives {count} an epoch.")
    return np.concatenate(parts)
