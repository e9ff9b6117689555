"""A chat in OpenAI's, ShareGPT's, Anthropic's or TRL's form -> the one form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainer.tasks.causal_lm.columns import BadRow, Columns, as_text, parsed, with_numbers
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


@dataclass
class Turn:
    role: str
    content: str | None  # None only beside calls or reasoning
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    supervised: bool = True  # matters only for an assistant's turn
    extras: dict[str, Any] = field(default_factory=dict)  # such as `name`; the template gets them as they are


@dataclass
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking


def is_chat(row: Columns) -> bool:
    name = row.find(*CHAT_COLUMNS)
    if name and (name != "conversation" or as_turns(row.values[name]) is not None):  # `conversation` may be an id
        return True
    answer = row.find(*ANSWERS)
    if not (answer and row.find("prompt")) or ("instruction" in row and answer != "completion"):
        return False
    if as_turns(row.values["prompt"]) is not None or isinstance(row.values[answer], list):
        return True
    return is_answered(as_turns(row.values[answer]) or [])


def as_turns(value: Any) -> list[Any] | None:
    """The turns in a column, or None if it holds text. It takes a list, a single turn, or either as a string."""
    if isinstance(value, list):
        return value
    spelt = _spelt(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    turns = list(map(parsed, spelt)) if isinstance(spelt, list) else [spelt]
    return turns if turns and all(map(_is_turn, turns)) else None


def _spelt(text: str) -> Any:
    """Parses JSON, or a Python literal, which is what pandas writes into a CSV."""
    if (value := parsed(text)) is not text:
        return value
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    if _STARTS_AS_TURNS.match(text) and text.rstrip().endswith("}]"):
        raise BadRow(f"it has turns in a string that is not valid JSON: {text:.80}")
    return text


def is_answered(messages: list[Any]) -> bool:
    return bool(messages) and _turns(messages)[-1].role == "assistant"


def _is_turn(value: Any) -> bool:
    """Whether `value` has a known role and some content. Any other JSON is treated as text to train on."""
    keys = {str(key).lower(): inner for key, inner in value.items()} if isinstance(value, dict) else {}
    role = str(keys.get("from") or keys.get("role")).lower()
    return role in ROLES and not keys.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))


def read_chat(row: Columns) -> Chat:
    context: list[Turn] = []
    if name := row.filled(*CHAT_COLUMNS) or row.find(*CHAT_COLUMNS):
        turns = _turns(as_turns(row.take(name)) or row.items(name))
    else:
        answer = _side(row, row.find(*ANSWERS) or "completion", "assistant")
        context, turns = _without_repeat(_side(row, "prompt", "user"), answer)
    if not turns:
        raise BadRow("its messages are empty")
    return with_columns(row, context, turns)


def with_columns(row: Columns, context: list[Turn], turns: list[Turn]) -> Chat:
    """`turns`, after the row's system text and history, and a `context` that is not learnt."""
    for turn in context:
        turn.supervised = False
    turns = context + turns
    opening = [turns.pop(0)] if turns[0].role in ("system", "developer") else []
    if (system := read_system(row)) and opening and opening[0].content != system:
        raise BadRow("it has a system column and another system turn. Keep one of them")
    if system and not opening:
        opening = [Turn("system", system)]
    for question, answer in read_history(row):
        opening += [Turn("user", question), Turn("assistant", answer, supervised=not context)]
    return Chat(opening + turns, _tools(row), _options(row))


def read_system(row: Columns) -> str:
    name = row.filled("system", "system_prompt")
    return row.text(name) if name else ""


def read_history(row: Columns) -> list[tuple[str, str]]:
    pairs = row.items("history") if row.filled("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("its history should be a list of [question, answer] pairs")
    return [(as_text(question, "history"), as_text(answer, "history")) for question, answer in pairs]


def _side(row: Columns, name: str, role: str) -> list[Turn]:
    turns = as_turns(row.take(name))
    return [Turn(role, row.text(name))] if turns is None else _turns(turns)


def _without_repeat(prompt: list[Turn], answer: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Removes the repeat if the answer starts with the prompt or its last turns, as it does in many data sets."""
    if not (prompt and answer) or answer[0].role == "assistant":
        return prompt, answer
    asked, said = ([(turn.role, (turn.content or "").strip()) for turn in turns] for turns in (prompt, answer))
    for end in range(len(asked), len(said)):  # all of the prompt, perhaps after a system turn
        if said[end - len(asked) : end] == asked:
            return answer[:end], answer[end:]
    for end in reversed(range(1, len(asked))):  # its last turns
        if said[:end] == asked[-end:]:
            return prompt, answer[end:]
    return prompt, answer


def _turns(messages: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        for turn in _read_message(Columns(parsed(message), "a turn")):
            if turn.role == "call":  # a role of its own in some forms, but a part of the assistant's turn
                turn.role = "assistant"
                if turns and (turns[-1].role, turns[-1].supervised) == ("assistant", turn.supervised):
                    turns[-1].calls += turn.calls
                    continue
            turns.append(turn)
    return turns


def _read_message(message: Columns) -> list[Turn]:
    """The message as a turn. Any tool results among its content parts come first, as turns of their own."""
    spelt = str(message.take(message.find("from") or "role")).strip().lower()
    if spelt not in ROLES:
        raise BadRow(f"a turn's role is {spelt:.40}, but should be system, user, assistant or tool")
    turn, results = Turn(ROLES[spelt], None, supervised=_is_supervised(message)), []
    content = message.take(message.find("content") or "value")
    if name := message.filled("reasoning_content", "thinking", "reasoning"):
        turn.reasoning = message.text(name)
    if name := message.filled("tool_calls", "function_call", "tool_call", "function_calls"):
        turn.calls = _calls(message.take(name))
    if turn.role == "call":
        turn.calls += _calls(content) if content or not turn.calls else []
    elif turn.role == "tool":
        turn.content = _result(content)
    elif isinstance(content, list):
        results = _read_parts(content, turn)
    elif content is not None or not (turn.calls or turn.reasoning):
        turn.content = as_text(content, "content")
    if (turn.calls or turn.reasoning) and turn.role not in ("assistant", "call"):
        raise BadRow(f"a turn of the role {spelt} has tool calls or reasoning, which only an assistant's can have")
    turn.extras = {name: with_numbers(message.values[name]) for name in message.unread()}
    return results if results and turn.content is None else [*results, turn]


def _is_supervised(message: Columns) -> bool:
    name = message.filled("weight", "train", "loss")
    weight = with_numbers(parsed(message.text(name))) if name else 1
    if weight not in (0, 1):
        raise BadRow(f"a turn's {name} is {weight!s:.40}, but should be 0 or 1")
    return bool(weight)


def _read_parts(parts: list[Any], turn: Turn) -> list[Turn]:
    """Adds the content parts to `turn`. It returns the tool results among them, as turns of their own."""
    results = []
    for typed in parts:
        part = typed if isinstance(typed, dict) else {"text": typed}
        kind = part.get("type", "text")
        if kind in ("text", "input_text", "output_text"):
            turn.content = (turn.content or "") + as_text(part.get("text"), "text part")
        elif kind in ("thinking", "reasoning"):
            turn.reasoning += as_text(part.get(kind, part.get("text")), f"{kind} part")
        elif kind in ("tool_use", "tool_call"):
            turn.calls += _calls(part)
        elif kind == "tool_result":
            extras = {"tool_call_id": str(part["tool_use_id"])} if "tool_use_id" in part else {}
            results.append(Turn("tool", _result(part.get("content")), extras=extras))
        else:
            raise BadRow(f"a turn has a part of the type {kind!s:.40}, but only text can be trained on")
    if not parts and not turn.calls:
        turn.content = ""
    return results


def _result(content: Any) -> str:
    """A tool may answer with text, with parts, or with any JSON."""
    kinds = (
        [part.get("type") if isinstance(part, dict) else None for part in content] if isinstance(content, list) else []
    )
    if kinds and all(kind in ("text", "image", "image_url") for kind in kinds):
        _read_parts(content, turn := Turn("tool", ""))
        return turn.content or ""
    if isinstance(content, list | dict):
        content = json.dumps(with_numbers(content), ensure_ascii=False, default=str)
    return as_text(content, "content")


def _calls(value: Any) -> list[dict[str, Any]]:
    value = parsed(value)
    return [_call(with_numbers(parsed(call))) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"a tool call should be an object with a name and arguments, but is {call!s:.80}")
    keys = [key for key in ("arguments", "parameters", "args", "input") if function.get(key) not in (None, "")]
    if not keys and (others := function.keys() - {"name", "arguments", "id", "call_id", "type", "index"}):
        raise BadRow(f"the call of {function['name']:.40} has {', '.join(sorted(others)):.80}, but no arguments")
    arguments = parsed(function[keys[0]]) if keys else {}
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']:.40} should be a JSON object, but are {arguments!s:.80}")
    link = call.get("id") or call.get("call_id")
    named = {} if link is None else {"id": str(link)}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(row: Columns) -> list[dict[str, Any]] | None:
    name = row.filled("tools", "functions")
    listed = parsed(row.take(name)) if name else None
    if not listed:
        return None
    tools = [with_numbers(parsed(tool)) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"its {name} should be a list of JSON schemas")
    return [_wrapped(tool) if "name" in tool and "function" not in tool else tool for tool in tools]


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in schema.items() if key != "type"}
    return {"type": "function", "function": function}


def _options(row: Columns) -> dict[str, Any]:
    options = parsed(row.take("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise BadRow("its chat_template_kwargs should be an object")
    return with_numbers(options)
