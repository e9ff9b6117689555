"""Every chat template that the installed trl ships, with plain, reasoning and tool chats."""

import re
from importlib.metadata import distribution

import pytest
from jinja2 import TemplateError

from tests.tasks.chats import PRICE, answer, call, labelled, result, tokenizer_with, user
from trainer.tasks.causal_lm.encode import Encoder
from trainer.tasks.causal_lm.rows import BadRow

PATHS = sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
# What the model writes starts with W, its reasoning with R, and all else with X.
CHATS = {
    "plain": [user("Xa "), answer("Wa"), user("Xb"), answer("Wb")],
    "system": [{"role": "system", "content": "Xa"}, user("Xb"), answer("Wa")],
    "reasoning": [user("Xa"), answer("Wa", reasoning_content="Rxa"), user("Xb"), answer("<think>Rxb</think>Wb")],
    "tools": [user("Xa"), call("Wa"), result("Xb\n"), answer("Wb"), user("Xc"), call("Wc")],
}


def spellings(messages):
    """As they are; and for templates that need them, with empty contents, string arguments or parts."""
    yield messages
    yield (filled := [{"content": ""} | message for message in messages])
    for chat in (messages, filled):
        yield [
            m | {"tool_calls": [c | {"function": {"name": "price", "arguments": as_json(c)}} for c in m["tool_calls"]]}
            if "tool_calls" in m
            else m
            for m in chat
        ]
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in filled]


def as_json(tool_call):
    return f'{{"fruit": "{tool_call["function"]["arguments"]["fruit"]}"}}'


def reference(tokenizer, messages, tools):
    """The first spelling of which the template writes every turn, and its text."""
    words = re.findall(r"\b[WX][a-c]\b", str([m for m in messages if m["role"] != "system"]))
    for spelt in spellings(messages):
        try:
            text = tokenizer.apply_chat_template(spelt, tools=tools, tokenize=False)
        except (TemplateError, TypeError):
            continue
        if all(word in text for word in words) and "{'" not in text:
            return spelt, text
    return None, None


def test_there_are_templates_to_check():
    assert len(PATHS) > 50


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_the_labels_run_from_the_generation_prompt_through_a_stop_token(path):
    tokenizer = tokenizer_with(path.read_text())
    encoder, markers = Encoder(tokenizer, 10**5), tuple(tokenizer.get_added_vocab())
    for kind, messages in CHATS.items():
        row = {"messages": messages, "tools": PRICE if kind == "tools" else None}
        spelt, text = reference(tokenizer, messages, row["tools"])
        if text is None:
            assert kind in ("system", "tools")
            with pytest.raises(BadRow, match="chat template"):
                encoder.encode(row)
            continue
        encoded = encoder.encode(row)
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert encoded.ids == ids or (
            encoded.ids[:-1] == ids and not text.rstrip().endswith(tokenizer.decode(encoded.ids[-1:]))
        )

        shown = labelled(tokenizer, encoded)
        spans = re.findall("«(.*?)»", shown, re.DOTALL)
        assert [re.findall(r"[WX][a-c]\b", span) for span in spans] == [
            [w] for w in re.findall(r"W[a-c]", str(messages))
        ]
        assert all(span.endswith(markers) for span in spans)
        assert not re.search("Rx[ab]", re.sub("«.*?»", "", shown, flags=re.DOTALL))
        assert any("cut" in loss for loss in encoded.dropped) == (kind == "reasoning" and text.count("Rx") < 2)

        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        for number, opening in zip(turns, re.finditer("«", shown), strict=True):
            prompt = tokenizer.apply_chat_template(
                spelt[:number], row["tools"], tokenize=False, add_generation_prompt=True
            )
            if text.startswith(prompt):
                assert re.sub("[«»]", "", shown[: opening.start()]) == prompt

        # trl's own masks, where it has written them, end at the same token, and hold all that is labelled.
        # Some of them leave out the reasoning, so they are compared on chats with none.
        if re.search(r"{%-? *generation", tokenizer.chat_template) and kind in ("plain", "system"):
            mask = tokenizer.apply_chat_template(spelt, return_assistant_tokens_mask=True)["assistant_masks"]
            theirs = tokenizer.decode([token for token, kept in zip(ids, mask, strict=True) if kept])
            assert [span for span in spans if span.strip() not in theirs] == []
            assert (
                theirs.removesuffix(tokenizer.eos_token)
                .rstrip()
                .endswith(spans[-1].removesuffix(tokenizer.eos_token).strip())
            )
