"""The checkpoint format, pretrained weights, and loading any of them as a net."""
