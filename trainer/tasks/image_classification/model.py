"""A CNN+Transformer for any image size: convolutional stages feed a Transformer encoder."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Shape:
    channels: tuple[int, ...]  # of each stage, which halves the image's sides
    width: int
    layers: int
    heads: int


SHAPES = {
    "tiny": Shape(channels=(16, 32), width=64, layers=2, heads=4),
    "base": Shape(channels=(64, 128, 256, 512), width=768, layers=12, heads=12),
}


class ConvBlock(nn.Module):
    """GroupNorm looks at one image at a time, so micro-batching does not change the result."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm = nn.GroupNorm(8, outputs)
        self.residual = stride == 1

    def forward(self, maps: Tensor) -> Tensor:
        convolved = self.conv(maps)
        # On a GPU, autocast runs norms in fp32. Cast back, or every map that is kept would be twice the size.
        changed = F.gelu(self.norm(convolved).to(convolved.dtype))
        return maps + changed if self.residual else changed


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)  # softmax cancels a bias on the keys
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [images, heads, tokens, width]
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class CNNTransformer(nn.Module):
    """[images, 3, height, width] -> [images, classes]."""

    def __init__(self, size: str, classes: int) -> None:
        super().__init__()
        shape = SHAPES[size]
        self.stages = nn.Sequential()
        for inputs, outputs in zip((3, *shape.channels), shape.channels, strict=False):
            self.stages.append(ConvBlock(inputs, outputs, stride=2))
            self.stages.extend(ConvBlock(outputs, outputs, stride=1) for _ in range(2))
        self.embed = nn.Conv2d(shape.channels[-1], shape.width, 1)
        # A convolution tells each token where it is; a table of positions would fix the image's size.
        self.position = nn.Conv2d(shape.width, shape.width, 3, padding=1, groups=shape.width)
        self.encoder = nn.Sequential(*(TransformerBlock(shape.width, shape.heads) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, classes)

    def forward(self, images: Tensor) -> Tensor:
        grid = self.embed(F.avg_pool2d(self.stages(images), 2, ceil_mode=True))
        tokens = (grid + self.position(grid)).flatten(2).transpose(1, 2)
        return self.head(self.norm(self.encoder(tokens)).mean(1))
