"""A data set on the hub, or in a folder that is laid out like one. Only what is named is fetched."""

import io
import json
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from trainer.errors import BadInput, first_line
from trainer.tasks.keys import Source, text_suffix
from trainer.tasks.sources import files_below, stamps

BLOCK_BYTES = 2**20  # fetched at once from a file that is not downloaded
_BY_ROWS = re.compile(r"[\w.-]+(\[[\d_]*:(?P<stop>[\d_]*)\])?")  # a slice that needs no count of the split's rows
_FILE_URL = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>\w+)/(?P<filename>.+)")


@dataclass(frozen=True)
class Part:
    """One term of a split such as train[:10%]+test."""

    spec: str

    @property
    def split(self) -> str:
        return self.spec.partition("[")[0]

    @property
    def needs_length(self) -> bool:
        return not _BY_ROWS.fullmatch(self.spec)

    @property
    def ends_early(self) -> bool:
        """Whether it can be read without the rest of its split, as train[:1000] can."""
        found = _BY_ROWS.fullmatch(self.spec)
        return bool(found and found["stop"])

    def bounds(self, length: int = sys.maxsize) -> tuple[int, int]:
        import datasets

        [rows] = datasets.ReadInstruction.from_spec(self.spec).to_absolute({self.split: length})
        return rows.from_, rows.to


@dataclass(frozen=True)
class HubFile:
    """It opens as a Path does. A file that is not downloaded is fetched block by block, as it is read."""

    url: str
    downloads: bool

    def __str__(self) -> str:
        return _FILE_URL.sub(r"\g<repo_id>/\g<filename>", self.url)

    def open(self, mode: str = "rb") -> IO[bytes]:
        import huggingface_hub as client

        place: Any = _FILE_URL.fullmatch(self.url).groupdict() | {"repo_type": "dataset"}  # type: ignore[union-attr]
        fetch = client.hf_hub_download if self.downloads else client.try_to_load_from_cache
        if isinstance(copy := fetch(**place), str):
            return Path(copy).open(mode)
        remote = client.HfFileSystem().open(self.url, mode, cache_type="none")
        return remote if self.url.endswith(".parquet") else io.BufferedReader(remote, BLOCK_BYTES)  # Arrow buffers


@dataclass(frozen=True)
class Listing:
    config: str
    files: dict[str, list[str]]  # each split's paths or URLs
    has_options: bool = False  # the data set's card says how to read them, as with a CSV's column names
    is_reachable: bool = False


class DataSet:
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
        """Empty if only `datasets` can read them: for their format, or for options in the data set's card."""
        names = self.listing.files[split]
        if self.listing.has_options or not all(text_suffix(Path(name)) for name in names):
            return []
        return [Path(name) if self.is_local else HubFile(name, downloads) for name in names]

    def version(self, split: str) -> Any:
        """Changes when the split's rows do. A file's URL holds its commit."""
        edits = stamps(files_below(Path(self.source.path)))
        return self.listing.config, self.listing.files[split] or self.table(split).cache_files, edits

    def table(self, split: str) -> Any:
        """The whole split, downloaded to the cache of `datasets` and mapped from there."""
        import datasets

        with self.explained():
            # `load_dataset` would fetch every split. One alone needs its own cache, or it would pass for all of them.
            own = self._cache(split, self.listing.files[split] and self.version(split))
            cache = str(own) if own.exists() or self.listing.is_reachable else None
            builder = self._builder(cache, self.listing.config)
            if files := builder.config.data_files:  # offline it has none, and is prepared
                builder.config.data_files = datasets.data_files.DataFilesDict({split: files[split]})
            builder.download_and_prepare(verification_mode="no_checks")  # or it would miss the other splits
            return builder.as_dataset(split)

    def rows(self) -> Any:
        """The parts end to end, as one table."""
        import datasets

        tables = []
        for part in self.parts:
            table = self.table(part.split)
            with self.explained():
                rows = range(*part.bounds(len(table)))
            tables.append(table.select(rows))
        return datasets.concatenate_datasets(tables)

    def stream(self, split: str) -> Any:
        """For files that only `datasets` can read. Its Parquet stream aborts Python at exit if it is left half read."""
        if not self.listing.is_reachable or self.listing.files[split][0].endswith(".parquet"):
            return self.table(split)
        return self._builder().as_streaming_dataset(split)

    @contextmanager
    def explained(self) -> Iterator[None]:
        key, path = self.key, self.source.path
        try:
            yield
        except Exception as error:  # the hub's client, `datasets` and Arrow each raise their own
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
        """A copy is stored, so that what was downloaded is found offline, under any name of its config."""
        stored = self._cache(self.source.name).with_suffix(".json")
        with self.explained():
            try:
                builder = self._builder()
            except Exception as error:
                if not (connection_failure(error) and stored.exists()):
                    raise
                return Listing(**json.loads(stored.read_text()))
        config = builder.config
        if not config.data_files:  # offline, with a whole copy in the usual cache of `datasets`
            whole = Listing(config.name, {str(split): [] for split in builder.info.splits})
            return Listing(**json.loads(stored.read_text())) if stored.exists() else whole
        files = {str(split): list(names) for split, names in config.data_files.items()}
        listing = Listing(config.name, files, _has_options(config))
        is_default = config.name == builder.DEFAULT_CONFIG_NAME or len(builder.builder_configs) < 2
        for name in () if self.is_local else {config.name, None if is_default else self.source.name}:
            _write_atomically(self._cache(name).with_suffix(".json"), json.dumps(asdict(listing)))
        return replace(listing, is_reachable=True)

    def _builder(self, cache: str | None = None, config: str | None = None) -> Any:
        import datasets

        path, name, revision = self.source.path, config or self.source.name, self.source.revision
        builder = datasets.load_dataset_builder(path, name, revision=revision, cache_dir=cache)
        if revision and not (cache or builder.config.data_files):  # offline, the usual cache gives any revision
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
    """Every rank writes the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    partial.write_text(text)
    partial.replace(path)


def connection_failure(error: BaseException | None) -> BaseException | None:
    """The failed connection that led to `error`, if any. The libraries wrap it in advice on spelling and access."""
    while error is not None:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # the hub's client has changed its HTTP library twice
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
