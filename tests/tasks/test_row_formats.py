"""The formats of a row, and what is supervised in each."""

import json

import pytest

from tests.support import models
from trainer import BadInput
from trainer.tasks.causal_lm.encode import Encoder
from trainer.tasks.causal_lm.rows import BadRow
from trainer.tasks.causal_lm.task import CausalLM


def marked(row):
    """The row's text, with its supervised tokens in capitals."""
    tokenizer = models.tokenizer()
    encoded = Encoder(tokenizer, 1000).encode(row)
    ids, labels = encoded.ids, encoded.labels
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    pieces = (tokenizer.decode([token]) for token in ids)
    return "".join(piece if label == -100 else piece.upper() for piece, label in zip(pieces, labels, strict=True))


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, "<s>AB</S>"),
        ({"text": "<s>ab</s>"}, "<s>AB</S>"),
        ({" Prompt": "q ", "COMPLETION": "a"}, "<s>q A</S>"),
        ({"prompt": "q ", "response": "a"}, "<s>q A</S>"),
        ({"prompt": "q ", "completion": "a", "system": "s", "history": [["p ", "b"]]}, "<s>s\n\np B</S>q A</S>"),
        (
            {"system": "s", "history": [["p", "b"]], "instruction": "q", "input": "", "output": "a"},
            "<s>s\n\n### Instruction:\np\n\n### Response:\nB</S>### Instruction:\nq\n\n### Response:\nA</S>",
        ),
        ({"text": "ab", "label": False, "prompt": "unused"}, "<s>AB</S>"),
        ({"text": "q: a.</s>", "prompt": "q", "response": "a."}, "<s>Q: A.</S>"),
        ({"text": "ab", "conversation": "c-17"}, "<s>AB</S>"),
        (
            {"messages": chat("q", "a"), "chosen": chat("q", "a"), "rejected": chat("q", "b")},
            "<s><user>q<end>\n<assistant>A<END>\n",
        ),
        ({"instruction": "q", "input": None, "output": "a"}, "<s>### Instruction:\nq\n\n### Response:\nA</S>"),
        (
            {"instruction": "q", "context": "c", "response": "a", "text": "unused"},
            "<s>### Instruction:\nq\n\n### Context:\nc\n\n### Response:\nA</S>",
        ),
        (
            {"messages": chat("a", "<think>x</think>a", "r", "<think>y</think>b")},
            "<s><user>a<end>\n<assistant>A<END>\n<user>r<end>\n<assistant><THINK>Y</THINK>B<END>\n",
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            "<s><user>q<end>\n<assistant>A<END>\n",
        ),
    ],
)
def test_what_is_supervised(row, expected):
    assert marked(row) == expected


@pytest.mark.parametrize(
    ("masks", "ids", "labels"),
    [
        ({"attention_mask": [1.0, 1, 1, 0, 0]}, [2, 5, 6], [2, 5, 6]),
        ({"attention_mask": [False, True, True, True, False], "labels": [2, -100, 6, 7, 2]}, [5, 6, 7], [-100, 6, 7]),
        ({"attention_mask": [0, 1, 1, 1, 1], "completion_mask": [0, 0, 0, 1, 1]}, [5, 6, 7, 2], [-100, -100, 7, 2]),
        ({"assistant_masks": [0, 1, 0, 1, 0]}, [2, 5, 6, 7, 2], [-100, 5, -100, 7, -100]),
    ],
)
def test_the_masks_beside_token_ids_are_honoured(masks, ids, labels):
    encoded = Encoder(None, 100).encode({"input_ids": [2, 5, 6, 7, 2]} | masks)
    assert (encoded.ids, encoded.labels, encoded.unused) == (ids, labels, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "padding at either end"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1]}, "3 input_ids but 2"),
        ({"prompt": "Shorten", "text": "A long one", "response": "Short"}, "ambiguous"),
        ({"text": "A long one", "output": "Short"}, "ambiguous"),
        ({"prompt": "Where?", "text": "It lies in Kent.", "response": "Kent"}, "ambiguous"),
        ({"text": "Kent has chalk cliffs, orchards and a cathedral.", "output": "Kent"}, "ambiguous"),
        (
            {"messages": chat("q", "a", "r"), "chosen": {"content": "b"}, "rejected": {"content": "c"}},
            "preference data",
        ),
        ({"prompt": "q", "chosen": "b", "rejected": "c"}, "preference data"),
        ({"input": {"messages": []}, "preferred_output": ["b"], "non_preferred_output": ["c"]}, "preference data"),
        ({"prompt": "q", "completion": "a", "label": False}, "marked as a bad answer"),
        ({"prompt": "q", "completion": "a", "label": "FALSE"}, "marked as a bad answer"),
        ({"messages": chat("q", "a"), "kto_tag": False}, "marked as a bad answer"),
        ({"instruction": "q", "output": "a", "history": ["p", "b"]}, "pairs"),
        ({"prompt": "q", "completion": "[{'role': 'user', 'content': 'q'}\n {'role': 'bot'}]"}, "not valid JSON"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused(row, message):
    with pytest.raises(BadRow, match=message):
        marked(row)


ASKED, ANSWERED = chat("q", "a")
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize("spell", [lambda turns: turns, json.dumps, repr], ids=["nested", "JSON", "Python"])
@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [ASKED, ANSWERED]}, [ASKED, ANSWERED]),
        ({"messages": [json.dumps(ASKED), json.dumps(ANSWERED)]}, [ASKED, ANSWERED]),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, [ASKED, ANSWERED]),
        ({"prompt": ASKED, "completion": ANSWERED}, [ASKED, ANSWERED]),
        ({"prompt": "q", "response": ANSWERED}, [ASKED, ANSWERED]),
        ({"prompt": [ASKED], "completion": "a"}, [ASKED, ANSWERED]),
        ({"prompt": [ASKED], "completion": [ASKED, ANSWERED]}, [ASKED, ANSWERED]),
        ({"prompt": "q", "completion": [SYSTEM, ASKED, ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
        ({"prompt": [SYSTEM, ASKED], "completion": [ASKED, ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
        ({"prompt": [ASKED], "completion": [ANSWERED, ASKED, ANSWERED]}, [ASKED, ANSWERED] * 2),
    ],
)
def test_turns_give_their_chat_however_they_are_written(row, messages, spell):
    spelt = {name: value if isinstance(value, str) else spell(value) for name, value in row.items()}
    assert marked(spelt) == marked({"messages": messages})


@pytest.mark.parametrize("text", ['{"role": "admin", "content": "x"}', json.dumps(ASKED), "[1, 2]", "[]", "[see {a}]"])
def test_an_answer_that_only_looks_like_turns_stays_text(text):
    assert marked({"prompt": "q", "completion": text}) == f"<s>q{text.upper()}</S>"


@pytest.mark.parametrize("row", [{"text": "ab " * 10**5}, {"prompt": "q", "completion": "<end>" * 10**5}])
def test_only_what_is_kept_of_a_long_row_is_tokenized(row):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["<end>" * 8])  # a token longer than the first guess allows for
    ids = Encoder(tokenizer, 50).encode(row).ids
    assert 50 < len(ids) < 2000 and ids[:51] == tokenizer("".join(row.values())[:9000])["input_ids"][:51]


def test_padding_and_truncation_saved_with_a_tokenizer_change_nothing():
    tokenizer = models.tokenizer()
    expected = tokenizer("abcdef</s>")["input_ids"]
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=20)
    assert Encoder(tokenizer, 50).encode({"text": "abcdef"}).ids == expected


def test_token_ids_need_no_tokenizer_and_text_does(tmp_path, token_file):
    models.language_model("gpt_neox").config.save_pretrained(tmp_path)
    rows = CausalLM({"name": str(tmp_path)}, {"train": str(token_file)}).dataset("train")
    assert [{name: ids.tolist() for name, ids in rows[i].items()} for i in range(len(rows))] == models.token_rows()
    text = models.write_jsonl(tmp_path / "text.jsonl", [{"text": "hello"}])
    with pytest.raises(BadInput, match=r"model\.tokenizer"):
        CausalLM({"name": str(tmp_path)}, {"train": str(text)}).dataset("train")


def test_cut_and_empty_rows_are_counted(tiny_lm, tmp_path, capsys):
    rows = [{"prompt": "p" * size, "completion": "[red]\x1b[2J"} for size in (1, 15, 30)]
    data = {"train": str(models.write_jsonl(tmp_path / "rows.jsonl", rows)), "max_length": 20}
    assert len(CausalLM({"name": str(tiny_lm)}, data).dataset("train")) == 2
    shown = capsys.readouterr().out
    assert "3 rows; 2 truncated to data.max_length=20; 1 with nothing to learn" in shown
    assert "<s>p«[red]\\x1b[2J</s>»" in shown
    with pytest.raises(BadInput, match="no row"):
        CausalLM({"name": str(tiny_lm)}, data | {"max_length": 2}).dataset("train")


def test_held_out_rows_are_not_trained_on(tiny_lm, token_file):
    task = CausalLM({"name": str(tiny_lm)}, {"train": str(token_file), "eval": 4})
    train, held = (
        [rows[i]["input_ids"].tolist() for i in range(len(rows))] for rows in map(task.dataset, ("train", "eval"))
    )
    assert len(held) == 4 and sorted(train + held) == sorted(row["input_ids"] for row in models.token_rows())
