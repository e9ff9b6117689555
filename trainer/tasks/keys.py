"""The recipe keys that the built-in tasks share. It imports no torch, so that a recipe error is reported at once."""

import glob
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainer.core.config import Count, CountOrFraction, Word
from trainer.core.errors import BadInput
from trainer.utils.schema import Section, Size, should_be

TEXT_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet"}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_SPLIT = r"[\w.-]+(\[[-\d_%:]*\])?"  # train, or train[:10%]
_HUB_ID = re.compile(rf"\w[\w.-]*(/[\w.-]+)?(:{_SPLIT}( *\+ *{_SPLIT})*)?")


def text_suffix(path: Path) -> str | None:
    """Returns a data file's format, such as .jsonl for a.jsonl.gz, or None if the format is not supported."""
    compressed = path.suffix.lower() in COMPRESSIONS
    suffix = (Path(path.stem) if compressed else path).suffix.lower()
    return suffix if suffix in TEXT_SUFFIXES and not (compressed and suffix == ".parquet") else None


def is_hub_id(name: str) -> bool:
    """Whether `name` is to be looked up on the Hugging Face hub rather than on this machine."""
    path = Path(name)
    return bool(_HUB_ID.fullmatch(name)) and not path.exists() and not text_suffix(path)


def matches(source: str) -> list[Path]:
    """Returns the files and folders that a path or a glob names."""
    found = [source] if Path(source).exists() else sorted(glob.glob(source, recursive=True))  # noqa: PTH207
    return [Path(path) for path in found]


def find_source(key: str, source: str) -> list[Path]:
    """Like `matches`, but it refuses a path that does not exist. A hub id gives no files."""
    if is_hub_id(source):
        return []
    if not (found := matches(source)):
        raise BadInput(
            f"{key}: {source} does not exist. A path in a recipe is relative to the recipe's folder, and one "
            "on the command line to the working directory."
        )
    return found


def _folder_or_hub_id(name: str) -> str:
    if not (is_hub_id(name) or Path(name).is_dir()):
        raise ValueError("it is neither a folder nor a hub id")
    return name


ModelName = Annotated[str, AfterValidator(_folder_or_hub_id)]


class Source(Section):
    path: Annotated[str, Field(min_length=1)]  # a file, a glob, a folder or a hub id
    name: str | None = None  # the name of a dataset's config
    split: str | None = None  # as `datasets` spells it: test, train[:1000], train[:10%], train+test
    revision: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None  # a branch, tag or commit on the hub
    weight: Annotated[Size, Field(le=10_000)] = 1  # how many times its rows appear in an epoch
    columns: dict[str, str] = Field(default_factory=dict)  # maps the task's name for a column to the dataset's

    def __str__(self) -> str:
        return " ".join(filter(None, (self.path, self.name, self.split)))

    @classmethod
    def of(cls, key: str, named: Any) -> Self:
        """Parses a source from a path, a hub id, `owner/name:split` or a mapping. `key` is its name in errors."""
        if not isinstance(named, str | dict):
            raise BadInput(f"{key} lists {named!r:.80}, but a source is a path, a hub id, or a mapping with a path.")
        keys = {"path": named} if isinstance(named, str) else {str(k).lower(): value for k, value in named.items()}
        source = cls.parse(keys, key)
        path, _, split = source.path.partition(":")
        if is_hub_id(source.path):
            if split and source.split:
                raise BadInput(f"{key}: {source.path} names a split, and so does {key}.split. Keep one.")
            return source.model_copy(update={"path": path, "split": split or source.split})
        if source.revision:
            raise BadInput(f"{key}: {source.path} is not a hub id, so it has no revision. Remove it.")
        if (source.name or source.split) and Path(source.path).is_file():
            raise BadInput(f"{key}: {source.path} is a file, and only a dataset has a name and a split. Remove them.")
        return source


def _listed(value: Any) -> Any:
    """Wraps a mapping in a list, so that `flatten` keeps it whole and a resume compares its rows, not its keys."""
    return [value] if isinstance(value, dict) else value


class Data(Section):
    source_class: ClassVar[type[Source]] = Source

    train: Annotated[
        str | list[Any], Field(min_length=1), BeforeValidator(_listed), should_be("a source, or a list of them")
    ]
    eval: Annotated[
        Count | CountOrFraction | str | list[Any] | None,
        Field(union_mode="left_to_right"),
        BeforeValidator(_listed),
        should_be("a count of rows to hold out, a fraction below 1, or a source"),
    ] = 0

    @model_validator(mode="after")
    def _has_sources(self) -> Self:
        for split in ("train", "eval"):
            self.sources(split)  # raises if a source is malformed
        return self

    @property
    def held_out(self) -> float:
        return self.eval if isinstance(self.eval, int | float) else 0

    def sources(self, split: str) -> list[Source]:
        named = getattr(self, split)
        if not isinstance(named, str | list):  # a count of rows to hold out
            return []
        listed = [named] if isinstance(named, str) else named
        return [self.source_class.of(f"data.{split}", each) for each in listed]

    def check_sources(self) -> None:
        for split in ("train", "eval"):
            for source in self.sources(split):
                find_source(f"data.{split}", source.path)


class Pretrained(Section):
    init: Word[Literal["pretrained", "random"]] = "pretrained"
    trust_remote_code: bool = False
