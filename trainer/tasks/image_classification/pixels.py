"""Image preprocessing, which is the same for evaluation, `predict` and the exported image processor.

The CPU decodes and resizes an image, and keeps it as uint8. The GPU then normalises it.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainer.core.errors import BadInput, first_line
from trainer.tasks.sources import raise_if_connection_failed

IMAGENET: dict[str, Any] = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
Side = int | tuple[int, int]  # the side of a square, or (height, width)


def read_settings(name: str) -> dict[str, Any]:
    """Returns a model's preprocessor_config.json, or {} if it has none."""
    from transformers import ImageProcessingMixin

    with suppress(OSError):
        return ImageProcessingMixin.get_image_processor_dict(name)[0]
    return {}


def own_side(settings: dict[str, Any], config: dict[str, Any]) -> Any:
    """Returns the image size that a model was trained on, or None if its config files do not say."""
    crop = settings.get("do_center_crop") is not False and settings.get("crop_size")
    size = crop or settings.get("size") or config.get("image_size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    if isinstance(size, list | tuple):
        return size[0] if size[0] == size[1] else tuple(size)
    return size


class Pixels:
    """Resizes images (a centre crop for a square, else a stretch), and normalises them with `base`'s mean and std.

    `always_crops` crops to non-square sizes too, as earlier releases did. No transformers processor can do that.
    """

    memory_factor = 1.0  # the RAM to preprocess one image, as a multiple of the RAM to decode it

    def __init__(self, side: Side, base: dict[str, Any], always_crops: bool = False) -> None:
        self.height, self.width = np.broadcast_to(side, 2).tolist()
        self.always_crops = always_crops
        # The preprocessor_config.json to export, which makes transformers preprocess in the same way.
        self.settings = {key: base.get(key) or usual for key, usual in IMAGENET.items()}
        mean, std = (np.broadcast_to(self.settings[key], 3).tolist() for key in IMAGENET)
        self.settings |= {"size": {"height": self.height, "width": self.width}, "resample": 2}  # bilinear
        if self.height == self.width:
            self.settings |= {"image_processor_type": "BitImageProcessor", "size": self.width, "crop_size": self.width}
        elif not always_crops:
            self.settings |= {"image_processor_type": "ViTImageProcessor"}
        # For each input channel of the model: (the image channel to read, a gain, an offset), which normalise it.
        self.channels = [(n, 1 / 255 / std[n], -mean[n] / std[n]) for n in range(3)]

    @property
    def training_side(self) -> int:
        """The smallest side at which training decodes a JPEG, to save time. Evaluation decodes at full resolution."""
        return 2 * max(self.height, self.width)

    def fit(self, image: Image.Image) -> Image.Image:
        size, bilinear = (self.width, self.height), Image.Resampling.BILINEAR
        if self.height != self.width:
            return ImageOps.fit(image, size, bilinear) if self.always_crops else image.resize(size, bilinear)
        # Resize the shorter side, then crop the centre, rounding to whole pixels as transformers does.
        width, height = (int(self.width * length / min(image.size)) for length in image.size)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        return image.resize((width, height), bilinear).crop((left, top, left + self.width, top + self.height))

    def scale(self, images: Tensor, channels_last: bool = False) -> Tensor:
        """Normalises uint8 images. It uses Python scalars per channel, to avoid copying mean and std to the GPU."""
        channels = [images[:, source].float().mul_(gain).add_(offset) for source, gain, offset in self.channels]
        return torch.stack(channels, 3).permute(0, 3, 1, 2) if channels_last else torch.stack(channels, 1)

    def save(self, folder: Path) -> None:
        if self.settings != read_settings(str(folder)):  # if they are equal, keep the base model's file
            (folder / "processor_config.json").unlink(missing_ok=True)  # it would override the file below
            (folder / "preprocessor_config.json").write_text(json.dumps(self.settings, indent=1))


class ProcessorPixels(Pixels):
    """Preprocesses with the model's own image processor. Raises if that cannot produce images of size `side`."""

    memory_factor = 1.5  # the processor makes copies of its own

    def __init__(self, side: Side, base: dict[str, Any], name: str, trust_remote_code: bool) -> None:
        from transformers import AutoImageProcessor

        options = {"backend": "pil", "trust_remote_code": trust_remote_code}
        self.height, self.width = np.broadcast_to(side, 2).tolist()
        self.settings, self.processor = base, AutoImageProcessor.from_pretrained(name, **options)
        if not self._gives_the_size():
            exact = {"height": self.height, "width": self.width}
            keeps_shape = self.height == self.width and "shortest_edge" in dict(self.processor.size)
            sizes = {"size": {"shortest_edge": self.width} if keeps_shape else exact}
            if self.processor.crop_size:
                sizes["crop_size"] = exact
            self.settings, self.processor = base | sizes, AutoImageProcessor.from_pretrained(name, **options, **sizes)
            if not self._gives_the_size():
                raise ValueError("it gives another size")

        # Infer the processor's normalisation and channel order (BGR for MobileViT) from solid-colour images.
        black, red, green, blue = (
            self._process(Image.new("RGB", (8, 8), colour))[:, self.height // 2, self.width // 2].astype(float)
            for colour in ("#000", "#f00", "#0f0", "#00f")
        )
        gains = (np.array([red, green, blue]) - black).T / 255  # [model channel, image channel]
        sources = np.abs(gains).argmax(1).tolist()
        self.channels = [(source, float(gains[n, source]), float(black[n])) for n, source in enumerate(sources)]

    def fit(self, image: Image.Image) -> Image.Image:
        """Resizes with the processor, then undoes its normalisation to get uint8. `scale` normalises again later."""
        rgb = np.zeros((self.height, self.width, 3), np.uint8)
        for values, (source, gain, offset) in zip(self._process(image), self.channels, strict=True):
            rgb[..., source] = np.rint((values - offset) / gain).clip(0, 255)
        return Image.fromarray(rgb)

    def _process(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self.processor(image)["pixel_values"][0])

    def _gives_the_size(self) -> bool:
        shapes = {self._process(Image.new("RGB", size)).shape for size in ((8, 12), (12, 8))}
        return shapes == {(3, self.height, self.width)}


def for_transformers(side: Side, base: dict[str, Any], name: str, trust_remote_code: bool) -> Pixels:
    """Returns a transformers model's own preprocessing, or a plain Pixels if that cannot produce images of `side`."""
    try:
        return ProcessorPixels(side, base, name, trust_remote_code)
    except Exception as error:  # each processor raises its own exception types
        raise_if_connection_failed("model.name", name, error)
        return Pixels(side, base)


def to_uint8(images: list[Image.Image]) -> Tensor:
    """Stacks images into a uint8 tensor of [images, 3, height, width]."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def decode(name: str, file: Path | IO[bytes], at_least: int | None) -> Image.Image:
    """Decodes an image, upright and in RGB. For speed, a JPEG may be downscaled to `at_least` pixels a side or more."""
    try:
        with _open(file, at_least) as opened:
            ImageOps.exif_transpose(opened, in_place=True)  # this also loads the pixels
        image = _in_eight_bits(name, opened) if opened.mode.startswith(("I", "F")) else opened
        if image.has_transparency_data:  # composite it onto white, as an image viewer would
            rgba = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", image.size, "white")
            image.paste(rgba, mask=rgba)
        return image if image.mode == "RGB" else image.convert("RGB")
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # each of pillow's decoders raises its own exception types
        raise BadInput(f"{name} is a broken image ({first_line(error)}). Replace or remove it.") from None


def decoding_bytes(file: Path, at_least: int | None) -> int:
    """Estimates the host RAM that `decode` takes. Bytes per pixel were measured at 12 megapixels, and rounded up."""
    with _open(file, at_least) as image:
        is_costly = image.mode == "F" or image.format in ("WEBP", "AVIF")
        return image.width * image.height * (18 if is_costly else 13)


def _open(file: Path | IO[bytes], at_least: int | None) -> Image.Image:
    """Opens an image, reading only its header. `at_least` lets a JPEG be decoded at a lower resolution."""
    image = Image.open(file)
    if at_least:
        image.draft("RGB", (at_least, at_least))
    return image


def _in_eight_bits(name: str, image: Image.Image) -> Image.Image:
    """Rescales 16-bit (0 to 65,535) or float (0 to 1) greyscale to 8 bits. Pillow's `convert` would only clip it."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.mode == "F" and 0 <= low <= high <= 1:
        return Image.fromarray((values * 255 + 0.5).astype(np.uint8))
    if is_16_bit and not 0 < high < 256:  # refuse values that all fit in 8 bits: the shift would make them black
        return Image.fromarray((values >> 8).astype(np.uint8))
    raise BadInput(
        f"{name} holds {values.dtype.name} values from {low:g} to {high:g}, so which value is white cannot be known. "
        "Save it in 8 bits, in 16 bits with white at 65,535, or as floats from 0 to 1."
    )
