import pytest
import torch

from tests.support import build_small_model
from vgg_lab.compression import ranking
from vgg_lab.compression.channels import measure_channels
from vgg_lab.compression.pruning import list_input_sizes, prune_model
from vgg_lab.models.cost import sum_costs
from vgg_lab.utils.errors import UserError


def generate_batch(size=16, count=96):
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, 3, 4, 4, generator=generator)
    return torch.nn.functional.interpolate(coarse, size), torch.arange(count) % 3


def compute_cost(model, key="multiply_adds"):
    return sum_costs(model.plan.values())[key]


@pytest.mark.parametrize("pool", ["flatten", "avg", "multiscale"])
def test_duplicate_channels_are_pruned_first_and_outputs_are_preserved(pool):
    model = build_small_model([8, "M", 16, "M", 8, "M"], hidden=[8], pool=pool, batch_norm=False)
    with torch.no_grad():
        for tensor in model.layers["conv2_1"].parameters():
            tensor[8:] = tensor[:8]
    images, labels = generate_batch()
    pruned = prune_model(model, images, labels, 1.3, [16])
    assert pruned.architecture.layers[:3] == (8, "M", 8)
    with torch.no_grad():
        expected, actual = model(images), pruned(images)
        # Batch norm starts as the identity, so train mode and eval mode give the same outputs.
        torch.testing.assert_close(
            pruned.train().run(images[:64], stop="pool3"),
            pruned.eval().run(images[:64], stop="pool3"),
            atol=0.02,
            rtol=0.02,
        )
    assert (actual - expected).var(0).sum() < 0.02 * expected.var(0).sum()


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (["W", 16, "M", "24k1", "32k5s2"], {"activation": "gelu", "pool": "max", "hidden": []}),
        ([16, "LRN", "M", 32, "M"], {"hidden": [600, 64], "width": 0.5}),
    ],
)
@pytest.mark.parametrize("name", ["reconstruction", "l1", "bn_scale", "taylor"])
def test_every_ranking_meets_the_budget_at_a_smaller_size(layers, options, name):
    model = build_small_model(layers, size=24, **options)
    original_state = {key: value.clone() for key, value in model.state_dict().items()}
    pruned = prune_model(model, *generate_batch(24, 24), 6, [16], getattr(ranking, name))
    assert compute_cost(model) / 12 < compute_cost(pruned) <= compute_cost(model) / 6
    assert compute_cost(pruned, "parameters") <= compute_cost(model, "parameters") / 6**0.5
    assert pruned(generate_batch()[0]).isfinite().all() and pruned.preprocessing.size == 16
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)


def test_the_input_size_is_reduced_only_for_low_frequency_images():
    assert list_input_sizes(build_small_model([8, "M"] * 5, size=224, pool="avg"), 12) == [128, 224]
    assert list_input_sizes(build_small_model(size=32), 12) == [32]
    model = build_small_model(["8k1", "8k1", "8k1"], size=32, hidden=[], pool="avg")
    smooth, labels = generate_batch(32, 48)
    stripes = torch.rand(48, 3, 1, 1) * (torch.arange(32) % 2).expand(32, 32)
    selected_sizes = [
        prune_model(model, images, labels, 6, [16, 32]).preprocessing.size
        for images in (smooth, stripes)
    ]
    assert selected_sizes == [16, 32]


def test_rankings_reflect_gradients_weights_and_batch_norm_scales():
    model = build_small_model()
    with torch.no_grad():
        model.layers["conv2_1"].weight[:, 3] = 0
        model.layers["conv1_1"].weight[5] *= 9
        model.layers["bn1_1"].weight[6] = -7
    channels, *_ = measure_channels(model, *generate_batch())
    assert channels.name == "conv1_1" and ranking.taylor(channels)[3] == 0
    assert ranking.l1(channels).argmax() == 5 and ranking.bn_scale(channels).argmax() == 6


def test_invalid_speedups_and_rankings_are_rejected():
    model = build_small_model(batch_norm=False)
    for speedup, ranking_function, message in [
        (1e6, ranking.l1, "is unreachable"),
        (2, ranking.bn_scale, "needs a model with batch norm"),
        (2, lambda channels: torch.ones(2), "8 numbers for conv1_1"),
    ]:
        with pytest.raises(UserError, match=message):
            prune_model(model, *generate_batch(count=6), speedup, [16], ranking_function)
