"""The LightningModule, its optimizers and schedules, and the callbacks of a run."""
