"""The causal_lm task's data: its tokenizer and its splits. None of it needs the model's weights."""

import hashlib
import json
import re
from collections import Counter
from functools import cached_property
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text
from transformers import AutoTokenizer

from trainer.core import content, terminal
from trainer.core.errors import BadInput, first_line
from trainer.tasks.causal_lm import corpus
from trainer.tasks.causal_lm.encode import IGNORED, Encoder
from trainer.tasks.causal_lm.files import MAX_ROW_CHARACTERS, RawRows
from trainer.tasks.causal_lm.keys import LanguageData, LanguageModel
from trainer.tasks.causal_lm.rows import BadRow
from trainer.tasks.keys import COMPRESSIONS, matches
from trainer.tasks.sources import files_in, raise_if_connection_failed
from trainer.utils.files import read_json, reading

FORMAT_FILE = "training_format.json"  # saved in an export: the prompt format that `predict` should use

# The host RAM that reading the data takes. Each figure is an upper bound on what was measured.
LIBRARY_BYTES = 16 * 2**20
BYTES_PER_CHARACTER = 40  # for each character of the longest row, including temporary copies of its text
BYTES_PER_TOKEN = 8 * 2**10  # for each token of max_length: the tokenizer's buffers, and rows not yet cached
BYTES_PER_VOCABULARY_ENTRY = 512  # for serializing the vocabulary, which is hashed into the cache key


class TextData:
    encoder_class = Encoder  # a subclass may take rows of another form

    def __init__(self, settings: LanguageModel, data: LanguageData, max_length: int, vocabulary: int) -> None:
        self.settings, self.data, self.max_length, self.vocabulary = settings, data, max_length, vocabulary
        self.shows_first_row = True
        self._readers: dict[str, list[corpus.Reader]] = {}  # each opened split's readers, one per source

    def dataset(self, split: str) -> Any:
        read = corpus.streamed if self.data.streaming else corpus.cached
        if not self.data.sources(split):
            return read(self._open("train"), self.data.held_out, "eval")
        rows: Any = read(self._open(split), self.data.held_out, "train")
        if split == "eval" or not self.shows_first_row:
            return rows
        first = list(islice(rows, 1))
        for row in first:
            terminal.say("The first row, with its supervised part between « and »:")
            terminal.say(self.marked(row, longest=400))
        return chain(first, rows) if self.data.streaming else rows

    def has_tokens(self, dataset: Any) -> bool:
        """Whether the rows have input_ids and labels. They may not if a subclass makes its own rows."""
        return corpus.has_tokens(dataset[0])

    def row_sizes(self, dataset: Any) -> np.ndarray:
        return corpus.column(dataset, "length")

    def loss_terms(self, dataset: Any) -> np.ndarray:
        return corpus.column(dataset, "terms")

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        return self.row_sizes(dataset) << 32 | corpus.column(dataset, "crc") if self.has_tokens(dataset) else None

    def fingerprint(self, dataset: Any) -> str:
        if not self._writes_date:
            return hashlib.sha256(corpus.column(dataset, "crc").tobytes()).hexdigest()
        # Prompts hold today's date, so hash only the starts of some answers. `file_digests` detects edits to the files.
        labels = [np.asarray(dataset[index]["labels"]) for index in range(0, len(dataset), len(dataset) // 64 + 1)]
        return content.digest([len(dataset), self.tokenizer.chat_template, [row[row != IGNORED][:8] for row in labels]])

    def file_digests(self) -> dict[str, str]:
        """Hashes the local data files if `fingerprint` is partial: when streaming, or if prompts hold the date."""
        if not (self.data.streaming or self._writes_date):
            return {}
        return {
            f"data.{split}": content.digest([reader.raw.file_digests() for reader in self._open(split)])
            for split in filter(self.data.sources, ("train", "eval"))
        }

    def warnings(self) -> list[str]:
        """Returns a warning if model.chat_template uses special tokens that the tokenizer lacks."""
        if not self.settings.chat_template:
            return []
        markers = set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", str(self.tokenizer.chat_template)))
        unknown = ", ".join(sorted(markers - self.tokenizer.get_vocab().keys()))
        warning = f"model.chat_template writes {unknown}, which this tokenizer spells out as plain text."
        return [warning] if unknown else []

    def reading_bytes(self) -> int:
        """Estimates the host RAM for reading the data. Rows are read one at a time, so the longest one decides it."""
        longest = max(_longest_row(source.path) for source in self.data.sources("train") + self.data.sources("eval"))
        fixed = LIBRARY_BYTES + BYTES_PER_VOCABULARY_ENTRY * self.vocabulary
        return fixed + BYTES_PER_CHARACTER * longest + BYTES_PER_TOKEN * self.max_length

    def decode(self, ids: list[int]) -> str:
        return str(ids) if self.tokenizer is None else self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def marked(self, row: Any, longest: int | None = None) -> Text:
        """Decodes a row, with its supervised parts between « and ». Parts over `longest` characters are shortened."""
        shown = Text()
        tokens = zip(row["input_ids"], row["labels"], strict=True)
        for supervised, run in groupby(tokens, key=lambda token: token[1] != IGNORED):
            text = self.decode([int(token) for token, _ in run])
            if longest and len(text) > longest:
                text = f"{text[: longest // 2]} … {text[-longest // 2 :]}"
            shown += terminal.plain(f"«{text}»", "green") if supervised else terminal.plain(text, "dim")
        return shown

    def say_totals(self) -> None:
        """Prints the totals so far of unfinished streams. Every other source has already printed its totals."""
        for reader in chain(*self._readers.values()):
            reader.say()

    def taught(self) -> dict[str, Any]:
        """Returns the stop tokens and the row count of each format, over the training rows read so far."""
        reports = [reader.report for reader in self._readers.get("train", []) if reader.report.rows]
        stops = dict.fromkeys(token for report in reports for token in report.stops)
        formats = sum((Counter(report.formats) for report in reports), Counter[str]())
        return {"stops": list(stops), "formats": dict(formats)} if reports else {}

    def export(self, folder: Path, formats: dict[str, int]) -> None:
        """Saves the prompt format for `predict`: the commonest in `formats`, preferring those that have answers."""
        self.say_totals()
        if formats:
            commonest = max(formats, key=lambda name: (name in ("chat", "instruction", "prompt"), formats[name]))
            (folder / FORMAT_FILE).write_text(json.dumps({"format": commonest}) + "\n")

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the model has none. Rows of input_ids do not need one."""
        name = self.settings.tokenizer or self.settings.name
        cause = "it has no vocabulary"  # transformers makes an empty tokenizer for a folder with only a config
        try:
            tokenizer = self._load_tokenizer(name)
        except Exception as error:
            raise_if_connection_failed("model.tokenizer", name, error)
            tokenizer, cause = None, first_line(error)
        if tokenizer is None or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 2:
            if self.settings.tokenizer or self.settings.chat_template:
                raise BadInput(f"model.tokenizer: {name} has no usable tokenizer ({cause}). Name one that has.")
            return None
        if self.settings.chat_template:
            tokenizer.chat_template = self._load_template(self.settings.chat_template)
        return tokenizer

    @property
    def _writes_date(self) -> bool:
        return self.tokenizer is not None and "strftime_now" in str(self.tokenizer.chat_template)

    def _load_template(self, name: str) -> Any:
        for file in (Path(name), Path(name, "chat_template.jinja")):
            if file.is_file():
                with reading(file):
                    return file.read_text(encoding="utf-8-sig")
        cause = "its tokenizer has none"
        try:
            if name.endswith(".jinja"):
                cause = "there is no such file"
            elif template := self._load_tokenizer(name).chat_template:
                return template
        except Exception as error:
            cause = first_line(error)
        raise BadInput(
            f"model.chat_template: {name:.200} gives no template ({cause}). Name a .jinja file, or a chat model."
        )

    def _load_tokenizer(self, name: str) -> Any:
        revision = self.settings.revision if name == self.settings.name else None
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=self.settings.trust_remote_code)

    def _open(self, split: str) -> list[corpus.Reader]:
        if split not in self._readers:
            data = self.data
            encoder = self.encoder_class(self.tokenizer, self.max_length, data.as_chat, data.long_text == "split")
            sources = [RawRows(split, source, data) for source in data.sources(split)]
            self._readers[split] = [corpus.Reader(raw, encoder, self.vocabulary) for raw in sources]
        return self._readers[split]


def prompt_ids(folder: Path, tokenizer: Any, text: str) -> list[int]:
    """Encodes the prompt `text` in the format that the model in `folder` was trained on."""
    file = Path(folder, FORMAT_FILE)
    row_format = read_json(file)["format"] if file.is_file() else "input_ids"
    if row_format == "input_ids":
        row_format = "chat" if tokenizer.chat_template else "text"
        how = "through the chat template" if tokenizer.chat_template else "as plain text"
        terminal.warn(f"{folder} does not say how its training rows were laid out, so the prompt goes {how}.")
    try:
        return Encoder(tokenizer).prompt(text, row_format)
    except BadRow as error:
        raise BadInput(f"The prompt {text!r:.80} cannot be used: {error}.") from None


def _longest_row(source: str) -> int:
    """Bounds a row's length: by the largest file's size for local text files, and otherwise by MAX_ROW_CHARACTERS."""
    files = files_in(matches(source))
    if not files or any(file.suffix.lower() in (".parquet", *COMPRESSIONS) or not file.exists() for file in files):
        return MAX_ROW_CHARACTERS
    return min(max(file.stat().st_size for file in files), MAX_ROW_CHARACTERS)
