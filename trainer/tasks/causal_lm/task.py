"""The causal_lm task."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.core.task import Rows, Task
from trainer.tasks import model_folder
from trainer.tasks.causal_lm import adapter, lora, proof, vocabulary
from trainer.tasks.causal_lm.base_model import BaseModel
from trainer.tasks.causal_lm.keys import ALL_LINEAR, LanguageData, LanguageModel
from trainer.tasks.causal_lm.method import Method, collate, transformer_in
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
    static_graph = True
    model_keys = LanguageModel  # a subclass of LanguageModel can add keys to `model`

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.settings = settings = adapter.resolve(self.model_keys.parse(model, "model"))
        self.data = LanguageData.parse(data, "data")
        self.base = BaseModel(settings)
        self.config = self.base.config
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        self.max_length = min(self.data.max_length, positions) if positions > 1 else self.data.max_length
        self.saves_frozen = not settings.lora_rank
        self.maps_weights = settings.init == "pretrained"

        shapes = self._read_base()
        self._experts = lora.fused_experts(shapes)
        rows = len(shapes.get_input_embeddings().weight)
        self.text = TextData(settings, self.data, self.max_length, rows)
        self._new_tokens = vocabulary.new_tokens(self.text)
        self.vocabulary = self.text.vocabulary = max(rows, vocabulary.token_count(self.text.tokenizer, rows))
        self._notes: dict[str, Any] = {}  # filled as needed, or by `recall` from a stored run
        self._in_run = False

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

    def loading_bytes(self) -> int:
        return self.base.loading_bytes() if self._experts or self.base.stored_format == "fp8" else 0

    def lighter_settings(self) -> list[dict[str, Any]]:
        adapted: dict[str, Any] = {} if self.lora else {"model.lora_rank": 16}
        qlora = adapted | {"model.quantize": "nf4"} if not self.base.in_4_bits else {}
        if self._experts and self.settings.lora_targets != ALL_LINEAR:  # which lets the experts go into 4 bits
            qlora["model.lora_targets"] = ALL_LINEAR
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
        if self.lora and self._experts:
            notes += lora.expert_warnings(CausalLM.build_skeleton(self), settings, self._experts)
        if markers := self._markers():
            names = ", ".join(self.text.tokenizer.convert_ids_to_tokens(markers))
            notes += [f"The base never trained the rows of {names:.200}, so the adapter trains those that are taught."]
        return notes + lora.warnings(settings)

    def notes(self) -> dict[str, Any]:
        return self._notes | self.text.taught() | {"markers": self._markers(), "base": self._base_digest()}

    def recall(self, notes: dict[str, Any] | None) -> None:
        self._in_run = True
        # Earlier releases stored no notes. Their runs have the text model alone, and experts in 16 bits.
        self._notes = {"markers": [], "text_class": True} if notes == {} else dict(notes or {})
        if self._notes.get("text_class"):
            self.base.auto_class, self.base.packs_experts = AutoModelForCausalLM, False
            self._read_base()

    def adapt_to_data(self, rows: Rows) -> bool:
        if "markers" in self._notes:  # a resumed run has them
            return False
        self._notes["markers"] = markers = self._find_markers(rows)
        if markers:
            terminal.say("The data teaches tokens that the base never trained, so the run is planned again with them.")
        return bool(markers)

    def export_model(self, model: Any, state: dict[str, Tensor], folder: Path) -> None:
        if self.settings.lora_rank:
            base = {"weights": self._base_digest(), "experts": self.base.packs_experts and "nf4"}
            adapter.save(model, state, folder, self.settings, base)
        else:
            model_folder.save(model, state, folder, self.settings)
        if self.text.tokenizer is not None:
            source = self.settings.tokenizer or self.settings.name
            vocabulary.save_tokenizer(self.text.tokenizer, [source], self.settings, folder)
        taught = self._notes | self.text.taught()  # `export` reads no data, and has only the stored notes
        vocabulary.save_stops(model, self.text.tokenizer, taught.get("stops", []), self.settings, folder)
        self.text.export(folder, taught.get("formats", {}))

    def _read_base(self) -> Any:
        shapes = self.base.shapes()
        self.method = proof.fastest_method(shapes, self.max_length)
        self.pads_rows = not self.method.packs
        self.lora = lora.lora_config(shapes, self.settings, self.base.towers(shapes), self.base.packs_experts)
        return shapes

    def _build(self, weights: bool) -> nn.Module:
        if self.settings.adapter and torch.get_default_device().type != "meta":
            adapter.require_same_base(self.settings)
        model = self.base.load(weights)
        vocabulary.grow(model, self.vocabulary, pretrained=self.settings.init == "pretrained")
        config = lora.with_rows(self.lora, model, self._new_tokens, self._markers())
        return lora.with_lora(self.method.install(model), config, self.settings)

    def _base_digest(self) -> str | None:
        if "base" not in self._notes and self.lora and self.settings.init == "pretrained":
            self._notes["base"] = model_folder.digest(self.settings.name, self.settings.revision)
        return self._notes.get("base")

    def _markers(self) -> list[int]:
        """The ids of the special tokens that the data teaches and the base never trained. LoRA trains their rows.

        Finding them takes the data and the weights, so a run starts with none, and a plan on its own guesses.
        """
        if "markers" not in self._notes and not self._in_run:
            self._notes["markers"] = self._find_markers(None)
        return self._notes.get("markers", [])

    def _find_markers(self, rows: Rows | None) -> list[int]:
        if not self.lora or self.settings.adapter or self.settings.init == "random" or self.text.tokenizer is None:
            return []
        with torch.device("cpu"):
            found = vocabulary.untrained_markers(self.base, self.text.tokenizer, rows)
        return sorted(found - set(self._new_tokens))

    def _method_of(self, model: Any) -> Method:
        """A subclass may have built another model, for which packing and the chunked head must be checked again."""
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
