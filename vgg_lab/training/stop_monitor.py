"""Stop signals and timers, on which all ranks must agree."""

import time
from typing import Any

import torch
import torch.distributed
from lightning import Trainer

from vgg_lab.runs.signals import (
    DeferredStopHandler,
    get_pending_signal,
    install_stop_handler,
    restore_handlers,
)
from vgg_lab.training.loop_state import disable_sigterm_broadcast

POLL_SECONDS, MAX_POLL_STEP_COUNT = 0.25, 50  # between the ranks' polls


class StopMonitor:
    """Replaces Lightning's signal handler, which would exit without saving, until `close`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.next_poll_step = trainer, 0
        self._last_poll = trainer.global_step, time.monotonic()
        if trainer.world_size > 1:  # The group is on the CPU, so a poll never waits for a GPU.
            self._process_group: Any = torch.distributed.new_group(backend="gloo")
            disable_sigterm_broadcast(trainer)  # `poll` reduces the signal.
        self._request = DeferredStopHandler(get_pending_signal(), saves_checkpoint=True)
        self._previous_handlers = install_stop_handler(self._request)

    def close(self) -> None:
        restore_handlers(self._previous_handlers)

    def poll(self, *flags: bool) -> list[int]:
        """Return any rank's signal number or 0, and then whether each flag is set on any rank."""
        values = [self._request.signal_number, *map(int, flags)]
        if self.trainer.world_size == 1:
            return values
        reduced = torch.tensor([*values, -self._estimate_poll_step_count()])
        torch.distributed.all_reduce(reduced, torch.distributed.ReduceOp.MAX, self._process_group)
        *values, negated_step_count = reduced.tolist()
        self.next_poll_step = self.trainer.global_step - negated_step_count
        return values

    def _estimate_poll_step_count(self) -> int:
        """Return how many steps take `POLL_SECONDS`. On GPUs, a poll at each step would stall."""
        step, now = self.trainer.global_step, time.monotonic()
        (previous_step, previous_time), self._last_poll = self._last_poll, (step, now)
        if self.trainer.strategy.root_device.type == "cpu":
            return 1
        steps_per_second = (step - previous_step) / max(now - previous_time, 1e-3)
        return min(max(int(POLL_SECONDS * steps_per_second), 1), MAX_POLL_STEP_COUNT)
