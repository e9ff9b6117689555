"""Models and adapters on the hub, through the real client, from a stand-in on loopback."""

import hashlib
import json
from urllib.parse import urlsplit

import pytest
from peft import LoraConfig, get_peft_model

import trainer
from tests.support import models
from tests.tasks.language import task_of
from tests.tasks.test_hub_data import COMMIT, Hub, hub  # noqa: F401
from trainer import BadInput, DoesNotFit
from trainer.runs import identity


class Models(Hub):
    """Each folder of `server.root` is a repository. A file whose name has `server.breaks` in it never arrives."""

    def do_GET(self):
        path = urlsplit(self.path).path
        repository, *rest = path.partition("/owner/")[2].split("/")
        files = {file.name: file.read_bytes() for file in (self.server.root / repository).glob("*")}
        entries = [{"type": "file", "path": n, "rfilename": n, "size": len(b), "oid": n} for n, b in files.items()]
        if not files:
            self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            self.answer(200, json.dumps(entries if rest[-1] in (COMMIT, "main") else []))
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": f"owner/{repository}", "sha": COMMIT, "siblings": entries}))
        elif rest[-1] not in files:
            self.answer(404, "", {"X-Error-Code": "EntryNotFound"})
        else:
            body = files[rest[-1]]
            breaks = self.server.breaks and self.server.breaks in rest[-1]
            self.answer(200, body, {"ETag": hashlib.sha1(body).hexdigest()}, breaks)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("repositories"), models.language_model("llama")
    model.save_pretrained(root / "whole")
    model.save_pretrained(root / "sharded", max_shard_size="50KB")
    model.save_pretrained(root / "wordless")
    for name in ("whole", "sharded"):
        models.tokenizer().save_pretrained(root / name)
    model.get_input_embeddings().weight.data[258:] = 0  # the token that ends a turn was never trained
    model.save_pretrained(root / "base")
    tokenizer = models.tokenizer()
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(root / "base")
    model.name_or_path = "owner/whole"
    get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"])).save_pretrained(
        root / "adapter", save_embedding_layers=False
    )
    return root


@pytest.fixture
def server(hub, repositories):  # noqa: F811
    hub.RequestHandlerClass, hub.root = Models, repositories
    return hub


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("whole", "config.json"),
        ("whole", "tokenizer.json"),
        ("whole", "model.safetensors"),
        ("sharded", "model-00002"),
        ("adapter", "adapter_config"),
        ("adapter", "adapter_model"),
    ],
)
def test_a_download_that_breaks_is_blamed_on_the_connection_and_can_be_run_again(name, file, server):
    server.breaks = file
    with pytest.raises(BadInput, match=f"owner/{name} .* connection to the hub failed") as error:
        task_of(f"owner/{name}").build_model()
    assert not any(advice in str(error.value) for advice in ("spelling", "access", "init=random"))
    server.breaks = False
    assert task_of(f"owner/{name}").build_model().config.hidden_size == 32


@pytest.mark.parametrize("name", ["whole", "sharded"])
def test_a_resume_does_not_take_a_broken_download_for_other_weights(name, server, repositories, monkeypatch):
    server.breaks = "model-00002" if name == "sharded" else "safetensors"
    with pytest.raises(BadInput, match="connection to the hub failed"):
        identity.describe_model(f"owner/{name}", weights=True)
    server.breaks = False
    expected = identity.describe_model(str(repositories / "whole"), weights=True)
    assert identity.describe_model(f"owner/{name}", weights=True) == expected
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert identity.describe_model(f"owner/{name}", weights=True) == expected


def test_a_run_that_cannot_fit_downloads_no_weights_and_one_that_fits_learns_to_stop(server, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text(
        json.dumps({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})
    )
    recipe = {"task": "causal_lm", "model": {"name": "owner/base", "lora_rank": 2}, "output": tmp_path / "run"}
    recipe |= {"data": {"train": chats, "max_length": 32}, "train": {"max_steps": 1}, "wandb": {"mode": "disabled"}}
    with pytest.raises(DoesNotFit):
        trainer.fit(recipe, overrides=["hardware.host_gib=0.01"])
    assert not list(tmp_path.rglob("model.safetensors"))
    trainer.fit(recipe)
    adapter = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert adapter["trainable_token_indices"]["model.embed_tokens"] == [258]


def test_a_wrong_name_is_not_blamed_on_the_connection(server):
    with pytest.raises(BadInput, match="Check its spelling"):
        task_of("owner/nothing")


def test_a_cached_model_with_no_tokenizer_serves_offline(server, monkeypatch):
    task_of("owner/wordless").build_model()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert task_of("owner/wordless").build_model().config.hidden_size == 32
