"""A tokenizer's tokens: the new ones and their rows in the embeddings, and the files that an export has of them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from trainer.errors import BadInput
from trainer.tasks import model_folder
from trainer.tasks.causal_lm import adapter
from trainer.tasks.causal_lm.model_keys import LanguageModel
from trainer.tasks.causal_lm.text import TextData

TOKENIZER_FILES = (
    "tokenizer*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip
GENERATION = "generation_config.json"


def token_count(tokenizer: Any, rows: int) -> int:
    """0 where there is no tokenizer. `rows` are those of the model's embedding."""
    if tokenizer is None:
        return 0
    # Gemma 3's text models ship a tokenizer that ends with an image's placeholder, for which they have no row.
    return len(tokenizer) - (getattr(tokenizer, "image_token_id", None) == rows == len(tokenizer) - 1)


def new_tokens(text: TextData) -> range:
    """The ids that were never trained. They may lie inside the embedding, which many models pad."""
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


# The export


def save_tokenizer(tokenizer: Any, settings: LanguageModel, folder: Path) -> None:
    """Its own files, which older libraries read too, with the run's template. A tokenizer that was edited is saved."""
    if tokenizer is None:
        return
    files = _files_of(settings.tokenizer or settings.name, settings)
    remove_tokenizer(folder)
    model_folder.copy_files(
        {name: files[name] for name in files if model_folder.matches(name, TOKENIZER_FILES)}, folder
    )
    if settings.chat_template and isinstance(template := tokenizer.chat_template, str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):  # some readers look here first
            if path.exists() and "chat_template" in json.loads(path.read_text(encoding="utf-8")):
                model_folder.edit_json(path, {"chat_template": template})
    if not _loads_as(folder, tokenizer, settings):
        remove_tokenizer(folder)
        tokenizer.save_pretrained(folder)


def remove_tokenizer(folder: Path) -> None:
    for path in [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)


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
    with suppress(OSError):  # it has gone since the run began
        return model_folder.other_files(name, settings.revision if name == settings.name else None)
    return {}


def _loads_as(folder: Path, tokenizer: Any, settings: LanguageModel) -> bool:
    def traits(each: Any) -> list[Any]:
        return [type(each).__name__, each.get_vocab(), each.special_tokens_map, each.chat_template, each.padding_side]

    with suppress(Exception):  # without the base's config.json, its class may be unknown
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        return (folder / "tokenizer_config.json").exists() and traits(loaded) == traits(tokenizer)
    return False
