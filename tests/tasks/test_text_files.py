"""Data as people really save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import datasets
import pyarrow
import pytest

from tests.support import models
from tests.tasks.chats import rows_in
from trainer import BadInput
from trainer.tasks.causal_lm import files
from trainer.tasks.causal_lm.keys import LanguageData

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
    corpus = rows_in(source, tokenizer)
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
        ("pandas.jsonl", LINES.replace('"context": ""', '"context": NaN')),
        ("indented.json", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("declared.csv", "sep=,\n" + table()),
        ("declared.csv", "\ufeffSEP=^\r\n" + table("^")),
        ("absent.jsonl", LINES.replace('"context": "", ', "")),
        ("mixed.jsonl", "".join(json.dumps(row | {"id": [n] if n % 2 else "x"}) + "\n" for n, row in enumerate(ROWS))),
        ("held.json", json.dumps({"version": 1.25, "tags": ["a"], "data": ROWS, "notes": {}}, indent=1)),
        ("lines.jsonl.gz", gzip.compress(LINES.encode())),
        ("array.json.bz2", bz2.compress(json.dumps(ROWS).encode())),
        ("tabs.tsv.xz", lzma.compress(table("\t").encode())),
        ("lines.jsonl.zst", pyarrow.compress(LINES.encode(), "zstd", asbytes=True)),
        ("listed.jsonl", "".join(json.dumps({"data": [{}]} | row) + "\n" for row in ROWS)),
        ("commas.csv", table()),
        ("excel.csv", "\ufeff" + table(";").replace("\n", "\r\n") + ";;\r\n"),
        ("tabs.csv", "\n" + table("\t") + "\n\n"),
        ("tabs.tsv", table("\t")),
        ("quoted.csv", table(quoting=csv.QUOTE_ALL)),
        ("typed.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("case.csv", table(header=("Instruction ", " CONTEXT", " Response"))),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_it_reads_like_a_clean_file(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 3)  # so that every kind of value is split between reads
    assert read(save(tmp_path / name, content)) == TEXTS


def test_one_indented_object_is_one_row_and_nan_is_missing_unless_it_is_text(tmp_path):
    row = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "NaN"}]}
    assert read(save(tmp_path / "a.json", json.dumps(row, indent=1))) == ["<s><user>q<end>\n<assistant>NaN<end>\n"]
    save(tmp_path / "b.json", json.dumps({"dialog": row["messages"]}, indent=1))
    assert read({"path": str(tmp_path / "b.json"), "columns": {"messages": "dialog"}}) == read(tmp_path / "a.json")
    datasets.Dataset.from_list([ROWS[0] | {"context": float("nan")}]).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == TEXTS[:1]


def test_parquet_text_folders_and_globs(tmp_path, capsys):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    save(tmp_path / "b.txt", "one\r\n\r\ntwo")
    save(tmp_path / ".hidden.txt", "three")
    save(tmp_path / "b.txt.gz", gzip.compress(b"one"))
    save(tmp_path / "c.zip", "")
    assert read(tmp_path) == [*TEXTS, "<s>one</s>", "<s>two</s>"]
    printed = capsys.readouterr()
    assert "a.parquet, b.txt" in printed.out and "c.zip" in printed.err and "b.txt.gz" in printed.err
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


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_calls_arguments_stay_as_they_were_typed(tmp_path, name):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.name }}{{ c.arguments | tojson }}"
        "{% endfor %}<end>{% endfor %}"
    )
    calls = [{"name": "f", "arguments": {"n": 5}}, {"name": "g", "arguments": {"m": "x"}}]
    row = {"messages": [{"role": "assistant", "content": "1.50", "tool_calls": calls}]}
    save(tmp_path / "a.jsonl", json.dumps(row).replace('"1.50"', "1.50"))
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    ids = rows_in(tmp_path / name, tokenizer)[0]["input_ids"]
    assert tokenizer.decode(ids) == '1.50f{"n": 5}g{"m": "x"}<end>'


def test_unused_columns_are_named_once_and_from_the_cache_too(tmp_path, capsys):
    rows = [row | {"topic": "x", "blank": ""} for row in ROWS] + [{"text": "a", "Score": 3}]
    path = save(tmp_path / "a.json", json.dumps({"licence": "none", "rows": rows}))
    for _ in range(2):
        read(path)
        warnings = capsys.readouterr().err.split("warning: ")[1:]
        assert warnings == ["data.train: these columns are not used: topic, score, licence.\n"]


@pytest.mark.parametrize("form", ["[%s]", '{"data": [%s]}'])
def test_an_array_is_never_held_whole(tmp_path, form):
    path = save(tmp_path / "a.json", form % ",\n".join([json.dumps({"text": "a" * 10_000})] * 2000))
    data = LanguageData.parse({"train": str(path)}, "data")
    tracemalloc.start()
    places = [place for place, _ in files.RawRows("train", *data.sources("train"), data)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert places == [f"{path}, line {line}" for line in range(1, 2001)] and peak < path.stat().st_size / 5


def test_a_changed_file_is_read_again(tmp_path):
    assert read(save(tmp_path / "a.txt", "one")) != read(save(tmp_path / "a.txt", "two"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops\n", "a.jsonl, line 9 is not valid JSON"),
        ("a.jsonl", LINES + '{"instruction": "q", "response": null}', "line 8: its response is missing or null"),
        ("a.jsonl", LINES.replace("}\n", "\n", 1), "line 2 is not valid JSON.* starts on line 1"),
        ("a.jsonl", LINES.replace('"007"', "NaN"), "line 2: its response is missing or null"),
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
        ("a.tsv", 'prompt\tcompletion\nq\t"To be\nr\tb\ns\tsize 5"\n', "lines 2 to 4 are ambiguous"),
        ("a.tsv", 'text\n"To be\nsize 5"\n', "lines 2 to 3 are ambiguous"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
        ("a.jsonl.gz", LINES, "a.jsonl.gz cannot be read: Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "cannot be unpacked"),
        ("a.jsonl.zst", LINES, "a.jsonl.zst cannot be read"),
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
        read(save(tmp_path / "a.txt", "one\n" + "a" * (files.MAX_ROW_CHARACTERS + 1)))


def test_an_element_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 10)
    with pytest.raises(BadInput, match="line 2 is longer than 100 characters"):
        read(save(tmp_path / "a.json", '[{"text": "a"},\n{"text": "%s"}]' % ("a" * 1000)))
