"""A tokenizer's tokens: the new ones and their rows in the embeddings, and the files that an export has of them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoTokenizer, GenerationConfig

from trainer.core.errors import BadInput
from trainer.tasks import model_folder
from trainer.tasks.causal_lm import adapter
from trainer.tasks.causal_lm.base_model import BaseModel
from trainer.tasks.causal_lm.corpus import has_tokens
from trainer.tasks.causal_lm.keys import LanguageModel
from trainer.tasks.causal_lm.text import TextData

TOKENIZER_FILES = (
    "tokenizer*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip
GENERATION = "generation_config.json"
SAMPLED_ROWS = 256  # embedding rows, from which the median distance between two rows is taken
# A row is untrained if another is nearer than this fraction of the median distance. Measured on SmolLM2-135M and
# pythia: untrained rows lie within 0.021 of another, and trained ones at least 0.12 away.
UNTRAINED = 0.05


def token_count(tokenizer: Any, rows: int) -> int:
    """The tokenizer's size, or 0 if there is none. `rows` is the size of the model's embedding."""
    if tokenizer is None:
        return 0
    # Gemma 3's text models ship a tokenizer that ends with an image's placeholder, for which they have no row.
    return len(tokenizer) - (getattr(tokenizer, "image_token_id", None) == rows == len(tokenizer) - 1)


def new_tokens(text: TextData) -> range:
    """The ids that model.tokenizer adds to the base's. They may fit inside the embedding, which many models pad."""
    settings, rows = text.settings, text.vocabulary
    count = token_count(text.tokenizer, rows)
    earlier = adapter.tokenizer_of(settings.adapter)
    known = count
    if settings.tokenizer != earlier:
        own = settings.model_copy(update={"tokenizer": earlier, "chat_template": None})
        known = token_count(TextData(own, text.data, text.max_length, rows).tokenizer, rows) or rows
    new = range(known if earlier else min(known, rows), count)
    if new and settings.adapter:
        raise BadInput(
            f"The tokenizer has {len(new)} tokens that the adapter {settings.adapter} has no rows for. Merge the "
            "adapter into its base with `export --merge`, and set model.name to the result."
        )
    return new


@torch.no_grad()
def grow(model: Any, size: int, pretrained: bool) -> None:
    """A new row starts as the mean of the others. transformers' own way would make two fp32 copies of them."""
    if size <= (old := len(model.get_input_embeddings().weight)):
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if pretrained else ():
        for parameter in layer.parameters(recurse=False):
            parameter[old:] = parameter[:old].mean(0)


def untrained_markers(base: BaseModel, tokenizer: Any, rows: Any) -> set[int]:
    """The added tokens that `rows` teach, and that the base never trained.

    A plan passes None for `rows`. It then uses the tokens in the chat template, and downloads no weights.
    """
    stored = model_folder.stored_tensors(base.settings.name, base.settings.revision, download=rows is not None)
    untrained = _untrained_tokens(tokenizer, base.shapes(), stored)
    if rows is None:
        written = f"{tokenizer.chat_template} {tokenizer.eos_token}"
        return {token for token in untrained if tokenizer.convert_ids_to_tokens(token) in written}
    taught: set[int] = set()
    for index in range(len(rows)) if untrained and has_tokens(rows[0]) else ():
        taught |= untrained.intersection(np.ravel(rows[index]["labels"]).tolist())
    return taught


def _untrained_tokens(tokenizer: Any, model: Any, stored: dict[str, Tensor]) -> set[int]:
    """The added tokens whose rows the base never trained. `model` is its skeleton, and `stored` its files' tensors.

    Such rows have all had the same updates, so each is almost equal to another, or to zero. The head cannot then
    tell their tokens apart, whatever an adapter on the other layers learns.
    """
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    keys = {key for key, weight in model.named_parameters(remove_duplicate=False) if weight in embeddings}
    found: set[int] = set()
    for name, key in model_folder.loaded_names(model, stored, model.state_dict())[0].items():
        if key in keys and stored[name].is_floating_point():
            weight = stored[name]
            added = [token for token in tokenizer.added_tokens_decoder if token < len(weight)]
            spare = list(range(len(weight))[len(tokenizer) :][:SAMPLED_ROWS])  # many embeddings are padded
            rows = F.pad(weight[added + spare].float(), (0, 0, 0, 1))
            nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)[: len(added)]
            usual = torch.pdist(weight[:: max(1, len(weight) // SAMPLED_ROWS)].float()).median()
            found |= {token for token, distance in zip(added, nearest, strict=True) if distance < UNTRAINED * usual}
    return found


# The export


def save_tokenizer(tokenizer: Any, sources: list[str], settings: LanguageModel, folder: Path) -> None:
    """Copies the files of the first source that gives this tokenizer, since older libraries can read those.

    If no source does, as when a subclass has added tokens, transformers writes new files.
    """
    for source in sources:
        _remove_tokenizer(folder)
        files = _files_of(source, settings)
        model_folder.copy_files({n: files[n] for n in files if model_folder.matches(n, TOKENIZER_FILES)}, folder)
        with suppress(Exception):  # without the base's config.json, its class may be unknown
            if _loaded(folder, settings).chat_template != tokenizer.chat_template:
                _write_template(tokenizer.chat_template, folder)
            if (folder / "tokenizer_config.json").exists() and _traits(_loaded(folder, settings)) == _traits(tokenizer):
                return
    _remove_tokenizer(folder)
    tokenizer.save_pretrained(folder)


def save_stops(model: Any, tokenizer: Any, taught: list[int], settings: LanguageModel, folder: Path) -> None:
    """The base's generation config, with the stop tokens that were `taught` and whatever a subclass has set."""
    default = GenerationConfig.from_model_config(model.config).to_diff_dict()
    file = _files_of(settings.name, settings).get(GENERATION)
    base = json.loads(file.read_text(encoding="utf-8")) if file else default
    own = getattr(model, "generation_config", None) or GenerationConfig()
    changes = {
        key: value for key, value in own.to_diff_dict().items() if value not in (base.get(key), default.get(key))
    }

    eos = (base | changes).get("eos_token_id")
    known = kept = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    if settings.tokenizer:  # in another tokenizer, the old id may be an ordinary word
        kept = [token for token in known if token in tokenizer.added_tokens_decoder]
    if taught and (stops := [token for token in taught if token not in kept] + kept) != known:
        changes["eos_token_id"] = stops
    if changes:
        model_folder.edit_json(folder / GENERATION, base | changes)


def _files_of(name: str, settings: LanguageModel) -> dict[str, Path]:
    with suppress(OSError, ValueError):  # it has gone since the run began
        return model_folder.other_files(name, settings.revision if name == settings.name else None)
    return {}


def _remove_tokenizer(folder: Path) -> None:
    for path in [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)


def _write_template(template: str, folder: Path) -> None:
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):  # some readers look here first
        if path.exists() and "chat_template" in json.loads(path.read_text(encoding="utf-8")):
            model_folder.edit_json(path, {"chat_template": template})


def _loaded(folder: Path, settings: LanguageModel) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


def _traits(tokenizer: Any) -> list[Any]:
    sample = tokenizer.encode(" Any text,\n\n  with 1234 in it.")
    return [
        sample,
        tokenizer.get_vocab(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        tokenizer.padding_side,
    ]
