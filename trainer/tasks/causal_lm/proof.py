"""Tries each shortcut on a miniature of the model, and keeps those that give what its plain forward pass gives."""

import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import logging
from transformers.initialization import no_init_weights

from trainer.core.errors import first_line
from trainer.tasks.causal_lm import attention, head
from trainer.tasks.causal_lm.method import Balance, Method, collate, needs_positions, set_attention

VOCABULARY = 96
# The miniature's size, in tokens, for a sliding window or any other length at which a model's behaviour changes.
SPAN = 4
MOST_PARAMETERS = 10**8

# Config keys, by what they count. A head keeps its own width, on which the rotary settings depend.
HEADS = re.compile(r"(num|n)_(attention_)?heads?|(decoder_)?attention_heads")
WIDTHS = re.compile(r"(attention_)?hidden_size|n_embd|d_model|(emb|embed|embedding)_(dim|size)|lru_width|mamba_d_ssm")
PER_HEAD = re.compile(r"(?!index_n_).*heads|n_head|(mamba_|o_)?n?_?groups")  # an indexer with few heads has ties
INNER = re.compile(r".*(intermediate|ffn|_inner|d_ff|dff|lora_rank|ff_dim).*|.*_experts")
WINDOWS = re.compile(r".*window(_size)?")
SPANS = re.compile(r".*(chunk_size|index_topk|floor_scale|original_max_position_embeddings)")

LENGTHS = (2 * SPAN + 1, SPAN - 1, 3 * SPAN + 2)
FASTEST_FIRST = (
    Method(packs=True, our_attention=True, masks=False),
    Method(our_attention=True, masks=False),
    Method(our_attention=True),
    Method(),
)
_proven: dict[Any, Method] = {}


def fastest_method(model: Any, max_length: int, may_pack: bool = True) -> Method:
    """The fastest Method that is correct. It depends only on the model's class and config, so all ranks agree."""
    key = (type(model), model.config.to_json_string(), max_length, may_pack)
    if key not in _proven:
        # A new thread is outside the caller's autocast, default device and fake tensors.
        with ThreadPoolExecutor(1) as thread:
            _proven[key] = thread.submit(_prove_quietly, model, max_length, may_pack).result()
    return _proven[key]


def _prove_quietly(model: Any, max_length: int, may_pack: bool) -> Method:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # any warning would be about the miniature, not the real model
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            return _prove(miniature(model, max_length), may_pack)
    except Exception as error:  # the model's own code, which may do anything
        untried = (
            f"A small copy of the model could not be run ({first_line(error)}). So rows are padded and all logits "
            "are made, which is slower, and the loss is not checked against the model's own."
        )
        return Method(positions=needs_positions(model), balance=_balance(model), warnings=(untried,))
    finally:
        logging.set_verbosity(verbosity)


def _prove(model: Any, may_pack: bool) -> Method:
    vocabulary = min(VOCABULARY, len(model.get_input_embeddings().weight))
    ids = [torch.randint(vocabulary, (1, length)) for length in LENGTHS]
    rows = [dict.fromkeys(("input_ids", "labels"), row[0].numpy()) for row in ids]
    own = [model(input_ids=row, labels=row, use_cache=False) for row in ids]
    own_loss = torch.stack([output.loss for output in own]) @ (torch.tensor(LENGTHS) - 1.0)
    own_logits = torch.cat([output.logits[0] for output in own])

    found = _layout(model, rows, own_logits, may_pack)
    balances = getattr(own[0], "aux_loss", None) is not None
    method = replace(found or Method(), balance=_balance(model) if balances else None)
    batch = collate(rows, method.packs)
    loss = _loss(method, model, batch)
    with suppress(Exception):
        chunked = replace(method, logits=head.probe_logits(model, method.inputs(batch)))
        if _same(_loss(chunked, model, batch), loss):
            method = chunked

    notes = []
    if found is None:
        notes += ["Padding changes this model's outputs, so the result depends on plan.micro_batch."]
    elif not _same(loss, own_loss):
        notes += ["This model's own loss is not just the next token's cross entropy. What it adds is not trained."]
    if not balances and (unused := Balance.of(model)) and unused.weight:
        cause = "transformers computes none for it" if _balance(model) else "its config's output_router_logits is false"
        notes += [f"This model's router gets no balancing loss, since {cause}."]
    return replace(method, warnings=tuple(notes))


def _layout(model: Any, rows: list[dict[str, np.ndarray]], expected: Tensor, may_pack: bool) -> Method | None:
    """The first method under which each row has the logits that it has alone. It stays installed."""
    own_attention = model.config._attn_implementation  # transformers has no public way to read it
    for method in FASTEST_FIRST[0 if may_pack else 1 :]:
        method = replace(method, positions=needs_positions(model))
        batch = collate(rows, method.packs)
        with suppress(Exception):
            set_attention(model, own_attention)
            method.install(model)
            if method.our_attention != (model.config._attn_implementation == attention.NAME):
                continue
            logits = model(**method.inputs(batch)).logits.flatten(0, 1)[batch["owners"] < len(rows)]
            if (logits - expected).abs().max() <= 1e-3 * expected.std():
                return method
    return None


def _balance(model: Any) -> Balance | None:
    return Balance.of(model) if getattr(model.config.get_text_config(), "output_router_logits", False) else None


def _loss(method: Method, model: Any, batch: dict[str, Any]) -> Tensor:
    loss = method.loss(model, batch)
    return loss["loss"] if method.balance else loss


def _same(loss: Tensor, expected: Tensor) -> bool:
    return torch.allclose(loss, expected, rtol=2e-5)


# The miniature: the same architecture, small enough to run in a moment, with random weights


def miniature(original: Any, max_length: int) -> Any:
    """It reads no layer of `original`, which may be in 4 bits, and draws from torch's global generator."""
    config = type(original.config).from_dict(_shrunk(original.config.to_dict(), max_length))
    # A model's own class takes no arguments for its kernels. None is SDPA, in the parts that have it.
    config._attn_implementation = None if original.config._attn_implementation == "sdpa" else "eager"
    config._experts_implementation = "eager"  # the grouped kernel takes only some widths
    with no_init_weights():  # so the layers that are dropped never take memory
        model = type(original)(config)
    _drop_repeated_layers(model)
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
        raise ValueError("its config cannot be shrunk")
    model.float().initialize_weights()  # for its buffers
    for parameter in model.parameters():  # the default initial weights are too small, or zero, to test each part
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.5)
    return model.eval()


def _shrunk(config: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Shrinks the config to two heads, and all widths in proportion, so that multiples stay multiples."""
    counts = {key: value for key, value in config.items() if type(value) is int and value > 0}
    heads = [value for key, value in counts.items() if HEADS.fullmatch(str(key))]
    width = max((value for key, value in counts.items() if WIDTHS.fullmatch(str(key))), default=1)
    share = min(1, 2 / heads[0] if heads else 64 / width)

    def shrink(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, max_length)
        if isinstance(value, list):
            return [shrink(key, item) for item in value]
        if type(value) is not int or value <= 0:
            return value
        if WIDTHS.fullmatch(key) or PER_HEAD.fullmatch(key):
            return max(1, round(value * share))
        if INNER.fullmatch(key):
            return min(value, 32)
        if SPANS.fullmatch(key) or (WINDOWS.fullmatch(key) and value < max_length):
            return min(value, SPAN)
        if "vocab_size" in key:
            return min(value, VOCABULARY)
        return min(value, 1) if key.endswith(("pad_token_id", "bos_token_id", "eos_token_id")) else value

    return {key: shrink(str(key), value) for key, value in config.items()}


def _drop_repeated_layers(model: Any) -> None:
    """Keeps the layers up to the last one of a new kind, and one more."""
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    by_layer = [value for value in vars(config).values() if isinstance(value, list) and len(value) == depth]
    stacks: list[Any] = [
        module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if len(stacks) == 1:
        kinds = [(_kind(layer), [values[index] for values in by_layer]) for index, layer in enumerate(stacks[0])]
        for values in (stacks[0], *by_layer):
            del values[max(map(kinds.index, kinds)) + 2 :]


def _kind(layer: nn.Module) -> list[Any]:
    return [
        (type(part), [value for value in vars(part).values() if isinstance(value, bool | str | None)])
        for part in layer.modules()
    ]


def can_pack(model: Any) -> bool:
    """Whether packed rows get the logits that each has alone."""

    return fastest_method(model, sys.maxsize).packs
