"""Helpers that read and validate the user's settings files and recipe keys."""
