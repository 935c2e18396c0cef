"""Replaying the training step as a CUDA graph."""
