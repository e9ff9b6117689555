"""Parses a raw row: its columns, and any chat in OpenAI's, ShareGPT's, Anthropic's or TRL's format."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_map_only

from trainer.tasks.causal_lm.keys import ANSWERS

CHAT_COLUMNS = ("messages", "conversations", "conversation")
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call", "function-call"), "call"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response", "function-response"), "tool"),
}
_STARTS_AS_TURNS = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']: ?["'](system|user|human|assistant|gpt)["']""", re.S)


class BadRow(ValueError):
    """A row that cannot be used. The reader adds the file and the line to the message."""


class Numeral(str):
    """A JSON number kept as the text that it was written as, since the answer 1.50 must not become 1.5."""

    __slots__ = ()


# JSON decoder options that keep numbers as written. NaN becomes None, since pandas writes it for a missing value.
AS_TYPED: dict[str, Any] = {
    "parse_int": Numeral,
    "parse_float": Numeral,
    "parse_constant": lambda name: None if name == "NaN" else Numeral(name),
}


class Columns(dict[str, Any]):
    """A row's columns, or a turn's keys, by lower-case name. It tracks which were read, to warn of unused ones."""

    def __init__(self, typed: Any, what: str = "it") -> None:
        if not isinstance(typed, dict):
            raise BadRow(f"{what} is not an object with named columns")
        self._read: set[str] = set()
        for spelling, value in typed.items():
            name = spelling.strip(' \t"').lower()
            if name and value is not None and self.get(name) is not None:
                raise BadRow(f"{what} has the column {name} twice")
            self[name] = self.get(name) if value is None else value

    def find(self, *names: str) -> str | None:
        """Returns the first of `names` whose value is not null."""
        return next((name for name in names if self.get(name) is not None), None)

    def filled(self, *names: str) -> str | None:
        """Returns the first of `names` whose value is neither null nor empty."""
        return next((name for name in names if not _is_empty(self.get(name))), None)

    def unread(self) -> list[str]:
        return [name for name, value in self.items() if name not in self._read and not _is_empty(value)]

    def take(self, name: str) -> Any:
        self._read.add(name)
        return self.get(name)

    def take_text(self, name: str) -> str:
        return as_text(self.take(name), name)

    def take_list(self, name: str) -> list[Any]:
        value = _parsed(self.take(name))
        if not isinstance(value, list):
            raise BadRow(f"its {name} should be a list")
        return value


def as_text(value: Any, name: str) -> str:
    if value is None or isinstance(value, list | dict):
        raise BadRow(f"its {name} is {'missing or null' if value is None else 'nested'}, but should be text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise BadRow(f"its {name} holds half of a surrogate pair, which is not text")
    return text


def _is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else value in (None, [], {})


def _parsed(value: Any) -> Any:
    """Decodes a string of JSON, which is how a CSV cell holds a list or an object. Other values are unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, **AS_TYPED)
    return value


def _with_numbers(value: Any) -> Any:
    """Turns each Numeral back into a number, for a structure that a template prints as JSON."""
    return tree_map_only(Numeral, json.loads, value)


def _as_list(value: Any) -> list[Any]:
    """Returns tools or tool calls as a list. `value` may be a list or a single item, and either may be JSON text."""
    value = _parsed(value)
    return [_with_numbers(_parsed(each)) for each in (value if isinstance(value, list) else [value])]


@dataclass
class Turn:
    role: str
    content: str | None  # None only in a turn that has tool calls or reasoning
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    supervised: bool = True  # matters only for an assistant's turn
    extras: dict[str, Any] = field(default_factory=dict)  # other keys, such as `name`, passed on to the template


@dataclass
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking


def as_messages(value: Any) -> list[Any] | None:
    """Returns a column's messages, or None for plain text. Accepts a list, one message, or either in a string."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _json_or_python(value)
    messages = list(map(_parsed, value)) if isinstance(value, list) else [value]
    return messages if messages and all(map(_is_message, messages)) else None


def _json_or_python(text: str) -> Any:
    """Parses JSON or else a Python literal, which is how pandas writes a list to CSV. Other text is unchanged."""
    if (value := _parsed(text)) is not text:
        return value
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    if _STARTS_AS_TURNS.match(text) and text.rstrip().endswith("}]"):
        raise BadRow(f"it has turns in a string that is not valid JSON: {text:.80}")
    return text


def _is_message(value: Any) -> bool:
    """Whether `value` has a known role and some content. Any other JSON is treated as text to train on."""
    keys = {str(key).lower(): inner for key, inner in value.items()} if isinstance(value, dict) else {}
    role = str(keys.get("from") or keys.get("role")).lower()
    return role in ROLES and any(key in keys for key in ("content", "value", "tool_calls", "function_call"))


def ends_in_answer(messages: list[Any] | None) -> bool:
    turns = _turns(messages or [])
    return bool(turns) and turns[-1].role == "assistant"


def is_chat(row: Columns) -> bool:
    name = row.find(*CHAT_COLUMNS)
    if name and (name != "conversation" or as_messages(row[name]) is not None):  # `conversation` may be an id
        return True
    answer = row.find(*ANSWERS)
    if not (answer and row.find("prompt")) or ("instruction" in row and answer != "completion"):
        return False
    if as_messages(row["prompt"]) is not None or isinstance(row[answer], list):
        return True
    return ends_in_answer(as_messages(row[answer]))


def read_chat(row: Columns) -> Chat:
    def turns_in(name: str, role: str) -> list[Turn]:
        messages = as_messages(row.take(name))
        return [Turn(role, row.take_text(name))] if messages is None else _turns(messages)

    prompt: list[Turn] = []
    if name := row.filled(*CHAT_COLUMNS) or row.find(*CHAT_COLUMNS):
        turns = _turns(as_messages(row.take(name)) or row.take_list(name))
    else:
        answer = turns_in(row.find(*ANSWERS) or "completion", "assistant")
        prompt, turns = _without_repeat(turns_in("prompt", "user"), answer)
    if not turns:
        raise BadRow("its messages are empty")
    return whole_chat(row, prompt, turns)


def whole_chat(row: Columns, prompt: list[Turn], turns: list[Turn]) -> Chat:
    """Builds a chat from the row's system prompt and history, then the unsupervised `prompt`, and then `turns`."""
    for turn in prompt:
        turn.supervised = False
    turns = prompt + turns
    system = read_system(row)
    opening = [Turn("system", system)] if system else []
    if turns[0].role in ("system", "developer"):
        if system and turns[0].content != system:
            raise BadRow("it has a system column and another system turn. Keep one of them")
        opening = [turns.pop(0)]
    for question, answer in read_history(row):
        opening += [Turn("user", question), Turn("assistant", answer, supervised=not prompt)]
    options = _parsed(row.take("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise BadRow("its chat_template_kwargs should be an object")
    return Chat(opening + turns, _read_tools(row), _with_numbers(options))


def read_system(row: Columns) -> str:
    name = row.filled("system", "system_prompt")
    return row.take_text(name) if name else ""


def read_history(row: Columns) -> list[tuple[str, str]]:
    pairs = row.take_list("history") if row.filled("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("its history should be a list of [question, answer] pairs")
    return [(as_text(question, "history"), as_text(answer, "history")) for question, answer in pairs]


def _read_tools(row: Columns) -> list[dict[str, Any]] | None:
    name = row.filled("tools", "functions")
    if not (name and _parsed(row.take(name))):
        return None
    tools = []
    for tool in _as_list(row[name]):
        if not isinstance(tool, dict):
            raise BadRow(f"its {name} should be a list of JSON schemas")
        if "name" in tool and "function" not in tool:  # a bare schema, as Anthropic and ShareGPT write it
            schema = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": schema}
        tools.append(tool)
    return tools


def _without_repeat(prompt: list[Turn], answer: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Returns (prompt, answer) without overlap, since in many datasets the answer repeats the prompt's turns."""
    if not (prompt and answer) or answer[0].role == "assistant":
        return prompt, answer
    asked, said = ([(turn.role, (turn.content or "").strip()) for turn in turns] for turns in (prompt, answer))
    for end in range(len(asked), len(said)):  # the answer repeats the whole prompt, perhaps after a system turn
        if said[end - len(asked) : end] == asked:
            return answer[:end], answer[end:]
    for end in reversed(range(1, len(asked))):  # the answer repeats only the prompt's last turns
        if said[:end] == asked[-end:]:
            return prompt, answer[end:]
    return prompt, answer


def _turns(messages: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        for turn in _read_message(Columns(_parsed(message), "a turn")):
            if turn.role == "call":  # some formats give tool calls their own role; merge them into the assistant's turn
                turn.role = "assistant"
                if turns and turns[-1].role == "assistant" and turns[-1].supervised == turn.supervised:
                    turns[-1].calls += turn.calls
                    continue
            turns.append(turn)
    return turns


def _read_message(message: Columns) -> list[Turn]:
    """Converts a message to a turn. Any tool results among its content parts come first, as turns of their own."""
    role = str(message.take(message.find("from") or "role")).strip().lower()
    if role not in ROLES:
        raise BadRow(f"a turn's role is {role:.40}, but should be system, user, assistant or tool")
    turn = Turn(ROLES[role], None)
    if name := message.filled("weight", "train", "loss"):
        weight = _with_numbers(_parsed(message.take_text(name)))
        if weight not in (0, 1):
            raise BadRow(f"a turn's {name} is {weight!s:.40}, but should be 0 or 1")
        turn.supervised = bool(weight)
    if name := message.filled("reasoning_content", "thinking", "reasoning"):
        turn.reasoning = message.take_text(name)
    if name := message.filled("tool_calls", "function_call", "tool_call", "function_calls"):
        turn.calls = _read_calls(message.take(name))

    content = message.take(message.find("content") or "value")
    results = []
    if turn.role == "call":
        turn.calls += _read_calls(content) if content or not turn.calls else []
    elif turn.role == "tool":
        turn.content = _read_result(content)
    elif isinstance(content, list):
        results = _read_parts(content, turn)
    elif content is not None or not (turn.calls or turn.reasoning):
        turn.content = as_text(content, "content")
    if (turn.calls or turn.reasoning) and turn.role not in ("assistant", "call"):
        raise BadRow(f"a turn of the role {role} has tool calls or reasoning, which only an assistant's can have")
    turn.extras = {name: _with_numbers(message[name]) for name in message.unread()}
    return results if results and turn.content is None else [*results, turn]


def _read_parts(parts: list[Any], turn: Turn) -> list[Turn]:
    """Adds a message's content parts to `turn`, except for tool results, which it returns as turns of their own."""
    results = []
    for typed in parts:
        part = typed if isinstance(typed, dict) else {"text": typed}
        kind = part.get("type", "text")
        if kind in ("text", "input_text", "output_text"):
            turn.content = (turn.content or "") + as_text(part.get("text"), "text part")
        elif kind in ("thinking", "reasoning"):
            turn.reasoning += as_text(part.get(kind, part.get("text")), f"{kind} part")
        elif kind in ("tool_use", "tool_call"):
            turn.calls += _read_calls(part)
        elif kind == "tool_result":
            extras = {"tool_call_id": str(part["tool_use_id"])} if "tool_use_id" in part else {}
            results.append(Turn("tool", _read_result(part.get("content")), extras=extras))
        else:
            raise BadRow(f"a turn has a part of the type {kind!s:.40}, but only text can be trained on")
    if not parts and not turn.calls:
        turn.content = ""
    return results


def _read_result(content: Any) -> str:
    """Returns a tool's result as text. It may be given as text, as content parts, or as any JSON."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") in ("text", "image", "image_url") for part in parts):
        turn = Turn("tool", "")
        _read_parts(parts, turn)
        return turn.content or ""
    if isinstance(content, list | dict):
        content = json.dumps(_with_numbers(content), ensure_ascii=False, default=str)
    return as_text(content, "content")


def _read_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in _as_list(value):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"a tool call should be an object with a name and arguments, but is {call!s:.80}")
        name = function["name"]
        keys = [key for key in ("arguments", "parameters", "args", "input") if function.get(key) not in (None, "")]
        if not keys and (others := function.keys() - {"name", "arguments", "id", "call_id", "type", "index"}):
            raise BadRow(f"the call of {name:.40} has {', '.join(sorted(others)):.80}, but no arguments")
        arguments = _with_numbers(_parsed(function[keys[0]])) if keys else {}
        if not isinstance(arguments, dict):
            raise BadRow(f"the arguments of {name:.40} should be a JSON object, but are {arguments!s:.80}")
        call_id = call.get("id") or call.get("call_id")
        link = {} if call_id is None else {"id": str(call_id)}
        calls.append(link | {"type": "function", "function": {"name": name, "arguments": arguments}})
    return calls
