"""Reading what users write: files of settings, and typed keys."""
