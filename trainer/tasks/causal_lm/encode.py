"""A row, in any of the five formats -> its token ids and labels."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from os.path import commonprefix
from typing import Any

from trainer.tasks.causal_lm import messages
from trainer.tasks.causal_lm.columns import BadRow, Columns
from trainer.tasks.causal_lm.keys import ANSWERS
from trainer.tasks.causal_lm.messages import CHAT_COLUMNS, Turn
from trainer.tasks.causal_lm.template import Template, render_chat

IGNORED = -100
FORMATS = (
    "text; prompt, and completion or response; instruction, response or output, and optionally context or input; "
    "messages or conversations; input_ids, and optionally labels"
)
FORMAT_COLUMNS = {"text", "prompt", "instruction", "input_ids", *ANSWERS, *CHAT_COLUMNS}
PREFERENCES = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
MARKER_CHARACTERS = 32  # the most characters, such as an end marker, that may follow the answer in a `text`
SPARE_TOKENS = 128  # tokenized past max_length, since the last few may differ where a text was cut
# A long text is tokenized in stretches. Each ends at a space between two words, which no token spans.
_STRETCH = re.compile(r".{65536}.*?(?<=\w)(?= \w)|.+", re.DOTALL)


@dataclass
class Encoded:
    """A row's tokens. A long row that will be cut is tokenized only a little past max_length."""

    ids: list[int]
    labels: list[int]
    stops: set[int] = field(default_factory=set)  # the tokens that it teaches the model to stop with
    losses: set[str] = field(default_factory=set)  # what the chat template left out
    unused: list[str] = field(default_factory=list)  # columns
    format: str = ""  # chat, instruction, prompt, text or input_ids


class Encoder:
    def __init__(
        self, tokenizer: Any, max_length: int = sys.maxsize, as_chat: bool = False, splits_text: bool = False
    ) -> None:
        """Rows of input_ids need no tokenizer, so it may be None."""
        self.tokenizer, self.max_length, self.as_chat, self.splits_text = tokenizer, max_length, as_chat, splits_text

    def encode(self, typed: Any) -> Encoded:
        row = Columns(typed)
        _refuse_preferences(row)
        encoded = _given_ids(row) if row.find("input_ids") else self._tokenized(row)
        encoded.unused = row.unread()
        return encoded

    def fit(self, row: Encoded) -> Iterator[tuple[list[int], list[int]]]:
        """Yields (ids, labels) cut to max_length. With `splits_text`, a long text goes on in further rows."""
        yield row.ids[: self.max_length], row.labels[: self.max_length]
        if self.splits_text and row.format == "text":
            for start in range(self.max_length, len(row.ids), self.max_length - 1):
                # Nothing predicts a row's first token, so that is the BOS, or else the last one of the row before.
                first, ids = self._bos[:1] or [row.ids[start - 1]], row.ids[start : start + self.max_length - 1]
                yield first + ids, [IGNORED, *ids]

    def prompt(self, text: str, row_format: str) -> list[int]:
        """The token ids that come before the answer to `text`, in a training row of that format."""
        if row_format == "chat":
            text = self._template.prompt(messages.Chat([Turn("user", text)]))
        elif row_format == "instruction":
            text = _instruction(text)
        ids = self._ids(text)
        if text[-1:].isspace():  # many tokenizers join a last space to the answer's first word
            ids = ids[: self._position(self._ids(text + "a"), text)]
        return ids if row_format == "chat" or ids[: len(self._bos)] == self._bos else self._bos + ids

    def _tokenized(self, row: Columns) -> Encoded:
        if self.tokenizer is None:
            raise BadRow("it is text, but the model has no usable tokenizer. Set model.tokenizer to one that has")
        if messages.is_chat(row):
            return self._chat(messages.read_chat(row))
        if "prompt" in row and "completion" in row:
            return self._exchange(row, [row.text("prompt")], row.text("completion"), "prompt")
        answer = row.find("response", "output") or next((name for name in ("response", "output") if name in row), None)
        if "instruction" in row and answer:
            contexts = [row.text(name) for name in ("context", "input") if row.find(name)]
            return self._exchange(row, [row.text("instruction"), *contexts], row.text(answer), "instruction")
        if row.filled("text") and (beside := row.filled(*ANSWERS)) and not _text_is_whole(row, beside):
            raise BadRow(
                f"its columns ({', '.join(row.values):.200}) are ambiguous: either text or {beside} could be what to "
                "learn. Keep text alone, or join the input into prompt and name the answer completion"
            )
        if "prompt" in row and answer and not row.filled("text"):
            return self._exchange(row, [row.text("prompt")], row.text(answer), "prompt")
        if "text" in row:
            return self._answer("", text, "text") if (text := row.text("text")).strip() else Encoded([], [])
        raise BadRow(
            f"its columns ({', '.join(row.values):.200}) make none of the formats: {FORMATS}. "
            "Rename the columns, and remove any title above a CSV's header"
        )

    def _exchange(self, row: Columns, asked: list[str], answer: str, row_format: str) -> Encoded:
        """A prompt, with any contexts, and its answer, after the row's system text and its history."""
        if self.as_chat:
            turns = [Turn("user", "\n\n".join(filter(str.strip, asked))), Turn("assistant", answer)]
            return self._chat(messages.with_columns(row, [], turns))
        lay_out: Callable[..., str] = _instruction if row_format == "instruction" else str
        prompt, system, history = lay_out(*asked), messages.read_system(row), messages.read_history(row)
        if not (system or history):
            return self._answer(prompt, answer, row_format)
        eos = self.tokenizer.convert_ids_to_tokens(self._eos)
        text, spans = f"{system}\n\n" if system else "", []
        for question, reply in [*((lay_out(question), reply) for question, reply in history), (prompt, answer)]:
            start = len(text) + len(question)
            text += question + reply.removesuffix(eos) + eos
            spans.append((start, len(text)))
        ids, labels = self._labelled(text, spans)
        bos = [] if ids[: len(self._bos)] == self._bos else self._bos
        return Encoded(bos + ids, [IGNORED] * len(bos) + labels, {self._eos}, format=row_format)

    def _answer(self, prompt: str, answer: str, row_format: str) -> Encoded:
        whole = self.splits_text and row_format == "text"
        ids = self._all_ids(answer) if whole else self._ids(prompt + answer)  # a token may span the two
        start = self._position(ids, prompt)
        if ids[: len(self._bos)] != self._bos:
            ids, start = self._bos + ids, start + len(self._bos)
        start = max(start, len(self._bos))
        if ids[start:][-1:] != [self._eos]:
            ids.append(self._eos)
        return Encoded(ids, [IGNORED] * start + ids[start:], {self._eos}, format=row_format)

    def _chat(self, chat: messages.Chat) -> Encoded:
        rendered = render_chat(self._template, chat)
        ids, labels = self._labelled(rendered.text, rendered.spans)  # the template writes its own BOS
        stops = {self._template.tokens[stop] for stop in rendered.stops}
        return Encoded(ids, labels, stops, rendered.losses, format="chat")

    def _labelled(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        """The ids of `text`, and labels for those that overlap a span of its characters."""
        tokens = self._tokenize(text, self._with_offsets)
        ids = tokens["input_ids"]
        labels, offsets, first = [IGNORED] * len(ids), tokens.get("offset_mapping"), 0
        for start, end in spans:
            if offsets is None:  # a tokenizer written in Python
                first, last = self._position(ids, text[:start]), self._position(ids, text[:end])
            else:
                while first < len(ids) and self._is_before(ids[first], offsets[first], start):
                    first += 1
                last = next((place for place in range(first, len(ids)) if offsets[place][0] >= end), len(ids))
            labels[first:last] = ids[first:last]
            if (first := last) == len(ids):
                break
        return ids, labels

    def _is_before(self, token: int, offsets: tuple[int, int], start: int) -> bool:
        """Whether a token comes before `start`. A special token goes by its start, as it may include later spaces."""
        return (offsets[0] if token in self._markers else offsets[1] - 1) < start

    def _position(self, ids: list[int], prefix: str) -> int:
        """How many of `ids` cover `prefix`. A token that crosses the end of `prefix` is not counted."""
        return len(commonprefix([ids, self._ids(prefix)])) if prefix else 0

    def _ids(self, text: str) -> list[int]:
        return self._tokenize(text, self._plain)["input_ids"]

    def _all_ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for stretch in _STRETCH.finditer(text):
            word = "a" if ids else ""  # some tokenizers treat the start of a text in their own way
            ids += self._plain(word + stretch[0])["input_ids"][len(self._ids(word)) :]
        return ids

    def _tokenize(self, text: str, tokenize: Callable[[str], Any]) -> Any:
        """Tokenizes only as much as max_length needs, since a tokenizer takes hundreds of bytes a character."""
        wanted = self.max_length + SPARE_TOKENS
        characters = 6 * wanted
        while len((tokens := tokenize(text[:characters]))["input_ids"]) < wanted and characters < len(text):
            characters *= 2
        return tokens

    def _with_offsets(self, text: str) -> Any:
        offsets = self.tokenizer.is_fast
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)

    @cached_property
    def _plain(self) -> Callable[[str], Any]:
        """Tokenizes with no offsets, by the backend alone: 40% faster. Not for Code Llama, whose wrapper edits ids."""
        if not self.tokenizer.is_fast or hasattr(self.tokenizer, "fill_token"):
            return self._with_offsets
        self._with_offsets("")  # which turns off any padding and truncation that the backend was saved with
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
        """What the tokenizer puts before a text."""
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
    """Whether `text` is just the prompt and the answer laid out for training, as it is in many data sets."""
    before, found, after = str(row.values["text"]).rpartition(str(row.values[answer]).strip())
    return bool(found) and len(after) <= MARKER_CHARACTERS and str(row.values.get("prompt") or "").strip() in before


def _refuse_preferences(row: Columns) -> None:
    if (chat := row.filled(*CHAT_COLUMNS)) and row.values[chat] == row.values.get("chosen"):
        return  # the messages are the chosen chat, as in UltraFeedback
    # A column of true and false named `rejected` or `chosen` is a reviewer's flag, and holds no second answer.
    name = row.filled(*PREFERENCES) or ("chosen" if isinstance(row.values.get("chosen"), dict | list) else None)
    if name and str(row.values[name]).lower() not in ("true", "false", "0", "1"):
        raise BadRow(
            f"it is preference data (it has the column {name}), and causal_lm learns from good answers alone. "
            "Train on it with the recipe dpo; or make the chosen answer the completion, and remove the other"
        )
    flags: dict[str, tuple[str, ...]] = {"kto_tag": ("false", "0"), "chosen": ("false", "0"), "rejected": ("true", "1")}
    if row.find(*ANSWERS, *CHAT_COLUMNS):  # beside a plain text, a label is its class
        flags["label"] = ("false",)
    for name, bad in flags.items():
        if (value := str(row.values.get(name)).strip().lower()) in bad:
            raise BadRow(
                f"it is marked as a bad answer (its {name} is {value}), as in unpaired preference data, and "
                "causal_lm would learn to give it. Remove such rows"
            )


def _given_ids(row: Columns) -> Encoded:
    ids = row.whole_numbers("input_ids")

    def beside(name: str) -> list[int]:
        values = row.whole_numbers(name)
        if len(values) != len(ids):
            raise BadRow(f"it has {len(ids)} input_ids but {len(values)} values in {name}")
        return values

    labels = beside("labels") if row.find("labels") else ids
    for name in filter(row.filled, ("completion_mask", "assistant_masks")):
        labels = [label if kept else IGNORED for label, kept in zip(labels, beside(name), strict=True)]
    if row.filled("attention_mask"):
        mask = beside("attention_mask")
        if set(mask) - {0, 1} or 0 in bytes(mask).strip(b"\0"):
            raise BadRow("its attention_mask should be ones, with zeros only for padding at either end")
        ids, labels = list(compress(ids, mask)), list(compress(labels, mask))
    return Encoded(ids, labels, format="input_ids")
