"""Finds the assistant's text in a rendered chat, since few chat templates mark it themselves.

`Template` learns how a template ends a turn and writes a tool call, by rendering tiny probe chats with placeholders.
A template may rewrite earlier turns, so `RenderedChat` renders a whole chat twice: as it is, and with marks around the
other roles' text. Between two marks lie the generation prompt, the assistant's turn, its stop token and a header.
"""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby, product
from os.path import commonprefix
from typing import Any

from trainer.tasks.causal_lm.rows import BadRow, Chat, Turn, as_text

FIRST, SECOND = "~^first^~", "~^second^~"  # placeholder texts that no Jinja filter changes or escapes
THINK_TAG = re.compile(r"</?think>|\[/?THINK\]")
_MARK = re.compile(r"~\^(\d+(?:start|end|call\d+))\^~")
_LINKS = {"tool_call_id", "id", "name"}  # keys that link a tool result to its call; a template may use order instead

# The pieces of the probe chats that `Template` renders.
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _SCHEMA}}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"key": FIRST}}}
_NEXT_CALL = {"id": "call00002", "type": "function", "function": {"name": "look", "arguments": {"key": SECOND}}}
_ASK = Turn("user", "Ask.")
_ANSWER = Turn("assistant", FIRST)
_CALLING = Turn("assistant", None, calls=[_CALL])


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise BadRow(
                "it is a chat, but the tokenizer has no chat template. Set model.chat_template, or model.tokenizer to "
                "one that has"
            )
        self.tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        self.tokens: dict[str, int] = {text: id for text, id in tokenizer.get_added_vocab().items() if text.strip()}
        self.ending = cache(self._ending)
        markers = "|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))) or "(?!)"
        self._token = re.compile(markers)
        self._unit = re.compile(rf"{markers}|<[^<>\s]+>|\w+|.", re.DOTALL)
        self._reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}

        # Templates expect different message formats. Try each, and use the first whose placeholder text is rendered.
        self._in_parts = self._flat_calls = self._json_arguments = self._empty_content = False
        self._in_parts = FIRST not in self._attempt(Turn("user", FIRST)) + self._attempt(_ASK, _ANSWER)
        for form in product((False, True), repeat=3):
            self._flat_calls, self._json_arguments, self._empty_content = form
            text = self._attempt(_ASK, _CALLING)
            if FIRST in text and str({"key": FIRST}) not in text:  # the template must write JSON, not a Python repr
                break
        else:
            self._flat_calls = self._json_arguments = False

        self._has_generation_prompt = self._attempt(_ASK, prompt=True) not in ("", self._attempt(_ASK))
        self._inside_turns = ""  # the template's text in mid-turn: after reasoning, and between two tool calls
        for turn in (Turn("assistant", SECOND, reasoning=FIRST), Turn("assistant", None, calls=[_CALL, _NEXT_CALL])):
            self._inside_turns += self._attempt(_ASK, turn).rpartition(SECOND)[0].partition(FIRST)[2]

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
        """Renders `chat` up to where the model starts to write its answer."""
        if self._has_generation_prompt and chat.turns:
            return self.render(chat, prompt=True)
        header = self.render(replace(chat, turns=[*chat.turns, Turn("assistant", SECOND)])).partition(SECOND)[0]
        with suppress(BadRow):  # a trailing space, as in "[/INST] ", belongs to the answer, so end the prompt before it
            asked = self.render(chat)
            if header.startswith(asked) and header[len(asked) :].isspace():
                return asked
        return header

    def common_length(self, text: str, expected: str) -> int:
        """Returns the common prefix's length, in whole words and tags only, so <table> and <think> share nothing."""
        common = len(commonprefix([text[: len(expected)], expected]))
        return max((unit.end() for unit in self._unit.finditer(expected) if unit.end() <= common), default=0)

    def prompt_length(self, text: str, prompt: str) -> int:
        """Returns how many leading characters of `text` are the generation `prompt`, or a variant of it."""
        length = self.common_length(text, prompt)
        # Some templates add text to the last user turn only, so match from the prompt's first special token instead.
        token = self._token.search(prompt)
        if token and length < token.end() and token[0] in text:
            found = text.index(token[0])
            return found + self.common_length(text[found:], prompt[token.start() :])
        # Some templates prompt with <think>, but write </think> there if an answer has no reasoning. Accept either.
        if THINK_TAG.match(prompt, length) and (tag := THINK_TAG.match(text, length)):
            return tag.end()
        return length

    def missing_stop(self, calls: bool) -> str:
        """Returns the stop token to append if the template leaves the last turn open, or else ""."""
        if self.stops_generation(self.ending(calls, None)[0]):
            return ""
        with suppress(BadRow):  # the template may refuse any turn after this one
            stop, _ = self.ending(calls, "tool" if calls else "user")
            if self.stops_generation(stop):
                return stop
        if self.tokenizer.eos_token is None:
            raise BadRow("neither the chat template nor the tokenizer has a token to end a turn with")
        return self.tokenizer.eos_token

    def stops_generation(self, stop: str) -> bool:
        """Whether generation should end at `stop`. It should not if the template also writes that token in mid-turn."""
        return stop in self.tokens and (stop == self.tokenizer.eos_token or stop not in self._inside_turns)

    def _ending(self, calls: bool, following: str | None) -> tuple[str, str]:
        """Finds how an answer (or a turn of tool calls) ends, before the role `following` or as the last turn.

        Returns the token that the model stops with ("" if there is none), and what the template writes after that.
        """
        closing = self._text_after(calls, None)
        if following is None:
            stop = self._last_stop(calls, closing)
            return stop, closing.rpartition(stop)[2] if stop else ""
        between = self._text_after(calls, following)
        common = self.common_length(between, closing)
        stop, _ = self.ending(calls, None)
        if stop and stop in between[:common]:
            return stop, between[between.rindex(stop, 0, common) + len(stop) :]
        # In mid-chat, this turn lacks a last turn's stop token. Use the next special token, even if it opens a header.
        if token := self._token.search(between, common):
            return token[0], between[token.end() :]
        return "", between[common:]

    def _last_stop(self, calls: bool, closing: str) -> str:
        """Returns the stop token in `closing`, which is the text that the template writes after a chat's last turn."""
        if calls:  # reuse a plain answer's stop token if `closing` has it; if answers have none, tool calls have none
            stop, _ = self.ending(False, None)
            return stop if stop in closing else next(reversed(self._token.findall(closing)), "")
        # The stop token is the last special token in `closing` that also follows an answer in mid-chat.
        between = self._attempt(_ASK, _ANSWER, Turn("user", SECOND)).rpartition(FIRST)[2]
        common = self.common_length(between, closing)
        tokens = self._token.findall(closing, 0, common)
        if len(tokens) > 1 and re.match(r"\s*\w", closing[common:]):  # a token before a role name is not a stop
            tokens.pop()
        candidates = tokens[::-1] or self._token.findall(closing)
        return self.tokenizer.eos_token if self.tokenizer.eos_token in candidates else next(iter(candidates), "")

    def _text_after(self, calls: bool, following: str | None) -> str:
        """Returns what the template writes after an assistant's text, up to the next turn's text or the end."""
        turns = [_ASK, _CALLING if calls else _ANSWER]
        if following:
            extras = {"name": "look", "tool_call_id": _CALL["id"]} if following == "tool" else {}
            turns.append(Turn(following, SECOND, extras=extras))
        _, found, after = self.render(Chat(turns, _TOOLS if calls else None)).rpartition(FIRST)
        if not found:
            raise BadRow("the chat template writes no " + ("arguments of tool calls" if calls else "assistant's turns"))
        return after.partition(SECOND)[0]

    def _attempt(self, *turns: Turn, prompt: bool = False) -> str:
        with suppress(BadRow):
            return self.render(Chat(list(turns), _TOOLS if turns[-1].calls else None), prompt)
        return ""

    def _message(self, turn: Turn) -> dict[str, Any]:
        is_known = turn.role != "developer" or "developer" in self.source
        message: dict[str, Any] = turn.extras | {"role": turn.role if is_known else "system"}
        if turn.content is not None or self._empty_content or not turn.calls:
            text = turn.content or ""
            message["content"] = [{"type": "text", "text": text}] if self._in_parts else text
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
        for call in turn.calls:
            function = call["function"]
            if self._json_arguments:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            call = call | (function if self._flat_calls else {"function": function})
            message.setdefault("tool_calls", []).append(call)
        return message


class RenderedChat:
    def __init__(self, template: Template, chat: Chat) -> None:
        self.template, self.chat, self.turns = template, chat, chat.turns
        self.text = template.render(chat)
        self.spans: list[tuple[int, int]] = []  # the (start, end) character ranges to train on
        self.stops: set[int] = set()  # the tokens at which generation should stop
        self.dropped: set[str] = set()  # warnings about content that the template dropped

        marked = [_marked(turn, number) for number, turn in enumerate(chat.turns)]
        pieces = _MARK.split(template.render(replace(chat, turns=marked)))
        self._unmarked = "".join(pieces[::2])
        self._marks = dict(zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False))  # mark -> text offset
        self._is_aligned = self._unmarked == self.text
        self._searched = 0
        self._prompts: dict[str, str] = {}  # a cache: the previous turn's role -> the generation prompt after it

        self._check_turns(marked)
        self._check_unused()
        for is_assistant, run in groupby(range(len(self.turns)), lambda n: self.turns[n].role == "assistant"):
            if is_assistant:
                self._label_run(list(run))

    def _check_turns(self, marked: list[Turn]) -> None:
        for number, turn in enumerate(self.turns):
            if any(f"{number}call{call}" not in self._marks for call in range(len(turn.calls))):
                written = "only one tool call a turn" if f"{number}call0" in self._marks else "no tool calls"
                raise BadRow(f"this chat template writes {written}. Set model.chat_template to one that does")
            if marked[number].content != turn.content and not self._is_shown(number):
                if turn.role in ("user", "tool"):
                    raise BadRow(f"the chat template leaves out turn {number + 1}, of the role {turn.role}")
                self.dropped.add(f"the chat template left out the {turn.role} turn")

    def _check_unused(self) -> None:
        def is_same(**changes: Any) -> bool:
            with suppress(BadRow):
                return self.template.render(replace(self.chat, **changes)) == self.text
            return False

        if self.chat.tools and is_same(tools=None):
            self.dropped.add("the chat template left out the tools")
        for key in self.chat.options:
            if key not in self.template.source:
                self.dropped.add(f"the chat template does not use the variable {key:.40}")
        for key in {key for turn in self.turns for key in turn.extras if turn.role != "tool" or key not in _LINKS}:
            without = (replace(turn, extras={k: v for k, v in turn.extras.items() if k != key}) for turn in self.turns)
            if key not in self.template.source or is_same(turns=list(without)):
                self.dropped.add(f"the chat template does not use a turn's {key:.40}")

    def _is_shown(self, number: int) -> bool:
        return f"{number}start" in self._marks and f"{number}end" in self._marks

    def _label_run(self, run: list[int]) -> None:
        """Labels a run of consecutive assistant turns, given by their indices. There is seldom more than one."""
        before = next(filter(self._is_shown, reversed(range(run[0]))), None)
        after = next(filter(self._is_shown, range(run[-1], len(self.turns))), None)
        start = 0 if before is None else self._marks[f"{before}end"]
        limit = len(self._unmarked) if after is None else self._marks[f"{after}start"]
        if not self._is_aligned:  # marks can change the rendering, as with /no_think, so search the real text instead
            gap = self._unmarked[start:limit]
            start = self.text.find(gap, self._searched)
            if start < 0:
                raise BadRow("its turns cannot be found in what the chat template writes. Check it for an empty turn")
            limit = self._searched = start + len(gap)
        start += self._prompt_length(run[0], before, self.text[start:limit])
        for number in run[:-1]:
            start = self._label_followed(self.turns[number], start, limit)
        self._label_last(self.turns[run[-1]], start, limit, None if after is None else self.turns[after].role)

    def _prompt_length(self, number: int, before: int | None, gap: str) -> int:
        """Returns the length of turn `number`'s generation prompt in `gap`, the text after the turn `before`."""
        template = self.template
        if before is None:
            return template.common_length(gap, template.prompt(replace(self.chat, turns=self.turns[:number])))
        turn = self.turns[before]
        if turn.role not in self._prompts:
            turns = self.turns[:number]
            turns[before] = replace(turn, content=f"{turn.content}{FIRST}")
            self._prompts[turn.role] = template.prompt(replace(self.chat, turns=turns)).rpartition(FIRST)[2]
        # `gap` starts with the previous turn's trailing spaces or tag, which the template may have trimmed or escaped.
        tail = _split(turn.content or "")[2]
        spellings = {tail, tail.rstrip(), json.dumps(tail, ensure_ascii=False)[1:-1]}
        return max(template.prompt_length(gap, spelling + self._prompts[turn.role]) for spelling in spellings)

    def _label_followed(self, turn: Turn, start: int, limit: int) -> int:
        """Labels an assistant turn that another assistant turn follows, and returns where the next one starts."""
        stop, header = self.template.ending(bool(turn.calls), "assistant")
        content = (turn.content or "").strip()
        written = self.text.find(content, start, limit)
        found = self.text.find(stop or header, start if written < 0 else written + len(content), limit)
        self._label(turn, start, found if stop or header else -1, stop)
        if stop:
            header = self.template.prompt(Chat([_ASK, turn])).rpartition(stop)[2]
        end = found + len(stop)
        return end + self.template.common_length(self.text[end : end + len(header)], header)

    def _label_last(self, turn: Turn, start: int, limit: int, following: str | None) -> None:
        """Labels the last of consecutive assistant turns. It searches backwards, as answers may quote a stop token."""
        stop, rest = self.template.ending(bool(turn.calls), following)
        usual, _ = self.template.ending(False, None)
        goes_on = stop and not self.template.stops_generation(stop)
        if goes_on and usual and usual in self.text[start:limit].rpartition(stop)[2]:
            stop, rest = usual, ""  # some templates add the usual stop token only after several tool calls
        elif following is None and (missing := self.template.missing_stop(bool(turn.calls))):
            stop, rest = missing, ""
            self.text += missing
            limit = len(self.text)
        found = self.text.rfind(stop + rest, start, limit)
        if found < 0 and stop:  # search again without `rest`, since the next header may include the tool's name
            found = self.text.rfind(stop, start, limit)
        self._label(turn, start, found, stop)

    def _label(self, turn: Turn, start: int, stop_at: int, stop: str) -> None:
        if stop_at < 0:
            raise BadRow("the chat template does not show where one of the assistant's turns ends")
        if not turn.supervised:
            return
        end = stop_at + len(stop)
        self.spans.append((start, end))
        if self.template.stops_generation(stop):
            self.stops.add(self.template.tokens[stop])
        pieces = [turn.reasoning, *THINK_TAG.split(turn.content or "")]
        if not all(piece.strip() in self.text[start:end] for piece in pieces):
            self.dropped.add("the chat template cut a part of an answer, such as its reasoning")


def _marked(turn: Turn, number: int) -> Turn:
    """Returns the turn with marks around its text or, for an assistant's turn, after each tool call's name."""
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
    """Splits off outer spaces and <tool_response> tags as (head, body, tail). Templates test for them at the ends."""
    body = content.strip()
    if body.startswith("<tool_response>") and body.endswith("</tool_response>"):
        body = body.removeprefix("<tool_response>").removesuffix("</tool_response>")
    start = content.find(body) if body else len(content)
    return content[:start], body, content[start + len(body) :]
