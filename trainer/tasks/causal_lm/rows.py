"""Rows of text as people save them, each with its place in its file, and every value as it was typed."""

import csv
import glob
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from trainer import terminal
from trainer.errors import BadInput, first_line
from trainer.files import RepeatedKey, reading, unique_keys
from trainer.tasks.causal_lm.encode import Numeral
from trainer.tasks.settings import TEXT_SUFFIXES, find_source
from trainer.tasks.sources import files_below, warn_of_strays

MAX_ROW_CHARACTERS = 16 * 2**20
Placed = Iterator[tuple[str, Any]]

_JSON = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=Numeral, object_pairs_hook=unique_keys)


def list_files(key: str, source: str) -> list[Path]:
    """The data files of `source`, but for hidden ones; none for a hub id."""
    found = find_source(key, source)
    every = [file for path in found for file in (sorted(files_below(path)) if path.is_dir() else [path])]
    files = [file for file in every if file.suffix.lower() in TEXT_SUFFIXES]
    if found and not files:
        raise BadInput(f"{key}: {source} should be, or hold, files that end in {', '.join(sorted(TEXT_SUFFIXES))}.")
    warn_of_strays(key, sorted(set(every) - set(files)), "of a kind that is read")
    if len(files) > 1:
        terminal.say(f"{key}: reading {len(files)} files: {', '.join(file.name for file in files):.500}")
    return files


def read_file(path: Path) -> Placed:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    reader = {".csv": _csv, ".tsv": _csv, ".txt": _text}.get(suffix, _json)
    with reading(path), path.open(encoding="utf-8-sig") as file:
        yield from ((f"{path}, line {line}", row) for line, row in reader(file, path))


def read_dataset(dataset: Any, name: str) -> Placed:
    return ((f"{name}, row {number}", row) for number, row in enumerate(dataset, 1))


def _parquet(path: Path) -> Placed:
    import datasets

    try:
        dataset = datasets.Dataset.from_parquet(glob.escape(str(path)))
    except Exception as error:  # datasets wraps pyarrow's in several of its own
        raise BadInput(f"{path} cannot be read as Parquet: {first_line(error.__cause__ or error)}") from None
    return read_dataset(dataset, str(path))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        _require_small(len(line), path, number)
        if "\0" in line:
            raise BadInput(f"{path}, line {number} holds NUL bytes, as the UTF-16 encoding does. Save it as UTF-8.")
        yield line


def _text(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(_lines(file, path), 1) if line.strip())


def _json(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """JSON Lines, or one array."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from _json_array(file.read(), path)
        return
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            row, end = _decode(line.strip(), 0, path, number)
            if end < len(line.strip()):
                raise BadInput(f"{path}, line {number} goes on after its JSON value. Put one object on each line.")
            yield number, row


def _json_array(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Decodes an element at a time, to know each one's line."""
    gap, start, line = re.compile(r"[\s,]*"), 0, 1
    end = text.index("[") + 1
    while True:
        previous, start = start, gap.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        if text.startswith("]", start):
            if text[start + 1 :].strip():
                raise BadInput(
                    f"{path}, line {line}: the file goes on after its JSON array. Each row should be an object."
                )
            return
        row, end = _decode(text, start, path, line)
        _require_small(end - start, path, line)
        yield line, row


def _decode(text: str, start: int, path: Path, line: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        raise BadInput(
            f"{path}, line {line} is not valid JSON: {error.msg}. The file should be one array, or one object a line."
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}, line {line} cannot be read: {error}.") from None


def _csv(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = next((line for line in _lines(file, path) if line.strip(" \t\n,;")), "")
    file.seek(0)
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with suppress(csv.Error):  # a single column has no delimiter to find
        delimiter = csv.Sniffer().sniff(first, ",;\t|").delimiter
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # typed as "a, b, c"
    reader = csv.reader(_lines(file, path), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = cells
                unique_keys((name, None) for name in header if name.strip())
            elif len(cells) == len(header):
                yield line, dict(zip(header, cells, strict=True))
            else:
                raise csv.Error(
                    f"it has {len(cells)} cells, but the header ({delimiter.join(header):.80}) has {len(header)}. "
                    f"Quote a cell that holds {delimiter!r}, and remove any title above the header"
                )
            line = reader.line_num + 1
    except (csv.Error, RepeatedKey) as error:
        raise BadInput(f"{path}, line {line} is not valid CSV: {error}.") from None


def _require_small(characters: int, path: Path, line: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise BadInput(f"{path}, line {line} is longer than {MAX_ROW_CHARACTERS:,} characters, the limit for a row.")
