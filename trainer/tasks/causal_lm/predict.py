"""The command `predict` on an exported language model or adapter."""

import json
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, logging

from trainer.core import terminal
from trainer.core.errors import BadInput, first_line
from trainer.core.precision import compute_4_bit_in
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm import adapter, lora, vocabulary
from trainer.tasks.causal_lm.base_model import BaseModel, auto_class_of
from trainer.tasks.causal_lm.keys import LanguageModel
from trainer.tasks.causal_lm.method import transformer_in
from trainer.tasks.causal_lm.text import prompt_ids

EXAMPLE = "Your prompt"


def is_adapter(folder: Path) -> bool:
    return (
        _read(folder / "adapter_config.json").get("task_type") == "CAUSAL_LM" or (folder / adapter.BASE_KEYS).exists()
    )


def handles(folder: Path) -> bool:
    config = _read(folder / "config.json")
    generates = "".join(config.get("architectures") or ()).endswith(
        ("CausalLM", "LMHeadModel", "ConditionalGeneration")
    )
    is_decoder = (generates or (folder / "generation_config.json").exists()) and not config.get("is_encoder_decoder")
    return (is_adapter(folder) or is_decoder) and (folder / "tokenizer_config.json").exists()


def predict(folder: Path, inputs: list[str], options: Options) -> Iterator[str]:
    """Greedy answers, each up to a token that training taught the model to stop with."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    prompts = [prompt_ids(folder, tokenizer, text) for text in inputs]
    model = load(folder, options)
    generation = model.generation_config
    if (folder / "generation_config.json").exists():  # peft would use the base model's
        generation = GenerationConfig.from_pretrained(folder)
    eos = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    # Only the stop tokens are kept: a repetition penalty, say, would change the greedy text.
    greedy = transformer_in(model).generation_config = GenerationConfig(do_sample=False, eos_token_id=eos)
    stops = eos if isinstance(eos, list) else [eos]
    greedy.pad_token_id = stops[0]  # nothing is padded, but transformers asks for one
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0

    for text, prompt in zip(inputs, prompts, strict=True):
        room = min(options.max_tokens, positions - len(prompt)) if positions > 1 else options.max_tokens
        if room < 1 or not prompt:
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
    """The model as it was trained."""
    dtype = _dtype(options.device)
    if not is_adapter(folder):
        logging.disable_progress_bar()
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
            return auto_class_of(config).from_pretrained(
                folder, dtype=dtype, device_map={"": options.device}, trust_remote_code=options.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"{folder} cannot be loaded: {first_line(error)}") from None
    base = base_of(folder, options)
    with redirect_stdout(None):  # stdout is for the answers only
        model = with_adapter(base.load(), base)
    compute_4_bit_in(model, dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(options.device, dtype if parameter.is_floating_point() else None)
    return model.to(options.device)


def base_of(folder: Path, options: Options) -> BaseModel:
    settings = adapter.resolve(LanguageModel(name=str(folder), trust_remote_code=options.trust_remote_code))
    adapter.require_same_base(settings)
    return BaseModel(settings)


def with_adapter(model: Any, base: BaseModel) -> Any:
    settings = base.settings
    if settings.tokenizer:
        tokenizer = AutoTokenizer.from_pretrained(settings.tokenizer, trust_remote_code=settings.trust_remote_code)
        rows = len(model.get_input_embeddings().weight)
        vocabulary.grow(model, vocabulary.token_count(tokenizer, rows), pretrained=True)
    return lora.with_lora(model, adapter.read_config(settings), settings).eval()


def _dtype(device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_text()))
    return {}
