"""Reads the built-in tasks' data from folders and the hub, caches it, holds out eval rows and weights the sources."""

import io
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer.core import terminal
from trainer.core.errors import BadInput, first_line
from trainer.tasks.keys import Data, Source, matches, text_suffix

BLOCK_BYTES = 2**20  # the read size when streaming a file from the hub
_FILE_URL = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>\w+)/(?P<filename>.+)")


def files_below(folder: Path) -> Iterator[Path]:
    """Yields the files under `folder`, sorted. It follows symlinks, visits each folder once, and skips hidden files."""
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
    """Returns each file's path, size and modification time, to detect a change without reading the file."""
    return [(str(file), file.exists() and (file.stat().st_size, file.stat().st_mtime_ns)) for file in files]


def warn_of_strays(key: str, strays: list[Path], kind: str) -> None:
    if strays:
        count = terminal.counted(len(strays), "files")
        terminal.warn(f"{key}: {count} left out, for not being {kind}. The first is {strays[0]}")


def without_eval(files: list[Path], data: Data) -> list[Path]:
    """Removes the files that data.eval names from a training source's files, unless that would leave none."""
    named = {path.resolve() for source in data.sources("eval") for path in matches(source.path)}
    if not named:
        return files
    resolved = zip(files, map(Path.resolve, files), strict=True)
    rest = [file for file, real in resolved if named.isdisjoint([real, *real.parents])]
    if 0 < len(rest) < len(files):
        terminal.say(f"data.train: {terminal.counted(len(files) - len(rest), 'files')} of data.eval left out.")
    return rest or files


def cached_table(generate: Callable[[], Iterator[dict[str, Any]]], inputs: Any, types: dict[str, str]) -> Any:
    """Returns the rows of `generate` as a table in `datasets`' cache, which is rebuilt only if `inputs` change."""
    import datasets

    features = datasets.Features({column: datasets.Value(kind) for column, kind in types.items()})
    fingerprint = datasets.fingerprint.Hasher.hash(repr(inputs))
    try:
        return datasets.Dataset.from_generator(generate, features, fingerprint=fingerprint, writer_batch_size=256)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def hold_out(rows: np.ndarray, count: float, split: str) -> np.ndarray:
    """Returns the train or eval part of `rows`, holding out `count` (a number or a fraction) with a fixed seed."""
    count = max(1, round(count * len(rows))) if 0 < count < 1 else int(count)
    if count >= len(rows):
        raise BadInput(f"data.eval holds out {count} rows, but data.train has only {len(rows)}. Lower it.")
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[np.sort(order[:count] if split == "eval" else order[count:])]


def weighted(key: str, sources: list[Source], rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Repeats each source's rows by its weight: 2.5 gives every row twice, plus a fixed random half of them.

    `ends` holds the index at which each source ends. Call `hold_out` first, so that no eval row is also trained on.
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


class Part:
    """One term of a split expression: train[:10%]+test has the parts train[:10%] and test."""

    def __init__(self, spec: str) -> None:
        self.spec, self.split = spec, spec.partition("[")[0]
        by_rows = re.fullmatch(r"[\w.-]+(\[[\d_]*:(?P<stop>[\d_]*)\])?", spec)
        self.needs_length = not by_rows  # the slice is in percent, or counts from the end
        self.ends_early = bool(by_rows and by_rows["stop"])  # like train[:1000], it needs only the start of its split

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int]:
        """Returns the slice's (start, stop) rows. `count_rows` is called only if the split's length is needed."""
        import datasets

        instruction = datasets.ReadInstruction.from_spec(self.spec)
        [rows] = instruction.to_absolute({self.split: count_rows() if self.needs_length else sys.maxsize})
        return rows.from_, rows.to


@dataclass(frozen=True)
class HubFile:
    """A file on the hub that opens like a Path. Unless `downloads` is set or it is cached, it is streamed."""

    url: str
    downloads: bool

    def __str__(self) -> str:
        return _FILE_URL.sub(r"\g<repo_id>/\g<filename>", self.url)

    def copy(self) -> Path | None:
        """Returns the file's path in the hub's cache, downloading it if `downloads` is set. None if it is not there."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        place: Any = _FILE_URL.fullmatch(self.url).groupdict() | {"repo_type": "dataset"}  # type: ignore[union-attr]
        found = hf_hub_download(**place) if self.downloads else try_to_load_from_cache(**place)
        return Path(found) if isinstance(found, str) else None

    def open(self, mode: str = "rb") -> IO[bytes]:
        from huggingface_hub import HfFileSystem

        if copy := self.copy():
            return copy.open(mode)
        remote = HfFileSystem().open(self.url, mode, cache_type="none")
        # Arrow buffers its own reads of Parquet, so only the other formats need a buffer here.
        return remote if self.url.endswith(".parquet") else io.BufferedReader(remote, BLOCK_BYTES)


@dataclass(frozen=True)
class Listing:
    """The splits and files of one config of a dataset, as `datasets` resolves them."""

    config: str
    files: dict[str, list[str]]  # each split's paths or URLs
    has_options: bool = False  # the dataset's README sets options for reading the files, such as CSV column names
    features: dict[str, Any] | None = None  # the columns' types, if the README gives them
    is_reachable: bool = False  # whether the hub answered; False if this listing comes from the cache


class HubDataset:
    """A dataset on the hub, or a local folder with the same layout. Only the splits that `source` names are fetched."""

    def __init__(self, key: str, source: Source) -> None:
        self.key, self.source = key, source
        self.is_local = Path(source.path).exists()

    @cached_property
    def parts(self) -> list[Part]:
        splits, path = self.listing.files, self.source.path
        defaults = ["train"] if self.key == "data.train" else ["validation", "test", "train"]
        for spec in [self.source.split] if self.source.split else defaults:
            parts = [Part(term.strip()) for term in spec.split("+")]
            if all(part.split in splits for part in parts):
                return parts
        first = next(iter(splits))
        how = f"{self.key}.split={first}" if self.is_local else f"{path}:{first}"
        raise BadInput(f"{self.key}: {path} has the splits {', '.join(splits)}. Name one, as in {how}.")

    def files(self, split: str, downloads: bool = False) -> list[Path | HubFile]:
        """Returns the split's files, or [] if their format or the README's options need `datasets` to read them."""
        names = self.listing.files[split]
        if self.listing.has_options or not all(text_suffix(Path(name)) for name in names):
            return []
        return [Path(name) if self.is_local else HubFile(name, downloads) for name in names]

    def download(self, name: str) -> Path:
        return Path(name if self.is_local else str(HubFile(name, downloads=True).copy()))

    def is_parquet_slice(self, part: Part) -> bool:
        files = self.files(part.split)
        return "[" in part.spec and not self.is_local and {Path(str(file)).suffix for file in files} == {".parquet"}

    def pieces(self, part: Part) -> Iterator[tuple[str, range]]:
        """Yields (Parquet URL, range of rows in it) for each file that the slice covers. Only footers are fetched."""
        names = self.listing.files[part.split]
        start, stop = part.bounds(lambda: sum(map(self.row_count, names)))
        for name in names:
            if stop <= 0:
                return
            count = self.row_count(name)
            if rows := range(max(start, 0), min(stop, count)):
                yield name, rows
            start, stop = start - count, stop - count

    def row_count(self, url: str) -> int:
        """Returns the row count of a Parquet file on the hub. It is cached on disk, so that slices work offline."""
        import pyarrow.parquet

        if not (stored := self._cache(url).with_suffix(".rows")).exists():
            with HubFile(url, downloads=False).open() as file:
                _write_atomically(stored, str(pyarrow.parquet.read_metadata(file).num_rows))
        return int(stored.read_text())

    def version(self, split: str) -> Any:
        """Returns a cache key that changes when the split's rows do. A hub file's URL includes its commit hash."""
        edits = stamps(files_below(Path(self.source.path)))
        return self.listing.config, self.listing.files[split] or self.table(split).cache_files, edits

    def table(self, split: str) -> Any:
        """Returns the whole split, downloaded to `datasets`' cache and memory-mapped from there."""
        import datasets

        with self.explained():
            # `load_dataset` downloads every split, so fetch just this one. Give it a cache folder of its own, or
            # `datasets` would later take this one split for the whole dataset.
            own = self._cache(split, self.listing.files[split] and self.version(split))
            cache = str(own) if own.exists() or self.listing.is_reachable else None
            builder = self._builder(cache, self.listing.config)
            if files := builder.config.data_files:  # offline, no files are listed and the cached data is used
                builder.config.data_files = datasets.data_files.DataFilesDict({split: files[split]})
            builder.download_and_prepare(verification_mode="no_checks")  # the checks fail if a split is absent
            return builder.as_dataset(split)

    def rows(self) -> Any:
        """Returns the source's rows as one table, with its parts concatenated."""
        import datasets

        tables = []
        with self.explained():
            for part in self.parts:
                if self.is_parquet_slice(part) and (pieces := dict(self.pieces(part))):
                    features = self.listing.features and datasets.Features.from_dict(self.listing.features)
                    paths = [str(self.download(url)) for url in pieces]
                    table = datasets.Dataset.from_parquet(paths, features=features)
                    start = next(iter(pieces.values())).start
                    stop = start + sum(map(len, pieces.values()))
                else:
                    table = self.table(part.split)
                    start, stop = part.bounds(table.__len__)
                tables.append(table.select(range(len(table))[start:stop]))
            return datasets.concatenate_datasets(tables)

    def stream(self, split: str) -> Any:
        """Streams a split with `datasets`. Parquet is downloaded, as a half-read stream of it aborts Python at exit."""
        if not self.listing.is_reachable or self.listing.files[split][0].endswith(".parquet"):
            return self.table(split)
        return self._builder().as_streaming_dataset(split)

    @contextmanager
    def explained(self) -> Iterator[None]:
        key, path = self.key, self.source.path
        try:
            yield
        except Exception as error:  # the hub's client, `datasets` and Arrow share no exception type
            raise_if_connection_failed(key, path, error)
            if isinstance(error, BadInput):
                raise
            if isinstance(error, FileNotFoundError):
                raise BadInput(
                    f"{key}: {path} is not a file or folder here, and cannot be loaded from the hub. Check its "
                    f"spelling and your access to it. ({first_line(error)})"
                ) from None
            cause = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())[:500]
            hint = f" A source names its config as in {{path: {path}, name: CONFIG}}." if "Config" in cause else ""
            raise BadInput(f"{key}: {path} cannot be loaded ({cause or first_line(error)}).{hint}") from None

    @cached_property
    def listing(self) -> Listing:
        """Returns the dataset's splits and files. They are cached on disk by config name, to find downloads offline."""
        stored = self._cache(self.source.name).with_suffix(".json")
        with self.explained():
            try:
                builder = self._builder()
            except Exception as error:
                if not (connection_failure(error) and stored.exists()):
                    raise
                return Listing(**json.loads(stored.read_text()))
        config = builder.config
        if not config.data_files:  # offline: `datasets` found a full copy in its default cache
            whole = Listing(config.name, {str(split): [] for split in builder.info.splits})
            return Listing(**json.loads(stored.read_text())) if stored.exists() else whole
        files = {str(split): list(names) for split, names in config.data_files.items()}
        features = builder.info.features
        listing = Listing(config.name, files, _has_options(config), features and features.to_dict())
        is_default = config.name == builder.DEFAULT_CONFIG_NAME or len(builder.builder_configs) < 2
        for name in () if self.is_local else {config.name, None if is_default else self.source.name}:
            _write_atomically(self._cache(name).with_suffix(".json"), json.dumps(asdict(listing)))
        return replace(listing, is_reachable=True)

    def _builder(self, cache: str | None = None, config: str | None = None) -> Any:
        import datasets

        path, name, revision = self.source.path, config or self.source.name, self.source.revision
        builder = datasets.load_dataset_builder(path, name, revision=revision, cache_dir=cache)
        if revision and not (cache or builder.config.data_files):  # offline, `datasets` would load any cached revision
            raise ConnectionError(f"its revision {revision} is not cached")
        return builder

    def _cache(self, *details: Any) -> Path:
        import datasets

        name = datasets.fingerprint.Hasher.hash(repr([self.source.path, self.source.revision, details]))
        return Path(datasets.config.HF_DATASETS_CACHE, "splits", name)


def _has_options(config: Any) -> bool:
    defaults = vars(type(config)())
    changed = {key for key, value in vars(config).items() if value != defaults.get(key)}
    is_tsv = getattr(config, "sep", None) == "\t"
    return bool(changed - {"name", "version", "description", "data_dir", "data_files", "sep" if is_tsv else ""})


def _write_atomically(path: Path, text: str) -> None:
    """Writes through a temporary file, since every rank writes the same path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    partial.write_text(text)
    partial.replace(path)


def connection_failure(error: BaseException | None) -> BaseException | None:
    """Returns the connection error that caused `error`, if any. Hugging Face's libraries hide it in other errors."""
    while error is not None:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # by name, as the hub's HTTP library varies by version
        status = getattr(getattr(error, "response", None), "status_code", 0)
        broken = kinds & {"ConnectionError", "TimeoutError", "TransportError", "Timeout", "ChunkedEncodingError"}
        if broken or status == 429 or status >= 500:
            return error
        error = error.__cause__ or error.__context__
    return None


def raise_if_connection_failed(key: str, name: str, error: BaseException | None) -> None:
    if failure := connection_failure(error):
        raise BadInput(
            f"{key}: {name} has to be downloaded, and the connection to the hub failed ({first_line(failure)}). "
            "Check the network and any proxy, and run the same command again."
        ) from None
