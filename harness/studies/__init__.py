"""Grids with a question: studies and tuning."""
