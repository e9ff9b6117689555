"""Direct Preference Optimization (Rafailov et al., 2023) with LoRA. The reference is the model with its adapter off."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import trainer
from trainer.tasks.causal_lm.encode import IGNORED
from trainer.tasks.causal_lm.pairs import PairEncoder, unpair
from trainer.utils.schema import Size


class DPOKeys(trainer.CausalLM.model_keys):
    beta: Size = 0.1  # the higher, the closer the model stays to the reference


class DPO(trainer.CausalLM):
    """Each row is a preference pair: the chosen text followed by the rejected text."""

    model_keys = DPOKeys

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        super().__init__(model, data)
        if not self.settings.lora_rank:
            raise trainer.BadInput("DPO's reference is the model with its adapter off. Set model.lora_rank above 0.")
        if self.settings.adapter:
            raise trainer.BadInput(
                f"DPO's reference is the model with its adapter off, and would lack what {self.settings.adapter} has "
                "learned. Merge that with `export RUN OUT --merge`, and set model.name to OUT."
            )
        self.text.encoder_class = PairEncoder

        # Dropout in the base model would make the reference noisy, so turn it off unless model.config sets it.
        config = self.config.get_text_config()
        rates = [key for key, rate in vars(config).items() if rate and key.endswith(("dropout", "pdrop"))]
        self.without_dropout = [key for key in rates if key not in self.settings.config]
        config.update(dict.fromkeys(self.without_dropout, 0.0))

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        with torch.no_grad(), model.disable_adapter():
            reference = self.log_probs(model, batch)
        rewards = self.settings.beta * (self.log_probs(model, batch) - reference)
        chosen, rejected = rewards[0::2], rewards[1::2]
        return {
            "loss": -F.logsigmoid(chosen - rejected).sum(),
            "accuracy": (chosen > rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
        }

    def collate(self, rows: list[Any]) -> dict[str, Any]:
        """Batches the texts in the order chosen, rejected, chosen, rejected. They are packed if the model allows it."""
        return super().collate([text for pair in rows for text in unpair(pair)])

    def loss_terms(self, dataset: Any) -> np.ndarray:
        """Counts one target for each pair, so that the step's loss is a mean over pairs and not over tokens."""
        return np.ones(len(dataset), dtype=np.int64)

    # For the planner

    def row_sizes(self, dataset: Any) -> np.ndarray:
        if self.pads_rows:  # both texts of a pair are padded to the longer one
            return np.array([2 * max(len(text["input_ids"]) for text in unpair(pair)) for pair in dataset])
        return super().row_sizes(dataset)

    def largest_row(self) -> tuple[Any, int]:
        text, size = super().largest_row()
        labels = np.append(IGNORED, text["labels"][1:])
        return {"input_ids": np.tile(text["input_ids"], 2), "labels": np.tile(labels, 2)}, 2 * size

    def plan_warnings(self) -> list[str]:
        warnings = super().plan_warnings()
        if self.without_dropout:
            warnings.append(f"DPO sets the model's {', '.join(self.without_dropout)} to 0. model.config can set them.")
        if self.method.balance:
            warnings.append("DPO does not add the router's balancing loss.")
        return warnings
