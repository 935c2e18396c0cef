import hashlib
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
from torchvision.transforms.functional import normalize

import vgg_lab
from tests.support import build_small_model, save_model
from vgg_lab.checkpoints import pretrained
from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.evaluation.dense import compute_score_map
from vgg_lab.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from vgg_lab.utils.download import RemoteFile
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory

LAYERS = [8, "M", 8, 16, "M", 16, "M", 16, "M", 16, 16, "M"]
IMAGES = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def build_torchvision_model(batch_norm=False):
    """Build a torchvision VGG with narrow layers, so that initialization is fast."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = torchvision.models.VGG(torch.nn.Identity(), init_weights=False)
    model.features = torchvision.models.vgg.make_layers(LAYERS, batch_norm)
    for index, shape in ((0, (16 * 49, 32)), (3, (32, 32)), (6, (32, 1000))):
        model.classifier[index] = torch.nn.Linear(*shape)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)
    model(IMAGES)
    return model.eval()


@pytest.mark.parametrize("batch_norm", [False, True])
def test_logits_match_torchvision_and_weights_round_trip(batch_norm):
    reference = build_torchvision_model(batch_norm)
    torch.save(
        {"state_dict": {f"module.{key}": tensor for key, tensor in reference.state_dict().items()}},
        "x.pth",
    )
    loaded = vgg_lab.load_model("x.pth", preprocessing="torchvision")
    torch.testing.assert_close(
        loaded(IMAGES), reference(normalize(IMAGES, IMAGENET_MEAN, IMAGENET_STD)), atol=1e-4, rtol=0
    )
    assert loaded.class_names[0] == "tench"
    torch.save(to_torchvision(loaded), "exported.pth")
    torch.testing.assert_close(torch.load("exported.pth"), reference.state_dict())
    reference.load_state_dict(torch.load("exported.pth"))
    assert torch.equal(vgg_lab.load_model("exported.pth")(IMAGES), loaded(IMAGES))


def test_unknown_weights_require_preprocessing():
    reference = build_torchvision_model()
    torch.save(reference.state_dict(), "x.pth")
    with pytest.raises(UserError, match="preprocessing=caffe"):
        vgg_lab.load_model("x.pth")
    bgr = IMAGES.flip(1) * 255 - torch.tensor([103.939, 116.779, 123.68])[:, None, None]
    torch.testing.assert_close(
        vgg_lab.load_model("x.pth", "caffe")(IMAGES), reference(bgr), atol=1e-2, rtol=1e-4
    )


def test_dense_scores_match_timm_on_a_non_square_image():
    from timm.models.vgg import VGG

    torch.manual_seed(0)
    reference = VGG(LAYERS, num_classes=5, mlp_ratio=2).eval()
    for weight in (parameter for parameter in reference.parameters() if parameter.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)
    safetensors.torch.save_file(reference.state_dict(), "model.safetensors")
    config = {"input_size": [3, 224, 224], "crop_pct": 0.875, "mean": [0.5] * 3, "std": [0.5] * 3}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": config}))
    loaded, images = vgg_lab.load_model("model.safetensors"), torch.rand(1, 3, 256, 341)
    assert compute_score_map(loaded, images).shape == (1, 5, 2, 4)
    for scores in (loaded(images), compute_score_map(loaded, images).mean((2, 3))):
        torch.testing.assert_close(scores, reference(images * 2 - 1), atol=1e-4, rtol=0)


def test_a_pretrained_file_is_identified_by_its_hash(monkeypatch):
    torch.save(build_torchvision_model().state_dict(), "copy.pth")
    data = Path("copy.pth").read_bytes()
    remote = RemoteFile("vgg13.pth", hashlib.sha256(data).hexdigest()[:8])
    monkeypatch.setitem(pretrained.REMOTES, "vgg13", remote)
    (get_cache_directory("weights/vgg13") / "vgg13.pth").write_bytes(data)
    assert torch.equal(vgg_lab.load_model("vgg13")(IMAGES), vgg_lab.load_model("copy.pth")(IMAGES))
    with pytest.raises(UserError, match="Leave out preprocessing="):
        vgg_lab.load_model("vgg13", "caffe")


def test_loading_runs_no_code():
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, ("called",)

    torch.save({"state_dict": MaliciousPayload()}, "x.ckpt")
    with pytest.raises(UserError, match="could run code"):
        vgg_lab.load_model("x.ckpt")
    assert not Path("called").exists()


@pytest.mark.parametrize("end_offset", [0, 10, -100])
def test_a_truncated_checkpoint_is_reported(end_offset):
    file = save_model(build_small_model(), Path("cut.ckpt"))
    file.write_bytes(file.read_bytes()[:end_offset])
    with pytest.raises(UserError, match=r"cut\.ckpt is cut short"):
        vgg_lab.load_model(file)
