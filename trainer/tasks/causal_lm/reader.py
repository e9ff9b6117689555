"""One source -> its rows as tokens, and a report of what was cut, left out or not used."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.tasks.causal_lm import rows
from trainer.tasks.causal_lm.columns import BadRow
from trainer.tasks.causal_lm.encode import FORMAT_COLUMNS, IGNORED, PREFERENCES, Encoded, Encoder
from trainer.tasks.causal_lm.keys import ANSWERS, QUESTIONS, WHOLE_ROWS, LanguageData
from trainer.tasks.keys import Source
from trainer.tasks.sources import DataSet, without_eval
from trainer.utils.files import digest_of, reading

MAX_NAMED = 50  # a warning names at most this many unused columns, or kinds of dropped content
Record = dict[str, Any]  # a row's ids and labels as bytes, its length, its target token count and its checksum


@dataclass
class Report:
    rows: int = 0  # as the source has them
    cut: int = 0
    split: int = 0
    empty: int = 0  # with nothing to learn
    unused: list[str] = field(default_factory=list)  # columns
    losses: dict[str, tuple[int, str]] = field(default_factory=dict)  # what was left out: how often, and first where
    stops: list[int] = field(default_factory=list)  # the tokens that end the answers
    formats: dict[str, int] = field(default_factory=dict)  # each with its count of rows

    def add(self, row: Encoded, place: str) -> None:
        self.rows += 1
        self.add_unused(row.unused)
        self.stops += sorted(row.stops.difference(self.stops))
        if row.format:
            self.formats[row.format] = self.formats.get(row.format, 0) + 1
        for loss in sorted(row.losses):
            if loss in self.losses or len(self.losses) < MAX_NAMED:
                count, first = self.losses.get(loss, (0, place))
                self.losses[loss] = count + 1, first

    def add_unused(self, columns: list[str]) -> None:
        self.unused += [name for name in columns if name not in self.unused][: MAX_NAMED - len(self.unused)]

    def kinds(self) -> tuple[int, ...]:
        """Changes when a new kind of warning comes up."""
        return len(self.unused), len(self.losses), len(self.formats), self.cut > 0, self.empty > 0

    def counts(self, max_length: int) -> str:
        split = f"{self.split:,} split and " if self.split else ""
        return (
            f"{terminal.counted(self.rows, 'rows')}; {split}{self.cut:,} truncated to data.max_length={max_length}; "
            f"{self.empty:,} with nothing to learn, left out"
        )

    def say(self, key: str, encoder: Encoder, said: set[str], extent: str = "") -> None:
        """Prints the counts, and the warnings that are not yet in `said`. Adds them to it."""
        names = ", ".join(f"{name or '(no name)':.40}" for name in self.unused)
        warnings = [f"{key}: these columns are not used: {names}."] if names else []
        for loss, (count, first) in self.losses.items():
            warnings.append(f"{key}: in {terminal.counted(count, 'rows')}{extent}, {loss}. The first is {first}.")
        notes = []
        if self.cut and "text" in self.formats and not encoder.splits_text:
            notes.append("With data.long_text=split, a long text goes on in further rows instead of being cut.")
        if self.formats.keys() & {"instruction", "prompt"} and encoder.tokenizer.chat_template:
            notes.append("These prompts do not go through the model's chat template. With data.as_chat=true, they do.")
        if self.cut and encoder.splits_text:
            notes.append("data.long_text=split is for text rows alone.")
        if encoder.as_chat and (plain := " and ".join(sorted(self.formats.keys() - {"chat"}))):
            warnings.append(f"{key}: data.as_chat is not used for its {plain} rows, which have no question and answer.")
        for warning in warnings:
            if warning not in said:
                terminal.warn(warning)
        terminal.say(
            " ".join([f"{key}{extent}: {self.counts(encoder.max_length)}.", *(n for n in notes if n not in said)])
        )
        said.update(warnings, notes)


class Reader:
    def __init__(self, split: str, source: Source, data: LanguageData, encoder: Encoder, vocabulary: int) -> None:
        self.key, self.source, self.encoder, self.vocabulary = f"data.{split}", source, encoder, vocabulary
        self.name = f"{self.key}, {source}" if data.sources(split)[1:] else self.key
        self.streaming, self.data_set = data.streaming, DataSet(self.key, source)
        files = [] if source.name or source.split else rows.list_files(self.key, source.path)
        self.files = without_eval(files, data) if split == "train" else files
        if self.files[1:]:
            names = ", ".join(file.name for file in self.files)
            terminal.say(f"{self.key}: reading {len(self.files)} files: {names:.500}")

    def version(self) -> Any:
        """Changes when the rows do, or the paths that the report names."""
        if self.files:
            return self.files, self.file_digests()
        with self.data_set.explained():
            parts = [(part.split, part.spec if part.needs_length else part.bounds()) for part in self.data_set.parts]
        return [(self.data_set.version(split), extent) for split, extent in parts]

    def file_digests(self) -> list[str]:
        """Digests of the source's files that are on this machine."""
        files: list[Any] = self.files
        if not files and self.data_set.is_local:
            files = [file for part in self.data_set.parts for file in self.data_set.files(part.split)]
        digests = []
        for file in files:
            with reading(file):
                digests.append(digest_of(file))
        return digests

    def records(self, report: Report) -> Iterator[Record]:
        """The rows that have target tokens. `report` is updated as each is read."""
        beside_rows: set[str] = set()
        for place, row in self._rows(beside_rows):
            try:
                encoded = self._encode(row)
                records = [record(*piece, self.vocabulary) for piece in self.encoder.fit(encoded)]
            except BadRow as error:
                raise BadInput(f"{place}: {error}.") from None
            except RecursionError:
                raise BadInput(f"{place}: it is nested too deeply.") from None
            report.add(encoded, place)
            report.split += len(records) > 1
            report.cut += len(records) == 1 and len(encoded.ids) > self.encoder.max_length
            report.empty += not records[0]["terms"]
            yield from (each for each in records if each["terms"])
        report.add_unused(sorted(beside_rows))
        if not report.rows:
            raise BadInput(f"{self.key}: {self.source} has no rows.")
        if report.empty == report.rows:
            raise BadInput(
                f"{self.key}: no row of {self.source} is left ({report.counts(self.encoder.max_length)}). "
                "Raise data.max_length, or check the answers."
            )

    def _rows(self, beside_rows: set[str]) -> rows.Placed:
        yield from rows.read_files(self.files, beside_rows)
        for part in () if self.files else self.data_set.parts:
            yield from rows.read_part(self.data_set, part, self.streaming, beside_rows)

    def _encode(self, row: Any) -> Encoded:
        """Renames the columns that the source maps, and leaves out those that would give the row another format."""
        columns = self.source.columns
        if not (columns and isinstance(row, dict)):
            return self.encoder.encode(row)
        spellings = {name.strip().lower(): name for name in row} | {name: name for name in row}
        found = {ours: spellings.get(theirs, spellings.get(theirs.lower())) for ours, theirs in columns.items()}
        others = {name: value for name, value in row.items() if name not in found.values()}
        unused = [name for name in others if name.strip().lower() in self._rivals]
        mapped = {ours: row[theirs] for ours, theirs in found.items() if theirs is not None}
        missing = [f"there is no column {columns[ours]} for {ours}" for ours in columns if ours not in mapped]
        try:
            encoded = self.encoder.encode({name: others[name] for name in others if name not in unused} | mapped)
        except BadRow:
            if missing:
                raise BadRow(f"{missing[0]}. Set {self.key}.columns to some of {', '.join(row):.200}") from None
            raise
        return replace(encoded, unused=encoded.unused + unused, losses=encoded.losses | set(missing))

    @cached_property
    def _rivals(self) -> set[str]:
        """The columns that would give a row another format than the mapped ones do."""
        rivals = set(mapped := self.source.columns.keys())
        if mapped & FORMAT_COLUMNS:
            rivals |= {*WHOLE_ROWS}
        if mapped & {*WHOLE_ROWS, *ANSWERS}:
            rivals |= {*ANSWERS, *PREFERENCES, "chosen"}
        if mapped & {*QUESTIONS}:
            rivals |= {*QUESTIONS}
        return rivals


def record(ids: list[int], labels: list[int], vocabulary: int) -> Record:
    tokens = set(ids) | (set(labels) - {IGNORED})
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary:
            raise BadRow(f"the token id {token} is outside the model's vocabulary of {vocabulary}")
    return measured(ids, labels)


def measured(ids: Any, labels: Any) -> Record:
    ids, labels = np.asarray(ids, np.int32), np.asarray(labels, np.int32)
    predicted = labels[1:]  # nothing predicts the first token
    crc = zlib.crc32(ids.tobytes() + predicted.tobytes())
    terms = int(np.count_nonzero(predicted != IGNORED))
    return {"input_ids": ids.tobytes(), "labels": labels.tobytes(), "length": len(ids), "terms": terms, "crc": crc}


def as_row(record: Record) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(record[name], np.int32).astype(np.int64) for name in ("input_ids", "labels")}


def has_tokens(row: Any) -> bool:
    return isinstance(row, Mapping) and {"input_ids", "labels"} <= row.keys()


def column(dataset: Any, name: str) -> np.ndarray:
    """Each row's "length", "terms" (supervised tokens) or "crc". A cached source has them stored."""
    if hasattr(dataset, "column"):
        return dataset.column(name)
    return np.array([measured(row["input_ids"], row["labels"])[name] for row in dataset], np.int64)
