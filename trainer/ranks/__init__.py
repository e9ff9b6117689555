"""The processes of a run: how they meet, and what ends them when one fails."""
