"""Lightning callbacks, one in each module."""
