"""The machine: its cards, the limits on its memory, and how to set it up."""
