"""These fail when transformers changes a private name that causal_lm uses. test_log_probs.py does so for peft."""

import torch
from torch.nn import functional as F
from transformers.integrations import sdpa_attention

from tests.tasks.language import own_model
from trainer.tasks.causal_lm import packing


def test_a_config_chooses_its_models_kernels(tmp_path, monkeypatch):
    model, calls, sdpa = own_model("mixtral", tmp_path), [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(a) or sdpa(*a, **k))
    assert model.config._attn_implementation == "eager"
    model.config._attn_implementation, model.config._experts_implementation = "sdpa", "eager"
    with torch.profiler.profile() as profile:
        type(model)(model.config)(torch.tensor([[1, 2, 3]]))
    assert len(calls) == 2 and not any("grouped_mm" in event.name for event in profile.events())


def test_a_v100_gets_repeated_heads_from_transformers(tmp_path, monkeypatch):
    model, key_heads, sdpa = own_model("llama", tmp_path), [], F.scaled_dot_product_attention
    model.set_attn_implementation("sdpa")
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: key_heads.append(a[1]) or sdpa(*a, **k))
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", sdpa_attention.use_gqa_in_sdpa)  # so that it is put back
    for capability in ((8, 9), (7, 0)):
        with monkeypatch.context() as gpu:
            gpu.setattr(torch.cuda, "is_initialized", lambda: True)
            gpu.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
            packing.repeat_heads_in_transformers()
        model(torch.tensor([[1, 2, 3]]))
    assert [key.shape[1] for key in key_heads] == [2, 2, 4, 4]
