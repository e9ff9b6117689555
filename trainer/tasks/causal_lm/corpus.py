"""Turns a split's sources into tokenized rows, cached or streamed. It also weights sources and holds out eval rows."""

import heapq
import inspect
import json
import math
import random
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.tasks.causal_lm.encode import IGNORED, Encoded, Encoder
from trainer.tasks.causal_lm.files import RawRows
from trainer.tasks.causal_lm.rows import BadRow
from trainer.tasks.sources import cached_table, hold_out, weighted
from trainer.utils.files import digest_of

# A row as it is cached. The ids are bytes, since `datasets` is slow on lists. "terms" is the row's target count.
Record = dict[str, Any]
_TYPES = {"input_ids": "binary", "labels": "binary", "length": "int64", "terms": "int64", "crc": "int64"}
_CODE = ("corpus", "files", "rows", "encode", "template")  # editing any of these modules invalidates the cache


@dataclass
class Report:
    """Statistics from reading one source. They are cached with the rows, so a later run gives the same warnings."""

    rows: int = 0  # counted before any is split or dropped
    cut: int = 0
    split: int = 0
    empty: int = 0  # rows with no target tokens
    is_complete: bool = False  # the source has been read to its end
    unused: dict[str, None] = field(default_factory=dict)  # the unused columns, as an ordered set
    dropped: dict[str, tuple[int, str]] = field(default_factory=dict)  # warning -> (row count, first row's location)
    stops: list[int] = field(default_factory=list)  # the ids of the stop tokens that end the answers
    formats: dict[str, int] = field(default_factory=dict)  # the number of rows in each format

    def add(self, place: str, row: Encoded, records: list[Record], max_length: int) -> None:
        self.rows += 1
        self.cut += len(records) == 1 and len(row.ids) > max_length
        self.split += len(records) > 1
        self.empty += not records[0]["terms"]
        self.unused |= dict.fromkeys(row.unused)
        self.stops += sorted(row.stops.difference(self.stops))
        if row.format:
            self.formats[row.format] = self.formats.get(row.format, 0) + 1
        for what in sorted(row.dropped):
            count, first = self.dropped.get(what, (0, place))
            self.dropped[what] = count + 1, first

    def kinds(self) -> tuple[int, ...]:
        """Returns a summary that changes whenever a new kind of warning comes up."""
        return len(self.unused), len(self.dropped), len(self.formats), self.cut > 0, self.empty > 0


class Reader:
    """Tokenizes one source, and reports truncated rows, dropped rows and unused columns."""

    def __init__(self, raw: RawRows, encoder: Encoder, vocabulary: int) -> None:
        self.raw, self.encoder, self.vocabulary = raw, encoder, vocabulary
        self.report = Report()
        self._said: set[str] = set()

    def records(self) -> Iterator[Record]:
        """Yields the tokenized rows of one pass over the source, skipping those with no target tokens."""
        raw, report = self.raw, self.report
        for number, (place, row) in enumerate(raw, 1):
            try:
                encoded = self.encoder.encode_mapped(row, raw.source.columns, raw.key)
                records = [self._record(ids, labels) for ids, labels in self.encoder.fit(encoded)]
            except BadRow as error:
                raise BadInput(f"{place}: {error}.") from None
            except RecursionError:
                raise BadInput(f"{place}: it is nested too deeply.") from None
            if number > report.rows:  # a row counts once, however many passes a stream makes
                kinds = report.kinds()
                report.add(place, encoded, records, self.encoder.max_length)
                if raw.streaming and report.kinds() != kinds:  # warn now, since a stream may never reach its end
                    self.say()
            yield from (record for record in records if record["terms"])
        report.unused |= dict.fromkeys(sorted(raw.unused_keys))
        report.is_complete = True
        if not report.rows:
            raise BadInput(f"{raw.key}: {raw.source} has no rows.")
        if report.empty == report.rows:
            self.say()
            raise BadInput(f"{raw.key}: no row of {raw.source} is left. Raise data.max_length, or check the answers.")
        if raw.streaming:
            self.say()

    @cached_property
    def table(self) -> Any:
        """The records, memory-mapped from the `datasets` cache. An extra last row holds the report as JSON."""

        def generate() -> Iterator[Record]:
            yield from (record | {"report": ""} for record in self.records())
            yield _as_record([], []) | {"report": json.dumps(asdict(self.report))}

        encoder = self.encoder
        code = [*(Path(__file__).with_stem(name) for name in _CODE), Path(inspect.getfile(type(encoder)))]
        inputs = [self.raw.version(), self.raw.source.columns, self.vocabulary, encoder.version()]
        table = cached_table(generate, [inputs, list(map(digest_of, code))], _TYPES | {"report": "string"})
        self.report = Report(**json.loads(table[-1]["report"]))
        self.say()
        return table

    def say(self) -> None:
        """Prints those lines of the report that it has not printed before."""
        name, report, encoder = self.raw.name, self.report, self.encoder
        so_far = "" if report.is_complete else " so far"
        warnings = []
        if report.unused:
            columns = ", ".join(f"{column or '(no name)':.40}" for column in report.unused)
            warnings.append(f"{name}: these columns are not used: {columns:.1000}.")
        for what, (count, first) in report.dropped.items():
            warnings.append(f"{name}: in {terminal.counted(count, 'rows')}{so_far}, {what}. The first is {first}.")
        if encoder.as_chat and (plain := " and ".join(sorted(report.formats.keys() - {"chat"}))):
            warnings.append(f"{name}: data.as_chat is not used for its {plain} rows: they have no question and answer.")

        split = f"{report.split:,} split and " if report.split else ""
        notes = [
            f"{name}{so_far}: {terminal.counted(report.rows, 'rows')}; {split}{report.cut:,} truncated to "
            f"data.max_length={encoder.max_length}; {report.empty:,} with nothing to learn, left out."
        ]
        if report.cut and encoder.splits_text:
            notes.append("data.long_text=split applies only to `text` rows.")
        elif report.cut and "text" in report.formats:
            notes.append("With data.long_text=split, a long text goes on in further rows instead of being cut.")
        if report.formats.keys() & {"instruction", "prompt"} and encoder.tokenizer.chat_template:
            notes.append("These prompts do not go through the model's chat template. With data.as_chat=true, they do.")

        for line in warnings + notes:
            if report.rows and line not in self._said:
                self._said.add(line)
                (terminal.warn if line in warnings else terminal.say)(line)

    def _record(self, ids: list[int], labels: list[int]) -> Record:
        tokens = set(ids) | (set(labels) - {IGNORED})
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(f"the token id {token} is outside the model's vocabulary of {self.vocabulary}")
        return _as_record(ids, labels)


def _as_record(ids: Any, labels: Any) -> Record:
    ids, labels = np.asarray(ids, np.int32), np.asarray(labels, np.int32)
    predicted = labels[1:]  # the first token is never a target
    crc = zlib.crc32(ids.tobytes() + predicted.tobytes())
    terms = int(np.count_nonzero(predicted != IGNORED))
    return {"input_ids": ids.tobytes(), "labels": labels.tobytes(), "length": len(ids), "terms": terms, "crc": crc}


def _as_row(record: Record) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(record[name], np.int32).astype(np.int64) for name in ("input_ids", "labels")}


def has_tokens(row: Any) -> bool:
    return isinstance(row, Mapping) and {"input_ids", "labels"} <= row.keys()


@dataclass(frozen=True)
class Corpus:
    table: Any
    kept: np.ndarray  # the indices of this split's rows in `table`, each repeated as often as it appears in an epoch

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return _as_row(self.table[int(self.kept[index])])


def column(dataset: Any, name: str) -> np.ndarray:
    """Returns every row's "length", "terms" or "crc": read from a Corpus, or computed for any other dataset."""
    if isinstance(dataset, Corpus):
        return dataset.table.data.column(name).to_numpy()[dataset.kept]
    return np.array([_as_record(row["input_ids"], row["labels"])[name] for row in dataset], np.int64)


def cached(readers: list[Reader], held_out: float, part: str) -> Corpus:
    """Concatenates the cached sources. Returns the held-out rows if `part` is "eval", and otherwise the rest."""
    import datasets  # imported late, since planning does not need it

    table = datasets.concatenate_datasets([reader.table for reader in readers])
    reports = np.cumsum([len(reader.table) for reader in readers]) - 1  # each source's last row holds its report
    rows = hold_out(np.delete(np.arange(len(table)), reports), held_out, part)
    if part == "train":
        rows = weighted(readers[0].raw.key, [reader.raw.source for reader in readers], rows, reports)
    return Corpus(table, rows)


def streamed(readers: list[Reader], held_out: float, part: str) -> Iterable[Any]:
    """Interleaves the sources. Returns the first `held_out` rows if `part` is "eval", else a stream of the rest."""
    first = []
    if count := int(held_out):
        first = list(islice(_interleaved({reader: reader.records() for reader in readers}), count + 1))
        if len(first) <= count:
            raise BadInput(f"data.eval holds out {count} rows, but data.train has only {len(first)}. Lower it.")
    if part == "eval":
        return [_as_row(record) for _, _, record in first[:count]]
    skipped = Counter(reader for _, reader, _ in first[:count])
    rest = _interleaved({reader: _repeated(reader, skipped[reader]) for reader in readers})
    return (_as_row(record) for _, _, record in rest)


def _interleaved(streams: dict[Reader, Iterator[Record]]) -> Iterator[tuple[float, Reader, Record]]:
    """Merges the streams in proportion to their weights, by ordering each stream's row n at n / weight."""

    def timed(reader: Reader) -> Iterator[tuple[float, Reader, Record]]:
        for number, record in enumerate(streams[reader], 1):
            yield number / reader.raw.source.weight, reader, record

    return heapq.merge(*map(timed, streams), key=lambda each: each[0])


def _repeated(reader: Reader, skipped: int) -> Iterator[Record]:
    """Yields a source's rows after the first `skipped`. A weight of 2.5 gives two passes, then a seeded half pass."""
    weight = reader.raw.source.weight
    for passes in range(math.ceil(weight)):
        # Keeps one in every 1 / fraction rows, at a seeded random offset. If fraction >= 1, that is every row.
        fraction = weight - passes
        draws = random.Random(0)
        kept, offset = 0, draws.random()
        for seen, record in enumerate(islice(reader.records(), skipped, None), 1):
            if seen * fraction >= kept + offset:
                yield record
                kept, offset = kept + 1, draws.random()
