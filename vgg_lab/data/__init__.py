"""Image sources, augmentation and the DataModule."""
