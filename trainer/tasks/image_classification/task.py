"""The image_classification task, and the command `predict` on its exports."""

import copy
import json
from collections.abc import Iterator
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
from trainer.tasks import model_folder, sources
from trainer.tasks.built_in import Options
from trainer.tasks.image_classification import model as cnn
from trainer.tasks.image_classification import pixels
from trainer.tasks.image_classification.images import Images, count_classes, most_decoding_bytes, read_images
from trainer.tasks.image_classification.keys import DEFAULT_SIDE, ImageData, ImageModel, Shape
from trainer.utils import files

WORKERS = 4
LARGE_IMAGE_BYTES = 256 * 2**20  # if one image takes more to decode, use no workers, as each would need that much RAM
EXAMPLE = "IMAGE.jpg"  # the input shown in the `predict` command that a finished run suggests


class ImageClassification(Task):
    """Classifies images. `model` and `data` are the recipe's sections, kept as `self.settings` and `self.data`.

    A subclass can override any of these methods, and may call super():

        build_model   a CNNTransformer, or a transformers classifier, with a head for the classes of data.train
        dataset       rows of (a PIL image, a label), with the class names in `.classes`
        augment       one training row -> the augmented row
        collate       rows -> (normalised images [rows, 3, height, width], labels [rows])
        loss          the batch's summed loss and accuracy; logits are `model(images)`, or `.logits` in transformers

    Every image has the size `self.side`: a number, or (height, width). If neither `collate` nor `loss` is overridden,
    `collate` returns uint8 images, and `loss` normalises them on the GPU.
    """

    static_graph = True
    skeleton_bound = "data.classes"

    def __init__(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.settings, self.data = ImageModel.parse(model, "model"), ImageData.parse(data, "data")
        self._stored_classes: list[str] | None = None  # a resumed run keeps these names even if folders were renamed
        self._crops = False  # True when resuming a run of an earlier release, which always centre-cropped
        name = self.settings.name
        config = cnn.read_config(name) if name else {}
        self._shape = self._read_base(name, config) if name else self.settings.shape()  # None for a transformers model
        self._processor = pixels.read_settings(name) if name else {}
        self._own_side = pixels.own_side(self._processor, config) if name else DEFAULT_SIDE

        self.side: pixels.Side = self._own_side if self.settings.image_size == "auto" else self.settings.image_size
        if self.side is None:
            raise BadInput(f"model.image_size is auto, but {name} names no size. Set one, such as {DEFAULT_SIDE}.")
        if error := self._error_at(self.side):
            raise BadInput(
                f"model.image_size: {name} cannot take images of {self.side} pixels ({error}). "
                f"It takes {self._own_side or DEFAULT_SIDE}: set that, or auto."
            )
        if name and not self._shape:
            self.pixels = pixels.for_transformers(self.side, self._processor, name, self.settings.trust_remote_code)
        else:
            self.pixels = pixels.Pixels(self.side, self._processor)

    def dataset(self, split: str) -> Images:
        if split == "eval" and self.data.sources("eval"):
            images = read_images("eval", self.data, self.pixels, max(1, self.loader_workers), self._train.classes)
            kept = images.kept
        else:
            images = self._train
            kept = sources.hold_out(images.kept, self.data.held_out, split)
        if self.data.sources(split):  # rows held out for evaluation are not repeated by source weights
            kept = sources.weighted(f"data.{split}", self.data.sources(split), kept, images.ends)
        return replace(images, kept=kept, pixels=self.pixels, trains=split == "train")

    def augment(self, row: tuple[Image.Image, int], rng: np.random.Generator) -> tuple[Image.Image, int]:
        image, label = row
        if self.data.augment:
            whole = np.array([self.pixels.width, self.pixels.height])
            kept = whole * rng.uniform(0.8, 1)
            corner = rng.uniform(0, whole - kept)
            image = image.resize(image.size, Image.Resampling.BILINEAR, (*corner, *(corner + kept)))
        if self.data.flip and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        return image, label

    def collate(self, rows: list[tuple[Image.Image, int]]) -> tuple[Tensor, Tensor]:
        images = pixels.to_uint8([image for image, _ in rows])
        if self._overrides("collate", "loss"):
            images = self.pixels.scale(images, channels_last=bool(self._shape))
        return images, torch.tensor([label for _, label in rows])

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

    def row_keys(self, dataset: Any) -> np.ndarray | None:
        return dataset.digests[dataset.kept] if isinstance(dataset, Images) else None

    def describe_row(self, dataset: Any, index: int) -> str:
        return dataset.describe(index) if isinstance(dataset, Images) else super().describe_row(dataset, index)

    @cached_property
    def _train(self) -> Images:
        return read_images("train", self.data, self.pixels, threads=max(1, self.loader_workers))

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(ImageClassification, name) for name in methods)

    # The model

    def build_model(self) -> nn.Module:
        if torch.get_default_device().type == "meta":  # the planner gets here through a subclass's build_model
            return ImageClassification.build_skeleton(self)
        return self._build(self._stored_classes or self._train.classes, weights=True)

    def build_skeleton(self) -> nn.Module:
        classes = self._known_classes() or [str(label) for label in range(count_classes(self.data))]
        with torch.device("meta"):
            return self._build(classes, weights=False)

    def _known_classes(self) -> list[str] | None:
        """Returns the class names if they are known without reading the data, and otherwise None."""
        return self._stored_classes or (self._train.classes if "_train" in vars(self) else None)

    def _read_base(self, name: str, config: dict[str, Any]) -> Shape | None:
        """Returns the Shape of `model.name`. For a transformers model, it sets `self.config` and returns None."""
        shape = cnn.shape_in(config)
        if not shape:
            self.config = model_folder.load_config(name, self.settings)
            self.maps_weights = self.settings.init == "pretrained"
            if self.settings.drop_path is not None:
                if not hasattr(self.config, "drop_path_rate"):
                    raise BadInput(f"model.drop_path: {name} has no drop path. Set it to null.")
                self.config.drop_path_rate = self.settings.drop_path
        changed = [key for key, value in self.settings.shape_keys().items() if value != getattr(shape, key, None)]
        if changed:
            keys = " and ".join(f"model.{key}" for key in changed)
            raise BadInput(f"model.name: {name} has a shape of its own, which {keys} would change. Leave them out.")
        return shape

    def _build(self, classes: list[str], weights: bool) -> nn.Module:
        name, drop_path = self.settings.name, self.settings.drop_path or 0.0
        if not self._shape:
            return self._build_transformers(classes)
        if not (name and weights and self.settings.init == "pretrained"):
            return cnn.CNNTransformer(self._shape, len(classes), drop_path)
        try:
            model = cnn.CNNTransformer.from_pretrained(name, drop_path).train()
        except (OSError, RuntimeError) as error:
            raise BadInput(f"model.name: {name} cannot be loaded: {first_line(error)}") from None
        if len(classes) == len(model.id2label):
            _relabel(model.head, model.id2label, classes)
        else:
            model.head = nn.Linear(self._shape.width, len(classes))
        model.id2label = dict(enumerate(classes))
        return model

    def _build_transformers(self, classes: list[str]) -> nn.Module:
        from transformers import AutoModelForImageClassification as Classifier

        config = copy.deepcopy(self.config)
        config.id2label = dict(enumerate(classes))
        config.label2id = {text: label for label, text in enumerate(classes)}
        model = model_folder.load_model(Classifier, config, self.settings, new_head=True)
        if len(classes) == self.config.num_labels:  # the pretrained head has the right size, so it was loaded
            body = set(model.base_model.modules())
            for layer in model.modules():
                if isinstance(layer, nn.Linear) and layer not in body and layer.out_features == len(classes):
                    _relabel(layer, self.config.id2label, classes)
        return model

    def _error_at(self, side: pixels.Side) -> str | None:
        """Returns the error that a transformers model raises on images of size `side`, or None if none is found."""
        usual = self._own_side or DEFAULT_SIDE
        if self._shape or self._overrides("loss", "build_model") or side == usual:
            return None

        def attempt(side: pixels.Side) -> str | None:
            try:
                with torch.device("meta"):
                    self._build(["a", "b"], weights=False).eval()(torch.empty(1, 3, *np.broadcast_to(side, 2)))
            except Exception as error:  # each model raises its own exception types
                return first_line(error)
            return None

        error = attempt(side)
        return error if error and not attempt(usual) else None  # if `usual` fails too, the meta device is the cause

    # For the planner

    def largest_row(self) -> tuple[Any, int]:
        return (Image.new("RGB", (self.pixels.width, self.pixels.height)), 0), 1

    @cached_property
    def loader_workers(self) -> int:  # type: ignore[override]
        return WORKERS if self._training_bytes <= LARGE_IMAGE_BYTES else 0

    def decoding_bytes(self) -> int:
        return round(max(self._training_bytes, self._evaluation_bytes) * self.pixels.memory_factor)

    def reading_bytes(self) -> int:
        """Returns the host RAM of the threads that check every image before training, less one that is counted."""
        return max(0, self.loader_workers - 1) * self._training_bytes

    @cached_property
    def _training_bytes(self) -> int:
        return max(most_decoding_bytes(source, self.pixels.training_side) for source in self.data.sources("train"))

    @cached_property
    def _evaluation_bytes(self) -> int:
        evaluated = self.data.sources("train" if self.data.held_out else "eval")
        return max((most_decoding_bytes(source, None) for source in evaluated), default=0)

    def lighter_settings(self) -> list[dict[str, Any]]:
        smaller = [np.maximum(1, np.array(self.side) * quarters // 4).tolist() for quarters in (3, 2)]
        return [{"model.image_size": side} for side in smaller if not self._error_at(side)]

    def plan_warnings(self) -> list[str]:
        side, own = self.side, self._own_side
        warnings = []
        if side == DEFAULT_SIDE and own not in (None, side):
            warnings.append(f"model.image_size is {side}, but the model's own is {own}. For that, set it to auto.")
        if self._processor and not (self._shape or self._crops or isinstance(self.pixels, pixels.ProcessorPixels)):
            warnings.append(f"The model's image processor cannot give {side} pixels. The export has a plain one.")
        return warnings

    # For the run folder

    def notes(self) -> dict[str, Any]:
        classes = self._known_classes()
        return {"classes": classes, "crops": self._crops} if classes else {}

    def recall(self, notes: dict[str, Any] | None) -> bool:
        """Restores a stored run's class names and preprocessing. Empty notes mean a run of an earlier release."""
        self._stored_classes = (notes or {}).get("classes")
        self._crops = notes == {} or (notes or {}).get("crops", False)
        is_bgr = self._processor.get("do_flip_channel_order", self._processor.get("do_flip_channels"))
        # `Pixels` always normalises and gives RGB, so it cannot replace an image processor that does otherwise.
        if self._crops and self._processor.get("do_normalize", True) and not is_bgr:
            self.pixels = pixels.Pixels(self.side, self._processor, always_crops=bool(self._shape))
        return self._crops

    def data_fingerprint(self, dataset: Any) -> str:
        return dataset.fingerprint() if isinstance(dataset, Images) else super().data_fingerprint(dataset)

    def export_model(self, model: Any, state: dict[str, Tensor], folder: Path) -> None:
        if self._shape:
            super().export_model(model, state, folder)
            config = {
                "model_type": cnn.MODEL_TYPE,
                "size": self.settings.size,
                "shape": asdict(self._shape),
                "image_size": self.side,
                "id2label": dict(enumerate(self._stored_classes or self._train.classes)),
            }
            (folder / "config.json").write_text(json.dumps(config, indent=1))
        else:
            model_folder.save(model, state, folder, self.settings)
        self.pixels.save(folder)


@torch.no_grad()
def _relabel(head: nn.Linear, id2label: dict[int, str], classes: list[str]) -> None:
    """Reorders the head's rows to match `classes`, or reinitialises the head if it was trained on other classes."""
    rows = {name: row for row, name in id2label.items()}
    if rows.keys() != set(classes):
        head.reset_parameters()
        return
    for parameter in head.parameters():
        parameter.copy_(parameter[[rows[name] for name in classes]])


def handles(folder: Path) -> bool:
    """Whether `folder` holds an image classifier."""
    if not (folder / "preprocessor_config.json").exists():
        return False
    config = cnn.read_config(folder)
    return bool(cnn.shape_in(config)) or "ForImageClassification" in str(config.get("architectures"))


def predict(folder: Path, inputs: list[str], options: Options) -> Iterator[str]:
    """Yields each image file's most likely class and its probability, preprocessing as evaluation does."""
    config, settings = cnn.read_config(folder), pixels.read_settings(str(folder))
    side, trusted = pixels.own_side(settings, config), options.trust_remote_code
    if cnn.shape_in(config):
        preprocessing = pixels.Pixels(side, settings, always_crops="image_processor_type" not in settings)
        model = cnn.CNNTransformer.from_pretrained(folder)
        classes = model.id2label
    else:
        from transformers import AutoModelForImageClassification

        preprocessing = pixels.for_transformers(side, settings, str(folder), trusted)
        model = AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trusted)
        classes = model.config.id2label
    model.to(options.device).requires_grad_(False)
    for name in inputs:
        with files.reading(Path(name)), Path(name).open("rb") as file:
            image = preprocessing.fit(pixels.decode(name, file, at_least=None))
        output = model(preprocessing.scale(pixels.to_uint8([image]).to(options.device)))
        probability, label = getattr(output, "logits", output)[0].softmax(0).max(0)
        yield f"{name}: {classes[int(label)]} ({float(probability):.1%})"
