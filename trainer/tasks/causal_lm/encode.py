"""Turns a row into token ids and labels, from any of five formats: chat, instruction, prompt, text and input_ids."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from os.path import commonprefix
from typing import Any

from trainer.tasks.causal_lm import rows
from trainer.tasks.causal_lm.keys import ANSWERS, PROMPTS, WHOLE_ROWS
from trainer.tasks.causal_lm.rows import CHAT_COLUMNS, BadRow, Chat, Columns, Turn
from trainer.tasks.causal_lm.template import RenderedChat, Template

IGNORED = -100
FORMAT_COLUMNS = {*WHOLE_ROWS, *PROMPTS, *ANSWERS}
PREFERENCES = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
MARKER_CHARACTERS = 32  # the most characters, such as an end marker, that may follow the answer in a `text`
SPARE_TOKENS = 128  # extra tokens past max_length, since cutting a text may change its last few tokens
PIECE_CHARACTERS = 2**16  # a longer text is tokenized in pieces of about this size, to bound the tokenizer's memory
CONTEXT_CHARACTERS = 64  # text further than this from a cut is assumed not to change the tokens at the cut
_WORD_END = re.compile(r"\w\b")


@dataclass
class Encoded:
    """A row's token ids and labels. A long row that will be truncated is tokenized only a little past max_length."""

    ids: list[int]
    labels: list[int]
    format: str = ""  # chat, instruction, prompt, text or input_ids
    stops: set[int] = field(default_factory=set)  # the ids of the stop tokens that end its answers
    dropped: set[str] = field(default_factory=set)  # warnings about content that was dropped from the row
    unused: list[str] = field(default_factory=list)  # the row's columns that were not read


@dataclass
class Encoder:
    tokenizer: Any  # may be None, since rows of input_ids need none
    max_length: int = sys.maxsize
    as_chat: bool = False
    splits_text: bool = False

    def encode(self, typed: Any) -> Encoded:
        row = Columns(typed)
        _refuse_preferences(row)
        encoded = _given_ids(row) if row.find("input_ids") else self._tokenized(row)
        encoded.unused = row.unread()
        return encoded

    def encode_mapped(self, row: Any, columns: dict[str, str], key: str) -> Encoded:
        """Encodes a row after renaming its `columns` ({our name: its name}). Conflicting columns are ignored."""
        if not (columns and isinstance(row, dict)):
            return self.encode(row)
        spellings = {name.strip().lower(): name for name in row} | {name: name for name in row}
        found = {ours: spellings.get(theirs, spellings.get(theirs.lower())) for ours, theirs in columns.items()}
        mapped = {ours: row[theirs] for ours, theirs in found.items() if theirs is not None}
        missing = [f"there is no column {columns[ours]} for {ours}" for ours in columns if ours not in mapped]
        others = [name for name in row if name not in found.values()]
        rivals = _rivals(set(columns))
        unused = [name for name in others if name.strip().lower() in rivals]
        try:
            encoded = self.encode({name: row[name] for name in others if name not in unused} | mapped)
        except BadRow:
            if missing:
                raise BadRow(f"{missing[0]}. Set {key}.columns to some of {', '.join(row):.200}") from None
            raise
        encoded.unused += unused
        encoded.dropped.update(missing)
        return encoded

    def fit(self, row: Encoded) -> Iterator[tuple[list[int], list[int]]]:
        """Yields (ids, labels) truncated to max_length. With `splits_text`, the rest of a text yields more rows."""
        yield row.ids[: self.max_length], row.labels[: self.max_length]
        if self.splits_text and row.format == "text":
            for start in range(self.max_length, len(row.ids), self.max_length - 1):
                # A row's first token is never a target, so start with the BOS, or else the previous row's last token.
                first = self._bos[:1] or [row.ids[start - 1]]
                ids = row.ids[start : start + self.max_length - 1]
                yield first + ids, [IGNORED, *ids]

    def prompt(self, text: str, row_format: str) -> list[int]:
        """Returns the token ids that would precede the answer to `text` in a training row of `row_format`."""
        if row_format == "chat":
            text = self._template.prompt(Chat([Turn("user", text)]))
        elif row_format == "instruction":
            text = _instruction(text)
        ids = self._ids(text)
        if text[-1:].isspace():  # drop a trailing space if the tokenizer merges it into the answer's first token
            ids = ids[: self._position(self._ids(text + "a"), text)]
        return ids if row_format == "chat" else self._missing_bos(ids) + ids

    def version(self) -> Any:
        """Returns everything apart from code that affects the encoding, for use in the cache key."""
        version: list[Any] = [type(self).__name__, self.max_length, self.as_chat, self.splits_text]
        if (tokenizer := self.tokenizer) is not None:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            vocabulary = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
            version += [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map]
        return version

    def _tokenized(self, row: Columns) -> Encoded:
        if self.tokenizer is None:
            raise BadRow("it is text, but the model has no usable tokenizer. Set model.tokenizer to one that has")
        if rows.is_chat(row):
            return self._chat(rows.read_chat(row))
        if "prompt" in row and "completion" in row:
            return self._exchange(row, "prompt", "completion")
        answer = row.find("response", "output") or next((name for name in ("response", "output") if name in row), None)
        if "instruction" in row and answer:
            return self._exchange(row, "instruction", answer)
        if row.filled("text") and (beside := row.filled(*ANSWERS)) and not _text_is_whole(row, beside):
            raise BadRow(
                f"its columns ({', '.join(row):.200}) are ambiguous: either text or {beside} could be what to learn. "
                "Keep text alone, or join the input into prompt and name the answer completion"
            )
        if "prompt" in row and answer and not row.filled("text"):
            return self._exchange(row, "prompt", answer)
        if "text" in row:
            text = row.take_text("text")
            return self._answer("", text, "text") if text.strip() else Encoded([], [])
        raise BadRow(
            f"its columns ({', '.join(row):.200}) make none of the formats: text; prompt, and completion or response; "
            "instruction, response or output, and optionally context or input; messages or conversations; input_ids, "
            "and optionally labels. Rename the columns, and remove any title above a CSV's header"
        )

    def _exchange(self, row: Columns, row_format: str, answer_column: str) -> Encoded:
        """Encodes a "prompt" or "instruction" row and its answer, preceded by any system prompt and history."""
        asked, answer = [row.take_text(row_format)], row.take_text(answer_column)
        if row_format == "instruction":
            asked += [row.take_text(name) for name in ("context", "input") if row.find(name)]
        if self.as_chat:
            question = "\n\n".join(text for text in asked if text.strip())
            return self._chat(rows.whole_chat(row, [], [Turn("user", question), Turn("assistant", answer)]))
        lay_out: Callable[..., str] = _instruction if row_format == "instruction" else str
        system = rows.read_system(row)
        history = [(lay_out(question), reply) for question, reply in rows.read_history(row)]
        if not (system or history):
            return self._answer(lay_out(*asked), answer, row_format)
        eos = self.tokenizer.convert_ids_to_tokens(self._eos)
        text = f"{system}\n\n" if system else ""
        spans = []
        for prompt, reply in [*history, (lay_out(*asked), answer)]:
            start = len(text) + len(prompt)
            text += prompt + reply.removesuffix(eos) + eos
            spans.append((start, len(text)))
        ids, labels = self._labelled(text, spans)
        bos = self._missing_bos(ids)
        return Encoded(bos + ids, [IGNORED] * len(bos) + labels, row_format, {self._eos})

    def _answer(self, prompt: str, answer: str, row_format: str) -> Encoded:
        """Encodes a prompt and its labelled answer. They are tokenized together, since a token may span both."""
        ids = self._all_ids(answer) if self.splits_text and row_format == "text" else self._ids(prompt + answer)
        bos = self._missing_bos(ids)
        start = max(len(bos) + self._position(ids, prompt), len(self._bos))
        ids = bos + ids
        if ids[start:][-1:] != [self._eos]:
            ids.append(self._eos)
        return Encoded(ids, [IGNORED] * start + ids[start:], row_format, {self._eos})

    def _chat(self, chat: Chat) -> Encoded:
        rendered = RenderedChat(self._template, chat)
        ids, labels = self._labelled(rendered.text, rendered.spans)  # the template writes its own BOS
        return Encoded(ids, labels, "chat", rendered.stops, rendered.dropped)

    def _labelled(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        """Returns the ids of `text` and their labels. Only tokens that overlap a character span are labelled."""
        tokens = self._tokenize(text, self._with_offsets)
        ids, offsets = tokens["input_ids"], tokens.get("offset_mapping")
        labels = [IGNORED] * len(ids)

        def ends_at(place: int) -> int:
            """Returns a token's last character offset; for a special token its first, as it may absorb spaces."""
            return offsets[place][0] if ids[place] in self._markers else offsets[place][1] - 1

        last = 0
        for start, end in spans:
            if offsets is None:  # a slow (pure Python) tokenizer gives no offsets
                first, last = self._position(ids, text[:start]), self._position(ids, text[:end])
            else:
                first = next((place for place in range(last, len(ids)) if ends_at(place) >= start), len(ids))
                last = next((place for place in range(first, len(ids)) if offsets[place][0] >= end), len(ids))
            labels[first:last] = ids[first:last]
            if last == len(ids):
                break
        return ids, labels

    def _position(self, ids: list[int], prefix: str) -> int:
        """Counts the leading `ids` that spell `prefix`, excluding a token that crosses the end of `prefix`."""
        return len(commonprefix([ids, self._ids(prefix)])) if prefix else 0

    def _missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._bos)] == self._bos else self._bos

    def _ids(self, text: str) -> list[int]:
        return self._tokenize(text, self._without_offsets)["input_ids"]

    def _all_ids(self, text: str) -> list[int]:
        """Tokenizes all of `text`, in pieces. Each piece ends after a word, at a place where a token ends too."""

        def before(place: int) -> str:
            return text[max(0, place - CONTEXT_CHARACTERS) : place]

        def ends_token(place: int) -> bool:
            alone = self._ids(before(place))
            return self._ids(before(place) + text[place : place + CONTEXT_CHARACTERS])[: len(alone)] == alone

        ids: list[int] = []
        start = 0
        while start < len(text):
            word_ends = (match.end() for match in _WORD_END.finditer(text, start + PIECE_CHARACTERS))
            end = next(filter(ends_token, word_ends), len(text))
            # Lead in with the text before the piece, since some tokenizers treat the start of a text specially.
            piece = self._without_offsets(before(start) + text[start:end])["input_ids"]
            ids += piece[self._position(piece, before(start)) :]
            start = end
        return ids

    def _tokenize(self, text: str, tokenize: Callable[[str], Any]) -> Any:
        """Tokenizes only as much of `text` as max_length needs, as a tokenizer uses hundreds of bytes a character."""
        wanted = self.max_length + SPARE_TOKENS
        characters = 6 * wanted
        while True:
            tokens = tokenize(text[:characters])
            if len(tokens["input_ids"]) >= wanted or characters >= len(text):
                return tokens
            characters *= 2

    def _with_offsets(self, text: str) -> Any:
        offsets = self.tokenizer.is_fast
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)

    @cached_property
    def _without_offsets(self) -> Callable[[str], Any]:
        """Tokenizes with the backend directly, 40% faster, except for Code Llama, whose wrapper edits the ids."""
        if not self.tokenizer.is_fast or hasattr(self.tokenizer, "fill_token"):
            return self._with_offsets
        self._with_offsets("")  # this call turns off any padding and truncation that the backend was saved with
        encode = self.tokenizer.backend_tokenizer.encode_batch_fast
        return lambda text: {"input_ids": encode([text], add_special_tokens=False)[0].ids}

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def _markers(self) -> set[int]:
        return {token for text, token in self.tokenizer.get_added_vocab().items() if text.strip()}

    @cached_property
    def _bos(self) -> list[int]:
        """The ids that the tokenizer puts before every text: usually one BOS token, or none."""
        wrapped, bare = self.tokenizer("a")["input_ids"], self._ids("a")
        return wrapped[: wrapped.index(bare[0])]

    @cached_property
    def _eos(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise BadRow("the tokenizer has no EOS token to end it with. Set model.tokenizer to one that has")
        return self.tokenizer.eos_token_id


def _instruction(instruction: str, *contexts: str) -> str:
    context = "".join(f"### Context:\n{text}\n\n" for text in contexts if text.strip())
    return f"### Instruction:\n{instruction}\n\n{context}### Response:\n"


def _text_is_whole(row: Columns, answer: str) -> bool:
    """Whether the `text` column is just the prompt followed by the answer, as it is in many datasets."""
    before, found, after = str(row["text"]).rpartition(str(row[answer]).strip())
    return bool(found) and len(after) <= MARKER_CHARACTERS and str(row.get("prompt") or "").strip() in before


def _rivals(mapped: set[str]) -> set[str]:
    """Returns the columns that conflict with the `mapped` ones, because they could change the row's format."""
    rivals = set(mapped)
    if mapped & FORMAT_COLUMNS:
        rivals |= {*WHOLE_ROWS}
    if mapped & {*WHOLE_ROWS, *ANSWERS}:
        rivals |= {*ANSWERS, *PREFERENCES, "chosen"}
    if mapped & {*PROMPTS}:
        rivals |= {*PROMPTS}
    return rivals


def _refuse_preferences(row: Columns) -> None:
    if (chat := row.filled(*CHAT_COLUMNS)) and row[chat] == row.get("chosen"):
        return  # the messages repeat the chosen chat, as in UltraFeedback, so the row is fine to finetune on
    # A boolean column named `rejected` or `chosen` is a quality flag, not a second answer.
    name = row.filled(*PREFERENCES) or ("chosen" if isinstance(row.get("chosen"), dict | list) else None)
    if name and str(row[name]).lower() not in ("true", "false", "0", "1"):
        raise BadRow(
            f"it is preference data (it has the column {name}), and causal_lm learns from good answers alone. "
            "Train on it with the recipe dpo; or make the chosen answer the completion, and remove the other"
        )
    flags = {"kto_tag": ["false", "0"], "chosen": ["false", "0"], "rejected": ["true", "1"]}
    if row.find(*ANSWERS, *CHAT_COLUMNS):  # in a plain text row, `label` is a class and not a rating
        flags["label"] = ["false"]
    for name, bad in flags.items():
        if (value := str(row.get(name)).strip().lower()) in bad:
            raise BadRow(
                f"it is marked as a bad answer (its {name} is {value}), as in unpaired preference data, and "
                "causal_lm would learn to give it. Remove such rows"
            )


def _given_ids(row: Columns) -> Encoded:
    def numbers(name: str, count: int | None = None) -> list[int]:
        values = row.take_list(name)
        if count is not None and len(values) != count:
            raise BadRow(f"it has {count} input_ids but {len(values)} values in {name}")
        try:
            return [int(value) if isinstance(value, bool) else int(str(value).removesuffix(".0")) for value in values]
        except ValueError:
            raise BadRow(f"its {name} should be whole numbers") from None

    ids = numbers("input_ids")
    labels = numbers("labels", len(ids)) if row.find("labels") else ids
    for name in filter(row.filled, ("completion_mask", "assistant_masks")):
        labels = [label if kept else IGNORED for label, kept in zip(labels, numbers(name, len(ids)), strict=True)]
    if row.filled("attention_mask"):
        mask = numbers("attention_mask", len(ids))
        if set(mask) - {0, 1} or 0 in bytes(mask).strip(b"\0"):
            raise BadRow("its attention_mask should be ones, with zeros only for padding at either end")
        ids, labels = list(compress(ids, mask)), list(compress(labels, mask))
    return Encoded(ids, labels, "input_ids")
