"""An image file -> a model's input, in the same way for evaluation, `predict` and the export's image processor.

The CPU decodes an image and fits it to size, as bytes. The GPU scales those to the values that the model takes.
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
Side = int | tuple[int, int]  # of a square, or (height, width)


def read_settings(name: str) -> dict[str, Any]:
    """A model's preprocessor_config.json; empty if it has none."""
    from transformers import ImageProcessingMixin

    with suppress(OSError):
        return ImageProcessingMixin.get_image_processor_dict(name)[0]
    return {}


def own_side(settings: dict[str, Any], config: dict[str, Any]) -> Any:
    """The Side that a model was trained on, or None if its files do not say."""
    crop = settings.get("do_center_crop") is not False and settings.get("crop_size")
    size = crop or settings.get("size") or config.get("image_size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    if isinstance(size, list | tuple):
        return size[0] if size[0] == size[1] else tuple(size)
    return size


class Pixels:
    """Crops an image to a square at its centre, or stretches it to any other shape, and normalises it as `base` says.

    Earlier releases cropped to every shape, which no processor of transformers can do. `always_crops` is for them.
    """

    memory_factor = 1.0  # the memory that one image takes, as a multiple of decoding it

    def __init__(self, side: Side, base: dict[str, Any], always_crops: bool = False) -> None:
        self.height, self.width = np.broadcast_to(side, 2).tolist()
        self.always_crops = always_crops
        # The preprocessor_config.json with which transformers does the same.
        self.settings = {key: base.get(key) or usual for key, usual in IMAGENET.items()}
        mean, std = (np.broadcast_to(self.settings[key], 3).tolist() for key in IMAGENET)
        self.settings |= {"size": {"height": self.height, "width": self.width}, "resample": 2}  # bilinear
        if self.height == self.width:
            self.settings |= {"image_processor_type": "BitImageProcessor", "size": self.width, "crop_size": self.width}
        elif not always_crops:
            self.settings |= {"image_processor_type": "ViTImageProcessor"}
        # For each of the model's channels: the image's channel that it comes from, a gain and an offset.
        self.channels = [(n, 1 / 255 / std[n], -mean[n] / std[n]) for n in range(3)]

    @property
    def training_side(self) -> int:
        """A JPEG may be decoded this small for training, which hardly changes it. Evaluation decodes it whole."""
        return 2 * max(self.height, self.width)

    def fit(self, image: Image.Image) -> Image.Image:
        size, bilinear = (self.width, self.height), Image.Resampling.BILINEAR
        if self.height != self.width:
            return ImageOps.fit(image, size, bilinear) if self.always_crops else image.resize(size, bilinear)
        # In whole pixels, as transformers does it.
        width, height = (int(self.width * length / min(image.size)) for length in image.size)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        return image.resize((width, height), bilinear).crop((left, top, left + self.width, top + self.height))

    def scale(self, images: Tensor, channels_last: bool = False) -> Tensor:
        """Normalises uint8 images. It works channel by channel with scalars, to avoid sending the means to the GPU."""
        channels = [images[:, source].float().mul_(gain).add_(offset) for source, gain, offset in self.channels]
        return torch.stack(channels, 3).permute(0, 3, 1, 2) if channels_last else torch.stack(channels, 1)

    def save(self, folder: Path) -> None:
        if self.settings != read_settings(str(folder)):  # or the base's file stays as it is
            (folder / "processor_config.json").unlink(missing_ok=True)  # transformers would prefer it
            (folder / "preprocessor_config.json").write_text(json.dumps(self.settings, indent=1))


class ProcessorPixels(Pixels):
    """Uses the model's own image processor, and raises if that cannot give images of `side`."""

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

        # Each processor scales in its own way, and MobileViT's gives BGR. So measure that on images of one colour.
        black, red, green, blue = (
            self._process(Image.new("RGB", (8, 8), colour))[:, self.height // 2, self.width // 2].astype(float)
            for colour in ("#000", "#f00", "#0f0", "#00f")
        )
        gains = (np.array([red, green, blue]) - black).T / 255  # [the model's channel, the image's]
        sources = np.abs(gains).argmax(1).tolist()
        self.channels = [(source, float(gains[n, source]), float(black[n])) for n, source in enumerate(sources)]

    def fit(self, image: Image.Image) -> Image.Image:
        """Undoes the processor's scaling, which `scale` does again on the GPU."""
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
    """The model's own preprocessing, or ours if it has no processor that can give images of `side`."""
    try:
        return ProcessorPixels(side, base, name, trust_remote_code)
    except Exception as error:  # each processor raises its own exception types
        raise_if_connection_failed("model.name", name, error)
        return Pixels(side, base)


def to_bytes(images: list[Image.Image]) -> Tensor:
    """[images, 3, height, width] of uint8."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def decode(name: str, file: Path | IO[bytes], at_least: int | None) -> Image.Image:
    """The image, upright and in RGB. A JPEG may be decoded at only `at_least` pixels a side, which is much faster."""
    try:
        with _open(file, at_least) as opened:
            ImageOps.exif_transpose(opened, in_place=True)  # which loads it
        image = _in_eight_bits(name, opened) if opened.mode.startswith(("I", "F")) else opened
        if image.has_transparency_data:  # on white, as a viewer shows it
            rgba = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", image.size, "white")
            image.paste(rgba, mask=rgba)
        return image if image.mode == "RGB" else image.convert("RGB")
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # each of pillow's decoders raises its own exception types
        raise BadInput(f"{name} is a broken image ({first_line(error)}). Replace or remove it.") from None


def decoding_bytes(file: Path, at_least: int | None) -> int:
    """The RAM that `decode` takes, with its rotated and converted copies. Measured on 12 megapixels, and rounded up."""
    with _open(file, at_least) as image:
        is_costly = image.mode == "F" or image.format in ("WEBP", "AVIF")
        return image.width * image.height * (18 if is_costly else 13)


def _open(file: Path | IO[bytes], at_least: int | None) -> Image.Image:
    """Reads only the header."""
    image = Image.open(file)
    if at_least:
        image.draft("RGB", (at_least, at_least))
    return image


def _in_eight_bits(name: str, image: Image.Image) -> Image.Image:
    """16-bit grey runs to 65,535 and floats to 1. Pillow's `convert` would take both to run to 255."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.mode == "F" and 0 <= low <= high <= 1:
        return Image.fromarray((values * 255 + 0.5).astype(np.uint8))
    if is_16_bit and not 0 < high < 256:  # or it would turn black
        return Image.fromarray((values >> 8).astype(np.uint8))
    raise BadInput(
        f"{name} holds {values.dtype.name} values from {low:g} to {high:g}, so which value is white cannot be known. "
        "Save it in 8 bits, in 16 bits with white at 65,535, or as floats from 0 to 1."
    )
