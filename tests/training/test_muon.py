import copy

import pytest
import torch

from vgg_lab.training.muon import Muon

SHAPES = [(16, 3, 3, 3), (8, 16, 3, 3), (8, 16, 3, 3), (32, 8, 1, 1), (8, 8, 3, 5)]


def build_optimizer(shapes=SHAPES, kind="filters", **options):
    torch.manual_seed(0)
    parameters = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return parameters, Muon([{"params": parameters, "kind": kind}], **options)


def step_with_random_gradients(parameters, optimizer, seed):
    torch.manual_seed(seed)
    gradients = [torch.randn(parameter.shape) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    optimizer.step()
    return gradients


def orthogonalize_by_svd(gradient):
    matrix = gradient.flatten(1) / gradient.norm()
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).view(gradient.shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
def test_batched_step_matches_the_per_layer_reference(dtype, tolerance):
    parameters, optimizer = build_optimizer()
    optimizer.dtype = dtype
    expected, velocities = [p.detach().clone() for p in parameters], [0] * len(parameters)
    for seed in (1, 2):
        for index, gradient in enumerate(step_with_random_gradients(parameters, optimizer, seed)):
            velocities[index], norm = 0.6 * velocities[index] + gradient, expected[index].norm()
            direction = orthogonalize_by_svd(gradient + 0.6 * velocities[index])
            expected[index] -= 0.1 * 0.15 * norm * direction / len(direction) ** 0.5
            expected[index] *= norm / expected[index].norm()
    torch.testing.assert_close(parameters, expected, atol=tolerance, rtol=0)


def test_depthwise_and_zero_weights_receive_full_updates():
    (depthwise, zero), optimizer = build_optimizer(
        [(256, 1, 3, 3), (12, 8, 3, 3)], "normalized_filters"
    )
    initial = depthwise.detach().clone()
    zero.detach().zero_()
    step_with_random_gradients([depthwise, zero], optimizer, 1)
    assert 0.07 < (depthwise - initial).norm() / initial.norm() < 0.13
    assert 0.1 < zero.norm() < 0.3
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(20):
        step_with_random_gradients([depthwise, zero], optimizer, 1)
    assert zero.norm().item() == pytest.approx(2)  # the norm of torch's default initialization


@pytest.mark.parametrize(("kind", "shape"), [("filters", (4, 4, 3, 3)), ("matrices", (3, 100))])
def test_lr_ratios_are_preserved_by_schedulers_and_old_checkpoints(kind, shape):
    parameters, optimizer = build_optimizer([shape], kind, lr=0.05)
    scheduled, scheduled_optimizer = build_optimizer([shape], kind)
    scheduled_optimizer.param_groups[0]["lr"] = 0.05  # as a scheduler sets it
    step_with_random_gradients(parameters, optimizer, 1)
    step_with_random_gradients(scheduled, scheduled_optimizer, 1)
    assert optimizer.param_groups[0]["lr"] == 0.05
    old_state = copy.deepcopy(optimizer.state_dict())  # 0.1.0 stored lr * lr_ratio as lr
    old_state["param_groups"][0]["lr"] *= old_state["param_groups"][0].pop("lr_ratio")
    scheduled_optimizer.load_state_dict(old_state)
    step_with_random_gradients(parameters, optimizer, 2)
    step_with_random_gradients(scheduled, scheduled_optimizer, 2)
    torch.testing.assert_close(parameters, scheduled, atol=0, rtol=0)
