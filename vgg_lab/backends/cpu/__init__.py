"""Winograd convolutions for x86 CPUs."""
