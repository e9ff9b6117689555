"""Saved LoRA adapters: training further from one, and writing one that peft loads."""

import json
import warnings
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.utils import find_adapter_config_file

from trainer.core.errors import BadInput, first_line
from trainer.tasks import model_folder
from trainer.tasks.causal_lm.keys import LanguageModel
from trainer.tasks.keys import is_hub_id
from trainer.tasks.sources import raise_if_connection_failed
from trainer.utils import files
from trainer.utils.schema import merge

CONFIG = "adapter_config.json"
BASE_KEYS = "base_model.json"  # extra to peft's files: the `model` keys that shaped the base, and its digest
DOWNLOADED = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt"]


def resolve(settings: LanguageModel) -> LanguageModel:
    """`settings` with `name` as the base, `adapter` as a folder, and unset keys taken from the adapter."""
    named = _folder("model.name", settings.name, settings.revision)
    if not (named or settings.adapter):
        return settings
    if named and settings.adapter:
        raise BadInput(f"model.name: {settings.name} is an adapter, and so is model.adapter. Name the base model.")
    key = "model.name" if named else "model.adapter"
    if not (folder := named or _folder(key, str(settings.adapter), None)):
        raise BadInput(
            f"{key}: {settings.adapter} has no {CONFIG} that can be read. Name an adapter, such as a LoRA run's model/."
        )
    saved = files.read_json(folder / CONFIG)
    if saved.get("peft_type") != "LORA":
        raise BadInput(f"{key}: {folder} is an adapter of type {saved.get('peft_type')}. Only LoRA can be trained on.")
    for own, theirs in (("lora_rank", "r"), ("lora_alpha", "lora_alpha")):
        if getattr(settings, own) and getattr(settings, own) != saved[theirs]:
            raise BadInput(f"model.{own} is {getattr(settings, own)}, but {folder} has {saved[theirs]}. Leave it out.")

    keys = base_keys(folder)
    if named and keys.get("init") == "random":
        raise BadInput(f"{folder} is an adapter on random weights (model.init=random), which were not saved.")
    trained_on = saved.get("base_model_name_or_path") or ""
    if named and not (trained_on and (is_hub_id(trained_on) or Path(trained_on).is_dir())):
        raise BadInput(
            f"model.name: {folder} is an adapter of {trained_on!r}, which is not here. "
            f"Set model.name to that model, and model.adapter={folder}; or correct the path in its {CONFIG}."
        )
    base = trained_on if named else settings.name
    revision = saved.get("revision") if base == trained_on else None
    taken = {
        "name": base,
        "adapter": str(folder),
        "revision": revision if named else settings.revision or revision,
        "tokenizer": settings.tokenizer or tokenizer_of(str(folder)),
        "config": merge(keys.get("config", {}), settings.config),
        "quantize": settings.quantize or (keys.get("quantize") if named else None),
        "lora_rank": saved["r"],
    }
    return settings.model_copy(update=taken)


def base_keys(folder: str | Path) -> dict[str, Any]:
    return files.read_json(Path(folder, BASE_KEYS)) if Path(folder, BASE_KEYS).exists() else {}


def require_same_base(settings: LanguageModel) -> None:
    """The base that an adapter names may have been trained further since, or replaced on the hub."""
    folder = str(settings.adapter)
    trained_on = files.read_json(Path(folder, CONFIG)).get("base_model_name_or_path")
    if trained_on != base_name(settings) or not (before := base_keys(folder).get("weights")):
        return
    if before != model_folder.digest(settings.name, settings.revision):
        raise BadInput(
            f"{settings.name} holds other weights than those that the adapter {folder} was trained on. Restore them; "
            "if they were a run's, `export RUN OUT --step N` writes them again. To use the adapter on these weights "
            f'all the same, delete "weights" from its {BASE_KEYS}.'
        )


def base_name(settings: LanguageModel) -> str:
    return str(Path(settings.name).resolve()) if Path(settings.name).is_dir() else settings.name


def is_for_text_class(settings: LanguageModel) -> bool:
    """Whether the adapter was trained on a multimodal model's text-only class. It then fits only that class."""
    return bool(settings.adapter) and any(
        key.startswith("base_model.model.model.layers.") for key in _weights(settings)
    )


def tokenizer_of(folder: str | None) -> str | None:
    return folder if folder and Path(folder, "tokenizer_config.json").exists() else None


def read_config(settings: LanguageModel) -> Any:
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(settings.adapter)
    config.inference_mode, config.task_type = False, "CAUSAL_LM"
    config.lora_dropout = settings.lora_dropout or config.lora_dropout
    return config


def load_weights(model: Any, settings: LanguageModel) -> None:
    """Loads the saved adapter into `model`. On the meta device, it only checks that the shapes fit."""
    from peft import set_peft_model_state_dict

    weights = _weights(settings)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    dtypes = {weight.dtype for weight in weights.values()}
    for parameter in trained.values():  # a module that trains whole has the base's dtype, which would round it
        parameter.data = parameter.data.to(reduce(torch.promote_types, dtypes, parameter.dtype))
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that copying to a meta tensor does nothing
            result = set_peft_model_state_dict(model, weights)
    except (RuntimeError, KeyError) as error:
        raise mismatch(settings, str(error).strip().splitlines()[-1].strip()) from None
    if odd := (trained.keys() & result.missing_keys) | {key for key in result.unexpected_keys if "lora_" in key}:
        raise mismatch(settings, f"only one of them has {min(odd)}")


def mismatch(settings: LanguageModel, cause: str) -> BadInput:
    return BadInput(
        f"The adapter {settings.adapter} does not fit {settings.name} ({cause:.300}). "
        "Set model.name to the model that it was trained on."
    )


def save(model: Any, state: dict[str, Tensor], folder: Path, settings: LanguageModel, base: dict[str, Any]) -> None:
    """Writes the adapter for peft. `base` and the `model` keys that shaped the base go into base_model.json."""
    # An adapter that peft saved may bring its own frozen embeddings, which the new one needs too.
    frozen = {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    kept = {name: weight for name, weight in _weights(settings).items() if name in frozen} if settings.adapter else {}
    model.save_pretrained(folder, state_dict=state | kept, save_embedding_layers=bool(kept))
    if (inner := model.get_base_model()).config.sub_configs.get("vision_config") and not inner.is_remote_code():
        # Given a task type, peft's auto classes would load the text class alone, which this adapter does not fit.
        named = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
        model_folder.edit_json(folder / CONFIG, {"task_type": None, "auto_mapping": named})
    keys = settings.model_dump(include={"config", "quantize", "init"}, exclude_defaults=True) | base
    (folder / BASE_KEYS).write_text(json.dumps({key: value for key, value in keys.items() if value}, indent=1) + "\n")


def _weights(settings: LanguageModel) -> dict[str, Tensor]:
    from peft import load_peft_weights

    try:
        with torch.device("cpu"):
            return load_peft_weights(settings.adapter, device="cpu")
    except Exception as error:  # safetensors and the hub's client share no exception type
        raise BadInput(f"The weights of the adapter {settings.adapter} cannot be read: {first_line(error)}") from None


def _folder(key: str, name: str, revision: str | None) -> Path | None:
    """The local folder of the adapter `name`, downloaded if need be. None if `name` is not an adapter."""
    try:
        if not find_adapter_config_file(name, revision=revision):
            return None
        found = name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=DOWNLOADED)
    except Exception as error:  # the hub's client raises many exception types
        raise_if_connection_failed(key, name, error)
        return None
    return Path(found).absolute()
