"""What a run will need, and the settings that make it fit."""
