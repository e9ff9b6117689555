"""Computes a micro-batch's loss by the fastest method that is checked to match the model's plain forward pass.

Packing and the chunked head are shortcuts that are wrong for some architectures. So each is tried on a miniature: the
same architecture with random weights, small enough to run in a moment.
"""

import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import logging
from transformers.initialization import no_init_weights

from trainer.core.errors import first_line
from trainer.tasks.causal_lm import head, packing


@dataclass(frozen=True)
class Balance:
    """The load-balancing loss of a mixture of experts (Switch Transformer, equations 4 to 6)."""

    weight: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Any) -> "Balance | None":
        """Reads the loss's settings from the model, even if `output_router_logits` is off. None if it has none."""
        settings = vars(model.config.get_text_config()) | vars(model)
        weight = settings.get("router_aux_loss_coef", settings.get("aux_loss_coef"))
        experts_per_token = settings.get("num_experts_per_tok")
        return cls(weight, experts_per_token) if weight is not None and experts_per_token else None

    def summed_loss(self, router_logits: Sequence[Tensor], token_rows: Tensor, target_counts: Tensor) -> Tensor:
        """Sums each row's balancing loss times its target count. It is per row so that batching cannot change it."""
        tokens, experts = len(token_rows), router_logits[0].shape[-1]
        chances = torch.zeros(tokens, experts, device=token_rows.device)  # router probabilities, summed over layers
        choices = torch.zeros(tokens, experts, device=token_rows.device)
        for logits in router_logits:
            chance = logits.reshape(-1, experts).float().softmax(-1)
            chances = chances + chance
            chosen = chance.detach().topk(self.experts_per_token).indices
            choices.scatter_add_(1, chosen, torch.ones_like(chosen, dtype=choices.dtype))

        def by_row(values: Tensor) -> Tensor:  # sums each row's tokens; padding goes to an extra row, then dropped
            return values.new_zeros(len(target_counts) + 1, values.shape[1]).index_add(0, token_rows, values)[:-1]

        routings = by_row(choices.new_full((tokens, 1), len(router_logits)))
        return experts * (by_row(chances) * by_row(choices) * target_counts[:, None] / routings.square()).sum()


@dataclass(frozen=True)
class Method:
    """The shortcuts that are used to compute the loss. The defaults are the plain forward pass on padded rows."""

    packs: bool = False
    our_attention: bool = False
    builds_mask: bool = True
    needs_positions: bool = False  # under LongRoPE, padding must get position 0, or it would count in its row's length
    logit_transform: head.LogitTransform | None = None  # if the transform is known, the head runs in chunks
    balance: Balance | None = None
    warnings: tuple[str, ...] = ()

    def install(self, model: Any) -> Any:
        packing.repeat_heads_in_transformers()
        if self.our_attention:
            packing.set_attention(model, packing.ATTENTION)
        packing.rotate_by_row(model)
        head.install(model)
        model.loss_method = self
        return model

    def inputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs = batch["inputs"] | {"position_ids": batch["positions"]} if self.needs_positions else batch["inputs"]
        return inputs if self.builds_mask else packing.without_mask(inputs)

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        loss, output = self.cross_entropy(model, batch, summed=True)
        if self.balance is None:
            return loss
        aux_loss = self.balance.summed_loss(output.router_logits, batch["token_rows"], batch["terms"])
        return {"loss": loss + self.balance.weight * aux_loss, "aux_loss": aux_loss}

    def log_probs(self, model: Any, batch: dict[str, Any]) -> Tensor:
        losses, _ = self.cross_entropy(model, batch, summed=False)
        # Sum in fp64, so that the order of the additions cannot change the fp32 result.
        sums = losses.new_zeros(len(batch["terms"]), dtype=torch.float64)
        return -sums.index_add(0, batch["token_rows"][batch["target_indices"]], losses.double()).float()

    def cross_entropy(self, model: Any, batch: dict[str, Any], summed: bool) -> tuple[Tensor, Any]:
        indices, targets = batch["target_indices"], batch["targets"]
        return head.cross_entropy(model, self.inputs(batch), indices, targets, self.logit_transform, summed)


# Checking packing and the chunked head on a miniature of the model

VOCABULARY = 96  # the miniature's vocabulary size
SPAN = 4  # the miniature's sliding window, and any other length at which a model's behaviour changes
ROW_LENGTHS = (2 * SPAN + 1, SPAN - 1, 3 * SPAN + 2)
FASTEST_FIRST: list[dict[str, Any]] = [
    {"packs": True, "our_attention": True, "builds_mask": False},
    {"our_attention": True, "builds_mask": False},
    {"our_attention": True},
    {},
]
_proven: dict[Any, Method] = {}


def fastest_method(model: Any, max_length: int, may_pack: bool = True) -> Method:
    """Returns the fastest correct Method. It depends only on the model's class and config, so all ranks agree."""
    key = (type(model), model.config.to_json_string(), max_length, may_pack)
    if key not in _proven:
        # Use a new thread to escape the caller's autocast, default device and fake tensor mode, which are thread-local.
        with ThreadPoolExecutor(1) as thread:
            _proven[key] = thread.submit(_prove_quietly, model, max_length, may_pack).result()
    return _proven[key]


def _prove_quietly(model: Any, max_length: int, may_pack: bool) -> Method:
    balances = getattr(model.config.get_text_config(), "output_router_logits", False)
    has_longrope = any(getattr(module, "rope_type", None) == "longrope" for module in model.modules())
    plain = Method(needs_positions=has_longrope, balance=Balance.of(model) if balances else None)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # any warning would be about the miniature, not the real model
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            return _prove(_miniature(model, max_length), plain, may_pack)
    except Exception as error:  # this runs the model's own code, which may raise anything
        untried = (
            f"A small copy of the model could not be run ({first_line(error)}). So rows are padded and all logits "
            "are made, which is slower, and the loss is not checked against the model's own."
        )
        return replace(plain, warnings=(untried,))
    finally:
        logging.set_verbosity(verbosity)


def _prove(model: Any, plain: Method, may_pack: bool) -> Method:
    """Returns `plain` plus every shortcut whose results match running the model on one row at a time."""
    vocabulary = min(VOCABULARY, len(model.get_input_embeddings().weight))
    ids = [torch.randint(vocabulary, (1, length)) for length in ROW_LENGTHS]
    rows = [dict.fromkeys(("input_ids", "labels"), row[0].numpy()) for row in ids]
    own = [model(input_ids=row, labels=row, use_cache=False) for row in ids]
    own_loss: Any = sum(output.loss * (length - 1) for output, length in zip(own, ROW_LENGTHS, strict=True))
    notes = []
    if getattr(own[0], "aux_loss", None) is None:
        cause = "transformers computes none for it" if plain.balance else "its config's output_router_logits is false"
        plain = replace(plain, balance=None)
        if (unused := Balance.of(model)) and unused.weight:
            notes.append(f"This model's router gets no balancing loss, since {cause}.")

    layout = _fastest_layout(model, plain, rows, torch.cat([output.logits[0] for output in own]), may_pack)
    method = layout or plain
    batch = packing.collate(rows, method.packs)

    def loss_of(method: Method) -> Tensor:
        return method.loss(model, batch)["loss"] if method.balance else method.loss(model, batch)

    loss = loss_of(method)
    if layout is None:
        notes.append("Padding changes this model's outputs, so the result depends on plan.micro_batch.")
    elif not torch.allclose(loss, own_loss, rtol=2e-5):
        notes.append("This model's own loss is not just the next token's cross entropy. The rest is left out.")
    with suppress(Exception):  # the model may fail on the losses that the chunked head returns in place of logits
        chunked = replace(method, logit_transform=head.find_transform(model, method.inputs(batch)))
        if torch.allclose(loss_of(chunked), loss, rtol=2e-5):
            method = chunked
    return replace(method, warnings=tuple(notes))


def _fastest_layout(
    model: Any, plain: Method, rows: list[dict[str, np.ndarray]], own_logits: Tensor, may_pack: bool
) -> Method | None:
    """Installs and returns the fastest method under which batched rows get the same logits as alone, or else None."""
    own_attention = model.config._attn_implementation  # transformers has no public getter for the attention in use
    for shortcuts in FASTEST_FIRST if may_pack else FASTEST_FIRST[1:]:
        method = replace(plain, **shortcuts)
        batch = packing.collate(rows, method.packs)
        with suppress(Exception):
            packing.set_attention(model, own_attention)
            method.install(model)
            if method.our_attention and model.config._attn_implementation != packing.ATTENTION:
                continue  # this model's attention cannot be replaced
            logits = model(**method.inputs(batch)).logits.flatten(0, 1)[batch["token_rows"] < len(rows)]
            if (logits - own_logits).abs().max() <= 1e-3 * own_logits.std():
                return method
    return None


# Building the miniature. The patterns match config keys to shrink. The head dimension stays, since RoPE depends on it.

HEADS = re.compile(r"(num|n)_(attention_)?heads?|(decoder_)?attention_heads")
WIDTHS = re.compile(r"(attention_)?hidden_size|n_embd|d_model|(emb|embed|embedding)_(dim|size)|lru_width|mamba_d_ssm")
# index_n_heads is not shrunk: with fewer heads, the sparse-attention indexer's top-k scores would have ties.
PER_HEAD = re.compile(r"(?!index_n_).*heads|n_head|(mamba_|o_)?n?_?groups")
INNER = re.compile(r".*(intermediate|ffn|_inner|d_ff|dff|lora_rank|ff_dim).*|.*_experts")
WINDOWS = re.compile(r".*window(_size)?")
SPANS = re.compile(r".*(chunk_size|index_topk|floor_scale|original_max_position_embeddings)")


def _miniature(original: Any, max_length: int) -> Any:
    """Builds a tiny random model of the same architecture. It reads no weights of `original`, which may be 4-bit."""
    config = type(original.config).from_dict(_shrunk(original.config.to_dict(), max_length))
    # The model's constructor takes no kernel arguments, so set them on the config. None means SDPA where supported.
    config._attn_implementation = None if original.config._attn_implementation == "sdpa" else "eager"
    config._experts_implementation = "eager"  # the grouped matmul kernel supports only certain widths
    with no_init_weights():  # uninitialized weights take no RAM, so the layers dropped below cost none
        model = type(original)(config)
    _drop_repeated_layers(model)
    if model.num_parameters() > 10**8:
        raise ValueError("its config cannot be shrunk")
    model.float().initialize_weights()  # only for the buffers, since the parameters are redrawn below
    for parameter in model.parameters():  # the default tiny or zero weights would hide some layers' effect
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.5)
    return model.eval()


def _shrunk(config: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Shrinks a config to two attention heads, and all widths in proportion, so that they stay divisible."""
    counts = {str(key): value for key, value in config.items() if type(value) is int and value > 0}
    heads = [value for key, value in counts.items() if HEADS.fullmatch(key)]
    width = max((value for key, value in counts.items() if WIDTHS.fullmatch(key)), default=1)
    fraction = min(1, 2 / heads[0] if heads else 64 / width)

    def shrink(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, max_length)
        if isinstance(value, list):
            return [shrink(key, item) for item in value]
        if type(value) is not int or value <= 0:
            return value
        if WIDTHS.fullmatch(key) or PER_HEAD.fullmatch(key):
            return max(1, round(value * fraction))
        if INNER.fullmatch(key):
            return min(value, 32)
        if SPANS.fullmatch(key) or (WINDOWS.fullmatch(key) and value < max_length):
            return min(value, SPAN)
        if "vocab_size" in key:
            return min(value, VOCABULARY)
        return 1 if key.endswith(("pad_token_id", "bos_token_id", "eos_token_id")) else value

    return {key: shrink(str(key), value) for key, value in config.items()}


def _drop_repeated_layers(model: Any) -> None:
    """Shortens the stack of layers to the fewest that include every kind of layer, plus one more."""
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    stacks: Any = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth]
    if len(stacks) != 1:
        return
    layer_settings = [value for value in vars(config).values() if isinstance(value, list) and len(value) == depth]
    kinds = []  # a layer's kind is its modules' classes and flags, and its entries in the config's lists
    for index, layer in enumerate(stacks[0]):
        attributes = [value for part in layer.modules() for value in vars(part).values()]
        flags = [value for value in attributes if isinstance(value, bool | str | None)]
        kinds.append((list(map(type, layer.modules())), flags, [values[index] for values in layer_settings]))
    last_new = max(map(kinds.index, kinds))
    for values in (stacks[0], *layer_settings):
        del values[last_new + 2 :]
