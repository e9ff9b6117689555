"""Tiny language models of many kinds, each as a task and as transformers runs it."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import models
from trainer.config import Settings
from trainer.objective import Objective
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


def own_model(kind, folder, **changes):
    """It is saved in `folder`, for a task to load."""
    torch.manual_seed(0)
    shape = models.SMALL | {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    config = AutoConfig.for_model(kind, initializer_range=0.2, **shape | ARCHITECTURES.get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def task_of(folder, task_class=CausalLM, **keys):
    return task_class({"name": str(folder), **keys}, {"train": "unused"})


def batch_of(task, rows):
    return task.collate([{name: np.array(ids) for name, ids in row.items()} for row in rows])


def objective_of(task, model=None, precision="fp32", checkpointing=False):
    settings = Settings("accelerate", 0, "none", False, precision, checkpointing, 1024, False)
    return Objective(task, model or task.build_model(), settings, torch.device("cpu"))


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
