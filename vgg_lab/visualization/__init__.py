"""Figures and image grids. This package does not import torch."""
