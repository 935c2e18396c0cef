"""Device-specific implementations."""
