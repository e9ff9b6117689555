"""What a transformers model is, by the content of its files, whether they lie in a folder or on the hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import BadInput, first_line
from trainer.tasks import model_folder
from trainer.tasks.hub import raise_if_connection_failed
from trainer.utils import content

NOT_THE_MODEL = {"_name_or_path", "transformers_version"}
PIECES, PIECE_BYTES = 16, 2**14  # of each tensor, for "weights": the only digest that older records have


def describe(name: str, weights: bool, revision: str | None = None, adapter: str | None = None) -> dict[str, Any]:
    """The keys of the model's config, and digests of its weights that do not depend on how they are sharded."""
    from transformers.utils import cached_file

    try:
        config = json.loads(Path(str(cached_file(name, "config.json", revision=revision))).read_text())
        tensors = model_folder.stored_tensors(name, revision) if weights else {}
        for path in Path(adapter).glob("adapter_model.*") if adapter else ():
            tensors |= model_folder.mapped(path)
        digests = [(key, *_digests(tensors.pop(key))) for key in sorted(tensors)]  # a file is unmapped once it is read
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


def _digests(tensor: Tensor) -> tuple[str, str]:
    """Of its pieces, and of all of it."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    data = tensor.detach().flatten().view(torch.uint8).numpy()
    for start in np.linspace(0, max(len(data) - PIECE_BYTES, 0), PIECES, dtype=int):
        digest.update(data[start : start + PIECE_BYTES].data)
    return digest.hexdigest(), content.digest(tensor)
