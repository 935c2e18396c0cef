# Add one with +callbacks.NAME._target_=..., and remove one with callbacks.NAME=null.
# Checkpointing is always on; see the checkpoint.* keys.
health_check: {_target_: vgg_lab.callbacks.health_check.HealthCheck}  # see health.patience
run_progress: {_target_: vgg_lab.callbacks.progress.RunProgress}
image_logger: {_target_: vgg_lab.callbacks.image_logger.ImageLogger}
