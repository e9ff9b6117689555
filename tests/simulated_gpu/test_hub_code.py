"""On a GPU, transformers would fetch kernels from the hub, and have it convert a .bin model. A run does neither."""

import threading
from http.server import ThreadingHTTPServer

import pytest
import torch

from tests.simulated_gpu import jobs
from tests.support import models
from tests.tasks.test_hub_models import Models

PROGRAM = """
import os, sys, threading, urllib.request
from transformers import AutoModelForCausalLM
import trainer
from tests.simulated_gpu import fit_many, libraries

folder, rows = sys.argv[1:]
# On a CPU with bf16 arithmetic, bitsandbytes asks for a kernel as it is imported.
with_bf16 = lambda module: setattr(module, "has_avx512bf16", lambda: True)
sys.meta_path.insert(0, libraries.AfterImport("bitsandbytes.functional", with_bf16))

def begin(part):
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    urllib.request.urlopen(f"{os.environ['HF_ENDPOINT']}/begin/{part}")

def fit(part, task=None, **model):
    begin(part)
    sections = {} if task else {"task": "causal_lm", "model": model, "data": {"train": rows, "max_length": 64}}
    train = {"batch_size": 2, "max_steps": 1}
    trainer.fit(sections | {"train": train, "wandb": {"mode": "disabled"}, "output": f"{folder}/{part}"}, task)

class Own(trainer.Task):
    def __init__(self, build):
        self.build = build
    def build_model(self):
        return self.build()
    def dataset(self, split):
        import torch
        return list(torch.arange(16).view(2, 8))
    def loss(self, model, batch):
        return {"loss": model(batch, labels=batch).loss * len(batch)}

fit("recipe", name="owner/pickled")
fit("qlora", name="owner/pickled", quantize="nf4", lora_rank=2)
fit("loaded_by_the_task", Own(lambda: AutoModelForCausalLM.from_pretrained("owner/pickled")))

begin("the_user")
earlier = AutoModelForCausalLM.from_pretrained(f"{folder}/recipe/model")
assert earlier.use_kernels
fit("loaded_before_fit", Own(lambda: earlier))

begin("predict")
assert not fit_many.report({"arguments": ["predict", f"{folder}/qlora", "Hello", "--max-tokens=2"]})["error"]

begin("the_user")
try:
    AutoModelForCausalLM.from_pretrained("owner/pickled").cuda().train()
except Exception:  # the stand-in has no kernels
    pass
begin("end")
"""


class Recording(Models):
    """It has no kernels and lists no commits, so a conversion ends here, before it calls its outside service."""

    def do_GET(self):
        if self.path.startswith("/begin/"):
            self.server.part = self.path.removeprefix("/begin/")
            self.answer(200, "")
        elif self.path == "/api/agent-harnesses":  # a list of names for the client's User-Agent header
            self.answer(404, "")
        elif "/owner/pickled" not in self.path or "/commits/" in self.path:
            self.server.refused.setdefault(self.server.part, []).append(self.path)
            self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        else:
            super().do_GET()

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub(tmp_path):
    model, folder = models.language_model("llama", intermediate_size=64), tmp_path / "pickled"
    model.config.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with ThreadingHTTPServer(("127.0.0.1", 0), Recording) as server:
        server.root, server.breaks, server.part, server.refused = tmp_path, False, "imports", {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.needs("tasks/causal_lm")
def test_no_run_fetches_code_from_the_hub_or_starts_a_conversion(hub, token_file, tmp_path, monkeypatch):
    for name in ("USE_HUB_KERNELS", "DISABLE_SAFETENSORS_CONVERSION", "LOCAL_KERNELS"):
        monkeypatch.delenv(name, raising=False)
    env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path / "home"}
    (tmp_path / "program.py").write_text(PROGRAM)
    jobs.python(tmp_path / "program.py", tmp_path, token_file, card="4090d", env=env, cold=True).succeed()
    outside_a_run = " ".join(hub.refused.pop("the_user"))
    assert "kernels-community" in outside_a_run and "/commits/" in outside_a_run, "or this test could not fail"
    assert not hub.refused and hub.part == "end"
