"""What the built-in tasks share: transformers' configs, the hub, `datasets`' cache and held-out rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer import terminal
from trainer.errors import BadInput, first_line
from trainer.tasks.settings import Pretrained


def load_config(name: str, settings: Pretrained) -> Any:
    from transformers import AutoConfig, logging

    logging.disable_progress_bar()
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise BadInput(f"model.name: {name} holds no config.json, so it is not a transformers model.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # the hub's client, and each config class, raise their own
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"model.name: {name} runs code of its own. To allow it, set model.trust_remote_code=true."
            ) from None
        raise BadInput(
            f"model.name: {name} cannot be loaded. Check its spelling, your access to it and the network. "
            f"({first_line(error)})"
        ) from None


def load_model(auto_class: Any, name: str, config: Any, settings: Pretrained, weights: bool, **options: Any) -> Any:
    """Pretrained weights stay in their files' dtype, mapped and not read, until an engine converts them."""
    remote = {"trust_remote_code": settings.trust_remote_code}
    try:
        if weights and settings.init == "pretrained":
            terminal.say(f"Loading the weights of {name}. They are downloaded first, if they are not cached.")
            return auto_class.from_pretrained(name, config=config, dtype="auto", **remote, **options)
        return auto_class.from_config(config, dtype=torch.float32, **remote)
    except (OSError, ValueError) as error:
        hint = " To train from scratch, set model.init=random." if isinstance(error, OSError) else ""
        raise BadInput(f"model.name: {name} cannot be loaded: {first_line(error)}{hint}") from None


def save_model(model: Any, state: dict[str, torch.Tensor], folder: Path) -> None:
    dtype = max(state.values(), key=torch.Tensor.numel).dtype
    model.save_pretrained(folder, state_dict=state)
    model.config.dtype = dtype  # it recorded the dtype of the engine's own weights
    model.config.save_pretrained(folder)


def load_hub_split(key: str, source: str) -> Any:
    """The rows of `owner/name`, or of `owner/name:split`."""
    import datasets

    name, _, split = source.partition(":")
    try:
        splits = datasets.load_dataset(name)
    except Exception as error:
        raise BadInput(
            f"{key}: {source} is not a file or folder here, and cannot be loaded from the hub. ({first_line(error)})"
        ) from None
    wanted = [split] if split else ["train"] if key == "data.train" else ["validation", "test", "train"]
    for candidate in wanted:
        if candidate in splits:
            return splits[candidate]
    raise BadInput(f"{key}: {name} has the splits {', '.join(splits)}. Name one, as in {name}:{next(iter(splits))}.")


def cached_table(generate: Callable[[], Iterator[dict[str, Any]]], inputs: Any, features: Any) -> Any:
    """The rows of `generate`, mapped from `datasets`' cache. They are made again only if `inputs` change."""
    import datasets

    fingerprint = datasets.fingerprint.Hasher.hash(repr(inputs))
    try:
        return datasets.Dataset.from_generator(generate, features, fingerprint=fingerprint, writer_batch_size=256)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def hold_out(rows: np.ndarray, count: int | str | None, split: str) -> np.ndarray:
    """The part of `rows` for `split`, in their order. Which are held out depends on their number alone."""
    count = count if isinstance(count, int) else 0
    if count >= len(rows):
        raise BadInput(f"data.eval holds out {count} rows, but data.train has only {len(rows)}. Lower it.")
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[np.sort(order[:count] if split == "eval" else order[count:])]
