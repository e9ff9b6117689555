"""The command `predict` on an exported image classifier."""

from collections.abc import Iterator
from pathlib import Path

import torch

from trainer.tasks.built_in import Options
from trainer.tasks.image_classification import pixels
from trainer.tasks.image_classification.model import CNNTransformer, is_cnn_transformer, read_config
from trainer.utils import files

EXAMPLE = "IMAGE.jpg"


def handles(folder: Path) -> bool:
    if not (folder / "preprocessor_config.json").exists():
        return False
    config = read_config(folder)
    return is_cnn_transformer(config) or "ForImageClassification" in str(config.get("architectures"))


def predict(folder: Path, inputs: list[str], options: Options) -> Iterator[str]:
    """Each file's likeliest class, with the preprocessing of an evaluation."""
    config, settings = read_config(folder), pixels.read_settings(str(folder))
    side, trusted = pixels.own_side(settings, config), options.trust_remote_code
    is_ours = is_cnn_transformer(config)
    if is_ours:
        prepared = pixels.Pixels(side, settings, stretches="image_processor_type" in settings)
    else:
        prepared = pixels.for_transformers(side, settings, str(folder), trusted)
    images = []
    for name in inputs:
        with files.reading(Path(name)), Path(name).open("rb") as file:
            images.append(prepared.fit(pixels.decode(name, file, at_least=None)))

    if is_ours:
        model = CNNTransformer.from_pretrained(folder)
        names = model.id2label
    else:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trusted)
        names = model.config.id2label
    model.to(options.device)
    for name, image in zip(inputs, images, strict=True):
        with torch.no_grad():
            output = model(prepared.scale(pixels.to_bytes([image]).to(options.device)))
        share, label = getattr(output, "logits", output)[0].softmax(0).max(0)
        yield f"{name}: {names[int(label)]} ({float(share):.1%})"
