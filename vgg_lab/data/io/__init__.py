"""Listing, decoding and caching image files."""
