"""The causal_lm task's data: its tokenizer and its splits. None of it needs the model's weights."""

import hashlib
import json
import re
from collections import Counter
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from trainer.core import content, terminal
from trainer.core.errors import BadInput, first_line
from trainer.tasks import sources
from trainer.tasks.causal_lm import preview
from trainer.tasks.causal_lm.columns import BadRow
from trainer.tasks.causal_lm.corpus import CachedSources, StreamedSources
from trainer.tasks.causal_lm.encode import IGNORED, Encoder
from trainer.tasks.causal_lm.keys import LanguageData, LanguageModel
from trainer.tasks.causal_lm.reader import Reader, column, has_tokens
from trainer.tasks.causal_lm.rows import MAX_ROW_CHARACTERS
from trainer.tasks.keys import COMPRESSIONS, matches
from trainer.tasks.loading import Splits
from trainer.utils.files import read_json, reading

RECORD = "training_format.json"  # in an export: the format that `predict` lays a prompt out in

# What reading takes in host memory, each an upper bound of what was measured.
LIBRARY_BYTES = 16 * 2**20
BYTES_PER_CHARACTER = 40  # for each character of the longest row, with its copies
BYTES_PER_TOKEN = 8 * 2**10  # for each token of max_length: the tokenizer's work, and rows not yet written
BYTES_PER_WORD = 512  # for each token of the vocabulary, which is hashed for the cache's key


class TextData:
    encoder_class = Encoder  # a subclass may take rows of another form

    def __init__(self, settings: LanguageModel, data: LanguageData, max_length: int, vocabulary: int) -> None:
        self.settings, self.data, self.max_length, self.vocabulary = settings, data, max_length, vocabulary
        self.shows_first_row = True
        self._sources: dict[str, CachedSources | StreamedSources] = {}  # of each split that has been opened

    def dataset(self, split: str) -> Any:
        if split == "eval":
            return self._open("eval").rows() if self.data.sources("eval") else self._open("train").held_out()
        rows: Any = self._open("train").rows()
        if not self.shows_first_row:
            return rows
        first = list(islice(rows, 1))
        for row in first:
            terminal.say("The first row, with its supervised part between « and »:")
            terminal.say(preview.marked(row, self.decode, longest=400))
        return chain(first, rows) if self.data.streaming else rows

    def row_sizes(self, dataset: Any) -> np.ndarray:
        return column(dataset, "length")

    def loss_terms(self, dataset: Any) -> np.ndarray:
        return column(dataset, "terms")

    def fingerprint(self, dataset: Any) -> str:
        if not self._writes_date:
            return hashlib.sha256(column(dataset, "crc").tobytes()).hexdigest()
        # The template writes today's date, so compare only the starts of some answers. `file_digests` does the rest.
        labels = [np.asarray(dataset[index]["labels"]) for index in range(0, len(dataset), len(dataset) // 64 + 1)]
        return content.digest([len(dataset), self.tokenizer.chat_template, [row[row != IGNORED][:8] for row in labels]])

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        if not has_tokens(dataset[0]):  # a subclass may make rows of its own
            return None
        return column(dataset, "length") << 32 | column(dataset, "crc")

    def file_digests(self) -> dict[str, str]:
        """The whole content of local files, where `fingerprint` covers only a part: a stream's, or dated prompts."""
        is_partial = self.data.streaming or self._writes_date
        splits = [split for split in ("train", "eval") if is_partial and self.data.sources(split)]
        found = {split: [reader.file_digests() for reader in self._open(split).readers] for split in splits}
        return {f"data.{split}": content.digest(digests) for split, digests in found.items()}

    def warnings(self) -> list[str]:
        """Warns if a replaced chat template uses special tokens that the tokenizer lacks."""
        if not self.settings.chat_template:
            return []
        markers = set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", str(self.tokenizer.chat_template)))
        unknown = ", ".join(sorted(markers - self.tokenizer.get_vocab().keys()))
        warning = f"model.chat_template writes {unknown}, which this tokenizer spells out as plain text."
        return [warning] if unknown else []

    def show(self, splits: Splits, count: int, as_json: bool) -> list[dict[str, list[int]]]:
        """For the command `data`. Returns the first `count` training rows."""
        self.shows_first_row = False
        rows = preview.show_splits(splits, count, None if as_json else self.decode)
        for opened in self._sources.values():
            opened.say_totals()
        return rows

    def reading_bytes(self) -> int:
        """Rows are read one at a time, so the longest possible row sets the memory."""
        named = [source.path for split in ("train", "eval") for source in self.data.sources(split)]
        longest = min(max(map(_largest_file, named)), MAX_ROW_CHARACTERS)
        fixed = LIBRARY_BYTES + BYTES_PER_WORD * self.vocabulary
        return fixed + BYTES_PER_CHARACTER * longest + BYTES_PER_TOKEN * self.max_length

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return str(ids)
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def taught(self) -> dict[str, Any]:
        """The stop tokens of the training rows that have been read, and the number of rows in each format."""
        if "train" not in self._sources:
            return {}
        reports = self._sources["train"].reports
        return {
            "stops": list(dict.fromkeys(token for report in reports for token in report.stops)),
            "formats": dict(sum((Counter(report.formats) for report in reports), Counter[str]())),
        }

    def export(self, folder: Path, formats: dict[str, int]) -> None:
        if "train" in self._sources:
            self._sources["train"].say_totals()
        if formats:
            record_formats(folder, formats)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the model has none. Rows of input_ids do not need one."""
        name = self.settings.tokenizer or self.settings.name
        cause = "it has no vocabulary"  # transformers makes an empty one for a folder with only a config
        try:
            tokenizer = self._from_pretrained(AutoTokenizer, name)
        except Exception as error:
            sources.raise_if_connection_failed("model.tokenizer", name, error)
            tokenizer, cause = None, first_line(error)
        if tokenizer is None or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 2:
            if self.settings.tokenizer or self.settings.chat_template:
                raise BadInput(f"model.tokenizer: {name} has no usable tokenizer ({cause}). Name one that has.")
            return None
        if self.settings.chat_template:
            tokenizer.chat_template = self._chat_template(self.settings.chat_template)
        return tokenizer

    @property
    def _writes_date(self) -> bool:
        return self.tokenizer is not None and "strftime_now" in str(self.tokenizer.chat_template)

    def _chat_template(self, name: str) -> Any:
        for file in (Path(name), Path(name, "chat_template.jinja")):
            if file.is_file():
                with reading(file):
                    return file.read_text(encoding="utf-8-sig")
        cause = "its tokenizer has none"
        try:
            if name.endswith(".jinja"):
                cause = "there is no such file"
            elif template := self._from_pretrained(AutoTokenizer, name).chat_template:
                return template
        except Exception as error:
            cause = first_line(error)
        raise BadInput(
            f"model.chat_template: {name:.200} gives no template ({cause}). Name a .jinja file, or a chat model."
        )

    def _from_pretrained(self, auto_class: Any, name: str) -> Any:
        revision = self.settings.revision if name == self.settings.name else None
        return auto_class.from_pretrained(name, revision=revision, trust_remote_code=self.settings.trust_remote_code)

    def _open(self, split: str) -> CachedSources | StreamedSources:
        if split not in self._sources:
            data = self.data
            encoder = self.encoder_class(self.tokenizer, self.max_length, data.as_chat, data.long_text == "split")
            readers = [Reader(split, source, data, encoder, self.vocabulary) for source in data.sources(split)]
            self._sources[split] = (StreamedSources if data.streaming else CachedSources)(readers, data.held_out)
        return self._sources[split]


def record_formats(folder: Path, rows: dict[str, int]) -> None:
    """`rows` counts the training rows of each format. The commonest format with an answer is the one to prompt in."""
    commonest = max(rows, key=lambda name: (name in ("chat", "instruction", "prompt"), rows[name]))
    (folder / RECORD).write_text(json.dumps({"format": commonest}) + "\n")


def prompt_ids(folder: Path, tokenizer: Any, text: str) -> list[int]:
    """The tokens that training put before an answer to `text`, for the model in `folder`."""
    record = Path(folder, RECORD)
    row_format = read_json(record)["format"] if record.is_file() else "input_ids"
    if row_format == "input_ids":
        row_format, how = (
            ("chat", "through the chat template") if tokenizer.chat_template else ("text", "as plain text")
        )
        terminal.warn(f"{folder} does not say how its training rows were laid out, so the prompt goes {how}.")
    try:
        return Encoder(tokenizer).prompt(text, row_format)
    except BadRow as error:
        raise BadInput(f"The prompt {text!r:.80} cannot be used: {error}.") from None


def _largest_file(source: str) -> int:
    """An upper bound on a row's characters: its file's size, if that is here and not compressed."""
    try:
        files = sources.files_in(matches(source))
        packed = any(file.suffix.lower() in (".parquet", *COMPRESSIONS) for file in files)
        return max(file.stat().st_size for file in files) if files and not packed else MAX_ROW_CHARACTERS
    except OSError:
        return MAX_ROW_CHARACTERS
