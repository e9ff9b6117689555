"""Checks of a machine and of a DeepSpeed JSON."""
