"""Loads the base model that the `model` keys name, in 16 or 4 bits and with no adapter, and grows its embeddings."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers import HfQuantizer

from trainer.core.errors import BadInput
from trainer.core.precision import quantized_layers
from trainer.core.torch_utils import require_bitsandbytes
from trainer.tasks import model_folder, quantized
from trainer.tasks.causal_lm import lora
from trainer.tasks.causal_lm.keys import LanguageModel

ROUTERS = {"gate", "router"}  # never quantized: MoE routers are tiny, and rounding would send tokens to other experts
READ_BY_MAMBA = {"x_proj", "dt_proj", "out_proj"}  # never quantized, since Mamba's kernels read their raw weights
# Host bytes per element while transformers converts a fused expert weight on loading; counted from its MXFP4 code.
CONVERTING_BYTES = 8
SAMPLED_ROWS = 256  # how many embedding rows are sampled to estimate the median distance between two rows
# An embedding row is untrained if another is within this fraction of the median distance. Measured on SmolLM2-135M and
# pythia: untrained rows lie within 0.021 of another, and trained ones at least 0.12 away.
UNTRAINED = 0.05


class BaseModel:
    """Builds the base model. Training, `predict` and `export --merge` all use it, so an adapter gets the same base."""

    def __init__(self, settings: LanguageModel) -> None:
        self.settings = settings
        self.config = model_folder.load_config(settings.name, settings, settings.revision, settings.config)
        self.stored_format = _stored_format(self.config, settings)
        self.in_4_bits = bool(settings.quantize) or self.stored_format == "bitsandbytes"
        self.auto_class = _auto_class(self.config, settings)
        quantizes = self.in_4_bits and self.stored_format != "bitsandbytes"
        self.quantizes_experts = quantizes and lora.leaves_experts_frozen(self.shapes(), settings)

    def load(self) -> Any:
        """Loads the base. Weights are quantized one at a time on the rank's GPU, so the 16-bit model need not fit."""
        if not self.in_4_bits:
            return self.as_stored()
        quantization = self._quantization()
        if model_folder.on_meta() or self.settings.init == "random":
            model = quantized.pack_linear_layers(self.shapes(), quantization)
            if not model_folder.on_meta():
                quantized.fill_randomly(model, self.quantizes_experts)
        elif self.quantizes_experts:  # transformers would load all the experts onto the GPU without quantizing them
            with quantized.converting_experts(quantized.pack):
                model = quantized.pack_linear_layers(self.as_stored(), quantization)
        elif self.stored_format == "bitsandbytes":
            model = self.as_stored(device_map={"": quantized.loading_device()})
        else:
            model = self.as_stored(device_map={"": quantized.loading_device()}, quantization_config=quantization)
        if self.quantizes_experts:
            quantized.quantize_experts(model)
        # Stop bitsandbytes from repacking the weights for its bf16 CPU kernel, which has no backward pass.
        for layer in quantized_layers(model):
            layer.support_avx512bf16_for_cpu = False
        return model

    def as_stored(self, **options: Any) -> Any:
        """Loads the model without applying `model.quantize`, and freezes any vision or audio encoder."""
        config, settings = copy.deepcopy(self.config), self.settings
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            config._attn_implementation = "eager"  # SDPA cannot soft-cap the attention scores
        model = model_folder.load_model(self.auto_class, config, settings, revision=settings.revision, **options)
        for tower in self.towers(model):
            model.get_submodule(tower).requires_grad_(False)
            model.missing_weights = {name for name in model.missing_weights if not name.startswith(f"{tower}.")}
        if model_folder.on_meta():  # if a subclass adds tokens, meta embeddings have no mean to start the new rows from
            model.resize_token_embeddings = partial(model.resize_token_embeddings, mean_resizing=False)
        return model

    def shapes(self) -> Any:
        """The model on the meta device, with no layer in 4 bits."""
        with torch.device("meta"):
            return self.as_stored()

    def towers(self, model: Any) -> list[str]:
        """Returns the paths of a multimodal model's modules that text never passes through, like a vision encoder."""
        if self.auto_class is AutoModelForCausalLM:
            return []
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        towers: list[str] = []
        for path, module in model.named_modules():
            own = set(module.parameters())
            if own and not own & text and not any(path.startswith(f"{tower}.") for tower in towers):
                towers.append(path)
        return towers

    def loading_bytes(self) -> int:
        """Returns the host RAM for weights that loading converts, and so cannot leave memory-mapped."""
        shapes = self.shapes()
        experts = [getattr(module, name).numel() for module, name in quantized.fused_experts(shapes)]
        if self.quantizes_experts:
            return CONVERTING_BYTES * max(experts)
        if self.stored_format == "fp8":
            return 2 * shapes.num_parameters()
        # Most checkpoints store each expert separately, and transformers copies them into one fused tensor.
        joins = any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(shapes))
        return 2 * sum(experts) if self.stored_format == "mxfp4" or (joins and not self.in_4_bits) else 0

    def untrained_tokens(self, tokenizer: Any, download: bool) -> set[int]:
        """Returns the ids of the added tokens whose embedding row or output head row the base never trained.

        Such rows all got the same updates, so each is almost equal to another, or to zero. The head then cannot
        tell their tokens apart, no matter what an adapter on the other layers learns.
        """
        model, stored = self.shapes(), model_folder.stored_tensors(self.settings.name, self.settings.revision, download)
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        keys = {key for key, weight in model.named_parameters(remove_duplicate=False) if weight in embeddings}
        loaded_as, _ = model_folder.loaded_names(model, stored, model.state_dict())
        found: set[int] = set()
        for name, weight in stored.items():
            if loaded_as[name] in keys and weight.is_floating_point():
                added = [token for token in tokenizer.added_tokens_decoder if token < len(weight)]
                spare = list(range(len(tokenizer), len(weight))[:SAMPLED_ROWS])  # padding rows that no token uses
                rows = F.pad(weight[added + spare].float(), (0, 0, 0, 1))  # appends a row of zeros
                nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
                usual = torch.pdist(weight[:: max(1, len(weight) // SAMPLED_ROWS)].float()).median()
                found |= {token for row, token in enumerate(added) if nearest[row] < UNTRAINED * usual}
        return found

    def _quantization(self) -> Any:
        if self.stored_format == "bitsandbytes":
            return BitsAndBytesConfig.from_dict(self.config.quantization_config)
        settings, shapes = self.settings, self.shapes()
        trained_whole = lora.saved_config(settings).modules_to_save if settings.adapter else settings.lora_train
        skipped = lora.modules_ending(shapes, trained_whole) + self.towers(shapes)
        for path, module in shapes.named_modules():
            is_mamba = hasattr(module, "A_log") and hasattr(module, "D")
            unsuited = ROUTERS | READ_BY_MAMBA if is_mamba else ROUTERS
            skipped += [f"{path}.{name}" for name, _ in module.named_children() if name in unsuited]
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=HfQuantizer.get_modules_to_not_convert(shapes, skipped, add_default_skips=True),
        )


def _auto_class(config: Any, settings: LanguageModel) -> Any:
    """Returns the auto class for the architecture that the config names, since an inference server loads that one."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if not multimodal or multimodal not in (config.architectures or [multimodal]) or config.is_encoder_decoder:
        return AutoModelForCausalLM
    # An adapter that was trained on a multimodal model's text-only class fits only that class.
    text_only = any(key.startswith("base_model.model.model.layers.") for key in lora.saved_weights(settings))
    return AutoModelForCausalLM if text_only else AutoModelForImageTextToText


def _stored_format(config: Any, settings: LanguageModel) -> str | None:
    """Returns the checkpoint's quantization format, or None. Edits `config` so that FP8 and MXFP4 load in 16 bits."""
    stored = getattr(config, "quantization_config", None) or {}
    in_4_bits = stored.get("load_in_4bit")
    method = "bitsandbytes" if in_4_bits else stored.get("quant_method")
    if method == "mxfp4" or (method == "fp8" and not settings.quantize):
        config.quantization_config = stored | {"dequantize": True}
    elif stored and not in_4_bits:
        raise BadInput(
            f"model.name: {settings.name} is quantized with {method}, but not in bitsandbytes' "
            "4 bits. Name the model's 16-bit checkpoint, with model.quantize=nf4."
        )
    if in_4_bits and settings.quantize and stored.get("bnb_4bit_quant_type") != settings.quantize:
        raise BadInput(f"model.quantize is nf4, but {settings.name} is already in fp4. Leave model.quantize out.")
    if in_4_bits or settings.quantize:
        if not settings.lora_rank:
            cause = f"model.name: {settings.name} is" if in_4_bits else "model.quantize puts the weights"
            raise BadInput(f"{cause} in 4 bits, where they can only be frozen. Set model.lora_rank, say to 16.")
        require_bitsandbytes("A base in 4 bits")
    return method


def transformer_in(model: nn.Module) -> Any:
    """Returns the transformers model: `model` itself, or the one inside a wrapper such as peft's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise BadInput(f"build_model gave a {type(model).__name__}, where CausalLM's loss needs a transformers model.")


def token_count(tokenizer: Any, rows: int) -> int:
    """Returns the tokenizer's vocabulary size, or 0 with no tokenizer. `rows` is the embedding's number of rows."""
    if tokenizer is None:
        return 0
    # Gemma 3's text-only models have no embedding row for their tokenizer's last token, the image placeholder.
    return rows if getattr(tokenizer, "image_token_id", None) == rows == len(tokenizer) - 1 else len(tokenizer)


@torch.no_grad()
def grow_embeddings(model: Any, size: int, pretrained: bool) -> None:
    """Grows the embedding and the head to `size` rows. If `pretrained`, new rows start as the mean of the old ones."""
    old = len(model.get_input_embeddings().weight)
    if size > old:
        model.resize_token_embeddings(size, mean_resizing=False)  # mean_resizing copies the embedding twice in fp32
    if size > old and pretrained:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters(recurse=False):
                parameter[old:] = parameter[:old].mean(0)
