"""The image_classification task."""

import copy
import json
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.errors import BadInput, first_line
from trainer.core.task import Task
from trainer.tasks import model_folder, pretrained, sources
from trainer.tasks.image_classification import pixels
from trainer.tasks.image_classification.images import Images, joined, list_classes, load_images, most_decoding_bytes
from trainer.tasks.image_classification.keys import ImageData, ImageModel, Shape
from trainer.tasks.image_classification.model import (
    MODEL_TYPE,
    CNNTransformer,
    is_cnn_transformer,
    read_config,
    shape_in,
)
from trainer.tasks.image_classification.pixels import Pixels, Side, height_width
from trainer.tasks.keys import SYNTHETIC

DEFAULT_SIDE = ImageModel.model_fields["image_size"].default
WORKERS = 4
LARGE_IMAGE_BYTES = 256 * 2**20  # if decoding an image takes more, workers would use too much RAM, so the rank decodes


class ImageClassification(Task):
    """Classifies images. `model` and `data` are the recipe's sections, kept as `self.settings` and `self.data`.

    A subclass overrides one method, and may call ours:

        build_model   a CNNTransformer, or a transformers classifier, with a head for the classes of data.train
        dataset       rows of (a PIL image, a label), with the names by label in `.classes`
        augment       one training row -> another
        collate       rows -> (normalised images [rows, 3, height, width], labels [rows])
        loss          sums over that batch; the logits are `model(images)`, or its `.logits` for a transformers model

    Every image has `self.side` pixels: a number, or (height, width). If neither `collate` nor `loss` is overridden,
    the images go from one to the other as bytes, and are normalised on the GPU.
    """

    static_graph = True
    skeleton_bound = "data.classes"

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.settings, self.data = ImageModel.parse(model, "model"), ImageData.parse(data, "data")
        self._shape: Shape | None = None  # None for a transformers model
        self._processor: dict[str, Any] = {}  # the base's preprocessor_config.json
        self._own_side = DEFAULT_SIDE
        self._stored_classes: list[str] | None = None  # the class names of a stored run
        self._crops = False
        if name := self.settings.name:
            self._read_model_files(name)
        else:
            self._shape = self.settings.shape()
        self.side: Side = self._own_side if self.settings.image_size == "auto" else self.settings.image_size
        if self.side is None:
            raise BadInput(f"model.image_size is auto, but {name} names no size. Set one, such as {DEFAULT_SIDE}.")
        if fault := self._fault_of(self.side):
            raise BadInput(
                f"model.image_size: {name} cannot take images of {self.side} pixels ({fault}). "
                f"It takes {self._own_side or DEFAULT_SIDE}: set that, or auto."
            )
        if self._shape:
            self.pixels = Pixels(self.side, self._processor)
        else:
            trusted = self.settings.trust_remote_code
            self.pixels = pixels.for_transformers(self.side, self._processor, str(name), trusted)

    def build_model(self) -> nn.Module:
        # A subclass's skeleton is built through here, and needs no weights either.
        if torch.get_default_device().type == "meta":
            return self._skeleton()
        return self._build(self._model_classes, weights=True)

    def dataset(self, split: str) -> Images:
        own = "eval" if split == "eval" and self.data.sources("eval") else "train"
        parts = self._train_sources if own == "train" else self._read(own)
        if unknown := sorted({name for part in parts for name in part.classes} - set(self._classes)):
            raise BadInput(f"data.eval has classes that data.train lacks: {', '.join(unknown):.200}.")
        images = joined(parts, self._classes)
        kept = sources.hold_out(images.kept, self.data.held_out, split) if own == "train" else images.kept
        if own == split:
            kept = sources.weighted(f"data.{own}", self.data.sources(own), kept, np.cumsum(list(map(len, parts))))
        return replace(images, kept=kept, pixels=self.pixels, trains=split == "train")

    def loss(self, model: Any, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        if images.dtype == torch.uint8:
            images = self.pixels.scale(images, channels_last=bool(self._shape))
        logits = (model(images) if self._shape else model(pixel_values=images).logits).float()
        smoothing = self.settings.label_smoothing if model.training else 0.0
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }

    def augment(self, row: tuple[Image.Image, int], rng: np.random.Generator) -> tuple[Image.Image, int]:
        image, label = row
        if self.data.augment:
            whole = np.array(height_width(self.side)[::-1])
            kept = whole * rng.uniform(0.8, 1)
            corner = rng.uniform(0, whole - kept)
            image = image.resize(image.size, Image.Resampling.BILINEAR, (*corner, *(corner + kept)))
        return ImageOps.mirror(image) if self.data.flip and rng.random() < 0.5 else image, label

    def collate(self, rows: list[tuple[Image.Image, int]]) -> tuple[Tensor, Tensor]:
        images = pixels.to_bytes([image for image, _ in rows])
        if self._overrides("collate", "loss"):
            images = self.pixels.scale(images, channels_last=bool(self._shape))
        return images, torch.tensor([label for _, label in rows])

    def build_skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self._skeleton()

    def largest_row(self) -> tuple[Any, int]:
        height, width = height_width(self.side)
        return (Image.new("RGB", (width, height)), 0), 1

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        return dataset.digests[dataset.kept] if isinstance(dataset, Images) else None

    def describe_row(self, dataset: Any, index: int) -> str:
        return dataset.describe(index) if isinstance(dataset, Images) else super().describe_row(dataset, index)

    @cached_property
    def loader_workers(self) -> int:  # type: ignore[override]
        return WORKERS if self._training_decoding_bytes <= LARGE_IMAGE_BYTES else 0

    def decoding_bytes(self) -> int:
        return round(self._decoding_bytes * self.pixels.memory_factor)

    def reading_bytes(self) -> int:
        """Before training, several threads decode every image once. The plan already counts one of them."""
        return max(0, self.loader_workers - 1) * self._training_decoding_bytes

    def lighter_settings(self) -> list[dict[str, Any]]:
        smaller = [np.maximum(1, np.array(self.side) * quarters // 4).tolist() for quarters in (3, 2)]
        return [{"model.image_size": side} for side in smaller if not self._fault_of(side)]

    def plan_warnings(self) -> list[str]:
        side, own, warnings = self.side, self._own_side, []
        if side == DEFAULT_SIDE and own not in (None, side):
            warnings.append(f"model.image_size is {side}, but the model's own is {own}. For that, set it to auto.")
        if self._processor and not (self._shape or self._crops) and type(self.pixels) is Pixels:
            warnings.append(f"The model's image processor cannot give {side} pixels. The export has a plain one.")
        return warnings

    def notes(self) -> dict[str, Any]:
        has_classes = self._stored_classes or "_train_sources" in vars(self)
        return {"classes": self._model_classes, "crops": self._crops} if has_classes else {}

    def recall(self, notes: dict[str, Any] | None) -> bool:
        self._stored_classes = (notes or {}).get("classes")
        # A run of a release that stored no notes cropped and normalised its images itself, and goes on that way.
        self._crops = notes == {} or (notes or {}).get("crops", False)
        if self._crops and pixels.only_normalises(self._processor):
            self.pixels = Pixels(self.side, self._processor, stretches=not self._shape)
        return self._crops

    def data_fingerprint(self, dataset: Any) -> str:
        return dataset.fingerprint() if isinstance(dataset, Images) else super().data_fingerprint(dataset)

    def export_model(self, model: Any, state: dict[str, Tensor], folder: Path) -> None:
        if self._shape:
            super().export_model(model, state, folder)
            config = {
                "model_type": MODEL_TYPE,
                "size": self.settings.size,
                "shape": asdict(self._shape),
                "image_size": self.side,
                "id2label": dict(enumerate(self._model_classes)),
            }
            (folder / "config.json").write_text(json.dumps(config, indent=1))
        else:
            model_folder.save(model, state, folder, self.settings)
        self.pixels.save(folder)

    def _read_model_files(self, name: str) -> None:
        config = read_config(name)
        if is_cnn_transformer(config):
            self._shape = shape_in(config)
        else:
            self.config = pretrained.load_config(name, self.settings)
            self.maps_weights = self.settings.init == "pretrained"
            if self.settings.drop_path is not None:
                if not hasattr(self.config, "drop_path_rate"):
                    raise BadInput(f"model.drop_path: {name} has no drop path. Set it to null.")
                self.config.drop_path_rate = self.settings.drop_path
        own = asdict(self._shape) if self._shape else {}
        if others := [key for key, value in self.settings.shape_keys().items() if value != own.get(key)]:
            keys = " and ".join(f"model.{key}" for key in others)
            raise BadInput(f"model.name: {name} has a shape of its own, which {keys} would change. Leave them out.")
        self._processor = pixels.read_settings(name)
        self._own_side = pixels.own_side(self._processor, config)

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(ImageClassification, name) for name in methods)

    def _fault_of(self, side: Side) -> str | None:
        """The error, if a transformers model cannot take images of `side`. A subclass's own model is not tried."""
        usual = self._own_side or DEFAULT_SIDE
        if self._shape or self._overrides("loss", "build_model") or side == usual:
            return None

        def attempt(side: Side) -> str | None:
            try:
                with torch.device("meta"):
                    self._build(["a", "b"], weights=False).eval()(torch.empty(1, 3, *height_width(side)))
            except Exception as error:  # each model raises its own exception types
                return first_line(error)
            return None

        fault = attempt(side)
        return fault if fault and not attempt(usual) else None  # some cannot run without values, at any size

    @cached_property
    def _train_sources(self) -> list[Images]:
        return self._read("train")

    @cached_property
    def _classes(self) -> list[str]:
        return self._two_or_more([name for part in self._train_sources for name in part.classes])

    @property
    def _model_classes(self) -> list[str]:
        """A run keeps its own names, whatever the folders are called by now."""
        return self._stored_classes or self._classes

    def _two_or_more(self, names: list[str]) -> list[str]:
        """The distinct class names of all sources. Fewer than two are refused."""
        if len(classes := list(dict.fromkeys(names))) < 2:
            first = self.data.sources("train")[0]
            raise BadInput(
                f"data.train: {first} should hold one subfolder of images per class, for two classes or more."
            )
        return classes

    @cached_property
    def _training_decoding_bytes(self) -> int:
        return max(most_decoding_bytes(source, self.pixels.training_side) for source in self.data.sources("train"))

    @cached_property
    def _decoding_bytes(self) -> int:
        evaluated = self.data.sources("train" if self.data.held_out else "eval")
        return max([self._training_decoding_bytes, *(most_decoding_bytes(source, None) for source in evaluated)])

    def _read(self, split: str) -> list[Images]:
        key, threads = f"data.{split}", max(1, self.loader_workers)
        return [load_images(key, source, self.data, self.pixels, threads) for source in self.data.sources(split)]

    def _skeleton(self) -> nn.Module:
        if classes := ImageClassification.notes(self).get("classes"):
            return self._build(classes, weights=False)
        # A plan reads no data set, so it allows for ImageNet's classes unless it is told.
        count = self.data.classes or (10 if self.data.train == SYNTHETIC else 1000)
        if all(found := [list_classes("data.train", source, self.data) for source in self.data.sources("train")]):
            count = len(self._two_or_more([name for by_class, _ in filter(None, found) for name in by_class]))
        return self._build(list(map(str, range(count))), weights=False)

    def _build(self, classes: list[str], weights: bool) -> nn.Module:
        if self._shape:
            return self._build_cnn_transformer(self._shape, classes, weights)
        from transformers import AutoModelForImageClassification

        config = copy.deepcopy(self.config)
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: label for label, name in enumerate(classes)}
        name, kind = str(self.settings.name), AutoModelForImageClassification
        model = pretrained.load_model(kind, name, config, self.settings, weights, ignore_mismatched_sizes=True)
        if len(classes) == self.config.num_labels:  # the old head was loaded, since it has the same size
            body = set(model.base_model.modules())
            for layer in model.modules():
                if isinstance(layer, nn.Linear) and layer not in body and layer.out_features == len(classes):
                    _relabel(layer, self.config.id2label, classes)
        return model

    def _build_cnn_transformer(self, shape: Shape, classes: list[str], weights: bool) -> nn.Module:
        name, drop_path = self.settings.name, self.settings.drop_path or 0.0
        if not (name and weights and self.settings.init == "pretrained"):
            return CNNTransformer(shape, len(classes), drop_path)
        try:
            model = CNNTransformer.from_pretrained(name, drop_path).train()
        except (OSError, RuntimeError) as error:
            raise BadInput(f"model.name: {name} cannot be loaded: {first_line(error)}") from None
        if len(classes) == len(model.id2label):
            _relabel(model.head, model.id2label, classes)
        else:
            model.head = nn.Linear(shape.width, len(classes))
        model.id2label = dict(enumerate(classes))
        return model


@torch.no_grad()
def _relabel(head: nn.Linear, id2label: dict[int, str], classes: list[str]) -> None:
    """Puts the head's rows in the order of `classes`. For other classes it starts anew."""
    rows = {name: row for row, name in id2label.items()}
    if rows.keys() != set(classes):
        head.reset_parameters()
        return
    for parameter in head.parameters():
        parameter.copy_(parameter[[rows[name] for name in classes]])
