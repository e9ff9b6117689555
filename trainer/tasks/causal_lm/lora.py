"""LoRA through peft: builds its config from the recipe's keys, attaches the adapter, and loads and saves adapters."""

import copy
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from trainer.core.errors import BadInput, first_line, nearest
from trainer.core.precision import quantized_layers
from trainer.tasks import model_folder, quantized
from trainer.tasks.causal_lm.keys import ALL_LINEAR, LanguageModel
from trainer.tasks.keys import is_hub_id
from trainer.tasks.sources import raise_if_connection_failed
from trainer.utils import files
from trainer.utils.schema import merge

CONFIG = "adapter_config.json"
BASE_RECORD = "base_model.json"  # saved with an adapter: the `model` keys that built its base, and a weights digest
MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}  # peft refuses to adapt their out_proj


# Building peft's config. peft is imported inside the functions that use it, since the import is slow.


def make_config(
    shapes: Any, settings: LanguageModel, towers: Sequence[str] = (), quantizes_experts: bool = False
) -> Any:
    """Returns the LoraConfig, or None without LoRA. `towers` (non-text modules) and 4-bit experts get no adapter."""
    if not settings.lora_rank:
        if settings.lora_train or settings.lora_targets != ALL_LINEAR:
            key = "lora_train" if settings.lora_train else "lora_targets"
            raise BadInput(f"model.{key} is for LoRA. Set model.lora_rank, say to 16.")
        return None
    config = saved_config(settings) if settings.adapter else _new_config(shapes, settings, towers)
    if quantizes_experts and config.target_modules == ALL_LINEAR:  # list the layers, or peft may adapt the experts too
        left_out = [*towers, *modules_ending(shapes, config.modules_to_save), _embedding_paths(shapes)[1]]
        linear = [path for path, module in shapes.named_modules() if isinstance(module, nn.Linear)]
        # Name each layer by its path inside a block, such as self_attn.q_proj.
        config.target_modules = {re.sub(r".*\.\d+\.", "", path) for path in linear if not _inside(path, left_out)}
    config.base_model_name_or_path = _base_name(settings)
    config.revision = settings.revision
    return config


def _new_config(shapes: Any, settings: LanguageModel, towers: Sequence[str]) -> Any:
    from peft import LoraConfig

    whole = []
    for name in settings.lora_train:
        paths = [path for path in modules_ending(shapes, [name]) if not _inside(path, towers)]
        if not any(list(shapes.get_submodule(path).parameters()) for path in paths):
            raise _no_match("lora_train", name, shapes)
        whole += paths if towers else [name]  # full paths, since `name` could also match in a vision or audio encoder
    embedding, head = _embedding_paths(shapes)
    trains_tied = _is_tied(shapes) and any(path.endswith(tuple(whole)) for path in (embedding, head))
    if trains_tied:  # the embedding and the head share one weight, so training either trains both
        whole = sorted({*whole, head})

    modules, parameters = settings.lora_targets, []
    if modules != ALL_LINEAR:  # peft targets fused experts as parameters, so split them from the modules
        parameters = [name for name in modules if _matches(name, dict(shapes.named_parameters()))]
        modules = [name for name in modules if name not in parameters]

    # Skip linear layers whose weights Mamba reads directly, and MoE routers that do more than a matmul.
    unsuited = {"out_proj"} if shapes.config.model_type in MAMBAS else set()
    for path, module in shapes.named_modules():
        if isinstance(module, nn.Linear) and (path.endswith(".dt_proj") or "Router" in type(module).__name__):
            unsuited.add(path.rpartition(".")[2])
    excluded = [rf"{re.escape(tower)}(\..*)?" for tower in towers] + [rf".*\.{name}" for name in sorted(unsuited)]
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules=modules,
        target_parameters=parameters or None,
        exclude_modules="|".join(excluded) or None,  # peft treats a string as a regex
        modules_to_save=whole or None,
        ensure_weight_tying=trains_tied,
        task_type="CAUSAL_LM",
    )


def with_trained_tokens(config: Any, model: Any, new_tokens: Sequence[int], markers: Sequence[int]) -> Any:
    """Returns `config`, set to also train the embedding and head rows of new tokens and untrained special tokens."""
    embedding, head = _embedding_paths(model)
    targets = () if config.target_modules == ALL_LINEAR else config.target_modules or ()
    head_is_adapted = any(_matches(name, [head]) for name in targets)  # an adapted head can learn the untrained tokens
    if not new_tokens and (head_is_adapted or not markers):
        return config
    whole = tuple(config.modules_to_save or ())
    frozen = [path for path in (embedding, head) if not (config.ensure_weight_tying or path.endswith(whole))]
    if both := [name for name in targets if _matches(name, frozen)]:
        raise BadInput(
            f"model.lora_targets: {min(both)} cannot have both an adapter and trained rows for tokens that the base "
            "has not learned. Move it to model.lora_train, or leave it out."
        )
    if _is_tied(model):
        frozen = frozen[:1]  # peft also applies the embedding's trained rows to a tied head
    config = copy.deepcopy(config)
    config.trainable_token_indices = {path: sorted({*new_tokens, *markers}) for path in frozen} or None
    return config


# Attaching the adapter to a model


def attach(model: Any, config: Any, settings: LanguageModel) -> Any:
    """Wraps `model` with a LoRA adapter: a new one, or one loaded from `settings.adapter`."""
    from peft import get_peft_model
    from peft.utils.error import NoMatchingPeftModuleError

    whole = modules_ending(model, config.modules_to_save)
    if any(quantized_layers(model.get_submodule(path)) for path in whole):
        raise BadInput("model.lora_train names a layer that this checkpoint holds in 4 bits. Use a 16-bit checkpoint.")
    if lost := [name for name in model.missing_weights if not _inside(name, whole)]:
        raise BadInput(
            f"{settings.name} lacks {min(lost)}, and under LoRA it would stay random and not be saved. To train it, "
            f"add {min(lost).rpartition('.')[0]} to model.lora_train; or name a checkpoint that has it."
        )
    model.name_or_path = config.base_model_name_or_path  # peft takes the base's path from here
    try:
        adapted = get_peft_model(model, copy.deepcopy(config), revision=config.revision)
    except (ValueError, TypeError) as error:
        if settings.adapter:
            raise _mismatch(settings, first_line(error)) from None
        if isinstance(error, NoMatchingPeftModuleError) and settings.lora_targets != ALL_LINEAR:
            raise _no_match("lora_targets", settings.lora_targets[0], model) from None
        raise BadInput(
            f"LoRA cannot be put on {settings.name} ({first_line(error)}). Change model.lora_targets, model.lora_train "
            "or model.lora_dropout; or, to train every weight, set model.lora_rank=0."
        ) from None
    if settings.adapter:
        _load_weights(adapted, settings)
    elif settings.lora_targets != ALL_LINEAR:  # check each target, since peft complains only if none of them matches
        used = adapted.peft_config["default"]  # peft's copy of the config, where it has renamed fused expert targets
        for name in sorted([*(used.target_modules or ()), *(used.target_parameters or ())]):
            if not _matches(name, [*adapted.targeted_module_names, *adapted.targeted_parameter_names]):
                raise _no_match("lora_targets", name, adapted.unload())
    return adapted


def leaves_experts_frozen(shapes: Any, settings: LanguageModel) -> bool:
    """Whether the model has fused experts that nothing trains, so that they can be held in 4 bits. Edits `shapes`."""
    if not quantized.fused_experts(shapes):
        return False
    if settings.adapter and (record := base_record(settings.adapter)).get("quantize"):
        return record.get("experts") == "nf4"  # quantize the experts only if the adapter was trained that way
    with torch.device("meta"):
        adapted = attach(shapes, make_config(shapes, settings, quantizes_experts=True), settings)
    trains_whole = any(getattr(module, name).requires_grad for module, name in quantized.fused_experts(adapted))
    return not (adapted.targeted_parameter_names or trains_whole)


def plan_warnings(settings: LanguageModel) -> list[str]:
    if not settings.lora_rank:
        unused = [key for key in ("lora_alpha", "lora_dropout") if getattr(settings, key)]
        return [f"model.{key} is not used, since model.lora_rank is 0." for key in unused]
    notes = []
    if settings.adapter:
        unused = [key for key in ("lora_targets", "lora_train") if getattr(settings, key) not in (ALL_LINEAR, [])]
        notes += [f"model.{key} is not used: the adapter keeps its own layers." for key in unused]
        if base_record(settings.adapter).get("quantize") and not settings.quantize:
            notes.append("The adapter was trained on a base in 4 bits. For the same base, set model.quantize=nf4.")
    elif settings.init == "random":
        notes.append("With model.init=random, the export is an adapter on a base that is not saved.")
    return notes


def expert_warnings(adapted: Any, settings: LanguageModel, experts: list[str]) -> list[str]:
    """Returns the warnings about LoRA on a mixture of experts. `experts` are the `expert_names` of its base."""
    notes = []
    if quantized_layers(adapted) and quantized.fused_experts(adapted):
        notes.append("The experts stay in 16 bits. They are quantized only from 16 bits, and if LoRA leaves them out.")
    if settings.lora_targets == ALL_LINEAR and not (settings.adapter or adapted.targeted_parameter_names):
        notes.append(
            f"The experts get no adapter. To train them, list {' and '.join(experts)} in model.lora_targets, beside "
            "the linear layers. They are then held in 16 bits."
        )
    return notes


def expert_names(model: nn.Module) -> list[str]:
    """Returns the names that select fused expert weights in model.lora_targets, such as experts.down_proj."""
    names = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
    return sorted({f"{names[module]}.{weight}" for module, weight in quantized.fused_experts(model)})


def modules_ending(model: nn.Module, names: Iterable[str] | None) -> list[str]:
    """Returns the paths of the modules that end with one of `names`, which is how peft matches modules_to_save."""
    return [path for path, _ in model.named_modules() if path.endswith(tuple(names or ()))]


def _matches(target: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{target}") for path in paths)


def _inside(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _embedding_paths(model: Any) -> tuple[str, str]:
    paths = {module: path for path, module in model.named_modules()}
    return paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def _no_match(key: str, name: str, model: nn.Module) -> BadInput:
    weights = [path for path, _ in model.named_parameters(remove_duplicate=False) if path.endswith(".weight")]
    others = sorted({*(path.split(".")[-2] for path in weights), *expert_names(model)} - {name})
    return BadInput(
        f"model.{key}: {name} matches no module that can be trained that way.{nearest(name, others)} "
        f"The model has {', '.join(others)}."
    )


# Saved adapters


def resolve(settings: LanguageModel) -> LanguageModel:
    """Returns `settings` with a saved adapter's base as `name`, its folder as `adapter`, and its keys as defaults."""
    folder = _adapter_folder("model.name", settings.name, settings.revision)
    if settings.adapter:
        if folder:
            raise BadInput(f"model.name: {settings.name} is an adapter, and so is model.adapter. Name the base model.")
        if not (folder := _adapter_folder("model.adapter", settings.adapter, None)):
            raise BadInput(f"model.adapter: {settings.adapter} has no {CONFIG}. Name an adapter, such as RUN/model.")
    if not folder:
        return settings
    saved, record = files.read_json(folder / CONFIG), base_record(folder)
    if saved.get("peft_type") != "LORA":
        raise BadInput(f"{folder} is an adapter of type {saved.get('peft_type')}. Only LoRA adapters are supported.")
    for key, value in (("lora_rank", saved["r"]), ("lora_alpha", saved.get("lora_alpha"))):
        if getattr(settings, key) and getattr(settings, key) != value:
            raise BadInput(f"model.{key} is {getattr(settings, key)}, but {folder} has {value}. Leave it out.")

    changes = {
        "adapter": str(folder),
        "lora_rank": saved["r"],
        "tokenizer": settings.tokenizer or tokenizer_in(str(folder)),
        "config": merge(record.get("config", {}), settings.config),
    }
    base = saved.get("base_model_name_or_path") or ""
    if not settings.adapter:  # model.name is the adapter itself, so use the base that it was trained on
        if record.get("init") == "random":
            raise BadInput(f"{folder} is an adapter on random weights (model.init=random), which were not saved.")
        if not (base and (is_hub_id(base) or Path(base).is_dir())):
            raise BadInput(
                f"model.name: {folder} is an adapter of {base!r}, which is not here. "
                f"Set model.name to that model, and model.adapter={folder}; or correct the path in its {CONFIG}."
            )
        changes |= {"name": base, "revision": saved.get("revision")}
        changes["quantize"] = settings.quantize or record.get("quantize")
    elif settings.name == base:
        changes["revision"] = settings.revision or saved.get("revision")
    return settings.model_copy(update=changes)


def _adapter_folder(key: str, name: str, revision: str | None) -> Path | None:
    """The local folder of the adapter `name`, downloaded if need be. None if `name` is not an adapter."""
    wanted = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt"]
    try:
        if not find_adapter_config_file(name, revision=revision):
            return None
        found = name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=wanted)
    except Exception as error:  # the hub's client raises many exception types
        raise_if_connection_failed(key, name, error)
        return None
    return Path(found).absolute()


def base_record(folder: str | Path) -> dict[str, Any]:
    return files.read_json(Path(folder, BASE_RECORD)) if Path(folder, BASE_RECORD).exists() else {}


def tokenizer_in(folder: str | None) -> str | None:
    return folder if folder and Path(folder, "tokenizer_config.json").exists() else None


def saved_config(settings: LanguageModel) -> Any:
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(settings.adapter)
    config.inference_mode = False
    config.task_type = "CAUSAL_LM"
    config.lora_dropout = settings.lora_dropout or config.lora_dropout
    return config


def saved_weights(settings: LanguageModel) -> dict[str, Tensor]:
    """Loads the weights of `settings.adapter` on the CPU. Returns {} if there is no adapter."""
    if not settings.adapter:
        return {}
    from peft import load_peft_weights

    try:
        with torch.device("cpu"):
            return load_peft_weights(settings.adapter, device="cpu")
    except Exception as error:  # safetensors and the hub's client have no exception type in common
        raise BadInput(f"The weights of the adapter {settings.adapter} cannot be read: {first_line(error)}") from None


def require_same_base(settings: LanguageModel) -> None:
    """Refuses a base whose weights have changed since the adapter was trained, as by more training or a hub update."""
    folder = str(settings.adapter)
    is_its_base = files.read_json(Path(folder, CONFIG)).get("base_model_name_or_path") == _base_name(settings)
    digest = base_record(folder).get("weights")
    if is_its_base and digest and digest != model_folder.digest(settings.name, settings.revision):
        raise BadInput(
            f"{settings.name} holds other weights than those that the adapter {folder} was trained on. Restore them; "
            "if they were a run's, `export RUN OUT --step N` writes them again. To use the adapter on these weights "
            f'all the same, delete "weights" from its {BASE_RECORD}.'
        )


def _base_name(settings: LanguageModel) -> str:
    return str(Path(settings.name).resolve()) if Path(settings.name).is_dir() else settings.name


def _load_weights(model: Any, settings: LanguageModel) -> None:
    """Loads the saved adapter's weights into `model`. On the meta device, it only checks their names and shapes."""
    from peft import set_peft_model_state_dict

    weights = saved_weights(settings)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    dtypes = {weight.dtype for weight in weights.values()}
    for parameter in trained.values():  # upcast, since the base's dtype would round a fully finetuned module's weights
        parameter.data = parameter.data.to(reduce(torch.promote_types, dtypes, parameter.dtype))
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that copying to a meta tensor does nothing
            result = set_peft_model_state_dict(model, weights)
    except (RuntimeError, KeyError) as error:
        raise _mismatch(settings, " ".join(str(error).split())) from None
    if odd := (trained.keys() & result.missing_keys) | {key for key in result.unexpected_keys if "lora_" in key}:
        raise _mismatch(settings, f"only one of them has {min(odd)}")


def _mismatch(settings: LanguageModel, cause: str) -> BadInput:
    return BadInput(
        f"The adapter {settings.adapter} does not fit {settings.name} ({cause:.300}). "
        "Set model.name to the model that it was trained on."
    )


def save(model: Any, state: dict[str, Tensor], folder: Path, settings: LanguageModel, base: dict[str, Any]) -> None:
    """Saves the adapter in peft's format. `base`, and the `model` keys that built the base, go into BASE_RECORD."""
    # If training started from an adapter that includes frozen embeddings, the new adapter must include them too.
    frozen = {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    kept = {name: weight for name, weight in saved_weights(settings).items() if name in frozen}
    model.save_pretrained(folder, state_dict=state | kept, save_embedding_layers=bool(kept))
    inner = model.get_base_model()
    if "vision_config" in inner.config.sub_configs and not inner.is_remote_code():
        # Name the class and clear task_type, or peft would load the text-only class, which this adapter does not fit.
        auto_mapping = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
        model_folder.edit_json(folder / CONFIG, {"task_type": None, "auto_mapping": auto_mapping})
    record = settings.model_dump(include={"config", "quantize", "init"}, exclude_defaults=True) | base
    (folder / BASE_RECORD).write_text(json.dumps({key: record[key] for key in record if record[key]}, indent=1) + "\n")
