"""Errors, files, downloads and device selection."""
