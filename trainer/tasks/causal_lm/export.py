"""Saves an exported language model's tokenizer and stop tokens, and implements `export --merge` and `predict`."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, logging
from transformers.pytorch_utils import Conv1D

from trainer.core import terminal
from trainer.core.checkpoint import atomic_folder, spill
from trainer.core.errors import BadInput
from trainer.core.precision import compute_4_bit_in
from trainer.core.utils import deepspeed_hidden
from trainer.tasks import model_folder, quantized
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm import lora
from trainer.tasks.causal_lm.base_model import BaseModel, grow_embeddings, token_count, transformer_in
from trainer.tasks.causal_lm.keys import LanguageModel
from trainer.tasks.causal_lm.text import prompt_ids

EXAMPLE = "Your prompt"
GENERATION = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


def save_tokenizer(tokenizer: Any, sources: list[str], settings: LanguageModel, folder: Path) -> None:
    """Saves the tokenizer by copying the files of the first source that reproduces it, as older libraries read those.

    If no source does, as when a subclass has added tokens, transformers writes new files.
    """
    for source in sources:
        _remove_tokenizer(folder)
        files = _files_of(source, settings)
        model_folder.copy_files({n: files[n] for n in files if model_folder.matches(n, TOKENIZER_FILES)}, folder)
        with suppress(Exception):  # loading may fail, since the tokenizer's class may be unknown without config.json
            if _load_tokenizer(folder, settings).chat_template != tokenizer.chat_template:
                _write_template(tokenizer.chat_template, folder)
            if lora.tokenizer_in(str(folder)) and _traits(_load_tokenizer(folder, settings)) == _traits(tokenizer):
                return
    _remove_tokenizer(folder)
    tokenizer.save_pretrained(folder)


def save_stops(model: Any, tokenizer: Any, taught: list[int], settings: LanguageModel, folder: Path) -> None:
    """Updates the export's generation config with the stop tokens `taught` in training, and a subclass's settings."""
    default = GenerationConfig.from_model_config(model.config).to_diff_dict()
    file = _files_of(settings.name, settings).get(GENERATION)
    base = _read(file) if file else default
    own = (getattr(model, "generation_config", None) or GenerationConfig()).to_diff_dict()
    changes = {key: value for key, value in own.items() if value not in (base.get(key), default.get(key))}

    eos = (base | changes).get("eos_token_id")
    before = [eos] if isinstance(eos, int) else list(eos or ())
    # If the tokenizer was replaced, the base's stop id may now be an ordinary word, so keep only added tokens.
    kept = [token for token in before if not settings.tokenizer or token in tokenizer.added_tokens_decoder]
    stops = [token for token in taught if token not in kept] + kept
    if taught and stops != before:
        changes["eos_token_id"] = stops
    if changes:
        model_folder.edit_json(folder / GENERATION, base | changes)


def _files_of(name: str, settings: LanguageModel) -> dict[str, Path]:
    with suppress(OSError, ValueError):  # the folder may have been deleted since the run began
        return model_folder.other_files(name, settings.revision if name == settings.name else None)
    return {}


def _remove_tokenizer(folder: Path) -> None:
    for path in [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)


def _write_template(template: str, folder: Path) -> None:
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):  # some libraries read these first
        if "chat_template" in _read(path):
            model_folder.edit_json(path, {"chat_template": template})


def _load_tokenizer(folder: Path | str, settings: LanguageModel) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


def _traits(tokenizer: Any) -> list[Any]:
    ids = tokenizer.encode(" Any text,\n\n  with 1234 in it.")
    return [ids, tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.padding_side]


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


# The command `export --merge`


def is_adapter(folder: Path) -> bool:
    return (folder / lora.BASE_RECORD).exists() or _read(folder / lora.CONFIG).get("task_type") == "CAUSAL_LM"


@torch.no_grad()
def merge(adapter: Path, folder: Path, options: Options) -> None:
    """Merges an adapter into its base, saved in the adapter's dtype. Layers are merged in fp32 and spilled to disk."""
    from peft.tuners.lora import LoraLayer

    base = _base_of(adapter, options)
    dtype = next(iter(lora.saved_weights(base.settings).values())).dtype
    with atomic_folder(folder) as draft, TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch:

        def on_disk(tensor: Tensor) -> Tensor:
            return spill([("weight", tensor)], scratch)["weight"]

        def as_trained(experts: Tensor) -> nn.Parameter:
            return nn.Parameter(on_disk(quantized.values(experts).to(dtype) if base.quantizes_experts else experts))

        with quantized.converting_experts(as_trained):
            model = base.as_stored()
        if base.in_4_bits:
            _dequantize(model, base, lambda values: on_disk(values.to(dtype)))
        model = _with_adapter(model, base.settings)
        for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
            adapted = layer.get_base_layer()
            for name, parameter in list(adapted.named_parameters(recurse=False)):  # copied, as the weight may be tied
                setattr(adapted, name, nn.Parameter(parameter.to(torch.float32, copy=True), requires_grad=False))
            layer.merge()
            for parameter in adapted.parameters(recurse=False):
                parameter.data = on_disk(parameter.data.to(dtype))
        for parameter in model.parameters():  # cast before merging, which rounds new tokens' rows to the base's dtype
            if parameter.is_floating_point() and parameter.dtype != dtype:
                parameter.data = on_disk(parameter.data.to(dtype))
        model = model.merge_and_unload()
        with deepspeed_hidden():
            model_folder.save(model, model.state_dict(), draft, base.settings)
        # Copy the adapter folder's other files, which hold the stop tokens and the prompt format.
        ignored = shutil.ignore_patterns("adapter_*", "README.md", lora.BASE_RECORD, *TOKENIZER_FILES)
        shutil.copytree(adapter, draft, dirs_exist_ok=True, ignore=ignored)
        if base.settings.tokenizer:
            tokenizer = _load_tokenizer(adapter, base.settings)
            save_tokenizer(tokenizer, [base.settings.name, str(adapter)], base.settings, draft)


def _dequantize(model: Any, base: BaseModel, keep: Callable[[Tensor], Tensor]) -> None:
    """Replaces the layers that were 4-bit in training with plain ones that hold their dequantized values."""
    with torch.device("meta"):
        names = [name for name, parameter in base.load().named_parameters() if quantized.is_quantized(parameter)]
    shapes = base.shapes()
    for path in (name.removesuffix(".weight") for name in names if not name.endswith("_4bit.weight")):
        stored, plain = model.get_submodule(path), shapes.get_submodule(path)
        # The weight of GPT-2's Conv1D is the transpose of a linear layer's.
        values = quantized.values(stored.weight.T if isinstance(stored, Conv1D) else stored.weight)
        plain.weight = nn.Parameter(keep(values.T if isinstance(plain, Conv1D) else values))
        plain.bias = stored.bias
        model.set_submodule(path, plain)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
        model.is_loaded_in_4bit = False


def _base_of(folder: Path, options: Options) -> BaseModel:
    settings = lora.resolve(LanguageModel(name=str(folder), trust_remote_code=options.trust_remote_code))
    if settings.adapter:
        lora.require_same_base(settings)
    return BaseModel(settings)


def _with_adapter(model: Any, settings: LanguageModel) -> Any:
    if settings.tokenizer:
        rows = len(model.get_input_embeddings().weight)
        grow_embeddings(model, token_count(_load_tokenizer(settings.tokenizer, settings), rows), pretrained=True)
    return lora.attach(model, lora.saved_config(settings), settings).eval()


# The command `predict`


def handles(folder: Path) -> bool:
    """Whether `folder` holds a causal language model or an adapter of one, with its tokenizer."""
    config = _read(folder / "config.json")
    architecture = "".join(config.get("architectures") or ())
    generates = architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    is_decoder = (generates or (folder / GENERATION).exists()) and not config.get("is_encoder_decoder")
    return (is_adapter(folder) or is_decoder) and (folder / "tokenizer_config.json").exists()


def predict(folder: Path, inputs: list[str], options: Options) -> Iterator[str]:
    """Yields the greedy answer to each input, up to a stop token that the model was trained to end with."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    prompts = [prompt_ids(folder, tokenizer, text) for text in inputs]
    model = load(folder, options)
    generation = model.generation_config
    if (folder / GENERATION).exists():  # otherwise peft would use the base model's generation config
        generation = GenerationConfig.from_pretrained(folder)
    eos = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    stops = eos if isinstance(eos, list) else [eos]
    # Keep only the stop tokens, since other settings, such as a repetition penalty, would change the greedy text.
    greedy = GenerationConfig(do_sample=False, eos_token_id=eos, pad_token_id=stops[0])
    transformer_in(model).generation_config = greedy
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0

    for text, prompt in zip(inputs, prompts, strict=True):
        room = min(options.max_tokens, positions - len(prompt)) if positions > 1 else options.max_tokens
        if not prompt:
            raise BadInput(f"The prompt {text!r} has no tokens, and this model has no start token to begin with.")
        if room < 1:
            raise BadInput(f"The prompt {text!r:.80} has {len(prompt)} tokens. The model takes 1 to {positions - 1}.")
        ids = torch.tensor([prompt], device=options.device)
        greedy.max_new_tokens = room
        generated = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=greedy)
        answer = generated[0, len(prompt) :].tolist()
        ended = answer[-1] in stops
        yield tokenizer.decode(answer[:-1] if ended else answer, clean_up_tokenization_spaces=False)
        if not ended:
            limit = "--max-tokens" if room == options.max_tokens else "the model's positions"
            terminal.warn(f"This answer did not end by itself: it is cut at {room} tokens ({limit}).")


def load(folder: Path, options: Options) -> Any:
    """Loads an export for inference on `options.device`. An adapter is put on the base that it was trained on."""
    dtype = torch.float32
    if options.device != "cpu":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    logging.disable_progress_bar()
    base = _base_of(folder, options)
    with redirect_stdout(None):  # stdout is for the answers only
        model = _with_adapter(base.load(), base.settings) if base.settings.adapter else base.load()
    compute_4_bit_in(model, dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(options.device, dtype if parameter.is_floating_point() else None)
    return model.to(options.device)
