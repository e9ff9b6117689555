"""Reads a transformers base model's folder, and writes it again with new weights.

An export keeps the base's tensor names, config and other files, so whatever reads the base reads the export.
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
from safetensors.torch import load_file
from torch import Tensor

from trainer.core import content, terminal
from trainer.core.checkpoint import spill, write_shards
from trainer.core.errors import first_line
from trainer.tasks.sources import raise_if_connection_failed

SHARD_BYTES = 5 * 10**9  # a file that is larger than the host's RAM cannot be mapped
WEIGHT_FILES = (  # in the order in which transformers looks for them
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
NOT_COPIED = [
    ".*", "*.index.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.keras", "*.msgpack", "*.ot",
    "*.onnx", "*.onnx_data", "*.gguf", "*.ggml", "*.tflite", "*.npz", "*.nemo", "*.llamafile", "*.tar*", "*.zip",
]  # fmt: skip
BOOKKEEPING = {"_name_or_path", "transformers_version", "architectures", "dtype"}  # config keys that loading sets
FP8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")  # the names that a weight's scale has in checkpoints
QUANTIZED_PART = re.compile(r"(?<=\.weight)[._].*|_(blocks|scales)$")  # as in q_proj.weight.absmax


# Reading


def stored_tensors(name: str, revision: str | None, download: bool = True) -> dict[str, Tensor]:
    """A model's tensors under the names in its files. They are mapped, not read. Empty if it has no weights."""
    from transformers.utils import cached_file

    def find(file: str) -> Path:
        return Path(str(cached_file(name, file, revision=revision, local_files_only=not download)))

    failures = []
    for file in WEIGHT_FILES:
        try:
            path = find(file)
            parts = set(json.loads(path.read_text())["weight_map"].values()) if path.suffix == ".json" else {file}
            return {key: tensor for part in sorted(parts) for key, tensor in mapped(find(part)).items()}
        except OSError as error:  # with no connection, the hub's cache cannot always tell that there is no such file
            failures.append(error)
    for failure in failures if download else ():
        raise_if_connection_failed("model.name", name, failure)
    return {}


def digest(name: str, revision: str | None) -> str:
    """A digest of all the weights. How they are split into files does not count."""
    return digest_tensors(stored_tensors(name, revision))


def digest_tensors(tensors: dict[str, Tensor]) -> str:
    """It empties `tensors`, so that each file is unmapped once it has been read."""
    return content.digest({key: content.digest(tensors.pop(key)) for key in sorted(tensors)})


def other_files(name: str, revision: str | None) -> dict[str, Path]:
    """The model's files other than its weights, by their paths inside its folder."""
    folder = Path(name) if Path(name).is_dir() else _snapshot(name, revision)
    found = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    kept = [path for path in found if path.is_file() and not matches(path.name, NOT_COPIED)]
    return {str(path.relative_to(folder)): path for path in kept}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _snapshot(name: str, revision: str | None) -> Path:
    """The hub's cache of the commit that the run has loaded, with the files that loading did not need."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = (
        try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "tokenizer_config.json")
    )
    folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
    if folder is None:
        raise FileNotFoundError("it is neither a folder nor in the hub's cache")
    try:
        snapshot_download(name, revision=folder.name, ignore_patterns=[*NOT_COPIED, "*/*"])
    except Exception as error:  # the hub's client raises many exception types
        terminal.warn(f"Of the files of {name}, the export has only those that are cached ({first_line(error)}).")
    return folder


def mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    stored = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    return {key: value for key, value in stored.items() if isinstance(value, Tensor)}


# Writing


def save(model: Any, state: dict[str, Tensor], folder: Path, settings: Any) -> None:
    """Writes the base model's folder again, with the weights in `state` and any changes to the model's config."""
    from transformers import AutoConfig, PreTrainedModel

    name, revision = str(settings.name), getattr(settings, "revision", None)
    dtype = max(state.values(), key=Tensor.numel).dtype
    try:
        files = other_files(name, revision)
        source = str(files["config.json"].parent)  # the hub may have a newer commit by now
        base = AutoConfig.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
        stored = stored_tensors(source, None) if settings.init == "pretrained" else {}
    except (OSError, KeyError, ValueError) as error:
        terminal.warn(f"{name} can no longer be read ({first_line(error)}), so the export lacks its other files.")
        return _save_alone(model, state, folder, dtype)
    # A multimodal base may have been loaded as its text model alone.
    own = base if base.model_type == model.config.model_type else base.get_text_config()
    if own.model_type != model.config.model_type or not isinstance(model, PreTrainedModel):  # a subclass's own model
        return _save_alone(model, state, folder, dtype)

    copy_files(files, folder)
    before, after = own.to_dict(), model.config.to_dict()
    config = json.loads(files["config.json"].read_text(encoding="utf-8"))
    if own is base:
        config = _laid_over(config, before, after) | {"architectures": [type(model).__name__]}
    else:
        config = _laid_over(config, {"text_config": before}, {"text_config": after})
    config.pop("quantization_config", None)
    _set_dtype(config, str(dtype).removeprefix("torch."))
    _write_json(folder / "config.json", config)

    with torch.device("meta"):
        original = type(model)(own)
    removed = original.state_dict().keys() - model.state_dict().keys()
    _write_weights(_as_stored(original, state, stored, removed, folder, dtype), folder)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def edit_json(path: Path, changes: dict[str, Any]) -> None:
    """Lays `changes` over the file's keys. It is left byte for byte if they change nothing."""
    values = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if values | changes != values:
        _write_json(path, values | changes)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _save_alone(model: Any, state: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    model.save_pretrained(folder, state_dict=state, max_shard_size=SHARD_BYTES)
    model.config.dtype = dtype  # save_pretrained recorded the dtype of the engine's weights, not the export's
    model.config.save_pretrained(folder)


def _laid_over(file: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The content of a config.json, with the changes between the config as it was loaded and as the run left it."""
    file = dict(file)
    for key, value in after.items():
        if key in BOOKKEEPING or _settings(value) == _settings(before.get(key)):
            continue
        if key == "rope_parameters":
            file.pop("rope_scaling", None)
            if "rope_theta" in value and "rope_theta" in file:  # as transformers 4 reads them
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
    if "num_labels" in file:  # it would override id2label
        file["num_labels"] = len(after["id2label"])
    return file


def _settings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _settings(each) for key, each in value.items() if key not in BOOKKEEPING}
    return value


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value:
            config[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)


def _as_stored(
    original: Any,
    state: dict[str, Tensor],
    stored: dict[str, Tensor],
    removed: set[str],
    scratch: Path,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """`state` under the base's names, and the base's tensors that were never loaded. `original` is its skeleton."""
    from transformers.core_model_loading import revert_weight_conversion

    unprefixed, _ = loaded_names(original, stored, known={})
    loaded_as, converted = loaded_names(original, stored, original.state_dict() | state)
    renamed = {name: key for name, key in loaded_as.items() if key in state and name not in converted}
    seen = {state[key].data_ptr() for key in renamed.values()}
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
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
        if key in state or key in removed or spelled(QUANTIZED_PART.sub("", name)) in written:
            continue
        if (carried := _without_fp8(name, stored, dtype)) is not None:
            yield spelled(name), carried


def _without_fp8(name: str, stored: dict[str, Tensor], dtype: torch.dtype) -> Tensor | None:
    """An export's config names no quantization, so an FP8 weight is widened to `dtype`. None for its scales."""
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


def loaded_names(model: Any, stored: dict[str, Tensor], known: dict[str, Tensor]) -> tuple[dict[str, str], set[str]]:
    """The key that `from_pretrained` loads each stored name into, and the names that it splits or joins on the way.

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
    if stored:  # as `from_pretrained` leaves them, for `revert_weight_conversion`
        model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return loaded_as, converted


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    paths = write_shards(tensors, folder, SHARD_BYTES)
    if len(paths) == 1:
        paths[0].rename(folder / WEIGHT_FILES[0])
        return
    files: dict[str, str] = {}
    size = 0
    for number, path in enumerate(paths, 1):
        path = path.rename(folder / f"model-{number:05}-of-{len(paths):05}.safetensors")
        shard = load_file(path)
        files |= dict.fromkeys(shard, path.name)
        size += sum(tensor.nbytes for tensor in shard.values())
    _write_json(folder / WEIGHT_FILES[1], {"metadata": {"total_size": size}, "weight_map": files})
