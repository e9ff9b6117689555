"""The run folder: what may change on a resume, when a run saves and stops, and the export."""
