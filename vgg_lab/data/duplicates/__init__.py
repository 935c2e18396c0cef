"""Detecting duplicate images."""
