"""Tiny language models of many kinds, each as a task and as transformers runs it."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import models
from trainer.core.config import Settings
from trainer.runtime.fusing import fused_objective
from trainer.tasks.causal_lm.task import CausalLM

GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
ARCHITECTURES = models.ARCHITECTURES | {
    "mixtral": EXPERTS | BALANCED | {"num_local_experts": 4},
    "qwen2_moe": QWEN_EXPERTS  # its window is in its mask alone
    | BALANCED
    | {"shared_expert_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 4},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 8},
    "phimoe": EXPERTS | {"num_local_experts": 4, "sliding_window": 4},
    "phi3": GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20},
    "mamba": {"state_size": 4},
    "lfm2": GROUPED | {"layer_types": ["full_attention", "conv"]},
}
GPT_OSS = EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4}
TEXT = GROUPED | {"head_dim": 8}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MULTIMODAL = {  # the keys of its text model, and of its vision tower
    "qwen3_5": (TEXT | MROPE | DELTA_NET, QWEN_VISION),
    "qwen3_vl": (TEXT | MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": (GROUPED | MROPE, QWEN_VISION | {"depth": 1}),  # only some of its stored names start with "model."
    "mistral3": (TEXT | {"model_type": "mistral"}, PATCHES | {"model_type": "pixtral", "head_dim": 16}),
    "gemma3": (TEXT | WINDOWS, PATCHES),
    "gemma4": (
        TEXT
        | WINDOWS
        | {
            "pad_token_id": 256,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 261,
            "hidden_size_per_layer_input": 8,
        },
        VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "use_clipped_linears": True},
    ),
}


def own_model(kind, folder, **changes):
    """It is saved in `folder`, for a task to load."""
    torch.manual_seed(0)
    shape = models.SMALL | {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    if kind in MULTIMODAL:
        text, vision = copy.deepcopy(MULTIMODAL[kind])
        text = shape | text | changes | {"initializer_range": 0.2}
        config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, initializer_range=0.2)
    else:
        config = AutoConfig.for_model(kind, initializer_range=0.2, **shape | ARCHITECTURES.get(kind, {}) | changes)
    auto_class = AutoModelForImageTextToText if kind in MULTIMODAL else AutoModelForCausalLM
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def task_of(folder, task_class=CausalLM, **keys):
    return task_class({"name": str(folder), **keys}, {"train": "unused"})


def batch_of(task, rows):
    return task.collate([{name: np.array(ids) for name, ids in row.items()} for row in rows])


def objective_of(task, model=None, precision="fp32", checkpointing=False):
    settings = Settings("accelerate", 0, "none", False, precision, checkpointing, 1024, False)
    return fused_objective(task, model or task.build_model(), settings, torch.device("cpu"))


def rows_of(*lengths):
    ids = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in lengths]
    return [{"input_ids": row, "labels": row} for row in ids]


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def export_of(task, folder):
    """The export of a model that has not trained."""
    folder.mkdir(exist_ok=True)
    model = task.build_model()
    task.export_model(model, model.state_dict(), folder)
