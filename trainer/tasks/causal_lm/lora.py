"""The recipe's LoRA keys as a peft config, and a model with that adapter on it."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from trainer.core.errors import BadInput, first_line, nearest
from trainer.core.precision import quantized_layers
from trainer.tasks import quantized
from trainer.tasks.causal_lm import adapter
from trainer.tasks.causal_lm.keys import ALL_LINEAR, LanguageModel

MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}  # peft refuses their out_proj


def lora_config(shapes: Any, settings: LanguageModel, towers: Sequence[str] = (), packs_experts: bool = False) -> Any:
    """peft's config, or None without LoRA. Neither `towers` nor experts in 4 bits get an adapter."""
    if not settings.lora_rank:
        if settings.lora_train or settings.lora_targets != ALL_LINEAR:
            key = "lora_train" if settings.lora_train else "lora_targets"
            raise BadInput(f"model.{key} is for LoRA. Set model.lora_rank, such as to 16.")
        return None
    config = adapter.read_config(settings) if settings.adapter else _new_config(shapes, settings, towers)
    if packs_experts and config.target_modules == ALL_LINEAR:  # peft would extend it to some families' experts
        config.target_modules = _linear_layers(shapes, [*towers, *trained_whole(shapes, config.modules_to_save or ())])
    config.base_model_name_or_path, config.revision = adapter.base_name(settings), settings.revision
    return config


def with_lora(model: Any, config: Any, settings: LanguageModel) -> Any:
    if config is None:
        return model
    from peft import get_peft_model

    whole = trained_whole(model, config.modules_to_save or ())
    if any(quantized_layers(model.get_submodule(name)) for name in whole):
        raise BadInput("model.lora_train names a layer that this checkpoint holds in 4 bits. Use a 16-bit checkpoint.")
    if lost := {name for name in getattr(model, "missing_weights", ()) if not _inside(name, whole)}:
        raise BadInput(
            f"{settings.name} lacks {min(lost)}, and under LoRA it would stay random and not be saved. To train it, "
            f"add {min(lost).rpartition('.')[0]} to model.lora_train; or name a checkpoint that has it."
        )
    model.name_or_path = config.base_model_name_or_path  # peft takes the base's path from here
    try:
        adapted = get_peft_model(model, copy.deepcopy(config), revision=config.revision)
    except (ValueError, TypeError) as error:
        _refuse(error, model, settings)
    if settings.adapter:
        adapter.load_weights(adapted, settings)
    elif settings.lora_targets != ALL_LINEAR:
        _require_every_target(adapted)
    return adapted


def warnings(settings: LanguageModel) -> list[str]:
    if not settings.lora_rank:
        unused = [key for key in ("lora_alpha", "lora_dropout") if getattr(settings, key)]
        return [f"model.{key} is not used, since model.lora_rank is 0." for key in unused]
    if settings.adapter:
        unused = [key for key in ("lora_targets", "lora_train") if getattr(settings, key) not in (ALL_LINEAR, [])]
        notes = [f"model.{key} is not used: the adapter keeps its own layers." for key in unused]
        if adapter.base_keys(settings.adapter).get("quantize") and not settings.quantize:
            notes += ["The adapter was trained on a base in 4 bits. For the same base, set model.quantize=nf4."]
        return notes
    return ["With model.init=random, the export is an adapter on a base that is not saved."] * (
        settings.init == "random"
    )


def with_rows(config: Any, model: Any, new_tokens: Sequence[int], markers: Sequence[int]) -> Any:
    """`config`, set to also train these tokens' rows of the embedding and the head, unless they train already."""
    if config is None or not (new_tokens or markers):
        return config
    embedding, head = _embeddings(model)
    whole = tuple(config.modules_to_save or ())
    frozen = [path for path in (embedding, head) if not (config.ensure_weight_tying or path.endswith(whole))]
    targets = () if config.target_modules == ALL_LINEAR else config.target_modules or ()
    if not new_tokens and any(_named(name, [head]) for name in targets):  # that adapter can tell the markers apart
        return config
    if both := sorted(name for name in targets if _named(name, frozen)):
        raise BadInput(
            f"model.lora_targets: {both[0]} cannot have both an adapter and trained rows for tokens that the base has "
            "not learned. Move it to model.lora_train, or leave it out."
        )
    if model.get_input_embeddings().weight is model.get_output_embeddings().weight:
        frozen = frozen[:1]  # peft gives the head the embedding's rows
    config = copy.deepcopy(config)
    config.trainable_token_indices = {path: sorted({*new_tokens, *markers}) for path in frozen} or None
    return config


def leaves_experts_alone(shapes: Any, settings: LanguageModel) -> bool:
    """Whether the model has fused experts that nothing trains, and that can so be held in 4 bits."""
    if not fused_experts(shapes):
        return False
    if settings.adapter and (keys := adapter.base_keys(settings.adapter)).get("quantize"):
        return keys.get("experts") == "nf4"  # as it was trained
    with torch.device("meta"):
        adapted = with_lora(shapes, lora_config(shapes, settings, packs_experts=True), settings)
    trains_whole = any(getattr(module, name).requires_grad for module, name in quantized.fused_weights(adapted))
    return not (adapted.targeted_parameter_names or trains_whole)


def expert_warnings(model: Any, settings: LanguageModel, experts: list[str]) -> list[str]:
    """`model` has its adapter on, and `experts` are its base's `fused_experts`."""
    notes = []
    if quantized_layers(model) and fused_experts(model):
        notes += [
            "The experts stay in 16 bits. They go into 4 only if no adapter is on them, from a 16-bit checkpoint."
        ]
    if settings.lora_targets == ALL_LINEAR and not (settings.adapter or model.targeted_parameter_names):
        cause, cost = ("are in 4 bits", " They then stay in 16 bits.") if settings.quantize else ("are fused", "")
        notes += [
            f"The experts get no adapter, since they {cause}. To train them, list {' and '.join(experts)} in "
            f"model.lora_targets, beside the linear layers.{cost}"
        ]
    return notes


def fused_experts(model: nn.Module) -> list[str]:
    """The short names of the weights that each hold a matrix of every expert."""
    short = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
    return sorted({f"{short[module]}.{name}" for module, name in quantized.fused_weights(model)})


def trained_whole(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The modules that peft's modules_to_save finds by these names."""
    return [name for name, _ in model.named_modules() if name.endswith(tuple(names))]


def _new_config(shapes: Any, settings: LanguageModel, towers: Sequence[str]) -> Any:
    from peft import LoraConfig

    whole = []
    for name in settings.lora_train:
        found = [path for path in trained_whole(shapes, [name]) if not _inside(path, towers)]
        if not any(list(shapes.get_submodule(path).parameters()) for path in found):
            _no_match("lora_train", name, shapes)
        whole += found if towers else [name]  # the name may match in a tower too
    targets, parameters = settings.lora_targets, []
    if targets != ALL_LINEAR:
        parameters = [name for name in targets if _named(name, dict(shapes.named_parameters()))]
        targets = [name for name in targets if name not in parameters]
    excluded: Any = _unsuited(shapes)
    if towers:  # peft takes a string as a pattern
        excluded = "|".join([rf"{re.escape(tower)}(\..*)?" for tower in towers] + [rf".*\.{name}" for name in excluded])

    embedding, head = _embeddings(shapes)
    is_tied = shapes.get_input_embeddings().weight is shapes.get_output_embeddings().weight
    trains_tied = is_tied and any(name.endswith(tuple(whole)) for name in (embedding, head))
    if trains_tied:  # one weight, so training either trains both
        whole = sorted({*whole, head})
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        target_parameters=parameters or None,
        exclude_modules=excluded or None,
        modules_to_save=whole or None,
        ensure_weight_tying=trains_tied,
        task_type="CAUSAL_LM",
    )


def _embeddings(model: Any) -> list[str]:
    """The paths of the embedding and the head."""
    paths = {module: path for path, module in model.named_modules()}
    return [paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]]


def _linear_layers(model: Any, left_out: Sequence[str]) -> set[str]:
    """The names of the linear layers inside a block, such as self_attn.q_proj."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    kept = [path for path in paths if not _inside(path, [*left_out, _embeddings(model)[1]])]
    return {re.sub(r".*\.\d+\.", "", path) for path in kept}


def _inside(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _unsuited(model: Any) -> list[str]:
    """Linear layers that take no adapter: Mamba reads their weight directly, or they are routers that do more."""
    names = {"out_proj"} if model.config.model_type in MAMBAS else set()
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and (path.endswith(".dt_proj") or "Router" in type(module).__name__):
            names.add(path.rpartition(".")[2])
    return sorted(names)


def _named(name: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)


def _require_every_target(model: Any) -> None:
    """peft complains only if no target matches at all. Its config has the experts under their fused names by now."""
    config, adapted = model.peft_config["default"], [*model.targeted_module_names, *model.targeted_parameter_names]
    for name in sorted([*(config.target_modules or ()), *(config.target_parameters or ())]):
        if not _named(name, adapted):
            _no_match("lora_targets", name, model.unload())


def _no_match(key: str, name: str, model: nn.Module) -> NoReturn:
    known = {
        path.split(".")[-2] for path, _ in model.named_parameters(remove_duplicate=False) if path.endswith(".weight")
    }
    known |= set(fused_experts(model) if key == "lora_targets" else ())
    if key == "lora_targets" and _named(name, dict(model.named_modules())):
        raise BadInput(
            f"model.lora_targets: {name} cannot take an adapter: either it is in model.lora_train, or the model "
            "does not call it as a plain linear layer. Leave it out."
        )
    raise BadInput(
        f"model.{key}: {name} matches no module with weights.{nearest(name, known)} "
        f"The model has {', '.join(sorted(known))}."
    )


def _refuse(error: Exception, model: nn.Module, settings: LanguageModel) -> NoReturn:
    from peft.utils.error import NoMatchingPeftModuleError

    if "lora_dropout" in str(error):
        raise BadInput(
            f"model.lora_dropout: {settings.name} keeps its experts' weights in one tensor, whose adapter "
            "cannot have dropout. Set model.lora_dropout=0, or leave the experts out of model.lora_targets."
        ) from None
    if settings.adapter:
        raise adapter.mismatch(settings, first_line(error)) from None
    if settings.lora_targets != ALL_LINEAR and isinstance(error, NoMatchingPeftModuleError):
        _no_match("lora_targets", settings.lora_targets[0], model)
    raise BadInput(
        f"LoRA cannot be put on {settings.name} ({first_line(error)}). Name other layers in model.lora_targets or "
        "model.lora_train; or, to train every weight, set model.lora_rank=0."
    ) from None
