"""Finds what the model writes in a rendered chat, since few chat templates mark the assistant's part.

`Template` learns how a template ends a turn and writes a call, by rendering tiny chats with marks for their text.
A template may rewrite earlier turns, so `render_chat` renders a chat whole, and again with marks around all that the
model does not write. Between two marks lie the generation prompt, the assistant's turn, its stop token and a header.
"""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, product, starmap
from os.path import commonprefix
from typing import Any, NamedTuple

from trainer.tasks.causal_lm.columns import BadRow, as_text
from trainer.tasks.causal_lm.messages import Chat, Turn

FIRST, SECOND = "~^first^~", "~^second^~"  # no filter changes or escapes these
THINK_TAG = re.compile(r"</?think>|\[/?THINK\]")
_MARK = re.compile(r"~\^(\d+(?:start|end|call\d+))\^~")
_LINKS = {"tool_call_id", "id", "name"}  # they tie a result to its call, which a template may do by their order
_ASK = Turn("user", "Ask.")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"key": FIRST}}}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _SCHEMA}}]


class Ending(NamedTuple):
    """What a template writes between an assistant's turn and the text of the next."""

    stop: str  # the last thing that the model writes: a token, or nothing if the template has none
    rest: str  # what comes after that


class Dialect(NamedTuple):
    """The form in which a template expects a tool call."""

    flat: bool = False  # the name and the arguments stand in the call itself, not under `function`
    json_arguments: bool = False  # the arguments are a string
    empty_content: bool = False  # a turn with no text has "" for it

    def spell(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | function if self.flat else call | {"function": function}


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise BadRow(
                "it is a chat, but the tokenizer has no chat template. Set model.chat_template, or model.tokenizer to "
                "one that has"
            )
        self.tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        self.tokens: dict[str, int] = {text: id for text, id in tokenizer.get_added_vocab().items() if text.strip()}
        markers = "|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))) or "(?!)"
        self._token = re.compile(markers)
        self._unit = re.compile(rf"{markers}|<[^<>\s]+>|\w+|.", re.DOTALL)
        self._reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._endings: dict[tuple[bool, str | None], Ending] = {}
        self._in_parts, self._dialect = False, Dialect()
        self._in_parts = FIRST not in self._attempt([Turn("user", FIRST)]) + self._attempt([_ASK, _answer()])
        self._dialect = self._find_dialect()

    def render(self, chat: Chat, prompt: bool = False) -> str:
        if reserved := chat.options.keys() & self._reserved:
            raise BadRow(f"its chat_template_kwargs cannot set {min(reserved)}")
        messages = [self._message(turn) for turn in chat.turns]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=chat.tools, add_generation_prompt=prompt, tokenize=False, **chat.options
            )
        except Exception as error:  # a template is a program, and may raise any exception
            raise BadRow(f"the chat template refuses it: {str(error).rstrip('.')}") from None
        return as_text(text, "chat")

    def prompt(self, chat: Chat) -> str:
        """`chat`, up to where the model starts to write."""
        if self._has_generation_prompt and chat.turns:
            return self.render(chat, prompt=True)
        answered = Chat([*chat.turns, Turn("assistant", SECOND)], chat.tools, chat.options)
        header = self.render(answered).partition(SECOND)[0]
        with suppress(BadRow):  # a space after the question, as in "[/INST] ", is for the model to write
            if header.startswith(asked := self.render(chat)) and header[len(asked) :].isspace():
                return asked
        return header

    def shared(self, text: str, expected: str) -> int:
        """The length of the common prefix, in whole special tokens and words: <table> shares nothing with <think>."""
        common = len(commonprefix([text[: len(expected)], expected]))
        return max((unit.end() for unit in self._unit.finditer(expected) if unit.end() <= common), default=0)

    def prompt_length(self, text: str, prompt: str) -> int:
        """How much of `text` is `prompt`, or stands in its place."""
        length, token = self.shared(text, prompt), self._token.search(prompt)
        # Some templates add words to the last question only.
        if token and length < token.end() and (found := text.find(token[0])) >= 0:
            return found + self.shared(text[found:], prompt[token.start() :])
        # Some templates end the prompt with <think>, but start an answer that has no reasoning with </think>.
        if THINK_TAG.match(prompt, length) and (tag := THINK_TAG.match(text, length)):
            return tag.end()
        return length

    def ending(self, calls: bool, following: str | None) -> Ending:
        """How an answer, or a turn of calls, ends before a turn of the role `following`, or as the last."""
        if (calls, following) not in self._endings:
            self._endings[calls, following] = self._find_ending(calls, following)
        return self._endings[calls, following]

    def missing_stop(self, calls: bool) -> str:
        """The token to add to a last turn, if the template leaves it open."""
        if self.stops_generation(self.ending(calls, None).stop):
            return ""
        with suppress(BadRow):  # a template may take no turn after this one
            if self.stops_generation(stop := self.ending(calls, "tool" if calls else "user").stop):
                return stop
        if self.tokenizer.eos_token is None:
            raise BadRow("neither the chat template nor the tokenizer has a token to end a turn with")
        return self.tokenizer.eos_token

    def stops_generation(self, stop: str) -> bool:
        """A token that ends a turn may stand inside one too, and then generation has to go on after it."""
        return stop in self.tokens and (stop == self.tokenizer.eos_token or stop not in self._inside_turns)

    def _message(self, turn: Turn) -> dict[str, Any]:
        known = turn.role != "developer" or "developer" in self.source
        message = turn.extras | {"role": turn.role if known else "system"}
        if turn.content is not None or self._dialect.empty_content or not turn.calls:
            text = turn.content or ""
            message["content"] = [{"type": "text", "text": text}] if self._in_parts else text
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
        if turn.calls:
            message["tool_calls"] = list(map(self._dialect.spell, turn.calls))
        return message

    def _find_dialect(self) -> Dialect:
        for dialect in starmap(Dialect, product((False, True), repeat=3)):
            self._dialect = dialect
            text = self._attempt([_ASK, _answer(calls=True)])
            if FIRST in text and str({"key": FIRST}) not in text:  # the template must write JSON, not a Python repr
                return dialect
        return Dialect(empty_content=True)

    def _find_ending(self, calls: bool, following: str | None) -> Ending:
        closing = self._after(calls, None)
        if following is None:
            stop = self._stop_of_calls(closing) if calls else self._stop_of_answer(closing)
            return Ending(stop, closing.rpartition(stop)[2] if stop else "")
        between, stop = self._after(calls, following), self.ending(calls, None).stop
        common = self.shared(between, closing)
        if stop and stop in between[:common]:
            return Ending(stop, between[between.rindex(stop, 0, common) + len(stop) :])
        # The turn ends in another way than a last one does, or only with the next one's header.
        if token := self._token.search(between, common):
            return Ending(token[0], between[token.end() :])
        return Ending("", between[common:])

    def _stop_of_answer(self, closing: str) -> str:
        """The token that ends an answer: the last one in `closing` that also follows an answer in mid-chat."""
        between = self._attempt([_ASK, _answer(), Turn("user", SECOND)]).rpartition(FIRST)[2]
        common = self.shared(between, closing)
        tokens = self._token.findall(closing, 0, common)
        if tokens[1:] and re.match(r"\s*\w", closing[common:]):  # some always end with the assistant's header
            tokens.pop()
        candidates = tokens[::-1] or self._token.findall(closing)
        return self.tokenizer.eos_token if self.tokenizer.eos_token in candidates else next(iter(candidates), "")

    def _stop_of_calls(self, closing: str) -> str:
        """The token that ends a turn of tool calls. A template with no such token for answers has none here."""
        stop = self.ending(False, None).stop
        return stop if stop in closing else next(reversed(self._token.findall(closing)), "")

    def _after(self, calls: bool, following: str | None) -> str:
        """What the template writes after an assistant's text, up to the next turn's text or the end."""
        extras = {"name": "look", "tool_call_id": _CALL["id"]} if following == "tool" else {}
        turns = [_ASK, _answer(calls), *([Turn(following, SECOND, extras=extras)] if following else [])]
        _, found, after = self.render(Chat(turns, _TOOLS if calls else None)).rpartition(FIRST)
        if not found:
            raise BadRow("the chat template writes no " + ("arguments of tool calls" if calls else "assistant's turns"))
        return after.partition(SECOND)[0]

    def _attempt(self, turns: list[Turn], prompt: bool = False) -> str:
        with suppress(BadRow):
            return self.render(Chat(turns, _TOOLS if turns[-1].calls else None), prompt)
        return ""

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._attempt([_ASK], prompt=True) not in ("", self._attempt([_ASK]))

    @cached_property
    def _inside_turns(self) -> str:
        """What the template writes after reasoning, and between two calls."""
        second = _CALL | {"id": "call00002", "function": {"name": "look", "arguments": {"key": SECOND}}}
        turns = Turn("assistant", SECOND, reasoning=FIRST), Turn("assistant", None, calls=[_CALL, second])
        texts = [self._attempt([_ASK, turn]) for turn in turns]
        return "".join(text.rpartition(SECOND)[0].partition(FIRST)[2] for text in texts)


def _answer(calls: bool = False) -> Turn:
    return Turn("assistant", None, calls=[_CALL]) if calls else Turn("assistant", FIRST)


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # of the supervised characters
    stops: set[str] = field(default_factory=set)  # the tokens at which generation should stop
    losses: set[str] = field(default_factory=set)  # what the template left out


def render_chat(template: Template, chat: Chat) -> Rendered:
    return _Finder(template, chat).find()


class _Finder:
    def __init__(self, template: Template, chat: Chat) -> None:
        self.template, self.chat, self.turns = template, chat, chat.turns
        self.marked = [_marked(turn, number) for number, turn in enumerate(chat.turns)]
        self.result = Rendered(template.render(chat))
        self.unmarked, self.places = self._find_marks()
        self.is_aligned, self.searched = self.unmarked == self.result.text, 0
        self.prompts: dict[str, str] = {}  # by the role of the turn that they follow

    def find(self) -> Rendered:
        self._check_context()
        self._check_unused()
        for is_assistant, run in groupby(range(len(self.turns)), lambda n: self.turns[n].role == "assistant"):
            if is_assistant:
                self._label_run(list(run))
        return self.result

    def _find_marks(self) -> tuple[str, dict[str, int]]:
        """The marked chat's text without its marks, and where each stood."""
        pieces = _MARK.split(self.template.render(replace(self.chat, turns=self.marked)))
        return "".join(pieces[::2]), dict(zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False))

    def _check_context(self) -> None:
        for number, turn in enumerate(self.turns):
            if any(f"{number}call{call}" not in self.places for call in range(len(turn.calls))):
                written = "only one tool call a turn" if f"{number}call0" in self.places else "no tool calls"
                raise BadRow(f"this chat template writes {written}. Set model.chat_template to one that does")
            if self.marked[number].content != turn.content and not self._is_shown(number):
                if turn.role in ("user", "tool"):
                    raise BadRow(f"the chat template leaves out turn {number + 1}, of the role {turn.role}")
                self.result.losses.add(f"the chat template left out the {turn.role} turn")

    def _check_unused(self) -> None:
        if self.chat.tools and self._is_same(replace(self.chat, tools=None)):
            self.result.losses.add("the chat template left out the tools")
        for key in self.chat.options:
            if key not in self.template.source:
                self.result.losses.add(f"the chat template does not use the variable {key:.40}")
        keys = {key for turn in self.turns for key in turn.extras if turn.role != "tool" or key not in _LINKS}
        for key in keys:
            others = (replace(turn, extras={k: v for k, v in turn.extras.items() if k != key}) for turn in self.turns)
            if key not in self.template.source or self._is_same(replace(self.chat, turns=list(others))):
                self.result.losses.add(f"the chat template does not use a turn's {key:.40}")

    def _is_same(self, chat: Chat) -> bool:
        with suppress(BadRow):
            return self.template.render(chat) == self.result.text
        return False

    def _is_shown(self, number: int) -> bool:
        return f"{number}start" in self.places and f"{number}end" in self.places

    def _label_run(self, run: list[int]) -> None:
        """Labels the assistant's turns that stand between two of other roles. There is seldom more than one."""
        before = next((number for number in reversed(range(run[0])) if self._is_shown(number)), None)
        after = next((number for number in range(run[-1], len(self.turns)) if self._is_shown(number)), None)
        start, limit = self._gap(before, after)
        start += self._prompt_length(run[0], before, self.result.text[start:limit])
        for number in run[:-1]:
            start = self._label_followed(self.turns[number], start, limit)
        self._label_last(self.turns[run[-1]], start, limit, None if after is None else self.turns[after].role)

    def _gap(self, before: int | None, after: int | None) -> tuple[int, int]:
        """Where the text between two turns lies."""
        start = 0 if before is None else self.places[f"{before}end"]
        limit = len(self.unmarked) if after is None else self.places[f"{after}start"]
        if self.is_aligned:
            return start, limit
        # The template has edited the text between the marks, as one does that removes /no_think from a question.
        found = self.result.text.find(self.unmarked[start:limit], self.searched)
        if found < 0:
            raise BadRow("its turns cannot be found in what the chat template writes. Check it for an empty turn")
        self.searched = found + limit - start
        return found, self.searched

    def _prompt_length(self, number: int, before: int | None, gap: str) -> int:
        """How much of `gap`, which follows the turn `before`, is the generation prompt of the turn `number`."""
        if before is None:
            return self.template.shared(gap, self.template.prompt(replace(self.chat, turns=self.turns[:number])))
        turn = self.turns[before]
        if turn.role not in self.prompts:
            turns = self.turns[:number]
            turns[before] = replace(turn, content=f"{turn.content}{FIRST}")
            self.prompts[turn.role] = self.template.prompt(replace(self.chat, turns=turns)).rpartition(FIRST)[2]
        # The turn's last characters stand after its mark, and a template may have trimmed or escaped them.
        tail = _split(turn.content or "")[2]
        spellings = {tail, tail.rstrip(), json.dumps(tail, ensure_ascii=False)[1:-1]}
        return max(self.template.prompt_length(gap, spelt + self.prompts[turn.role]) for spelt in spellings)

    def _label_followed(self, turn: Turn, start: int, limit: int) -> int:
        """Labels an assistant turn that is followed by another, and returns where that one starts."""
        stop, header = self.template.ending(bool(turn.calls), "assistant")
        text, content = self.result.text, (turn.content or "").strip()
        written = text.find(content, start, limit)
        found = text.find(stop or header, start if written < 0 else written + len(content), limit)
        self._label(turn, start, found if stop or header else -1, stop)
        if stop:
            header = self.template.prompt(Chat([Turn("user", "Ask."), turn])).rpartition(stop)[2]
        end = found + len(stop)
        return end + self.template.shared(text[end : end + len(header)], header)

    def _label_last(self, turn: Turn, start: int, limit: int, following: str | None) -> None:
        """Labels the last of adjacent assistant turns. It searches backwards: an answer may quote a stop token."""
        stop, rest = self.template.ending(bool(turn.calls), following)
        usual = self.template.ending(False, None).stop
        if stop and usual and not self.template.stops_generation(stop) and usual in self._after(stop, start, limit):
            stop, rest = usual, ""  # some close a turn of several calls, though not a turn of one
        elif following is None and (missing := self.template.missing_stop(bool(turn.calls))):
            self.result.text += missing
            stop, rest, limit = missing, "", len(self.result.text)
        found = self.result.text.rfind(stop + rest, start, limit)
        if found < 0 and stop:  # the next header may name the tool
            found = self.result.text.rfind(stop, start, limit)
        self._label(turn, start, found, stop)

    def _after(self, stop: str, start: int, limit: int) -> str:
        return self.result.text[start:limit].rpartition(stop)[2]

    def _label(self, turn: Turn, start: int, stop_at: int, stop: str) -> None:
        if stop_at < 0:
            raise BadRow("the chat template does not show where one of the assistant's turns ends")
        if not turn.supervised:
            return
        self.result.spans.append((start, stop_at + len(stop)))
        if self.template.stops_generation(stop):
            self.result.stops.add(stop)
        written = self.result.text[start : stop_at + len(stop)]
        pieces = [turn.reasoning, *THINK_TAG.split(turn.content or "")]
        if not all(piece.strip() in written for piece in pieces):
            self.result.losses.add("the chat template cut a part of an answer, such as its reasoning")


def _marked(turn: Turn, number: int) -> Turn:
    if turn.role == "assistant":
        calls = [
            call | {"function": call["function"] | {"name": f"{call['function']['name']}~^{number}call{place}^~"}}
            for place, call in enumerate(turn.calls)
        ]
        return replace(turn, calls=calls)
    head, body, tail = _split(turn.content or "")
    if not body and turn.role in ("system", "developer"):  # templates treat an empty system turn as absent
        return turn
    return replace(turn, content=f"{head}~^{number}start^~{body}~^{number}end^~{tail}")


def _split(content: str) -> tuple[str, str, str]:
    """(head, body, tail). Marks go around the body, since templates test the spaces and tags at the ends."""
    body = content.strip()
    if body.startswith("<tool_response>") and body.endswith("</tool_response>"):
        body = body.removeprefix("<tool_response>").removesuffix("</tool_response>")
    start = content.find(body) if body else len(content)
    return content[:start], body, content[start + len(body) :]
