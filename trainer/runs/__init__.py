"""The run folder: its checkpoints, what may change on a resume, why a run stops early, and the export."""
