"""Setting the position of Lightning's loops. Only this module uses their private state.

Lightning restores its counters as they were saved, which goes wrong when the accumulation, the
number of images or the length of the run has changed. So a checkpoint stores its position as the
epoch and the steps taken in it, and the counters are derived from that.

When files are added or removed, the number of steps in an epoch changes. `step_offset` is then
what must be added to the optimizer's step count for it to give the position again.
"""

import math
from typing import Any

from lightning import Trainer


def align_loops(checkpoint: dict[str, Any], trainer: Trainer) -> int:
    """Rewrite a checkpoint that is being loaded, for this trainer. Returns the step offset."""
    trainer.fit_loop.setup_data()
    step, accumulation = checkpoint["global_step"], trainer.accumulate_grad_batches
    batch_count = int(trainer.num_training_batches)
    steps_per_epoch = math.ceil(batch_count / accumulation)
    epoch, steps_into_epoch = checkpoint["position"]
    steps_into_epoch = min(steps_into_epoch, steps_per_epoch - 1)
    batch_index = steps_into_epoch * accumulation

    def build_counters(started_count: int, completed_count: int) -> dict[str, int]:
        return {
            "ready": started_count,
            "started": started_count,
            "processed": completed_count,
            "completed": completed_count,
        }

    epochs = build_counters(epoch + bool(batch_index), epoch)
    total = epoch * batch_count + batch_index
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = {
        "total": build_counters(total, total),
        "current": build_counters(batch_index, batch_index),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"] = {"_batches_that_stepped": step}
    del loop["epoch_loop.val_loop.batch_progress"]
    return epoch * steps_per_epoch + steps_into_epoch - step


def dump_local_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what `trainer.save_checkpoint` would write, without waiting for the other ranks."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Stop Lightning broadcasting its SIGTERM flag, for which the host waits at each step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
