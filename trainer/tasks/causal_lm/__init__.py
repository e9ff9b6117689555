"""Finetuning of any transformers causal language model."""
