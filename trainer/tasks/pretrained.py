"""transformers models, from the hub or a folder."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from trainer.core import terminal
from trainer.core.errors import BadInput, first_line, nearest
from trainer.tasks.keys import Pretrained
from trainer.tasks.sources import raise_if_connection_failed
from trainer.utils.schema import merge

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


def load_config(
    name: str, settings: Pretrained, revision: str | None = None, overrides: dict[str, Any] | None = None
) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    if Path(name).is_dir() and not Path(name, "config.json").exists():
        hint = f" A run's model is in {Path(name, 'model')}." if Path(name, "run.json").exists() else ""
        raise BadInput(f"model.name: {name} holds no config.json, so it is not a transformers model.{hint}")
    file: dict[str, Any] = {}
    try:
        file = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # the hub's client and the config classes share no exception type
        raise_if_connection_failed("model.name", name, error)
        if "auto_map" in file and not settings.trust_remote_code:
            raise BadInput(
                f"model.name: {name} runs code of its own. To allow it, set model.trust_remote_code=true."
            ) from None
        raise BadInput(
            f"model.name: {name} cannot be loaded. Check its spelling, {'model.revision, ' * bool(revision)}your "
            f"access to it and the network. ({first_line(error)})"
        ) from None
    return _overridden(config, file, overrides) if overrides else config


def _overridden(config: Any, file: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Applies `overrides` as if config.json had been edited, so that the config's derived values follow them."""
    try:
        changed = type(config).from_dict(_edited(config, file, overrides, "model.config"))
    except BadInput:
        raise
    except Exception as error:  # each config class checks its own values
        raise BadInput(f"model.config: {' '.join(str(error).split())}") from None
    changed.name_or_path = config.name_or_path
    return changed


def _edited(config: Any, file: dict[str, Any], overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    values, known = dict(file), config.to_dict()
    for key, value in overrides.items():
        key = config.attribute_map.get(key, key)
        if key in ROPE_KEYS and "rope_parameters" in known:  # files hold them under older names too
            rope = {key: value} if key == "rope_theta" else dict(value or {"rope_type": "default"})
            rope |= {"rope_type": rope.pop("type")} if "type" in rope else {}
            known["rope_parameters"] = values["rope_parameters"] = merge(known["rope_parameters"], rope)
            values = {name: kept for name, kept in values.items() if name not in ROPE_KEYS[1:]}
        elif key not in known:
            raise BadInput(f"{prefix}.{key} is not a key of {type(config).__name__}.{nearest(key, known)}")
        elif key in config.sub_configs and isinstance(value, dict):
            values[key] = _edited(getattr(config, key), file.get(key) or known[key], value, f"{prefix}.{key}")
        else:
            values = merge(values, {key: value})
    return values


def load_model(auto_class: Any, name: str, config: Any, settings: Pretrained, weights: bool, **options: Any) -> Any:
    """Pretrained weights stay in their files' dtype, mapped and not read, until an engine converts them."""
    remote = {"trust_remote_code": settings.trust_remote_code}
    shapes_only = torch.get_default_device().type == "meta"
    try:
        if weights and settings.init == "pretrained" and not shapes_only:
            download = "" if Path(name).is_dir() else " They are downloaded first, if they are not cached."
            terminal.say(f"Loading the weights of {name}.{download}")
            return _from_files(auto_class, name, config=config, **remote, **options)
        model = auto_class.from_config(config, dtype=torch.float32, **remote)
        model.missing_weights = set()
        if weights and shapes_only:  # a subclass may add tokens, and the mean of the old rows needs real values
            model.resize_token_embeddings = partial(model.resize_token_embeddings, mean_resizing=False)
        return model
    except BadInput:
        raise
    except KeyError as error:
        raise BadInput(f"{name} cannot be built: transformers does not know {error}. Check model.config.") from None
    except Exception as error:
        raise_if_connection_failed("model.name", name, error)
        if not isinstance(error, OSError | ValueError | SafetensorError):
            raise
        hint = " To train from scratch, set model.init=random." if "file named" in str(error) else ""
        raise BadInput(f"model.name: {name} cannot be loaded: {first_line(error)}{hint}") from None


def _from_files(auto_class: Any, name: str, ignore_mismatched_sizes: bool = False, **options: Any) -> Any:
    """Reports weights that start at random, which transformers only logs. A task with a new head expects some."""
    model, report = auto_class.from_pretrained(
        name, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    if report["mismatched_keys"] and not ignore_mismatched_sizes:
        key, stored, wanted = min(report["mismatched_keys"])
        raise BadInput(
            f"{name} holds {key} as {list(stored)}, but its config needs {list(wanted)}. Check model.config."
        )
    if (missing := report["missing_keys"]) and not ignore_mismatched_sizes:
        terminal.warn(
            f"{name} lacks {terminal.counted(len(missing), 'weights')}, such as {min(missing)}. Each starts at random."
        )
    model.missing_weights = report["missing_keys"] & dict(model.named_parameters(remove_duplicate=False)).keys()
    return model
