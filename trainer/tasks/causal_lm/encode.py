"""A row, in any of the five formats -> its token ids and labels."""

import json
import re
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from torch.utils._pytree import tree_map_only

IGNORED = -100
FORMATS = (
    "text; prompt and completion; instruction, response or output, and optionally context or input; "
    "messages or conversations; input_ids, and optionally labels"
)
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function", "observation"}
Encoded = tuple[list[int], list[int]]
_MARK = "\ue000turn\ue000"  # stands in for a turn, to find where the template puts it


class BadRow(ValueError):
    """The reader adds the file and the line."""


class Numeral(str):
    """A number in JSON, as it was typed: the answer 1.50 must not become 1.5."""


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        """Rows of input_ids need no tokenizer, so it may be the error to raise for any other row."""
        self.tokenizer = tokenizer

    def encode(self, typed: Any) -> Encoded:
        row = _columns(typed)
        present = {name for name, value in row.items() if value is not None}
        answers = [name for name in ("response", "output") if name in row]
        if "input_ids" in present:
            return _given_ids(row)
        if isinstance(self.tokenizer, Exception):
            raise self.tokenizer
        if chats := present & {"messages", "conversations"}:
            return self._chat(_messages(row[max(chats)]))
        if {"prompt", "completion"} <= row.keys():
            return self._answer(_text(row, "prompt"), _text(row, "completion"))
        if "instruction" in row and answers:
            contexts = [_text(row, name) for name in ("context", "input") if name in present]
            context = "".join(f"### Context:\n{text}\n\n" for text in contexts if text.strip())
            prompt = f"### Instruction:\n{_text(row, 'instruction')}\n\n{context}### Response:\n"
            return self._answer(prompt, _text(row, max(answers, key=present.__contains__)))
        if "text" in row:
            return self._answer("", text) if (text := _text(row, "text")).strip() else ([], [])
        raise BadRow(
            f"its columns ({', '.join(row):.200}) make none of the formats: {FORMATS}. "
            "Rename the columns, and remove any title above a CSV's header"
        )

    @cached_property
    def _bos(self) -> list[int]:
        """What the tokenizer puts before a text."""
        wrapped, bare = self.tokenizer("a")["input_ids"], self._ids("a")
        return wrapped[: wrapped.index(bare[0])]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _position(self, ids: list[int], prefix: str) -> int:
        """How many of `ids` spell `prefix`. A token that spans its end belongs to what follows."""
        return len(commonprefix([ids, self._ids(prefix)]))

    def _answer(self, prompt: str, answer: str) -> Encoded:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise BadRow("the tokenizer has no EOS token to end it with. Set model.tokenizer to one that has")
        ids = self._ids(prompt + answer)  # together, as the model will meet them
        start = self._position(ids, prompt)
        if ids[: len(self._bos)] != self._bos:
            ids, start = self._bos + ids, start + len(self._bos)
        start = max(start, len(self._bos))
        if ids[start:][-1:] != [eos]:
            ids.append(eos)
        return ids, [IGNORED] * start + ids[start:]

    def _chat(self, messages: list[dict[str, Any]]) -> Encoded:
        """Turns are found in the whole conversation's text, since a template may rewrite the earlier ones."""
        text = self._render(messages)
        ids = self._ids(text)  # the template writes its own BOS
        labels = [IGNORED] * len(ids)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            marked = [*messages[:turn], {"role": "assistant", "content": _MARK}]
            before, shown, after = self._render(marked + messages[turn + 1 :]).partition(_MARK)
            if shown:
                start = len(commonprefix([text, before]))
                end = len(text) - len(commonprefix([text[start:][::-1], after[::-1]]))
                end += len(self._end_marker(text[end:], self._render(marked).partition(_MARK)[2]))
                span = slice(self._position(ids, text[:start]), self._position(ids, text[:end]))
                labels[span] = ids[span]
        return ids, labels

    def _end_marker(self, following: str, closing: str) -> str:
        """What follows a turn and would also close the conversation, up to its first special token."""
        marker = commonprefix([following, closing])
        special = self._special.search(marker)
        return marker[: special.end()] if special else marker

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            raise BadRow("it is a chat, but the tokenizer has no chat template. Set model.tokenizer to one that has")
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None


def _columns(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named columns")
    columns: dict[str, Any] = {}
    for typed, value in row.items():
        name = typed.strip(' \t"').lower()
        if name and name in columns and None not in (value, columns[name]):
            raise BadRow(f"it has the column {name} twice")
        columns[name] = columns.get(name) if value is None else value
    return columns


def _text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    if value is None or isinstance(value, list | dict):
        raise BadRow(f"its {name} is {'missing or null' if value is None else 'nested'}, but should be text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise BadRow(f"its {name} holds half of a surrogate pair, which is not text")
    return text


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # a CSV's cell
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise BadRow(f"its {name} should be a list")
    return value


def _messages(turns: Any) -> list[dict[str, Any]]:
    messages = []
    for turn in map(_columns, _list(turns, "messages")):
        message = {name: value for name, value in turn.items() if value is not None}
        role = str(message.pop("from", message.get("role"))).strip().lower()
        message["role"] = ROLES.get(role, role)
        if message["role"] not in KNOWN_ROLES:
            raise BadRow(f"a turn's role is {role}, but should be system, user, assistant or tool")
        message.setdefault("content", message.pop("value", "" if "tool_calls" in message else None))
        with_numbers = tree_map_only(Numeral, json.loads, message)  # as a tool call's arguments have them
        messages.append(with_numbers | {"content": _text(message, "content")})
    if not messages:
        raise BadRow("its messages are empty")
    return messages


def _given_ids(row: dict[str, Any]) -> Encoded:
    def numbers(name: str) -> list[int]:
        values = _list(row[name], name)
        try:
            return [int(str(value)) for value in values]
        except ValueError:
            raise BadRow(f"its {name} should be whole numbers") from None

    ids = numbers("input_ids")
    labels = ids if row.get("labels") is None else numbers("labels")
    if len(labels) != len(ids):
        raise BadRow(f"it has {len(ids)} input_ids but {len(labels)} labels")
    return ids, labels
