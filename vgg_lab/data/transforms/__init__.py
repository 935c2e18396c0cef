"""Resizing, cropping and augmentation."""
