"""The `model` and `data` keys of image_classification. It imports no torch, so that errors are reported at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trainer.core.config import Amount, Positive, Word, one_of
from trainer.tasks.keys import Data, ModelName, Pretrained, Source
from trainer.utils.schema import should_be

SYNTHETIC = "synthetic"  # the name of the source that generates random images
DEFAULT_SIDE = 224


@dataclass(frozen=True)
class Shape:
    """The sizes of a CNN+Transformer."""

    channels: Sequence[int]  # the output channels of each CNN stage; every stage halves the height and width
    width: int
    layers: int
    heads: int
    depths: Sequence[int] | None = None  # the number of convolutions in each stage; None means 3 in each


SHAPES = {
    "tiny": Shape(channels=(16, 32), width=64, layers=2, heads=4),
    "base": Shape(channels=(64, 128, 256, 512), width=768, layers=12, heads=12),
}


ImageSize = Annotated[
    Positive | tuple[Positive, Positive] | Word[Literal["auto"]], should_be("a side in pixels, [height, width] or auto")
]
Fraction = Annotated[Amount, Field(lt=1)]


class ImageModel(Pretrained):
    size: Word[Literal["tiny", "base"]] | None = None
    name: ModelName | None = None
    image_size: ImageSize = DEFAULT_SIDE
    # The next five keys override the Shape that `size` picks. Channels are multiples of 8, for GroupNorm's 8 groups.
    channels: Annotated[list[Annotated[Positive, Field(multiple_of=8)]], Field(min_length=1)] | None = None
    depths: list[Positive] | None = None
    width: Positive | None = None
    layers: Positive | None = None
    heads: Positive | None = None
    drop_path: Fraction | None = None  # None keeps a transformers model's own rate
    label_smoothing: Fraction = 0.0

    def shape(self) -> Shape:
        return replace(SHAPES[str(self.size)], **self.shape_keys())

    def shape_keys(self) -> dict[str, Any]:
        return self.model_dump(include={field.name for field in fields(Shape)}, exclude_none=True)

    @model_validator(mode="after")
    def _agree(self) -> "ImageModel":
        if self.name:
            if self.size:
                raise ValueError("model.size and model.name contradict each other. Set one of them to null")
            return self
        if not self.size:
            raise ValueError("Set model.size (tiny or base) or model.name (a model to finetune)")
        shape = self.shape()
        if shape.width % shape.heads:
            raise ValueError(f"model.width, {shape.width}, should be a multiple of model.heads, {shape.heads}")
        if shape.depths is not None and len(shape.depths) != len(shape.channels):
            raise ValueError(f"model.depths should have a number for each of model.channels, {list(shape.channels)}")
        return self


class ImageSource(Source):
    columns: dict[Annotated[Word[str], one_of(("image", "label"))], str] = Field(default_factory=dict)


class ImageData(Data):
    source_class = ImageSource

    augment: bool = True  # crop each training image at random
    flip: bool = False  # mirror half of the training images at random; wrong for text and digits
    # How many classes `synthetic` generates (default 10), or the planner assumes for a hub dataset (default 1,000).
    classes: Annotated[Positive, Field(ge=2)] | None = None
    synthetic_rows: Positive = 1024

    @model_validator(mode="after")
    def _agree(self) -> "ImageData":
        for split in ("train", "eval"):
            if getattr(self, split) != SYNTHETIC and any(each.path == SYNTHETIC for each in self.sources(split)):
                raise ValueError(
                    f"{SYNTHETIC} takes no keys and no other source beside it. Set data.{split} to it alone"
                )
        return self
