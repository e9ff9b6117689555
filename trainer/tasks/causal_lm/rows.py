"""Reads rows from JSON, CSV, text and Parquet files, each with its position in its file, and its values as typed."""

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
from trainer.tasks.causal_lm.columns import AS_TYPED
from trainer.tasks.causal_lm.encode import FORMAT_COLUMNS
from trainer.tasks.causal_lm.messages import as_turns
from trainer.tasks.keys import COMPRESSIONS, TEXT_SUFFIXES, find_source, text_suffix
from trainer.tasks.sources import BLOCK_BYTES, DataSet, HubFile, Part, files_in, warn_of_strays
from trainer.utils.files import RepeatedKey, reading, unique_keys

MAX_ROW_CHARACTERS = 16 * 2**20
CHUNK_CHARACTERS = 2**14
_JSON = json.JSONDecoder(**AS_TYPED, object_pairs_hook=unique_keys)
_GAP = re.compile(r"[\s,]*")

File = Any  # a Path or a HubFile
Placed = Iterator[tuple[str, Any]]
Numbered = Iterator[tuple[int, Any]]


def list_files(key: str, source: str) -> list[Path]:
    """The data files of `source`, but for hidden ones; none for a hub id."""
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


def read_files(files: list[File], unused: set[str]) -> Placed:
    """Adds to `unused` the keys that stand beside the rows, in a JSON object that holds them."""
    for path in files:
        suffix = text_suffix(Path(str(path)))
        if suffix == ".parquet":
            yield from _read_table(_parquet(path), str(path))
        else:
            rows = (
                _csv(path) if suffix in (".csv", ".tsv") else _text(path) if suffix == ".txt" else _json(path, unused)
            )
            yield from ((f"{path}, line {line}", row) for line, row in rows)


def read_part(data_set: DataSet, part: Part, streaming: bool, unused: set[str]) -> Placed:
    """A data set's files are read as local ones are, since `datasets` would turn the answer 007 into 7."""
    downloads = not (streaming or part.ends_early)

    def whole_split() -> Placed:
        if files := data_set.files(part.split, downloads):
            return read_files(files, unused)
        table = data_set.table(part.split) if downloads else data_set.stream(part.split)
        return _read_table(table, f"{data_set.source.path} {part.split}")

    if streaming and part.needs_length:
        raise BadInput(
            f"{data_set.key}: a stream has no length, so {part.spec} cannot be read. Name rows, as in train[:1000]."
        )
    with data_set.explained():
        if data_set.is_parquet_slice(part):
            for name, rows in data_set.pieces(part):
                # If most of a file is needed, a download is faster, and leaves a copy for other slices.
                file = HubFile(name, downloads=not streaming and 2 * len(rows) > data_set.row_count(name))
                yield from _read_table(islice(_parquet(file, rows.start), len(rows)), str(file), rows.start)
            return
        start, stop = part.bounds(sum(1 for _ in whole_split())) if part.needs_length else part.bounds()
        yield from islice(whole_split(), start, stop)


def _read_table(table: Iterable[dict[str, Any]], name: str, skipped: int = 0) -> Placed:
    for number, row in enumerate(table, skipped + 1):
        yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Drops null fields. Arrow gives each object in a column every key, so one tool would gain another's arguments."""
    if isinstance(value, dict):
        cleaned = {key: _without_nulls(inner) for key, inner in value.items()}
        return {key: inner for key, inner in cleaned.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _parquet(path: File, skipped: int = 0) -> Iterator[dict[str, Any]]:
    import datasets
    import pyarrow.parquet

    try:
        # With no threads and no reading ahead, so that nothing is fetched in vain or still under way at exit.
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=BLOCK_BYTES, pre_buffer=False)
            features = datasets.Features.from_arrow_schema(file.schema_arrow)  # it decodes columns of JSON
            for group in range(file.num_row_groups):
                if skipped < (count := file.metadata.row_group(group).num_rows):
                    batches = file.iter_batches(batch_size=64, row_groups=[group], use_threads=False)
                    rows = (row for batch in batches for row in batch.to_pylist())
                    yield from map(features.decode_example, islice(rows, skipped, None))
                skipped = max(0, skipped - count)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path} cannot be read as Parquet: {first_line(error)}") from None


@contextmanager
def _opened(path: File) -> Iterator[TextIO]:
    import pyarrow

    unpackers: dict[str, Callable[[Any], Any]] = {
        ".gz": gzip.open,
        ".bz2": bz2.open,
        ".xz": lzma.open,
        ".zst": lambda raw: pyarrow.input_stream(raw, "zstd"),
    }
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


def _text(path: File) -> Numbered:
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(_lines(path), 1) if line.strip())


class _JsonValues:
    """Decodes a file one value at a time, so that an array of any size costs no memory."""

    def __init__(self, file: TextIO, path: File) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is neither white space nor a comma; none at the end of the file."""
        while True:
            self._move_to(_GAP.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                _check_row(self.text[self.at :], self.path, self.line)
                # A value that is only cut short fails in the last line read so far.
                if self.text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self.line + self.text.count("\n", self.at, error.pos)
                start = f", in the value that starts on line {self.line}" if line > self.line else ""
                raise BadInput(f"{self.path}, line {line} is not valid JSON: {error.msg}{start}.") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{self.path}, line {self.line} cannot be read: {error}.") from None
            if end + 2 < len(self.text) or not self._read_more():  # a number may go on, as in 1e+5
                self._move_to(end)
                return value

    def elements(self) -> Numbered:
        """The elements of the array that comes next, each with its line number."""
        self.skip("[")
        while not self.skip("]"):
            yield self.line, self.value()

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each one's value."""
        self.skip("{")
        while not self.skip("}"):
            key = str(self.value())
            self.skip(":")
            yield key

    def _move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is decoded only a few times."""
        held = len(self.text) - self.at
        if more := self.file.read(max(CHUNK_CHARACTERS, min(held, MAX_ROW_CHARACTERS - held))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _json(path: File, unused: set[str]) -> Numbered:
    """One array, an object that holds one, or objects one after another, on a line each or indented."""
    holder = _key_of_rows(path)
    with _opened(path) as file:
        values = _JsonValues(file, path)
        if values.peek() == "[":
            yield from values.elements()
            if values.peek():
                raise BadInput(
                    f"{path}, line {values.line}: the file goes on after its JSON array. Each row should be an object."
                )
        elif holder is not None:
            for key in values.members():
                if key == holder:
                    yield from values.elements()
                else:
                    values.value()
                    unused.add(key)
        while values.peek():
            yield values.line, values.value()


def _key_of_rows(path: File) -> str | None:
    """The key of the only list of objects other than turns, if the file is one object that is not a row itself."""
    holders = []
    with _opened(path) as file, suppress(BadInput):  # the reader of the rows will name the fault
        values = _JsonValues(file, path)
        for key in values.members() if values.peek() == "{" else ():
            if key.strip().lower() in {*FORMAT_COLUMNS, "chosen"}:
                return None
            if values.peek() != "[":
                values.value()
            elif {isinstance(each, dict) and not as_turns(each) for _, each in values.elements()} == {True}:
                holders.append(key)
        if values.peek():
            return None
    if holders[1:]:
        raise BadInput(
            f"{path} holds several lists of rows ({', '.join(holders):.200}). Put each in a file of its own."
        )
    return holders[0] if holders else None


def _csv(path: File) -> Numbered:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = next((line for line in _lines(path) if line.strip(" \t\n,;")), "")
    delimiter = "\t" if text_suffix(Path(str(path))) == ".tsv" else ","
    with suppress(csv.Error):  # a single column has no delimiter to find
        delimiter = csv.Sniffer().sniff(first, ",;\t|").delimiter
    if declared := re.match(r'"?sep=(.)"?$', first, re.IGNORECASE):  # a first line for Excel
        delimiter = declared[1]
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # typed as "a, b, c"
    raw: list[str] = []  # the lines of the row at hand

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
                yield line, dict(zip(header, cells, strict=True))
            line = reader.line_num + 1
            raw.clear()
    except (csv.Error, RepeatedKey) as error:
        raise BadInput(f"{path}, line {line} is not valid CSV: {error}.") from None


def _could_be_rows(lines: list[str], columns: int) -> bool:
    """Whether these lines could be separate rows of a TSV that quotes nothing. Doubled quotes show that it quotes."""
    whole = all(line.count("\t") == columns - 1 for line in lines if line.strip())
    return len(lines) > 1 and whole and not any('""' in line for line in lines)
