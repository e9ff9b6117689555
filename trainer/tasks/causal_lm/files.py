"""Reads a source's rows from JSON, CSV, text and Parquet files, each with its location and its values as written.

The files are not parsed by `datasets`, which would turn the answer 007 into 7.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from trainer.core import terminal
from trainer.core.errors import BadInput, first_line
from trainer.tasks.causal_lm.encode import FORMAT_COLUMNS
from trainer.tasks.causal_lm.keys import LanguageData
from trainer.tasks.causal_lm.rows import AS_TYPED, as_messages
from trainer.tasks.keys import COMPRESSIONS, TEXT_SUFFIXES, Source, find_source, text_suffix
from trainer.tasks.sources import BLOCK_BYTES, HubDataset, HubFile, Part, files_in, warn_of_strays, without_eval
from trainer.utils.files import RepeatedKey, digest_of, reading, unique_keys

MAX_ROW_CHARACTERS = 16 * 2**20
CHUNK_CHARACTERS = 2**14
_JSON = json.JSONDecoder(**AS_TYPED, object_pairs_hook=unique_keys)
_GAP: Any = re.compile(r"[\s,]*")

File = Any  # a Path or a HubFile
Placed = Iterator[tuple[str, Any]]  # (location, row) pairs, where a location reads like "a.jsonl, line 3"


class RawRows:
    """The rows of one source: files on this machine, or a dataset with named splits."""

    def __init__(self, split: str, source: Source, data: LanguageData) -> None:
        self.key, self.source, self.streaming = f"data.{split}", source, data.streaming
        self.name = f"{self.key}, {source}" if len(data.sources(split)) > 1 else self.key
        self.dataset = HubDataset(self.key, source)
        self.unused_keys: set[str] = set()  # a JSON file's top-level keys other than the one that holds its rows
        files = [] if source.name or source.split else _list_files(self.key, source.path)
        self.files = without_eval(files, data) if split == "train" else files
        if len(self.files) > 1:
            names = ", ".join(file.name for file in self.files)
            terminal.say(f"{self.key}: reading {len(self.files)} files: {names:.500}")

    def __iter__(self) -> Placed:
        if self.files:
            yield from self._read_files(self.files)
            return
        with self.dataset.explained():
            for part in self.dataset.parts:
                yield from self._read_part(part)

    def version(self) -> Any:
        """Returns a cache key that changes when the source's rows or their locations do."""
        if self.files:
            return self.files, self.file_digests()
        with self.dataset.explained():
            return [(part.spec, self.dataset.version(part.split)) for part in self.dataset.parts]

    def file_digests(self) -> list[str]:
        """Digests of the source's files that are on this machine."""
        files: list[File] = self.files
        if not files and self.dataset.is_local:
            files = [file for part in self.dataset.parts for file in self.dataset.files(part.split)]
        digests = []
        for file in files:
            with reading(file):
                digests.append(digest_of(file))
        return digests

    def _read_part(self, part: Part) -> Placed:
        dataset = self.dataset
        if self.streaming and part.needs_length:
            raise BadInput(
                f"{self.key}: a stream has no length, so {part.spec} cannot be read. Name rows, as in train[:1000]."
            )
        if dataset.is_parquet_slice(part):
            for url, rows in dataset.pieces(part):
                # If most of a file is needed, a download is faster, and leaves a copy for other slices.
                file = HubFile(url, downloads=not self.streaming and 2 * len(rows) > dataset.row_count(url))
                yield from islice(_parquet(file, rows.start), len(rows))
        else:
            start, stop = part.bounds(lambda: sum(1 for _ in self._read_split(part)))
            yield from islice(self._read_split(part), start, stop)

    def _read_split(self, part: Part) -> Placed:
        downloads = not (self.streaming or part.ends_early)
        if files := self.dataset.files(part.split, downloads):
            return self._read_files(files)
        table = self.dataset.table(part.split) if downloads else self.dataset.stream(part.split)
        return _arrow_rows(table, f"{self.source.path} {part.split}")

    def _read_files(self, files: list[File]) -> Placed:
        for path in files:
            suffix = text_suffix(Path(str(path)))
            if suffix == ".parquet":
                yield from _parquet(path)
            elif suffix == ".txt":
                yield from _text(path)
            elif suffix in (".csv", ".tsv"):
                yield from _csv(path, "\t" if suffix == ".tsv" else ",")
            else:
                yield from _json(path, self.unused_keys)


def _list_files(key: str, source: str) -> list[Path]:
    """Returns the data files of `source`, except hidden ones. The list is empty for a hub id."""
    found = find_source(key, source)
    every = files_in(found)
    if copies := set(every) & {Path(f"{file}{end}") for file in every for end in COMPRESSIONS}:
        terminal.warn(f"{key}: {min(copies)} is left out, as is any compressed file whose unpacked copy is read.")
    files = [file for file in every if text_suffix(file) and file not in copies]
    if found and not files:
        raise BadInput(
            f"{key}: {source} should be, or hold, files that end in {', '.join(sorted(TEXT_SUFFIXES))}. "
            f"All but Parquet may be compressed as {', '.join(COMPRESSIONS)}; unpack any other archive."
        )
    warn_of_strays(key, sorted(set(every) - set(files) - copies), "of a kind that is read")
    return files


def _parquet(path: File, start: int = 0) -> Placed:
    """Yields a Parquet file's rows from `start` on, without reading the row groups before it."""
    import datasets
    import pyarrow.parquet

    try:
        # Threads and read-ahead are off, so that no unneeded data is fetched and no read is still running at exit.
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=BLOCK_BYTES, pre_buffer=False)
            features = datasets.Features.from_arrow_schema(file.schema_arrow)  # used to decode JSON columns
            groups, skipped = list(range(file.num_row_groups)), start
            while groups and skipped >= file.metadata.row_group(groups[0]).num_rows:
                skipped -= file.metadata.row_group(groups.pop(0)).num_rows
            batches = (batch for group in groups for batch in file.iter_batches(64, [group], use_threads=False))
            rows = islice((row for batch in batches for row in batch.to_pylist()), skipped, None)
            yield from _arrow_rows(map(features.decode_example, rows), str(path), start)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path} cannot be read as Parquet: {first_line(error)}") from None


def _arrow_rows(table: Iterable[dict[str, Any]], name: str, start: int = 0) -> Placed:
    for number, row in enumerate(table, start + 1):
        yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Drops null fields. Arrow gives all objects in a column the same keys, so a tool would get another's arguments."""
    if isinstance(value, dict):
        cleaned = {key: _without_nulls(inner) for key, inner in value.items()}
        return {key: inner for key, inner in cleaned.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value


@contextmanager
def _opened(path: File) -> Iterator[TextIO]:
    import pyarrow

    unpackers: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    unpackers[".zst"] = lambda raw: pyarrow.input_stream(raw, "zstd")
    unpack = unpackers.get(Path(str(path)).suffix.lower(), lambda raw: raw)
    try:
        with reading(path), path.open("rb") as raw, io.TextIOWrapper(unpack(raw), encoding="utf-8-sig") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"{path} cannot be unpacked: {first_line(error)}.") from None


def _check_row(text: str, path: File, line: int) -> None:
    if "\0" in text:
        raise BadInput(f"{path}, line {line} holds NUL bytes, as the UTF-16 encoding does. Save it as UTF-8.")
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadInput(f"{path}, line {line} is longer than {MAX_ROW_CHARACTERS:,} characters, the limit for a row.")


def _lines(path: File) -> Iterator[str]:
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            _check_row(line, path, number)
            yield line


def _text(path: File) -> Placed:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\n")}


def _csv(path: File, delimiter: str) -> Placed:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = next((line for line in _lines(path) if line.strip(" \t\n,;")), "")
    with suppress(csv.Error):  # with a single column, there is no delimiter to detect
        delimiter = csv.Sniffer().sniff(first, ",;\t|").delimiter
    if declared := re.match(r'"?sep=(.)"?$', first, re.IGNORECASE):  # Excel's "sep=;" line names the delimiter
        delimiter = declared[1]
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # a space follows each delimiter: "a, b, c"
    raw: list[str] = []  # the raw lines of the current row

    def lines() -> Iterator[str]:
        for text in _lines(path):
            raw.append(text)
            yield text

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells) or (declared and not header and raw == [first]):
                pass
            elif not header:
                header = cells
                unique_keys((name, None) for name in header if name.strip())
            elif len(cells) != len(header):
                raise csv.Error(
                    f"it has {len(cells)} cells, but the header ({delimiter.join(header):.80}) has {len(header)}. "
                    f"Quote a cell that holds {delimiter!r}, and remove any title above the header"
                )
            elif delimiter == "\t" and _could_be_rows(raw, len(header)):
                raise BadInput(
                    f"{path}, lines {line} to {reader.line_num} are ambiguous: they are one row if a quotation mark "
                    f"opens a cell, and {len(raw)} if it is text. Save the file as CSV or JSON Lines."
                )
            else:
                yield f"{path}, line {line}", dict(zip(header, cells, strict=True))
            line = reader.line_num + 1
            raw.clear()
    except (csv.Error, RepeatedKey) as error:
        raise BadInput(f"{path}, line {line} is not valid CSV: {error}.") from None


def _could_be_rows(lines: list[str], columns: int) -> bool:
    """Whether one multi-line row could also be several rows of an unquoted TSV. A doubled quote rules that out."""
    whole = all(line.count("\t") == columns - 1 for line in lines if line.strip())
    return len(lines) > 1 and whole and not any('""' in line for line in lines)


def _json(path: File, unused_keys: set[str]) -> Placed:
    """Yields the rows of a JSON array, of an object that wraps one, or of consecutive objects, as in JSON Lines."""
    key_of_rows = _key_of_rows(path)
    with _opened(path) as file:
        reader = _JsonReader(file, path)
        if reader.peek() == "[":
            yield from reader.elements()
            if reader.peek():
                raise BadInput(f"{reader.place}: the file goes on after its JSON array. Each row should be an object.")
        elif key_of_rows is not None:
            for key in reader.keys_of_object():
                if key == key_of_rows:
                    yield from reader.elements()
                else:
                    reader.value()
                    unused_keys.add(key)
        while reader.peek():
            yield reader.place, reader.value()


def _key_of_rows(path: File) -> str | None:
    """If the file is one object that wraps a list of rows (not of chat turns), returns that list's key, else None."""
    found = []
    with _opened(path) as file, suppress(BadInput):  # `_json` will report the error
        reader = _JsonReader(file, path)
        if reader.peek() != "{":
            return None
        for key in reader.keys_of_object():
            if key.strip().lower() in {*FORMAT_COLUMNS, "chosen"}:
                return None
            if reader.peek() != "[":
                reader.value()
            elif {isinstance(each, dict) and not as_messages(each) for _, each in reader.elements()} == {True}:
                found.append(key)
        if reader.peek():
            return None
    if len(found) > 1:
        raise BadInput(f"{path} holds several lists of rows ({', '.join(found):.200}). Put each in a file of its own.")
    return found[0] if found else None


class _JsonReader:
    """Decodes a file one value at a time. `json.load` would take several times the file's size in host RAM."""

    def __init__(self, file: TextIO, path: File) -> None:
        self.file, self.path = file, path
        self.text = ""  # the part of the file that is in memory
        self.at = 0  # how much of `text` has been decoded
        self.line = 1

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Skips white space and commas, and returns the next character without consuming it, or "" at the end."""
        while True:
            self._move_to(_GAP.match(self.text, self.at).end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                _check_row(self.text[self.at :], self.path, self.line)
                # An error in the buffer's last line may only mean that the value is incomplete, so read more.
                if self.text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self.line + self.text.count("\n", self.at, error.pos)
                start = f", in the value that starts on line {self.line}" if line > self.line else ""
                raise BadInput(f"{self.path}, line {line} is not valid JSON: {error.msg}{start}.") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{self.place} cannot be read: {error}.") from None
            if end + 2 < len(self.text) or not self._read_more():  # the buffer may end inside a number like 1e+5
                self._move_to(end)
                return value

    def elements(self) -> Placed:
        """Yields the elements of the next array, each with its location."""
        self._skip("[")
        while not self._skip("]"):
            yield self.place, self.value()

    def keys_of_object(self) -> Iterator[str]:
        """Yields the keys of the next object. The caller must read each key's value before asking for the next."""
        self._skip("{")
        while not self._skip("}"):
            key = str(self.value())
            self._skip(":")
            yield key

    def _skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self.at += is_next
        return is_next

    def _move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        """Reads more text, or returns False at the end. The buffer doubles, so a long row needs few retries."""
        held = len(self.text) - self.at
        if more := self.file.read(max(CHUNK_CHARACTERS, min(held, MAX_ROW_CHARACTERS - held))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
