"""Data as people really save it."""

import csv
import io
import json

import datasets
import pytest

from tests.support import models
from trainer import BadInput
from trainer.tasks.causal_lm import rows as readers
from trainer.tasks.causal_lm.corpus import load_corpus

ANSWERS = ["42", "007", "None", "NA", "1.50", "true", 'a, "b";\tc\nd é']
ROWS = [{"instruction": f"q{n}", "context": "c" * (n == 6), "response": text} for n, text in enumerate(ANSWERS)]
TEXTS = [f"<s>### Instruction:\nq{n}\n\n### Response:\n{text}</s>" for n, text in enumerate(ANSWERS)]
TEXTS[6] = TEXTS[6].replace("### R", "### Context:\nc\n\n### R")
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter=",", header=("instruction", "context", "response"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(
        [header, *map(dict.values, ROWS)]
    )
    return text.getvalue()


def read(source):
    tokenizer = models.tokenizer()
    corpus = load_corpus("data.train", str(source), tokenizer, 200, 261)
    return [tokenizer.decode(corpus[index]["input_ids"]) for index in range(len(corpus))]


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.jsonl", LINES),
        ("lines.JSON", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("array.jsonl", json.dumps(ROWS, indent=2)),
        ("array[1].json", "\ufeff" + json.dumps(ROWS)),
        ("numbers.jsonl", LINES.replace('"42"', "42").replace('"1.50"', "1.50").replace('"true"', "true")),
        ("null.jsonl", LINES.replace('"context": ""', '"context": null')),
        ("absent.jsonl", LINES.replace('"context": "", ', "")),
        ("mixed.jsonl", "".join(json.dumps(row | {"id": [n] if n % 2 else "x"}) + "\n" for n, row in enumerate(ROWS))),
        ("commas.csv", table()),
        ("excel.csv", "\ufeff" + table(";").replace("\n", "\r\n") + ";;\r\n"),
        ("tabs.csv", "\n" + table("\t") + "\n\n"),
        ("tabs.tsv", table("\t")),
        ("quoted.csv", table(quoting=csv.QUOTE_ALL)),
        ("typed.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("case.csv", table(header=("Instruction ", " CONTEXT", " Response"))),
    ],
    ids=lambda value: value[:14],
)
def test_it_reads_like_a_clean_file(tmp_path, name, content):
    assert read(save(tmp_path / name, content)) == TEXTS


def test_parquet_text_folders_and_globs(tmp_path, capsys):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    save(tmp_path / "b.txt", "one\r\n\r\ntwo")
    save(tmp_path / ".hidden.txt", "three")
    save(tmp_path / "c.jsonl.gz", "")
    assert read(tmp_path) == [*TEXTS, "<s>one</s>", "<s>two</s>"]
    printed = capsys.readouterr()
    assert "a.parquet, b.txt" in printed.out and "c.jsonl.gz" in printed.err
    assert read(tmp_path / "*.parquet") == TEXTS


def test_a_linked_folder_is_read_once_and_a_broken_link_is_named(tmp_path):
    (tmp_path / "v2").mkdir()
    save(tmp_path / "v2/a.txt", "one")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2/up").symlink_to("..")
    assert read(tmp_path) == ["<s>one</s>"]
    (tmp_path / "gone.txt").symlink_to("nowhere")
    with pytest.raises(BadInput, match=r"gone\.txt cannot be read"):
        read(tmp_path)


def test_a_tool_calls_numbers_stay_numbers(tmp_path):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls | default('') | tojson }}{% endfor %}"
    )
    path = save(
        tmp_path / "a.jsonl", '{"messages": [{"role": "assistant", "content": 1.50, "tool_calls": [{"n": 5}]}]}'
    )
    assert (
        tokenizer.decode(load_corpus("data.train", str(path), tokenizer, 99, 261)[0]["input_ids"]) == '1.50[{"n": 5}]'
    )


def test_a_changed_file_is_read_again(tmp_path):
    assert read(save(tmp_path / "a.txt", "one")) != read(save(tmp_path / "a.txt", "two"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops\n", "a.jsonl, line 9 is not valid JSON"),
        ("a.jsonl", LINES + '{"instruction": "q", "response": null}', "line 8: its response is missing or null"),
        ("a.jsonl", LINES.replace("}\n", "}", 1), "line 1 goes on"),
        ("a.json", '[\n{"text": "a"},\n\n3]', "line 4: it is not an object"),
        ("a.json", '[{"text": "a"},\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", '{"question": "q"}', r"columns \(question\)"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "text twice"),
        ("a.jsonl", '{"input_ids": [1, 999]}', "999 is outside the model's vocabulary"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "role is asistant"),
        ("a.jsonl", LINES.encode("utf-16"), "UTF-8"),
        ("a.jsonl", LINES.encode("utf-16-le"), "UTF-16"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", table().encode("cp1252"), "UTF-8"),
        ("a.csv", "My data\n" + table(), "line 2 .* title above the header"),
        ("a.csv", "My data,,\n" + table(), "title above"),
        ("a.csv", table() + "q,c,a,b\n", "line 10 .* 4 cells"),
        ("a.csv", table() + 'q,c,"open\nq,c,a\n', "line 10 is not valid CSV"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.xlsx", "", "files that end in"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(save(tmp_path / name, content))


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(BadInput, match="line 2 is longer than 16,777,216 characters"):
        read(save(tmp_path / "a.txt", "one\n" + "a" * (readers.MAX_ROW_CHARACTERS + 1)))
