"""Losses. Each takes logits and targets, which are class indices or rows of probabilities."""

from collections.abc import Callable

from torch import Tensor, nn

from vgg_lab.tasks.multiclass import to_soft_targets
from vgg_lab.utils.errors import UserError, is_out_of_memory, require_number


class FocalLoss(nn.Module):
    """Cross-entropy that counts easy images less (Lin et al., 2017). It gives one value an image.

    Args:
        gamma: Each class's term is multiplied by (1 - its probability) to this power.
        label_smoothing: The fraction of the target that is spread evenly over all classes.
    """

    def __init__(self, gamma: float = 2.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        require_number("loss.gamma", gamma, 0)
        require_number("loss.label_smoothing", label_smoothing, 0, 0.99)
        self.gamma, self.label_smoothing = gamma, label_smoothing

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        # The floor keeps the gradient finite at a probability of one, for a gamma below one.
        focus = (1 - log_probabilities.exp()).clamp(min=1e-12) ** self.gamma
        targets = to_soft_targets(targets, logits.shape[1])
        targets = (1 - self.label_smoothing) * targets + self.label_smoothing / logits.shape[1]
        return -(targets * focus * log_probabilities).sum(1)


def call_loss(loss: Callable[..., Tensor], logits: Tensor, targets: Tensor) -> Tensor:
    """Call a loss, and say what was expected of it if it fails."""
    try:
        values = loss(logits, targets)
        if not isinstance(values, Tensor) or values.shape not in (
            (),
            logits.shape[:1],
            logits.shape,
        ):
            raise ValueError(f"it returned {getattr(values, 'shape', values)}")
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        target_format = (
            "rows of targets (for task=multiclass, under MixUp or CutMix)"
            if targets.ndim > 1
            else "indices"
        )
        raise UserError(
            f"The loss failed: {error}\nIt gets logits {tuple(logits.shape)} and the classes as "
            f"{target_format}. It must return one value for each image, or their mean."
        ) from error
    return values
