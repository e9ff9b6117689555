"""How the loss of a micro-batch is computed: packed or padded rows, and whether our attention and head are used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention

from trainer.core.errors import BadInput
from trainer.tasks.causal_lm import attention, head
from trainer.tasks.causal_lm.encode import IGNORED


@dataclass(frozen=True)
class Balance:
    """The loss that spreads tokens evenly over a mixture's experts (Switch Transformer, equations 4 to 6)."""

    weight: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Any) -> "Balance | None":
        """What the model would add to its loss, if its config had `output_router_logits`."""
        settings = vars(model.config.get_text_config()) | vars(model)
        weight = settings.get("router_aux_loss_coef", settings.get("aux_loss_coef"))
        chosen = settings.get("num_experts_per_tok")
        return cls(weight, chosen) if weight is not None and chosen else None

    def summed_loss(self, router_logits: Sequence[Tensor], owners: Tensor, terms: Tensor) -> Tensor:
        """Each row's balance loss, times its target tokens. One loss for a micro-batch would depend on the plan."""
        experts = router_logits[0].shape[-1]
        chances, choices = (torch.zeros(len(owners), experts, device=owners.device) for _ in range(2))
        for logits in router_logits:
            chance = logits.reshape(-1, experts).float().softmax(-1)
            chances = chances + chance
            chosen = chance.detach().topk(self.experts_per_token).indices
            choices.scatter_add_(1, chosen, torch.ones_like(chosen, dtype=choices.dtype))

        def by_row(values: Tensor) -> Tensor:
            return values.new_zeros(len(terms) + 1, values.shape[1]).index_add(0, owners, values)[:-1]

        routings = by_row(choices.new_full((len(owners), 1), len(router_logits)))
        return experts * (by_row(chances) * by_row(choices) * terms[:, None] / routings.square()).sum()


@dataclass(frozen=True)
class Method:
    """The defaults are the model's plain forward pass on padded rows. proof.py finds what may replace them."""

    packs: bool = False
    our_attention: bool = False
    masks: bool = True  # transformers builds the attention's mask
    positions: bool = False  # padded rows need position_ids
    logits: head.Logits | None = None  # what the model does to the head's output. If that is known, the head is chunked
    balance: Balance | None = None
    warnings: tuple[str, ...] = ()

    def install(self, model: Any) -> Any:
        repeat_heads_in_transformers()
        if self.our_attention:
            set_attention(model, attention.NAME)
        _install_rotary(model)
        head.install(model)
        model.loss_method = self
        return model

    def inputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs = batch["inputs"] | ({"position_ids": batch["positions"]} if self.positions else {})
        return inputs if self.masks else attention.unmasked(inputs)

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        loss, output = self._cross_entropy(model, batch, summed=True)
        if self.balance is None:
            return loss
        aux_loss = self.balance.summed_loss(output.router_logits, batch["owners"], batch["terms"])
        return {"loss": loss + self.balance.weight * aux_loss, "aux_loss": aux_loss}

    def log_probs(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Each row's summed log-probability of its labels, in fp32."""
        losses, _ = self._cross_entropy(model, batch, summed=False)
        # In fp64, the order of the additions cannot change the fp32 result.
        sums = losses.new_zeros(len(batch["terms"]), dtype=torch.float64)
        return -sums.index_add(0, batch["owners"][batch["places"]], losses.double()).float()

    def _cross_entropy(self, model: Any, batch: dict[str, Any], summed: bool) -> tuple[Tensor, Any]:
        return head.cross_entropy(model, self.inputs(batch), batch["places"], batch["targets"], self.logits, summed)


def collate(rows: list[dict[str, np.ndarray]], packs: bool) -> dict[str, Any]:
    """Finds the target tokens' positions here, on the host, so that the step never waits for the GPU to count them."""

    def laid_out(parts: list[Any], padding: int) -> Tensor:
        tensors = [torch.as_tensor(part) for part in parts]
        return torch.cat(tensors)[None] if packs else pad_sequence(tensors, batch_first=True, padding_value=padding)

    lengths = [len(row["input_ids"]) for row in rows]
    following = [np.append(row["labels"][1:], IGNORED) for row in rows]
    targets = laid_out(following, IGNORED).flatten()
    places = (targets != IGNORED).nonzero().flatten()
    positions = laid_out([np.arange(length) for length in lengths], 0)
    owners = laid_out([np.full(length, number) for number, length in enumerate(lengths)], len(rows))
    inputs: dict[str, Any] = {"input_ids": laid_out([row["input_ids"] for row in rows], 0), "use_cache": False}
    if packs:
        inputs |= {"position_ids": positions, **attention.pack_inputs(lengths)}
    else:
        inputs["attention_mask"] = (owners < len(rows)).long()
    return {
        "inputs": inputs,
        "places": places,
        "targets": targets[places],
        "positions": positions,
        "owners": owners.flatten(),  # each token's row; the padding's is one past the last
        "terms": torch.tensor([np.count_nonzero(labels != IGNORED) for labels in following]),
    }


def set_attention(model: Any, name: str) -> None:
    """Sets the attention of the text model only, since a vision or audio tower may not support it."""
    model.set_attn_implementation(
        {"": name, "text_config": name} if "text_config" in model.config.sub_configs else name
    )


def repeat_heads_in_transformers() -> None:
    """Has transformers repeat grouped heads below capability 8, where SDPA takes them only in its quadratic kernel."""
    if torch.cuda.is_initialized() and torch.cuda.get_device_capability() < (8, 0):
        sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False


def transformer_in(model: nn.Module) -> Any:
    """The model itself, or the one that its adapter wraps."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise BadInput(f"build_model gave a {type(model).__name__}, where CausalLM's loss needs a transformers model.")


def _install_rotary(model: nn.Module) -> None:
    """Makes rotary embeddings that depend on the input's length use each row's own length."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind == "dynamic":  # it would wait for the GPU to check for overlong rows, and we have none
            module.rope_type = "default"  # type: ignore[assignment]
        if kind == "longrope" and not hasattr(module, "goes_by_rows"):
            module.register_forward_hook(_each_row_by_its_length, with_kwargs=True)
            module.goes_by_rows = True  # type: ignore[assignment]


def needs_positions(model: nn.Module) -> bool:
    """Padding must be given position 0, or it would count towards its row's length."""
    return any(getattr(module, "rope_type", None) == "longrope" for module in model.modules())


def _each_row_by_its_length(module: Any, args: Any, kwargs: Any, long: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """LongRoPE takes its long factors for a whole batch if one row is past the original length."""
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    original = module.config.rope_parameters["original_max_position_embeddings"]
    short = module.forward(args[0], positions.clamp(max=original - 1))
    rows = (positions == 0).cumsum(-1)
    last = positions.new_zeros(len(rows), rows.shape[1] + 1).scatter_reduce(1, rows, positions, "amax").gather(1, rows)
    return tuple(torch.where((last >= original)[..., None], *pair) for pair in zip(long, short, strict=True))
