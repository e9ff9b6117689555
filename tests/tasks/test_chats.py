"""Chats in the forms that people have, through templates of several kinds."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from tests.support import models
from tests.tasks.chats import (
    CLOSED,
    PRICE,
    SCHEMA,
    TEMPLATES,
    answer,
    call,
    each,
    encoder_with,
    labelled,
    result,
    rows_in,
    tokenizer_with,
    user,
)
from trainer.tasks.causal_lm.encode import Encoder
from trainer.tasks.causal_lm.rows import BadRow

# Few pieces, so that turns repeat and quote one another, and the markers too.
TEXTS = st.lists(
    st.sampled_from(["a", "b", " ", "\n", "é", "樹", '"', "<|over|>", "<|assistant|>", "</s>"]), max_size=4
)
TEXTS = TEXTS.map("".join)


def shown(row, template=CLOSED):
    encoder = encoder_with(template)
    return labelled(encoder.tokenizer, encoder.encode(row))


@st.composite
def chats(draw):
    messages = [{"role": "system", "content": "s" + draw(TEXTS)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(TEXTS)))
        for fruits in draw(st.lists(st.lists(TEXTS, min_size=1, max_size=2), max_size=2)):
            messages += [call(*fruits), *(result(draw(TEXTS)) for _ in fruits)]
        messages.append(answer(draw(TEXTS), weight=draw(st.sampled_from([1, 1, 0]))))
    if draw(st.booleans()):
        messages[-1] = call(draw(TEXTS))
    return {"messages": messages, "tools": draw(st.sampled_from([None, PRICE]))}


@pytest.mark.parametrize("kind", TEMPLATES)
@settings(max_examples=50)
@given(row=chats())
def test_the_ids_are_the_templates_and_the_labels_are_what_the_assistant_writes(kind, row):
    template, stops = TEMPLATES[kind]
    expected, messages = [], row["messages"]
    for message in messages:
        calls = [json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in message.get("tool_calls", [])]
        stop = stops[bool(calls) + 2 * (message is messages[-1])]
        if message["role"] == "assistant" and message.get("weight", 1):
            expected.append(message.get("content", "") + "".join(f"<|do|>price{c}<|done|>" for c in calls) + stop)
    encoder = encoder_with(template)
    tokenizer, encoded = encoder.tokenizer, encoder.encode(row)
    added = [tokenizer.convert_tokens_to_ids(stop)] if kind == "open turns" else []
    assert encoded.ids == tokenizer.apply_chat_template(messages, tools=row["tools"], return_dict=False) + added
    assert re.findall("«(.*?)»", labelled(tokenizer, encoded), re.DOTALL) == expected
    assert not encoded.dropped


def share(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


FIG = {"name": "price", "arguments": {"fruit": "fig"}}
FIG_AS_TEXT = {"name": "price", "arguments": '{"fruit": "fig"}'}


@pytest.mark.parametrize(
    "row",
    [
        {"tools": PRICE, "messages": [user("Fig?"), call("fig"), result('{"p": 3}'), answer("3p")]},
        {
            "functions": [SCHEMA],
            "messages": [
                user(parts("Fi", "g?")),
                answer(None, function_call=FIG_AS_TEXT),
                {"role": "function", "name": "price", "content": {"p": 3}},
                answer(parts("3p")),
            ],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": share(
                ("human", "Fig?"), ("function_call", json.dumps(FIG)), ("observation", '{"p": 3}'), ("gpt", "3p")
            ),
        },
        {
            "tools": [{"name": "price", "description": SCHEMA["description"], "input_schema": SCHEMA["parameters"]}],
            "messages": [
                user("Fig?"),
                answer([{"type": "tool_use", "id": "1", "name": "price", "input": {"fruit": "fig"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": parts('{"p": 3}')}]),
                answer("3p"),
            ],
        },
        {
            "Tools": json.dumps(PRICE),
            "prompt": [user("Fig?")],
            "completion": [
                answer("", tool_calls=json.dumps([{"function": FIG_AS_TEXT}])),
                {"role": "ipython", "content": '{"p": 3}'},
                answer("3p", tool_calls=[]),
            ],
        },
    ],
    ids=["transformers", "OpenAI", "ShareGPT", "Anthropic", "TRL"],
)
def test_every_form_of_a_round_of_tools_gives_the_same_row(row):
    assert shown(row) == (
        f"<|tools|>{json.dumps(PRICE)}<|user|>Fig?<|over|>\n\n"
        '<|assistant|>«<|do|>price{"fruit": "fig"}<|done|><|over|>»\n\n'
        '<|tool|>{"p": 3}<|over|>\n\n<|assistant|>«3p<|over|>»\n\n'
    )
    encoded = encoder_with(CLOSED).encode(row)
    assert not encoded.unused and not encoded.dropped


@pytest.mark.parametrize("spell", [dict, json.dumps], ids=["an object", "a string"])
def test_a_number_among_a_calls_arguments_stays_a_number(spell):
    arguments = {"count": 5, "sizes": [1.5], "code": "007"}
    called = answer(None, function_call={"name": "f", "arguments": spell(arguments)})
    assert f"<|do|>f{json.dumps(arguments)}<|done|>" in shown({"messages": [user("q"), called]})


SHORT = each("{{ m.role[0] }}:{{ m.content }}CALLS</s>", "{{ 'a:' if add_generation_prompt }}")
THINKS = each("<|{{ m.role }}|>{{ m.content }}</s>", "{{ '<|assistant|><reason>' if add_generation_prompt }}")
SWITCHED = each("<|{{ m.role }}|>{{ m.content | replace('/fast', '') | trim }}</s>")
NUDGED = each("<|{{ m.role }}|>{{ m.content }}{{ ' Be brief.' if loop.last and m.role == 'user' }}</s>")
EXCHANGE = [user("q"), answer("x")]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            SHORT,
            {"system": "s", "history": [["p", "y"]], "messages": EXCHANGE},
            "s:s</s>u:p</s>a:«y</s>»u:q</s>a:«x</s>»",
        ),
        (SHORT, {"prompt": [*EXCHANGE, user("r")], "response": "y"}, "u:q</s>a:x</s>u:r</s>a:«y</s>»"),
        (SHORT, {"messages": [{"role": "developer", "content": "d"}, *EXCHANGE]}, "s:d</s>u:q</s>a:«x</s>»"),
        (SHORT, {"messages": [answer("hi"), *EXCHANGE, user("r")]}, "a:«hi</s>»u:q</s>a:«x</s>»u:r</s>"),
        (SHORT, {"messages": [*EXCHANGE, answer("y", weight=0.0), answer("z")]}, "u:q</s>a:«x</s>»a:y</s>a:«z</s>»"),
        (
            SHORT,
            {"conversations": share(("human", "q"), ("gpt", "x"), ("function_call", FIG), ("tool_call", [FIG]))},
            "u:q</s>a:«x" + '<|do|>price{"fruit": "fig"}<|done|>' * 2 + "</s>»",
        ),
        (THINKS, {"messages": [user("q"), answer("<reason>r")]}, "<|user|>q</s><|assistant|><reason>«r</s>»"),
        (THINKS, {"messages": [user("q"), answer("<red>")]}, "<|user|>q</s><|assistant|>«<red></s>»"),
        (SWITCHED, {"messages": [user("q /fast"), answer("x")] * 2}, "<|user|>q</s><|assistant|>«x</s>»" * 2),
        (NUDGED, {"messages": EXCHANGE}, "<|user|>q</s><|assistant|>«x</s>»"),
        (
            each("{{ m.role[0] }}: {{ m.content }}\n\n", ""),
            {"messages": EXCHANGE * 2},
            "u: q\n\na: «x\n\n»u: q\n\na: «x\n\n</s>»",
        ),
        (
            each("{{ m.role[0] }}:{{ m.content[0].text }}{{ mood }}</s>", ""),
            {"messages": EXCHANGE, "chat_template_kwargs": {"mood": "!"}},
            "u:q!</s>a:«x!</s>»",
        ),
        (
            each("{{ m.content }};{% for c in m.tool_calls %}{{ c.name + c.arguments }}{% endfor %}</s>", ""),
            {"messages": [user("q"), call("fig")]},
            'q;</s>«;price{"fruit": "fig"}</s>»',
        ),
    ],
    ids=lambda value: "",
)
def test_what_is_supervised(template, row, expected):
    assert shown(row, template) == expected


def test_a_tokenizer_with_no_offsets_gives_the_same_labels():
    tokenizer = ByT5Tokenizer(chat_template=SHORT)
    encoded = Encoder(tokenizer, 99).encode({"messages": EXCHANGE * 2})
    assert labelled(tokenizer, encoded) == "u:q</s>a:«x</s>»" * 2


NO_CALLS = each("<|{{ m.role }}|>{{ m.content }}</s>")
TWO_ROLES = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (NO_CALLS, [user("q"), call("fig")], "writes no tool calls"),
        (CLOSED.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), [user("q"), call("fig", "yam")], "only one"),
        (TWO_ROLES, [*EXCHANGE, result("3"), answer("y")], "leaves out turn 3, of the role tool"),
        (CLOSED, [user([{"type": "image_url"}]), answer("x")], "type image_url"),
        (CLOSED, [user("q"), answer("x", weight=0.5)], "weight is 0.5"),
        (CLOSED, [user("q"), answer(None, function_call={"name": "f", "arguments": "{oops"})], "JSON object"),
        (CLOSED, [user("q"), answer(None, function_call={"name": "f", "params": {"a": 1}})], "no arguments"),
        (CLOSED, [user("q"), answer(None)], "content is missing"),
        ("{{ raise_exception('Too long.') if messages[2:] }}" + CLOSED, EXCHANGE * 2, "refuses it: Too long"),
    ],
    ids=lambda value: "",
)
def test_a_chat_that_cannot_be_honoured_is_refused(template, messages, message):
    with pytest.raises(BadRow, match=message):
        shown({"messages": messages}, template)


def test_what_a_template_leaves_out_is_counted(tmp_path, capsys):
    rows = [
        {"messages": EXCHANGE},
        {"messages": [user("q"), answer("<think>why</think>x")], "tools": PRICE},
        {"messages": [user("q") | {"name": "Ann"}, answer("x", reasoning_content="why")], "system": "s"},
    ]
    path = models.write_jsonl(tmp_path / "a.jsonl", rows)
    rows_in(path, tokenizer_with(TWO_ROLES))
    assert re.findall("warning: .*", capsys.readouterr().err) == [
        f"warning: data.train: in {count}, the chat template {loss}. The first is {path}, line {line}."
        for count, loss, line in [
            ("2 rows", "cut a part of an answer, such as its reasoning", 2),
            ("1 row", "left out the tools", 2),
            ("1 row", "does not use a turn's name", 3),
            ("1 row", "left out the system turn", 3),
        ]
    ]


def test_the_work_on_a_chat_grows_with_its_length(monkeypatch):
    encoder = Encoder(tokenizer_with(CLOSED), 10**6)
    render, rendered = encoder.tokenizer.apply_chat_template, []
    encoder.encode({"messages": EXCHANGE * 2})  # the template is studied once
    monkeypatch.setattr(
        encoder.tokenizer, "apply_chat_template", lambda chat, **more: rendered.extend(chat) or render(chat, **more)
    )
    encoder.encode({"messages": EXCHANGE * 200})
    assert 400 <= len(rendered) < 3 * 400
