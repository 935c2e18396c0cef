"""Fitting a trained model's temperature, logit offsets and novelty detector to its val split."""

import torch
from torch import Tensor

from vgg_lab.data.batch import Batch
from vgg_lab.models.novelty import fit_detector
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.hardware import Hardware

HELD_OUT_IMAGES, TRAINING_IMAGES = 2000, 1000  # more would take longer, and change little


@torch.no_grad()
def calibrate(module: Classifier, hardware: Hardware, has_val: bool, fit_novelty: bool) -> None:
    """Set `temperature`, `logit_offsets` and `novelty` of the module's model. Test takes no part.

    Args:
        module: The fitted module.
        hardware: Where the model runs.
        has_val: Whether there are validation images. Without any, only class balancing is undone.
        fit_novelty: Whether to fit the novelty detector too.
    """
    model, class_count = module.net, len(module.net.class_names)
    model.reset_calibration()
    log_priors = _compute_log_priors(module) if is_balanced(module) else None
    if not has_val:
        model.logit_offsets = log_priors
        return
    module.to(hardware.device).eval()
    logits, labels, held_out = _collect_outputs(module, hardware, "val", HELD_OUT_IMAGES)
    if fit_novelty and held_out is not None:
        training = _collect_outputs(
            module, hardware, "train", max(TRAINING_IMAGES, 4 * class_count)
        )[2]
        model.novelty = None if training is None else fit_detector(training, held_out, class_count)
    module.cpu()
    module.task.calibrate(logits, labels, log_priors)


def is_balanced(module: Classifier) -> bool:
    """Whether the model was trained as if all classes were equally frequent, or taught by one."""
    teachers = module.distillation.teachers if module.distillation else []
    return module.balance_classes or any(model.logit_offsets is not None for model in teachers)


def _compute_log_priors(module: Classifier) -> Tensor:
    """Return the centered log of each class's frequency in the training split."""
    assert module.data is not None
    labels = torch.as_tensor(module.data.get_split("train").labels)
    log_counts = labels.bincount(minlength=module.data.num_classes).clamp(min=1).log()
    return log_counts - log_counts.mean()


def _collect_outputs(
    module: Classifier, hardware: Hardware, split: str, max_count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Logits, labels and the last layer's input, if that is one vector for each image."""
    model, logits, labels, features = module.net, [], [], []

    def run(batch: Batch) -> tuple[Tensor, list[Tensor]]:
        with model.capture_last_features() as captured:
            outputs = module.task.decode(module(batch.images, batch.after))[0]
        vectors = [tensor for tensor in captured if tensor.shape[:-1] == (len(outputs),)]
        return outputs, vectors if module.task.supports_novelty else []

    assert module.data is not None
    for batch in module.data.build_subset_loader(split, max_count, hardware.device):
        outputs, captured = hardware.run_with_fp32_fallback(run, batch)
        logits.append(outputs.cpu())
        labels.append(batch.labels.cpu())
        features += [tensor.float().cpu() for tensor in captured]
    has_all_features = len(features) == len(logits)
    return torch.cat(logits), torch.cat(labels), torch.cat(features) if has_all_features else None
