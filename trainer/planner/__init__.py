"""Predicts a run's memory and time, and chooses the settings that make it fit."""
