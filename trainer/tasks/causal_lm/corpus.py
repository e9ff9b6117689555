"""The sources of a split, with their weights and held-out rows: tokenized once and cached, or streamed."""

import heapq
import inspect
import json
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.errors import BadInput
from trainer.tasks.causal_lm.reader import Reader, Record, Report, as_row, measured
from trainer.tasks.sources import cached_table, hold_out, weighted
from trainer.utils import files

# An edit to any of these files invalidates the cache of tokenized data.
_CODE = ("corpus", "reader", "rows", "encode", "columns", "messages", "template")
# The ids are bytes, since `datasets` is slow on lists.
_TYPES = {"input_ids": "binary", "labels": "binary", "length": "int64", "terms": "int64", "crc": "int64"}


@dataclass(frozen=True)
class Corpus:
    table: Any
    kept: np.ndarray  # the rows of `table` that this split has, each as often as it appears in an epoch

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return as_row(self.table[int(self.kept[index])])

    def column(self, name: str) -> np.ndarray:
        return self.table.data.column(name).to_numpy()[self.kept]


class CachedSources:
    """A split's sources, concatenated. They are mapped from the cache of `datasets`, so they cost no memory."""

    def __init__(self, readers: list[Reader], held_out: float = 0) -> None:
        import datasets  # imported late, since planning does not need it

        self.readers, self.count = readers, held_out
        tables, self.reports = zip(*map(_tokenized, readers), strict=True)
        said: set[str] = set()
        for reader, report in zip(readers, self.reports, strict=True):
            report.say(reader.name, reader.encoder, said)
        self.ends = np.cumsum([len(table) for table in tables]) - 1  # where each table has its report
        rows = np.delete(np.arange(self.ends[-1] + 1), self.ends)
        self.all = Corpus(datasets.concatenate_datasets(list(tables)), rows)

    def held_out(self) -> Corpus:
        return replace(self.all, kept=hold_out(self.all.kept, self.count, "eval"))

    def rows(self) -> Corpus:
        rest, sources = hold_out(self.all.kept, self.count, "train"), [reader.source for reader in self.readers]
        return replace(self.all, kept=weighted(self.readers[0].key, sources, rest, self.ends))

    def say_totals(self) -> None:
        """Does nothing, since the totals were printed when the sources were read."""


def _tokenized(reader: Reader) -> tuple[Any, Report]:
    """The source as a cached table. Its last row holds the report, so that a cache hit prints the same warnings."""

    def generate() -> Iterator[Record]:
        report = Report()
        yield from (record | {"report": ""} for record in reader.records(report))
        yield measured([], []) | {"report": json.dumps(asdict(report))}

    encoder, code = reader.encoder, [files.digest_of(Path(__file__).with_stem(name)) for name in _CODE]
    code += [files.digest_of(Path(inspect.getfile(type(encoder)))), type(encoder).__name__]
    settings = reader.source.columns, reader.vocabulary, encoder.max_length, encoder.as_chat, encoder.splits_text
    inputs = [reader.version(), code, _describe(encoder.tokenizer), settings]
    table = cached_table(generate, inputs, _TYPES | {"report": "string"})
    return table, Report(**json.loads(table[-1]["report"]))


def _describe(tokenizer: Any) -> Any:
    """All that decides how `tokenizer` encodes."""
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
    )


class StreamedSources:
    """A split's sources, streamed and interleaved in proportion to their weights. When one ends, the others go on."""

    def __init__(self, readers: list[Reader], held_out: float = 0) -> None:
        self.readers, self.count = readers, int(held_out)
        self.reports = [Report() for _ in readers]  # each source's report, from its furthest pass
        # Each report's kinds and rows, when last printed.
        self._said: list[tuple[Any, int]] = [(None, 0)] * len(readers)
        self._warned: set[str] = set()

    def held_out(self) -> list[Any]:
        return [as_row(record) for _, record in self._first]

    def rows(self) -> Iterator[Any]:
        streams = [self._weighted(number) for number in range(len(self.readers))]
        return (as_row(record) for _, record in self._interleaved(streams))

    def say_totals(self) -> None:
        for number, report in enumerate(self.reports):
            if report.rows > self._said[number][1]:
                self._say(number, " so far")

    @cached_property
    def _first(self) -> list[tuple[int, Record]]:
        """The rows that are held out, each with the number of its source."""
        if not self.count:
            return []
        rows = self._interleaved([self._pass(number) for number in range(len(self.readers))])
        first = list(islice(rows, self.count + 1))
        if len(first) <= self.count:
            raise BadInput(f"data.eval holds out {self.count} rows, but data.train has only {len(first)}. Lower it.")
        return first[:-1]

    def _weighted(self, number: int) -> Iterator[Record]:
        """A source's training rows, without the held-out ones. A weight of 2.5 is two passes, and a seeded half."""
        weight = self.readers[number].source.weight
        held_out = sum(source == number for source, _ in self._first)
        for done in range(math.ceil(weight)):
            yield from _sampled(islice(self._pass(number), held_out, None), weight - done)

    def _interleaved(self, streams: list[Iterator[Record]]) -> Iterator[tuple[int, Record]]:
        def timed(number: int) -> Iterator[tuple[float, int, Record]]:
            weight = self.readers[number].source.weight
            return ((place / weight, number, row) for place, row in enumerate(streams[number], 1))

        return (each[1:] for each in heapq.merge(*map(timed, range(len(streams))), key=itemgetter(0)))

    def _pass(self, number: int) -> Iterator[Record]:
        """One pass over a source. It warns of cut or unused data on first sight, since a stream may never end."""
        report = Report()
        for record in self.readers[number].records(report):
            if report.rows >= self.reports[number].rows:
                self.reports[number] = report
                if report.kinds() != self._said[number][0]:
                    self._say(number, " so far")
            yield record
        self.reports[number] = report
        if (report.kinds(), report.rows) != self._said[number]:
            self._say(number, "")

    def _say(self, number: int, extent: str) -> None:
        reader, report = self.readers[number], self.reports[number]
        report.say(reader.name, reader.encoder, self._warned, extent)
        self._said[number] = report.kinds(), report.rows


def _sampled(rows: Iterator[Record], fraction: float) -> Iterator[Record]:
    """Keeps `fraction` of the rows: one, at a seeded position, out of every 1 / `fraction`."""
    draws = random.Random(0)
    taken, place = 0, draws.random()
    for seen, row in enumerate(rows, 1):
        if seen * fraction >= taken + place:
            yield row
            taken, place = taken + 1, draws.random()
