"""Making the parts of a training run from its settings."""
