"""Hub datasets, through the real client, from a stand-in for the hub on loopback."""

import hashlib
import io
import json
import random
import re
import socket
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support.processes import Job
from trainer import BadInput, ImageClassification
from trainer.tasks.causal_lm.task import CausalLM

COMMIT, OLD_COMMIT = "c" * 40, "d" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: [first.parquet, second.parquet]}
  - {split: test, path: test.parquet}
- {config_name: packed, data_files: packed.jsonl.zst}
- {config_name: numbers, data_files: numbers.csv}
- {config_name: filtered, data_files: test.parquet, filters: [[body, "!=", test0]]}
- {config_name: large, data_files: large.parquet}
- {config_name: albums, data_files: [photos.parquet, more.parquet]}
- config_name: photos
  default: true
  data_files: [{split: train, path: photos.parquet}, {split: test, path: more.parquet}]
---
"""
TRAIN, TEST = [f"{name}{n}" for name in ("first", "second") for n in range(5)], [f"test{n}" for n in range(5)]


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"body": texts}), file := io.BytesIO(), row_group_size=100)
    return file.getvalue()


def photos(*shades):
    table = datasets.Dataset.from_dict({"image": [Image.new("L", (9, 9), n) for n in shades], "label": shades})
    table.to_parquet(file := io.BytesIO())
    return file.getvalue()


def png(shade):
    Image.new("L", (9, 9), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


FILES = {
    "README.md": CARD.encode(),
    "first.parquet": parquet(TRAIN[:5]),
    "second.parquet": parquet(TRAIN[5:]),
    "test.parquet": parquet(TEST),
    "packed.jsonl.zst": pyarrow.compress(b'{"body": "a"}\n{"body": "b"}\n', "zstd", asbytes=True),
    "numbers.csv": b"body\n007\n1.50\n",
    "large.parquet": parquet([random.Random(n).randbytes(200).hex() for n in range(20_000)]),
    "photos.parquet": photos(1, 2, 3),
    "more.parquet": photos(4),
}
OLD_FILES = FILES | {"test.parquet": parquet(["old"])}
LISTED = {"0.png": png(0), "1.png": png(1), "metadata.csv": b"file_name,label\n0.png,007\n1.png,7\n"}


class Hub(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        is_old = "/old" in path or OLD_COMMIT in path
        self.commit, files = (OLD_COMMIT, OLD_FILES) if is_old else (COMMIT, LISTED if "listed" in path else FILES)
        entries = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in files.items()]
        if "/owner/rows" not in path:
            self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        elif "/paths-info/" in path:
            self.answer(200, json.dumps([entry for entry in entries if entry["path"] in parse_qs(asked)["paths"]]))
        elif "/tree/" in path:
            self.answer(200, json.dumps(entries))
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "owner/rows", "sha": self.commit}))
        elif (name := path.rpartition("/")[2]) not in files:
            self.answer(404, "", {"X-Error-Code": "EntryNotFound"})
        else:
            self.send_file(name, files[name])

    do_HEAD = do_POST = do_GET

    def send_file(self, name, whole):
        server, is_rows = self.server, self.command == "GET" and name != "README.md"
        if is_rows and server.limited:
            server.limited = False
            return self.answer(429, "", {"Retry-After": 0})
        start, stop = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        body = whole[int(start) : int(stop) + 1 if stop else None]
        if is_rows:
            server.fetched[name.partition(".")[0]] += len(body)
            threading.Event().wait(server.delay)
        etag = {"ETag": hashlib.sha1(whole).hexdigest()}
        self.answer(206 if "Range" in self.headers else 200, body, etag, is_rows and server.breaks)

    def answer(self, status, text, headers=(), breaks=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), "X-Repo-Commit": self.commit, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD" and not breaks:
            self.wfile.write(text.encode() if isinstance(text, str) else text)

    def log_message(self, *_):
        pass


def go_offline(monkeypatch):
    for module in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, server.breaks, server.limited, server.delay = Counter(), False, False, 0
    address, constants, resolve = (
        f"http://127.0.0.1:{server.server_port}",
        huggingface_hub.constants,
        socket.getaddrinfo,
    )

    def only_the_stand_in(host, port, *more, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"the test would reach {host}")
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    for module, values in {
        constants: {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False},
        datasets.config: {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": False},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps the address that it first saw
    for name in ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):  # other servers' work
        monkeypatch.setattr(datasets.config, name, False)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def read(tiny_lm):
    def read(key="train", streaming=False, **source):
        source = {"path": "owner/rows", "name": "main", "columns": {"text": "body"}} | source
        task = CausalLM({"name": str(tiny_lm)}, {"train": "unused", key: source, "streaming": streaming})
        return [task.text.tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in task.dataset(key)]

    return read


@pytest.mark.parametrize(
    ("source", "rows", "fetched"),
    [
        ({}, TRAIN, {"first", "second"}),
        ({"key": "eval"}, TEST, {"test"}),
        ({"path": "owner/rows:test[-1:]"}, ["test4"], {"test"}),
        ({"path": "owner/rows:train[1:3]+test[:40%]"}, TRAIN[1:3] + TEST[:2], {"first", "test"}),
        ({"split": "train[3:] + test", "streaming": True}, TRAIN[3:] + TEST, {"first", "second", "test"}),
        ({"split": "test", "revision": "old"}, ["old"], {"test"}),
        ({"name": "packed"}, ["a", "b"], {"packed"}),
        ({"name": "packed", "streaming": True}, ["a", "b"], {"packed"}),
        ({"name": "numbers"}, ["007", "1.50"], {"numbers"}),
        ({"name": "filtered"}, TEST[1:], {"test"}),
        ({"name": "filtered", "split": "train[:2]"}, TEST[1:3], {"test"}),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_only_what_is_named_is_fetched_and_then_it_is_there_offline(hub, read, monkeypatch, source, rows, fetched):
    assert read(**source) == rows and hub.fetched.keys() == fetched
    if "streaming" not in source:
        go_offline(monkeypatch)
        assert read(**source) == rows


def test_a_downloaded_split_serves_offline_however_it_is_spelled(hub, read, monkeypatch):
    read(), read(key="eval")
    hub.shutdown(), hub.server_close()
    assert read(split="test[1:]") == TEST[1:]  # with no network, and nothing that says so
    go_offline(monkeypatch)
    assert read(path="owner/rows:train[:2]") == read(split="train[:20%]") == TRAIN[:2]
    assert read(split="train+test") == read(split="train+test", streaming=True) == TRAIN + TEST
    with pytest.raises(BadInput, match="connection to the hub failed"):
        read(split="test", revision="old")


def test_images_serve_offline_however_they_are_spelled_and_no_split_stands_in_for_another(hub, monkeypatch):
    def shades(split="train", **data):
        rows = ImageClassification({"size": "tiny"}, {"train": "owner/rows"} | data).dataset(split)
        return [image.getpixel((0, 0))[0] for image, _ in rows]

    assert shades() == [1, 2, 3] and hub.fetched.keys() == {"photos"}
    go_offline(monkeypatch)
    assert shades(train={"path": "owner/rows:train[:2]+train[-1:]", "name": "photos"}) == [1, 2, 3]
    with pytest.raises(BadInput, match="connection to the hub failed"):
        shades("eval", eval="owner/rows")


@pytest.mark.parametrize(("split", "first"), [("train[15050:15052]", 15_050), ("train[-2:]", 19_998)])
def test_a_slice_fetches_no_rows_before_it(hub, read, split, first):
    assert read(name="large", split=split) == [random.Random(n).randbytes(200).hex() for n in (first, first + 1)]
    assert hub.fetched["large"] < len(FILES["large.parquet"]) / 10  # one row group, and the footer twice


def test_a_slice_of_images_downloads_only_its_files_and_labels_stay_as_typed(hub, monkeypatch):
    def rows(**source):
        return ImageClassification({"size": "tiny"}, {"train": {"path": "owner/rows"} | source}).dataset("train")

    assert rows(path="owner/rows-listed").classes == ["7", "007"]
    for _ in ("online", "offline"):
        assert [image.getpixel((0, 0))[0] for image, _ in rows(name="albums", split="train[1:3]")] == [2, 3]
        assert "more" not in hub.fetched
        go_offline(monkeypatch)


def test_the_usual_cache_is_not_spoilt_and_serves_offline(hub, read, monkeypatch, tmp_path):
    read(name="filtered")
    assert set(datasets.load_dataset("owner/rows", "main")) == {"train", "test"}
    go_offline(monkeypatch)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "emptied"))
    assert read() == TRAIN and read(split="train[:1]+test[:1]") == [TRAIN[0], TEST[0]]
    with pytest.raises(BadInput, match="revision old is not cached"):
        read(revision="old")


COMMAND = """
import runpy, socket, sys, datasets

resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *more, **keys: resolve(host, *more, **keys) if host == "127.0.0.1" else sys.exit(9)
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # other servers' work
runpy.run_module("trainer", run_name="__main__")
"""


def test_a_slice_and_a_stream_of_a_slow_hub_fetch_little_show_a_rate_limit_and_exit_cleanly(hub, tiny_lm, tmp_path):
    hub.delay, hub.limited = 0.05, True
    source = {"path": "owner/rows", "name": "large", "columns": {"text": "body"}}
    data = {"train": source, "eval": source | {"split": "train[:150]"}, "streaming": True, "max_length": 4}
    recipe = {"task": "causal_lm", "model": {"name": str(tiny_lm)}, "data": data}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    env = {"HF_ENDPOINT": huggingface_hub.constants.ENDPOINT, "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0, "HF_TOKEN": ""}
    job = Job([sys.executable, "-c", COMMAND, "data", "recipe.yaml"], env, cold=True, cwd=tmp_path).wait(200)
    assert job.status == 0 and "Rate limited. Waiting" in job.stderr, job.output
    assert "data.train: 1,000 rows" in job.stdout and "data.eval: 150 rows" in job.stdout
    assert 0 < hub.fetched["large"] < len(FILES["large.parquet"]) / 5  # those rows, and the footer for each split


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "owner/nothing"}, "Check its spelling and your access"),
        ({"name": "mian"}, r"\['main', 'packed'.*name: CONFIG"),
        ({"split": "train[a]"}, "cannot be loaded"),
        ({"split": "dev"}, "has the splits train, test"),
        ({"split": "train[:10%]", "streaming": True}, "a stream has no length"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(hub, read, source, message):
    with pytest.raises(BadInput, match=message):
        read(**source)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_download_that_breaks_is_blamed_on_the_connection(hub, read, streaming):
    hub.breaks = True
    with pytest.raises(BadInput, match="connection to the hub failed") as error:
        read(streaming=streaming)
    assert hub.fetched and "spelling" not in str(error.value)


def test_a_folder_laid_out_like_a_data_set_is_read_again_when_it_changes(read, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(text)
    assert read(path=str(tmp_path), split="train[:2]+test[:1]") == ["first0", "first1", "test0"]
    (tmp_path / "test.parquet").write_bytes(parquet(["new"]))
    assert read(path=str(tmp_path), split="train[:2]+test[:1]") == ["first0", "first1", "new"]
