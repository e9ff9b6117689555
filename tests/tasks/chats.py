"""Templates of several kinds, turns to put through them, and a way to see the labels."""

import re
from functools import cache
from itertools import groupby

from tests.support import models
from trainer.tasks.causal_lm import corpus
from trainer.tasks.causal_lm.encode import Encoder
from trainer.tasks.causal_lm.files import RawRows
from trainer.tasks.causal_lm.keys import LanguageData

MARKERS = (
    r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
    r"|</?(?:think|tool_\w+|arg_\w+|assistant|user|system|\w+_of_turn|end_of_utterance)>"
)
CALLS = "{% for c in m.tool_calls %}<|do|>{{ c.function.name }}{{ c.function.arguments | tojson }}<|done|>{% endfor %}"
TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def rows_in(path, tokenizer):
    """As a task reads them, without the time that its model takes."""
    data = LanguageData.parse({"train": path if isinstance(path, dict) else str(path)}, "data")
    raw = RawRows("train", *data.sources("train"), data)
    return corpus.cached([corpus.Reader(raw, Encoder(tokenizer, 200), len(tokenizer))], 0, "train")


def each(body, end=PROMPT):
    return TOOLS + "{% for m in messages %}" + body.replace("CALLS", CALLS) + "{% endfor %}" + end


# Each with what stops an answer and a call: in the middle of a chat, and then as its last turn.
TEMPLATES = {
    "closed": (each("<|{{ m.role }}|>{{ m.content }}CALLS<|over|>\n\n"), ["<|over|>"] * 4),
    "no generation prompt": (each("<|{{ m.role }}|>: {{ m.content }}CALLS</s>", ""), ["</s>"] * 4),
    "two closers": (
        each("<|{{ m.role }}|>{{ m.content }}CALLS{{ '<|said|>' if m.role == 'assistant' }}<|over|>"),
        ["<|said|><|over|>"] * 4,
    ),
    "an EOS after the chat": (
        each(
            "<|{{ m.role }}|>{{ m.content }}CALLS<|over|> ",
            "{{ '<|assistant|>' if add_generation_prompt else '</s>' }}",
        ),
        ["<|over|>"] * 4,
    ),
    "open turns": (each("<|{{ m.role }}|>{{ m.content }}CALLS"), ["<|user|>", "<|tool|>"] * 2),
    "a stop for each purpose": (
        each(
            "<|{{ m.role }}|>{{ m.content }}CALLS"
            "{{ '<|run|>' if m.tool_calls else '<|bye|>' if loop.last and m.role == 'assistant' else '<|over|>' }}"
        ),
        ["<|over|>", "<|run|>", "<|bye|>", "<|run|>"],
    ),
    "results inside the turn": (
        each(
            "{% if m.role == 'assistant' %}{{ m.content }}CALLS{{ '<|wait|>' if m.tool_calls else '<|over|>' }}"
            "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|on|>"
            "{% else %}<|{{ m.role }}|>{{ m.content | trim }}<|over|>"
            "{{ '<|assistant|>' if m.role == 'user' }}{% endif %}",
            "",
        ),
        ["<|over|>", "<|wait|>"] * 2,
    ),
}
CLOSED = TEMPLATES["closed"][0]
SCHEMA = {
    "name": "price",
    "description": "What a fruit costs",
    "parameters": {"type": "object", "properties": {"fruit": {"type": "string", "description": "Its name"}}},
}
PRICE = [{"type": "function", "function": SCHEMA}]


def tokenizer_with(template):
    tokenizer = models.tokenizer()
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool") if "<|{{ m.role }}|>" in template]
    tokenizer.add_tokens(sorted({*re.findall(MARKERS, template), *roles}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@cache
def encoder_with(template):
    return Encoder(tokenizer_with(template), 10**6)


def labelled(tokenizer, encoded):
    """The text, with « and » around what is supervised."""
    assert all(label in (-100, token) for token, label in zip(encoded.ids, encoded.labels, strict=True))
    runs = groupby(zip(encoded.ids, encoded.labels, strict=True), lambda pair: pair[1] != -100)
    texts = ((supervised, tokenizer.decode([token for token, _ in run])) for supervised, run in runs)
    return "".join(f"«{text}»" if supervised else text for supervised, text in texts)


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text} | more


def call(*fruits):
    functions = [{"name": "price", "arguments": {"fruit": fruit}} for fruit in fruits]
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls}


def result(text):
    return {"role": "tool", "content": text, "name": "price", "tool_call_id": "call00000"}
