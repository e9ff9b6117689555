"""A CNN+Transformer for any image size: convolutional stages feed a Transformer encoder."""

import os
from contextlib import suppress
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.tasks.image_classification.keys import SHAPES, Shape

MODEL_TYPE = "cnn_transformer"


def read_config(name: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns a model's config.json, or {} if it cannot be read. Loading the model reports the error later."""
    from transformers import PreTrainedConfig

    with suppress(OSError, ValueError):
        return PreTrainedConfig.get_config_dict(name)[0]
    return {}


def shape_in(config: dict[str, Any]) -> Shape | None:
    """Returns the Shape in a config.json, or None if the model is not a CNN+Transformer."""
    if "model_type" not in config:  # the first release's exports have a size, but no model_type or shape
        return SHAPES.get(str(config.get("size")))
    return Shape(**config["shape"]) if config["model_type"] == MODEL_TYPE else None


class ConvBlock(nn.Module):
    """Conv, GroupNorm and GELU. Unlike BatchNorm, GroupNorm gives the same result for any micro-batch size."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm = nn.GroupNorm(8, outputs)
        self.residual = stride == 1

    def forward(self, maps: Tensor) -> Tensor:
        convolved = self.conv(maps)
        # On a GPU, autocast runs norms in fp32. Cast back, or the activations saved for backward would double in size.
        changed = F.gelu(self.norm(convolved).to(convolved.dtype))
        return maps + changed if self.residual else changed


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)  # no bias, since softmax would cancel the keys' bias
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [images, heads, tokens, width / heads]
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self._drop(self.mix(attended.transpose(1, 2).flatten(2)))
        return tokens + self._drop(self.mlp(self.mlp_norm(tokens)))

    def _drop(self, branch: Tensor) -> Tensor:
        """Applies drop path (stochastic depth): zeroes the whole residual branch for random images."""
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)


class CNNTransformer(nn.Module):
    """[images, 3, height, width] -> [images, classes]. `size` is "tiny", "base" or a Shape."""

    id2label: dict[int, str]  # set only by `from_pretrained`

    def __init__(self, size: str | Shape, classes: int, drop_path: float = 0.0) -> None:
        super().__init__()
        shape = SHAPES[size] if isinstance(size, str) else size
        depths = shape.depths or [3] * len(shape.channels)
        self.stages = nn.Sequential()
        for inputs, outputs, depth in zip((3, *shape.channels), shape.channels, depths, strict=False):
            self.stages.append(ConvBlock(inputs, outputs, stride=2))
            self.stages.extend(ConvBlock(outputs, outputs, stride=1) for _ in range(depth - 1))
        self.embed = nn.Conv2d(shape.channels[-1], shape.width, 1)
        # A depthwise convolution encodes position, since a learned position table would fix the image size.
        self.position = nn.Conv2d(shape.width, shape.width, 3, padding=1, groups=shape.width)
        rates = [drop_path * (layer + 1) / shape.layers for layer in range(shape.layers)]
        self.encoder = nn.Sequential(*(TransformerBlock(shape.width, shape.heads, rate) for rate in rates))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, classes)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], drop_path: float = 0.0) -> "CNNTransformer":
        """Loads an exported model from a folder or the hub, in fp32 and in eval mode."""
        from transformers.utils import cached_file

        weights = load_file(str(cached_file(name, "model.safetensors")))
        config = read_config(name)
        if not (shape := shape_in(config)):
            raise ValueError(f"{name} does not hold a CNN+Transformer.")
        model = cls(shape, len(config["id2label"]), drop_path)
        model.load_state_dict(weights)
        model.id2label = {int(label): text for label, text in config["id2label"].items()}
        return model.eval()

    def forward(self, images: Tensor) -> Tensor:
        grid = self.embed(F.avg_pool2d(self.stages(images), 2, ceil_mode=True))
        tokens = (grid + self.position(grid)).flatten(2).transpose(1, 2)
        return self.head(self.norm(self.encoder(tokens)).mean(1))
