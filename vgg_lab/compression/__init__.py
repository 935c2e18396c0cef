"""Structured pruning: a smaller model for the same task."""
