"""Learning-rate schedules, as functions of the step.

They keep no count of their own, so a resumed or extended run gets the right learning rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from vgg_lab.utils.errors import UserError, require_number


@dataclass
class Schedule:
    """A constant learning rate after a linear warm-up over the fraction `warmup` of the run."""

    warmup: float = 0.0
    state: dict[str, float] = field(default_factory=dict, init=False)  # kept in checkpoints

    def __post_init__(self) -> None:
        require_number("scheduler.warmup", self.warmup, 0, 0.99)

    def factor(self, step: int, total_steps: float, steps_per_epoch: int) -> float:
        """Return the factor on the optimizer's learning rate."""
        warmup_steps = self.warmup * total_steps if math.isfinite(total_steps) else 0
        if step + 1 < warmup_steps:
            return (step + 1) / warmup_steps
        progress = max(step - warmup_steps, 0) / (total_steps - warmup_steps)
        return self.decay(min(progress, 1), step / steps_per_epoch)

    def check_length(self, total_steps: float) -> None:
        """Reject a run of unknown length, if the rate depends on how much of the run has passed."""
        if math.isinf(total_steps) and (self.warmup or self.decay(0, 0) != self.decay(0.5, 0)):
            raise UserError(
                "This scheduler needs to know the run's length. Set trainer.max_epochs or "
                "trainer.max_steps, or use scheduler=constant, step or plateau without warm-up."
            )

    def decay(self, progress: float, epoch: float) -> float:
        """Return the factor after warm-up, where `progress` goes from 0 to 1."""
        return 1.0

    def observe(self, score: float) -> None:
        """Record an epoch's validation score."""


class Linear(Schedule):
    """Decays linearly to zero at the last step."""

    def decay(self, progress: float, epoch: float) -> float:
        return 1 - progress


class Cosine(Schedule):
    """Decays along half a cosine period to zero at the last step."""

    def decay(self, progress: float, epoch: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Step(Schedule):
    """Multiplies the learning rate by `gamma` at each of the `milestones`, which are epochs."""

    milestones: Sequence[float] = ()
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("scheduler.gamma", self.gamma, 0, 1)
        if not isinstance(self.milestones, list | tuple):
            raise UserError("scheduler.milestones must be a list of epochs, such as [30,60].")
        for milestone in self.milestones:
            require_number("scheduler.milestones", milestone, 0)

    def decay(self, progress: float, epoch: float) -> float:
        return self.gamma ** sum(epoch >= milestone for milestone in self.milestones)


@dataclass
class Plateau(Schedule):
    """The paper's rule: multiply by `gamma` when validation accuracy stalls, `drops` times."""

    patience: int = 3
    gamma: float = 0.1
    drops: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("scheduler.gamma", self.gamma, 0, 1)
        require_number("scheduler.patience", self.patience, 1, integer=True)
        require_number("scheduler.drops", self.drops, 0, integer=True)
        self.state = {"best": -math.inf, "stalled": 0, "dropped": 0}

    def decay(self, progress: float, epoch: float) -> float:
        return self.gamma ** self.state["dropped"]

    def observe(self, score: float) -> None:
        state = self.state
        state["stalled"] = 0 if score > state["best"] else state["stalled"] + 1
        state["best"] = max(state["best"], score)
        if state["stalled"] >= self.patience and state["dropped"] < self.drops:
            state.update(stalled=0, dropped=state["dropped"] + 1)
