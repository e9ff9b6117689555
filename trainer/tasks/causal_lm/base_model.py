"""The transformers model that the `model` keys name, in 16 bits or in 4, before any adapter is put on it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers import AutoHfQuantizer, HfQuantizer

from trainer.core.compat import require_bitsandbytes
from trainer.core.errors import BadInput
from trainer.core.precision import quantized_layers
from trainer.tasks import pretrained, quantized
from trainer.tasks.causal_lm import adapter, lora
from trainer.tasks.causal_lm.keys import LanguageModel

ROUTERS = {"gate", "router"}  # they are tiny, and rounding would send tokens to other experts
READ_BY_MAMBA = {"x_proj", "dt_proj", "out_proj"}  # its kernels take these layers' weights as plain matrices
CONVERTING_BYTES = 8  # RAM for each element of a fused weight while it loads, counted from transformers' MXFP4 code


class BaseModel:
    """A run, `predict` and `export --merge` all build the base here, so an adapter always gets the same one."""

    def __init__(self, settings: LanguageModel) -> None:
        self.settings = settings
        self.config = pretrained.load_config(settings.name, settings, settings.revision, settings.config)
        self.stored_format = _check_quantization(self.config, settings)
        self.in_4_bits = bool(settings.quantize) or self.stored_format == "bitsandbytes"
        self.auto_class = AutoModelForCausalLM if adapter.is_for_text_class(settings) else auto_class_of(self.config)
        quantizes = bool(settings.quantize) and self.stored_format != "bitsandbytes"
        self.packs_experts = quantizes and lora.leaves_experts_alone(self.shapes(), settings)

    def shapes(self) -> Any:
        """The model on the meta device, with no layer in 4 bits."""
        with torch.device("meta"):
            return self.as_stored(weights=False)

    def towers(self, model: Any) -> list[str]:
        """The modules of a multimodal model that text never reaches, such as its vision encoder."""
        if self.auto_class is AutoModelForCausalLM:
            return []
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        found: list[str] = []
        for path, module in model.named_modules():
            own = set(module.parameters())
            if own and not own & text and not path.startswith(tuple(f"{tower}." for tower in found)):
                found.append(path)
        return found

    def load(self, weights: bool = True) -> Any:
        """4-bit weights are made on the rank's GPU, one at a time, so the 16-bit model never has to fit anywhere."""
        if not self.in_4_bits:
            return self.as_stored(weights)
        shapes_only, quantization = torch.get_default_device().type == "meta", self._quantization()
        if shapes_only or self.settings.init == "random":
            model = _with_4_bit_layers(self.shapes(), quantization)
            quantized.pack_shapes(model)
            model = model if shapes_only else _fill_randomly(model, self.packs_experts)
        elif self.stored_format == "bitsandbytes":
            model = self.as_stored(device_map={"": quantized.loading_device()})
        elif self.packs_experts:  # transformers quantizes linear layers alone, and would put the experts on the GPU
            with converting_experts(quantized.pack):
                model = _quantize_linear_layers(self.as_stored(), quantization)
        else:
            model = self.as_stored(device_map={"": quantized.loading_device()}, quantization_config=quantization)
        if self.packs_experts:
            quantized.pack_experts(model)
        return model

    def as_stored(self, weights: bool = True, **options: Any) -> Any:
        config, settings = copy.deepcopy(self.config), self.settings
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            config._attn_implementation = "eager"  # SDPA cannot soft-cap the attention scores
        options["revision"] = settings.revision
        model = pretrained.load_model(self.auto_class, settings.name, config, settings, weights, **options)
        for tower in self.towers(model):
            model.get_submodule(tower).requires_grad_(False)
            model.missing_weights = {name for name in model.missing_weights if not name.startswith(f"{tower}.")}
        return model

    def loading_bytes(self) -> int:
        """The host RAM that loading takes for weights that cannot stay mapped from their files."""
        shapes = self.shapes()
        experts = [getattr(module, name).numel() for module, name in quantized.fused_weights(shapes)]
        if self.packs_experts:
            return CONVERTING_BYTES * max(experts)
        if self.stored_format == "fp8":
            return 2 * shapes.num_parameters()
        # Most checkpoints store each expert apart, and transformers joins them.
        joins = any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(shapes))
        return 2 * sum(experts) if self.stored_format == "mxfp4" or (joins and not self.in_4_bits) else 0

    def _quantization(self) -> Any:
        if self.stored_format == "bitsandbytes":
            return BitsAndBytesConfig.from_dict(self.config.quantization_config)
        settings, shapes = self.settings, self.shapes()
        whole = adapter.read_config(settings).modules_to_save if settings.adapter else settings.lora_train
        skipped = lora.trained_whole(shapes, whole or []) + _unsuited(shapes) + self.towers(shapes)
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=HfQuantizer.get_modules_to_not_convert(shapes, skipped, add_default_skips=True),
        )


def auto_class_of(config: Any) -> Any:
    """The auto class for the architecture that the config names, which is the one that a server loads."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_named = multimodal and multimodal in (config.architectures or [multimodal])
    return AutoModelForImageTextToText if is_named and not config.is_encoder_decoder else AutoModelForCausalLM


@contextmanager
def converting_experts(convert: Callable[[Tensor], nn.Parameter]) -> Iterator[None]:
    """Converts each fused weight as it loads, since all layers' experts may not fit in RAM in 16 bits."""

    def replace(module: nn.Module, _name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if not (getattr(weight, "_is_hf_initialized", False) and quantized.is_fused(module, weight)):
            return None
        converted: Any = convert(weight.data)  # type: ignore[union-attr]
        converted._is_hf_initialized = True  # or transformers would fill it at random
        return converted

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield


def _check_quantization(config: Any, settings: LanguageModel) -> str | None:
    """The format that the checkpoint is quantized in, if it is. FP8 and MXFP4 are set to load in 16 bits."""
    stored = getattr(config, "quantization_config", None) or {}
    method = "bitsandbytes" if stored.get("load_in_4bit") else stored.get("quant_method")
    if method == "mxfp4" or (method == "fp8" and not settings.quantize):
        config.quantization_config = stored | {"dequantize": True}
    elif stored and not stored.get("load_in_4bit"):
        raise BadInput(
            f"model.name: {settings.name} is quantized with {method}, but not in bitsandbytes' "
            "4 bits. Name the model's 16-bit checkpoint, with model.quantize=nf4."
        )
    is_stored = method == "bitsandbytes"
    if is_stored or settings.quantize:
        if not settings.lora_rank:
            cause = f"model.name: {settings.name} is" if is_stored else "model.quantize puts the weights"
            raise BadInput(f"{cause} in 4 bits, where they can only be frozen. Set model.lora_rank, such as to 16.")
        require_bitsandbytes("A base in 4 bits")
    if is_stored and settings.quantize and (kind := stored.get("bnb_4bit_quant_type")) != settings.quantize:
        raise BadInput(f"model.quantize is nf4, but {settings.name} is already in {kind}. Leave model.quantize out.")
    return method


def _unsuited(model: nn.Module) -> list[str]:
    """The linear layers that must not be quantized."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, _ in module.named_children()
        if name in ROUTERS or (name in READ_BY_MAMBA and hasattr(module, "A_log") and hasattr(module, "D"))
    ]


def _with_4_bit_layers(model: Any, quantization: Any) -> Any:
    """Replaces the linear layers as `from_pretrained` does. The new ones have no values yet."""
    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
    quantizer.preprocess_model(model, device_map=None)
    return quantizer.postprocess_model(model)


def _quantize_linear_layers(model: Any, quantization: Any) -> Any:
    stored = dict(model.named_modules())
    for path, layer in _with_4_bit_layers(model, quantization).named_modules():
        if layer is not stored[path]:
            layer.weight, layer.bias = quantized.pack(stored[path].weight.data, layer), stored[path].bias
    return model


def _fill_randomly(model: Any, packs_experts: bool) -> Any:
    """Gives values to a meta model with 4-bit layers."""
    layers, experts = quantized_layers(model), quantized.fused_weights(model) if packs_experts else []
    for module in set(model.modules()) - set(layers):
        module.to_empty(device="cpu", recurse=False)
        module._is_hf_initialized = False
    shapes = {(layer, "weight"): layer.quant_state.shape for layer in layers}
    shapes |= {(module, name): getattr(module, name).shape for module, name in experts}
    for (module, name), shape in shapes.items():
        setattr(module, name, nn.Parameter(torch.empty(shape, device="meta")))  # which takes no memory to initialize
    model.init_weights()
    for (module, name), shape in shapes.items():
        values = torch.randn(shape, device=quantized.loading_device()).mul_(shape[-1] ** -0.5)
        setattr(module, name, quantized.pack(values, module if name == "weight" else None))
    for layer in layers:
        layer.bias = None if layer.bias is None else nn.Parameter(torch.zeros(layer.out_features))
    return model
