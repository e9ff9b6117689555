"""What a transformers model is, by the content of its files, whether they lie in a folder or on the hub."""

import hashlib
import json
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trainer.errors import BadInput, first_line
from trainer.tasks.hub import raise_if_connection_failed
from trainer.utils import content

# In transformers' order.
WEIGHT_FILES = [
    f"{file}{index}" for file in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
NOT_THE_MODEL = {"_name_or_path", "transformers_version"}
PIECES, PIECE_BYTES = 16, 2**14  # of each tensor, for "weights": the only digest that older records have


def describe(name: str, weights: bool, revision: str | None = None, adapter: str | None = None) -> dict[str, Any]:
    """The keys of the model's config, and digests of its weights that do not depend on how they are sharded."""
    try:
        config = json.loads(_find(name, "config.json", revision).read_text())
        paths = _weight_files(name, revision) if weights else []
        paths += Path(adapter).glob("adapter_model.*") if adapter else []
        digests = sorted(digest for path in paths for digest in _digests(path))
    except BadInput:
        raise
    except Exception as error:  # the hub's client, safetensors and pickle each raise their own
        raise_if_connection_failed("model.name", name, error)
        raise BadInput(f"model.name: {name} cannot be read: {first_line(error)}") from None
    kept = {key: value for key, value in config.items() if key not in NOT_THE_MODEL}
    sampled = hashlib.sha256(repr([(name, pieces) for name, pieces, _ in digests]).encode()).hexdigest()
    return kept | {"weights": sampled, "whole_weights": content.digest(digests)}


def difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Between two results of `describe`."""
    before = {"whole_weights": now["whole_weights"]} | before
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            change = f"another config ({key} was {before.get(key)!s:.80} and is now {now.get(key)!s:.80})"
            return "other weights than before" if key in ("weights", "whole_weights") else change
    return None


def _find(name: str, file: str, revision: str | None) -> Path:
    from transformers.utils import cached_file

    if path := cached_file(name, file, revision=revision):
        return Path(path)
    raise FileNotFoundError(f"it has no {file}")


def _weight_files(name: str, revision: str | None) -> list[Path]:
    failures = []
    for file in WEIGHT_FILES:
        try:
            path = _find(name, file, revision)
        except OSError as error:  # with no connection, the hub's cache cannot always tell that there is no such file
            failures.append(error)
            continue
        is_index = path.suffix == ".json"
        shards = set(json.loads(path.read_text())["weight_map"].values()) if is_index else [file]
        return [_find(name, shard, revision) for shard in shards]
    for failure in failures:
        raise_if_connection_failed("model.name", name, failure)
    return []


def _digests(path: Path) -> list[tuple[str, str, str]]:
    if path.suffix == ".safetensors":
        tensors = load_file(path)
    else:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    return [(name, _digest(t), content.digest(t)) for name, t in tensors.items() if isinstance(t, Tensor)]


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    data = tensor.detach().flatten().view(torch.uint8).numpy()
    for start in np.linspace(0, max(len(data) - PIECE_BYTES, 0), PIECES, dtype=int):
        digest.update(data[start : start + PIECE_BYTES].data)
    return digest.hexdigest()
