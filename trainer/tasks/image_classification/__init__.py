"""Image classification, on the built-in CNN+Transformer or a transformers model."""
