import torch

from examples import faster_rcnn, upscaler
from tests.support import build_small_model, generate_image


def test_upscaler_trains_and_its_state_dict_excludes_the_loss():
    generate_image(0, (64, 64)).save("image.png")
    model, losses = upscaler.train("image.png", build_small_model(), steps=30)
    assert sum(losses[-5:]) < 0.5 * sum(losses[:5])
    assert all(key.startswith("detail") for key in model.state_dict())


def test_backbone_trains_and_detects_in_faster_rcnn():
    model = faster_rcnn.detector(
        build_small_model(),
        3,
        min_size=48,
        max_size=64,
        rpn_post_nms_top_n_train=20,
        rpn_post_nms_top_n_test=20,
    )
    images = [torch.rand(3, 48, 64)]
    target = {"boxes": torch.tensor([[4.0, 6, 40, 36]]), "labels": torch.tensor([1])}
    sum(model.train()(images, [target]).values()).backward()
    assert all(parameter.grad is not None for parameter in model.backbone.parameters())
    assert model.eval()(images)[0]["boxes"].shape[1] == 4
