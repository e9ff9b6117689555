"""Loads a transformers model from a local folder or the hub, and writes that folder again with new weights.

An export keeps the base's tensor names, config and other files, so any tool that loads the base can load the export.
transformers is imported inside functions, since a custom task may not need it.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.core import content, terminal
from trainer.core.checkpoint import spill, write_parts
from trainer.core.errors import BadInput, first_line, nearest
from trainer.tasks.sources import raise_if_connection_failed
from trainer.utils.schema import merge

MAX_FILE_BYTES = 5 * 10**9  # weights are split into files, since one larger than host RAM cannot be memory-mapped
WEIGHT_FILES = (  # in the order in which transformers looks for them
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
NOT_COPIED = [
    ".*", "*.index.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.keras", "*.msgpack", "*.ot",
    "*.onnx", "*.onnx_data", "*.gguf", "*.ggml", "*.tflite", "*.npz", "*.nemo", "*.llamafile", "*.tar*", "*.zip",
]  # fmt: skip
SET_BY_LOADING = {"_name_or_path", "transformers_version", "architectures", "dtype"}  # ignored when comparing configs
OLD_ROPE_KEYS = ("rope_scaling", "rope_theta")  # transformers 5 holds both in rope_parameters
FP8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")  # the names that checkpoints give an FP8 weight's scale
QUANTIZED_PART = re.compile(r"(?<=\.weight)[._].*|_(blocks|scales)$")  # the suffix of a name like q_proj.weight.absmax

Tensors = dict[str, Tensor]


# Loading. `settings` are the recipe's `model` keys.


def load_config(name: str, settings: Any, revision: str | None = None, overrides: dict[str, Any] | None = None) -> Any:
    """Loads a model's config. `overrides` act as edits to config.json, so that derived values are recomputed."""
    from transformers import AutoConfig, PreTrainedConfig

    if Path(name).is_dir() and not Path(name, "config.json").exists():
        hint = f" A run's model is in {Path(name, 'model')}." if Path(name, "run.json").exists() else ""
        raise BadInput(f"model.name: {name} holds no config.json, so it is not a transformers model.{hint}")
    file: dict[str, Any] = {}
    try:
        file, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # the hub's client and the config classes have no exception type in common
        raise_if_connection_failed("model.name", name, error)
        cure = f"Check its spelling and any revision, your access to it and the network. ({first_line(error)})"
        if "auto_map" in file and not settings.trust_remote_code:
            cure = "It runs code of its own. To allow that, set model.trust_remote_code=true."
        raise BadInput(f"model.name: {name} cannot be loaded. {cure}") from None
    if not overrides:
        return config
    edited = _overridden(config, file, overrides, "model.config")
    try:
        return type(config).from_dict(edited, name_or_path=config.name_or_path)
    except Exception as error:  # each config class checks its own values
        raise BadInput(f"model.config: {' '.join(str(error).split())}") from None


def _overridden(config: Any, file: dict[str, Any], overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    values, known = dict(file), config.to_dict()
    for key, value in overrides.items():
        key = config.attribute_map.get(key, key)
        if key in ("rope_parameters", *OLD_ROPE_KEYS) and "rope_parameters" in known:
            rope = {key: value} if key == "rope_theta" else dict(value or {"rope_type": "default"})
            if "type" in rope:
                rope["rope_type"] = rope.pop("type")
            known["rope_parameters"] = values["rope_parameters"] = merge(known["rope_parameters"], rope)
            values = {name: kept for name, kept in values.items() if name not in OLD_ROPE_KEYS}
        elif key not in known:
            raise BadInput(f"{prefix}.{key} is not a key of {type(config).__name__}.{nearest(key, known)}")
        elif key in config.sub_configs and isinstance(value, dict):
            values[key] = _overridden(getattr(config, key), file.get(key) or known[key], value, f"{prefix}.{key}")
        else:
            values = merge(values, {key: value})
    return values


def on_meta() -> bool:
    """Whether models are being built on the meta device, with shapes but no values, as the planner builds them."""
    return torch.get_default_device().type == "meta"


def load_model(auto_class: Any, config: Any, settings: Any, new_head: bool = False, **options: Any) -> Any:
    """Loads or builds the model. Pretrained weights stay memory-mapped in their dtype until the engine casts them.

    Sets `model.missing_weights` to the parameters that the files lack. With `new_head`, missing ones are expected.
    """
    name, trusted = str(settings.name), settings.trust_remote_code
    report: dict[str, Any] = {"missing_keys": set(), "mismatched_keys": set()}
    try:
        if on_meta() or settings.init == "random":
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trusted)
        else:
            download = "" if Path(name).is_dir() else " They are downloaded first, if they are not cached."
            terminal.say(f"Loading the weights of {name}.{download}")
            options |= {"config": config, "dtype": "auto", "trust_remote_code": trusted, "output_loading_info": True}
            model, report = auto_class.from_pretrained(name, ignore_mismatched_sizes=True, **options)
    except KeyError as error:
        raise BadInput(f"{name} cannot be built: transformers does not know {error}. Check model.config.") from None
    except Exception as error:
        raise_if_connection_failed("model.name", name, error)
        if not isinstance(error, OSError | ValueError | SafetensorError):
            raise
        hint = " To train from scratch, set model.init=random." if isinstance(error, OSError) else ""
        raise BadInput(f"model.name: {name} cannot be loaded: {first_line(error)}{hint}") from None
    if report["mismatched_keys"] and not new_head:  # transformers itself only logs mismatched and missing weights
        key, stored, needed = min(report["mismatched_keys"])
        raise BadInput(
            f"{name} holds {key} as {list(stored)}, but its config needs {list(needed)}. Check model.config."
        )
    if (missing := report["missing_keys"]) and not new_head:
        count = terminal.counted(len(missing), "weights")
        terminal.warn(f"{name} lacks {count}, such as {min(missing)}. What it lacks starts at random.")
    model.missing_weights = missing & dict(model.named_parameters(remove_duplicate=False)).keys()
    return model


# Reading a model's files


def stored_tensors(name: str, revision: str | None, download: bool = True) -> Tensors:
    """Returns a model's tensors, memory-mapped, under the names in its files. Empty if it has no weights."""
    from transformers.utils import cached_file

    def find(file: str) -> Path:
        return Path(str(cached_file(name, file, revision=revision, local_files_only=not download)))

    failures = []
    for file in WEIGHT_FILES:
        try:
            path = find(file)
            parts = set(json.loads(path.read_text())["weight_map"].values()) if path.suffix == ".json" else {file}
            return {key: tensor for part in sorted(parts) for key, tensor in mapped(find(part)).items()}
        except OSError as error:  # try the next file, since offline a missing file can look like a failed connection
            failures.append(error)
    for failure in failures if download else ():
        raise_if_connection_failed("model.name", name, failure)
    return {}


def mapped(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return load_file(path)
    stored = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    return {key: value for key, value in stored.items() if isinstance(value, Tensor)}


def digest(name: str, revision: str | None) -> str:
    """Returns a digest of all the model's weights, which does not depend on how they are split into files."""
    return digest_tensors(stored_tensors(name, revision))


def digest_tensors(tensors: Tensors) -> str:
    """Returns a digest of `tensors`, and empties the dict so that each file is unmapped once it has been read."""
    return content.digest({key: content.digest(tensors.pop(key)) for key in sorted(tensors)})


def other_files(name: str, revision: str | None) -> dict[str, Path]:
    """The model's files other than its weights, by their paths inside its folder."""
    folder = Path(name) if Path(name).is_dir() else _snapshot(name, revision)
    found = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    kept = [path for path in found if path.is_file() and not matches(path.name, NOT_COPIED)]
    return {str(path.relative_to(folder)): path for path in kept}


def _snapshot(name: str, revision: str | None) -> Path:
    """Returns the hub cache's folder for the loaded commit, after downloading its other non-weight files."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    for file in ("config.json", "tokenizer_config.json"):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            folder = Path(cached).parent
            try:
                snapshot_download(name, revision=folder.name, ignore_patterns=[*NOT_COPIED, "*/*"])
            except Exception as error:  # the hub's client raises many exception types
                terminal.warn(f"Of the files of {name}, the export has only the cached ones ({first_line(error)}).")
            return folder
    raise FileNotFoundError("it is neither a folder nor in the hub's cache")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def loaded_names(model: Any, stored: Tensors, known: Tensors) -> tuple[dict[str, str], set[str]]:
    """Returns {stored name: the key that `from_pretrained` loads it into}, and the names that it splits or fuses.

    A name that lacks the model's prefix gets it only if that gives one of the `known` keys.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    loaded_as, converted = {}, set()
    for name in stored:
        key, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        loaded_as[name] = name if key not in known and name in known else key
        if converter:
            converted.add(name)
    if stored:  # `revert_weight_conversion` reads this attribute, which `from_pretrained` normally sets
        model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return loaded_as, converted


# Writing an export


def save(model: Any, state: Tensors, folder: Path, settings: Any) -> None:
    """Writes the base model's folder again, with the weights in `state` and any changes to the model's config."""
    from transformers import AutoConfig, PreTrainedModel

    name = str(settings.name)
    dtype = max(state.values(), key=Tensor.numel).dtype
    try:
        files = other_files(name, getattr(settings, "revision", None))
        source = str(files["config.json"].parent)  # the hub may have a newer commit by now
        base = AutoConfig.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
        stored = stored_tensors(source, None) if settings.init == "pretrained" else {}
    except (OSError, KeyError, ValueError) as error:
        terminal.warn(f"{name} can no longer be read ({first_line(error)}), so the export lacks its other files.")
        return _save_alone(model, state, folder, dtype)
    # A multimodal base may have been loaded as its text model alone.
    loaded = base if base.model_type == model.config.model_type else base.get_text_config()
    if loaded.model_type != model.config.model_type or not isinstance(model, PreTrainedModel):  # a custom model
        return _save_alone(model, state, folder, dtype)

    copy_files(files, folder)
    before, after = loaded.to_dict(), model.config.to_dict()
    config = json.loads(files["config.json"].read_bytes())
    if loaded is base:
        config = _laid_over(config, before, after) | {"architectures": [type(model).__name__]}
    else:
        config = _laid_over(config, {"text_config": before}, {"text_config": after})
    config.pop("quantization_config", None)
    _set_dtype(config, str(dtype).removeprefix("torch."))
    _write_json(folder / "config.json", config)

    with torch.device("meta"):
        original = type(model)(loaded)
    removed = original.state_dict().keys() - model.state_dict().keys()
    _write_weights(_under_stored_names(original, state, stored, removed, folder, dtype), folder)


def _save_alone(model: Any, state: Tensors, folder: Path, dtype: torch.dtype) -> None:
    model.save_pretrained(folder, state_dict=state, max_shard_size=MAX_FILE_BYTES)
    model.config.dtype = dtype  # save_pretrained recorded the dtype of the engine's weights, not the export's
    model.config.save_pretrained(folder)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def edit_json(path: Path, changes: dict[str, Any]) -> None:
    """Updates a JSON file's top-level keys with `changes`. The file is not rewritten if they change nothing."""
    values = json.loads(path.read_bytes()) if path.exists() else {}
    if values | changes != values:
        _write_json(path, values | changes)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _laid_over(file: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json content `file`, plus the changes between the loaded config and the final one."""
    file, old = dict(file), _comparable(before)
    for key, value in after.items():
        if key in SET_BY_LOADING or _comparable(value) == old.get(key):
            continue
        if key == "rope_parameters":
            file.pop("rope_scaling", None)
            if "rope_theta" in value and "rope_theta" in file:  # keep the layout that transformers 4 reads
                scaling = {name: each for name, each in value.items() if name != "rope_theta"}
                file |= {"rope_theta": value["rope_theta"], "rope_scaling": scaling}
            if key in file or "rope_scaling" not in file:
                file[key] = value
        elif key.endswith("_config") and file.get(key) and isinstance(value, dict):
            file[key] = _laid_over(file[key], before[key], value)
        elif key == "text_config" and "hidden_size" in file:  # Qwen2.5-VL has its text model's keys at the top
            file = _laid_over(file, before[key], value)
        else:
            file[key] = value
    if "num_labels" in file:  # a stale num_labels would override id2label
        file["num_labels"] = len(after["id2label"])
    return file


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items() if key not in SET_BY_LOADING}
    return value


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value:
            config[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)


def _under_stored_names(
    original: Any, state: Tensors, stored: Tensors, removed: set[str], scratch: Path, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields `state` under the base's names, then base tensors that were never loaded. `original` is a meta model."""
    from transformers.core_model_loading import revert_weight_conversion

    unprefixed, _ = loaded_names(original, stored, known={})
    loaded_as, converted = loaded_names(original, stored, original.state_dict() | state)
    # Most tensors were only renamed on loading. The rest are new, or were split or fused, and are grouped by layer.
    renamed = {name: key for name, key in loaded_as.items() if key in state and name not in converted}
    seen = {state[key].data_ptr() for key in renamed.values()}
    layers: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in state.items():
        if tensor.data_ptr() not in seen:  # a tied weight is written once, unless the base has it twice
            seen.add(tensor.data_ptr())
            layers["".join(re.findall(r"^.*?\.\d+\.", key))][key] = tensor

    # Some bases, such as GPT-2, store keys without the model's prefix. With a new head, loading needs the prefix.
    prefix = f"{original.base_model_prefix}."
    lacks_prefix = any(key == prefix + unprefixed[name] for name, key in loaded_as.items())
    has_new_head = any(not key.startswith(prefix) for layer in layers.values() for key in layer)

    def spelled(name: str) -> str:
        if not lacks_prefix:
            return name
        name = name.removeprefix(prefix)
        return prefix + name if has_new_head and name not in state else name

    written = set(map(spelled, renamed))
    yield from ((spelled(name), state[key]) for name, key in renamed.items())
    for layer in layers.values():  # one at a time, since splitting fused experts copies them
        for name, tensor in spill(revert_weight_conversion(original, layer).items(), scratch).items():
            written.add(spelled(name))
            yield spelled(name), tensor
    for name, key in loaded_as.items():
        was_loaded = key in state or key in removed or spelled(QUANTIZED_PART.sub("", name)) in written
        if not was_loaded and (carried := _without_fp8(name, stored, dtype)) is not None:
            yield spelled(name), carried


def _without_fp8(name: str, stored: Tensors, dtype: torch.dtype) -> Tensor | None:
    """Returns a stored tensor, dequantized to `dtype` if it is FP8, since exports are unquantized. None for a scale."""
    module, _, kind = name.rpartition(".")
    scales = [stored[key] for scale in FP8_SCALES if (key := f"{module}.{scale}") in stored]
    weight = stored.get(f"{module}.weight")
    if not scales or weight is None or weight.itemsize > 1 or kind == "bias":
        return stored[name]
    if kind != "weight":
        return None
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    widened: Any = Fp8Dequantize(None).convert({"weight": weight, "weight_scale_inv": scales[0]})
    return widened["weight"].to(dtype)


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    paths = write_parts(tensors, folder, MAX_FILE_BYTES)
    if len(paths) == 1:
        paths[0].rename(folder / "model.safetensors")
        return
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for number, path in enumerate(paths, 1):
        path = path.rename(folder / f"model-{number:05}-of-{len(paths):05}.safetensors")
        for name, tensor in load_file(path).items():
            index["weight_map"][name] = path.name
            index["metadata"]["total_size"] += tensor.nbytes
    _write_json(folder / "model.safetensors.index.json", index)
