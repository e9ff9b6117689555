"""The causal_lm task."""

from functools import cached_property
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
from trainer.tasks.causal_lm import export, lora, packing
from trainer.tasks.causal_lm.base_model import BaseModel, grow_embeddings, token_count, transformer_in
from trainer.tasks.causal_lm.corpus import has_tokens
from trainer.tasks.causal_lm.keys import ALL_LINEAR, LanguageData, LanguageModel
from trainer.tasks.causal_lm.method import Method, fastest_method
from trainer.tasks.causal_lm.text import TextData


class CausalLM(Task):
    """Next-token prediction with a transformers model: full finetuning, LoRA, or LoRA on a 4-bit base (QLoRA).

    To change the objective, override `loss`, and return a sum over the batch. `log_probs` gives each row's
    log-probability without the full logits. Both take a batch from `collate`, in which rows may be packed end to end.
    To change the model, override `build_model` and edit what `super().build_model()` returns. The planner calls it
    on the meta device, so it must not need the weights' values.

    `settings` and `data` hold the recipe's `model` and `data` keys, `config` is the model's, and `text.tokenizer` is
    the tokenizer. When continuing from an adapter, `settings.name` is its base and `settings.adapter` its folder.
    """

    size_unit = "tokens"
    static_graph = True
    model_keys = LanguageModel  # a subclass of LanguageModel can add keys to `model`

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.settings = settings = lora.resolve(self.model_keys.parse(model, "model"))
        self.data = LanguageData.parse(data, "data")
        self.base = BaseModel(settings)
        self.config = self.base.config
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        self.max_length = min(self.data.max_length, positions) if positions > 1 else self.data.max_length
        self.saves_frozen = not settings.lora_rank
        self.maps_weights = settings.init == "pretrained"

        shapes = self._read_base()
        self._experts = lora.expert_names(shapes)
        rows = len(shapes.get_input_embeddings().weight)
        self.text = TextData(settings, self.data, self.max_length, rows)
        self._new_tokens = self._find_new_tokens(rows)
        self.vocabulary = self.text.vocabulary = max(rows, token_count(self.text.tokenizer, rows))
        self._notes: dict[str, Any] = {}  # a stored run's notes, set by `recall`

    def build_model(self) -> nn.Module:
        if self.settings.adapter and not model_folder.on_meta():
            lora.require_same_base(self.settings)
        model = self.base.load()
        grow_embeddings(model, self.vocabulary, pretrained=self.settings.init == "pretrained")
        self.method.install(model)
        if self.lora is None:
            return model
        config = lora.with_trained_tokens(self.lora, model, self._new_tokens, self._markers)
        return lora.attach(model, config, self.settings)

    def dataset(self, split: str) -> Any:
        return self.text.dataset(split)

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        """Returns the summed loss, or a dict of "loss" and "aux_loss" if the model has a load-balancing loss."""
        return self._method_of(transformer_in(model)).loss(model, batch)

    def log_probs(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Each row's summed log-probability of its labels, in fp32. `batch` is from `collate`."""
        return self._method_of(transformer_in(model)).log_probs(model, batch)

    def collate(self, rows: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        return packing.collate(rows, self.method.packs)

    def row_sizes(self, dataset: Any) -> np.ndarray:
        return self.text.row_sizes(dataset)

    def loss_terms(self, dataset: Any) -> np.ndarray:
        return self.text.loss_terms(dataset)

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        return self.text.row_keys(dataset)

    # For the planner

    def build_skeleton(self) -> nn.Module:
        """Builds the model on the meta device, ignoring a subclass's changes, so the planner can tell them apart."""
        with torch.device("meta"):
            return CausalLM.build_model(self)

    def largest_row(self) -> tuple[Any, int]:
        return dict.fromkeys(("input_ids", "labels"), np.ones(self.max_length, dtype=np.int64)), self.max_length

    def reading_bytes(self) -> int:
        return self.text.reading_bytes()

    def loading_bytes(self) -> int:
        return self.base.loading_bytes() if self._experts or self.base.stored_format == "fp8" else 0

    def lighter_settings(self) -> list[dict[str, Any]]:
        adapted: dict[str, Any] = {} if self.lora else {"model.lora_rank": 16}
        qlora = {} if self.base.in_4_bits else adapted | {"model.quantize": "nf4"}
        if self._experts and self.settings.lora_targets != ALL_LINEAR:  # experts with no adapter can be quantized
            qlora["model.lora_targets"] = ALL_LINEAR
        step = 64 if self.max_length > 256 else 8
        shorter = {"data.max_length": range(step, self.max_length, step)}
        return [adapted, qlora, shorter, adapted | shorter, qlora | shorter]

    def plan_warnings(self) -> list[str]:
        notes = [*self.method.warnings, *self.text.warnings()]
        if self.max_length < self.data.max_length:
            notes.append(f"data.max_length is lowered to {self.max_length}, since the model has no more positions.")
        if self.settings.revision and Path(self.settings.name).is_dir():
            notes.append(f"model.revision is not used, since {self.settings.name} is a folder.")
        if self.lora and self._experts:
            notes += lora.expert_warnings(CausalLM.build_skeleton(self), self.settings, self._experts)
        if self._markers:
            names = ", ".join(self.text.tokenizer.convert_ids_to_tokens(self._markers))
            notes.append(f"The base never trained the embeddings of {names:.200}, so the adapter trains them.")
        return notes + lora.plan_warnings(self.settings)

    # For the run folder

    def file_digests(self) -> dict[str, str]:
        return self.text.file_digests()

    def data_fingerprint(self, dataset: Any) -> str:
        return self.text.fingerprint(dataset)

    def notes(self) -> dict[str, Any]:
        return self._notes | self.text.taught() | {"markers": self._markers, "base": self._base_digest()}

    def recall(self, notes: dict[str, Any] | None) -> None:
        # Empty notes mean a run of an earlier release, which used the text-only model class and 16-bit experts.
        self._notes = {"markers": [], "text_class": True} if notes == {} else dict(notes or {})
        self._markers = self._notes.get("markers", [])  # in a new run, `adapt_to_data` finds these tokens later
        if self._notes.get("text_class"):
            self.base.auto_class = AutoModelForCausalLM
            self.base.quantizes_experts = False
            self._read_base()

    def adapt_to_data(self, rows: Rows) -> bool:
        if "markers" in self._notes:
            return False
        untrained, taught = self._untrained_tokens(download=True), set()
        if untrained and has_tokens(rows[0]):  # a subclass's rows may have no labels to search
            for index in range(len(rows)):
                taught |= untrained.intersection(np.ravel(rows[index]["labels"]).tolist())
        self._markers = sorted(taught)
        if taught:
            terminal.say("The data teaches tokens that the base never trained, so the run is planned again with them.")
        return bool(taught)

    def export_model(self, model: Any, state: dict[str, Tensor], folder: Path) -> None:
        settings, tokenizer = self.settings, self.text.tokenizer
        if settings.lora_rank:
            base = {"weights": self._base_digest(), "experts": "nf4" if self.base.quantizes_experts else None}
            lora.save(model, state, folder, settings, base)
        else:
            model_folder.save(model, state, folder, settings)
        if tokenizer is not None:
            export.save_tokenizer(tokenizer, [settings.tokenizer or settings.name], settings, folder)
        taught = self._notes | self.text.taught()  # `export` reads no data, so it relies on the stored notes
        export.save_stops(model, tokenizer, taught.get("stops", []), settings, folder)
        self.text.export(folder, taught.get("formats", {}))

    def _read_base(self) -> Any:
        shapes = self.base.shapes()
        self.method = fastest_method(shapes, self.max_length)
        self.pads_rows = not self.method.packs
        self.lora = lora.make_config(shapes, self.settings, self.base.towers(shapes), self.base.quantizes_experts)
        return shapes

    def _method_of(self, model: Any) -> Method:
        """Returns the model's Method. If a subclass built a different model, its shortcuts are checked first."""
        if not hasattr(model, "loss_method"):
            method = fastest_method(model, self.max_length, may_pack=self.method.packs)
            if method.packs != self.method.packs:
                raise BadInput(
                    f"build_model gave a {type(model).__name__}, whose rows cannot be packed as those of "
                    f"{self.settings.name} are. Set model.name to a folder with this model's config."
                )
            method.install(model)
        return model.loss_method

    def _base_digest(self) -> str | None:
        """Returns the digest of the base weights under an adapter, as they were when the run began."""
        if "base" not in self._notes and self.lora and self.settings.init == "pretrained":
            self._notes["base"] = model_folder.digest(self.settings.name, self.settings.revision)
        return self._notes.get("base")

    def _find_new_tokens(self, rows: int) -> range:
        """Returns the token ids that model.tokenizer adds. They may be below `rows`, as many embeddings are padded."""
        settings, adapters_own = self.settings, lora.tokenizer_in(self.settings.adapter)
        known = count = token_count(self.text.tokenizer, rows)
        if settings.tokenizer != adapters_own:
            before = settings.model_copy(update={"tokenizer": adapters_own, "chat_template": None})
            known = token_count(TextData(before, self.data, self.max_length, rows).tokenizer, rows) or rows
        new = range(known if adapters_own else min(known, rows), count)
        if new and settings.adapter:
            raise BadInput(
                f"The tokenizer has {len(new)} tokens that the adapter {settings.adapter} has no rows for. Merge the "
                "adapter into its base with `export --merge`, and set model.name to the result."
            )
        return new

    @cached_property
    def _markers(self) -> list[int]:
        """The special tokens that are targets in the data but untrained in the base. LoRA trains their embeddings.

        A run finds them in its data. Planning alone reads no data, so this default looks in the chat template instead.
        """
        tokenizer, untrained = self.text.tokenizer, self._untrained_tokens(download=False)
        written = f"{tokenizer.chat_template} {tokenizer.eos_token}" if untrained else ""
        return sorted(token for token in untrained if tokenizer.convert_ids_to_tokens(token) in written)

    def _untrained_tokens(self, download: bool) -> set[int]:
        if not self.lora or self.settings.adapter or self.settings.init == "random" or self.text.tokenizer is None:
            return set()
        with torch.device("cpu"):
            return self.base.untrained_tokens(self.text.tokenizer, download) - set(self._new_tokens)
