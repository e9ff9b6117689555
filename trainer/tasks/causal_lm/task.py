"""The causal_lm task."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.errors import BadInput
from trainer.tasks import model_folder
from trainer.tasks.base import Task
from trainer.tasks.causal_lm import adapter, lora, proof, vocabulary
from trainer.tasks.causal_lm.base_model import BaseModel
from trainer.tasks.causal_lm.data_keys import LanguageData
from trainer.tasks.causal_lm.method import Method, collate, transformer_in
from trainer.tasks.causal_lm.model_keys import LanguageModel
from trainer.tasks.causal_lm.text import TextData


class CausalLM(Task):
    """Next-token prediction with a transformers model: whole, with LoRA, or with LoRA on a 4-bit base.

    To change the objective, override `loss`, and return a sum over the batch. `log_probs` gives each row's
    log-probability without the full logits. Both take a batch from `collate`, in which rows may be packed end to end.
    To change the model, override `build_model` and edit what `super().build_model()` returns. The planner calls it
    on the meta device, so it must not need the weights' values.

    `settings` and `data` hold the recipe's `model` and `data` keys, `config` is the model's, and `text.tokenizer` is
    the tokenizer. With an adapter to go on from, `settings.name` is its base and `settings.adapter` its folder.
    """

    size_unit = "tokens"
    model_keys = LanguageModel  # a subclass of it adds keys to `model`

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.settings = settings = adapter.resolve(self.model_keys.parse(model, "model"))
        self.data = LanguageData.parse(data, "data")
        self.base = BaseModel(settings)
        self.config = self.base.config
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        self.max_length = min(self.data.max_length, positions) if positions > 1 else self.data.max_length
        self.saves_frozen = not settings.lora_rank
        self.maps_weights = settings.init == "pretrained"

        shapes = self.base.shapes()
        self.method = proof.fastest_method(shapes, self.max_length)
        self.pads_rows = not self.method.packs
        self._has_experts = bool(lora.fused_experts(shapes))

        rows = len(shapes.get_input_embeddings().weight)
        self.text = TextData(settings, self.data, self.max_length, rows)
        self.lora = lora.lora_config(shapes, settings, vocabulary.new_tokens(self.text))
        self.vocabulary = self.text.vocabulary = max(rows, vocabulary.token_count(self.text.tokenizer, rows))

    def build_model(self) -> nn.Module:
        return self._build(weights=True)

    def dataset(self, split: str) -> Any:
        return self.text.dataset(split)

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        """A tensor. For a mixture of experts that balances its router, a dict of "loss" and "aux_loss"."""
        return self._method_of(transformer_in(model)).loss(model, batch)

    def log_probs(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Each row's summed log-probability of its labels, without the full logits. `batch` is from `collate`."""
        return self._method_of(transformer_in(model)).log_probs(model, batch)

    def collate(self, rows: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        return collate(rows, self.method.packs)

    def row_sizes(self, dataset: Any) -> np.ndarray:
        return self.text.row_sizes(dataset)

    def loss_terms(self, dataset: Any) -> np.ndarray:
        return self.text.loss_terms(dataset)

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        return self.text.row_keys(dataset)

    def file_digests(self) -> dict[str, str]:
        return self.text.file_digests()

    def data_fingerprint(self, dataset: Any) -> str:
        return self.text.fingerprint(dataset)

    def build_skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self._build(weights=False)

    def largest_row(self) -> tuple[Any, int]:
        return _full_row(self.max_length), self.max_length

    def reading_bytes(self) -> int:
        return self.text.reading_bytes()

    def lighter_settings(self) -> list[dict[str, Any]]:
        adapted = {} if self.lora else {"model.lora_rank": 16}
        can_quantize = not hasattr(self.config, "quantization_config") and not self.base.quantization
        qlora = adapted | {"model.quantize": "nf4"} if can_quantize else {}
        step = 64 if self.max_length > 256 else 8
        shorter = {"data.max_length": range(step, self.max_length, step)}
        return [adapted, qlora, shorter, adapted | shorter, qlora | shorter]

    def plan_warnings(self) -> list[str]:
        settings, notes = self.settings, [*self.method.warnings, *self.text.warnings()]
        if self.max_length < self.data.max_length:
            notes += [
                f"data.max_length is lowered to {self.max_length}, which is all the positions that the model has."
            ]
        if settings.revision and Path(settings.name).is_dir():
            notes += [f"model.revision is not used, since {settings.name} is a folder."]
        if self.lora and self._has_experts:
            notes += lora.expert_warnings(CausalLM.build_skeleton(self), settings)
        return notes + lora.warnings(settings)

    def export_model(self, model: Any, state: dict[str, Tensor], folder: Path) -> None:
        if self.settings.lora_rank:
            adapter.save(model, state, folder, self.settings)
        else:
            model_folder.save(model, state, folder, self.settings)
        vocabulary.save_tokenizer(self.text.tokenizer, self.settings, folder)
        vocabulary.save_stops(model, self.text.tokenizer, self.text.export(folder), self.settings, folder)

    def _build(self, weights: bool) -> nn.Module:
        model = self.base.load(weights)
        vocabulary.grow(model, self.vocabulary, pretrained=self.settings.init == "pretrained")
        return lora.with_lora(self.method.install(model), self.lora, self.settings)

    def _method_of(self, model: Any) -> Method:
        """A subclass may have built a model of its own, which then needs a proof of its own."""
        if not hasattr(model, "loss_method"):
            method = proof.fastest_method(model, self.max_length, may_pack=self.method.packs)
            if method.packs != self.method.packs:
                raise BadInput(
                    f"build_model gave a {type(model).__name__}, whose rows cannot be packed as those of "
                    f"{self.settings.name} are. Set model.name to a folder with this model's config."
                )
            method.install(model)
        return model.loss_method


def _full_row(length: int) -> dict[str, np.ndarray]:
    return dict.fromkeys(("input_ids", "labels"), np.ones(length, dtype=np.int64))
