"""Downloads of pretrained weights. A loopback server mocks both the hub and torchvision."""

import hashlib
import io
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
import torchvision

import vgg_lab
from vgg_lab.checkpoints import integrity, pretrained
from vgg_lab.models.wrapper import build_module_wrapper, get_pretrained_preprocessing
from vgg_lab.utils import hub
from vgg_lab.utils.download import RemoteFile
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory

DATA = b"weights" * 100
DIGEST = hashlib.sha256(DATA).hexdigest()
URLS = {name: remote.url for name, remote in pretrained.REMOTES.items()}


def get_hub_path(name):
    return f"/timm/{name}.tv_in1k/resolve/main/model.safetensors"


@pytest.fixture
def weights_server(server, monkeypatch):
    """Redirect both sources to `server`. huggingface_hub reads the environment only at import."""
    server.headers = {"ETag": f'"{DIGEST}"', "X-Repo-Commit": "a" * 40}
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for key, value in (("ENDPOINT", server.url), ("HUGGINGFACE_CO_URL_TEMPLATE", template)):
        monkeypatch.setattr(huggingface_hub.constants, key, value)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    # An inherited timeout above 2**31 milliseconds raises OverflowError in httpcore2 2.19.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    monkeypatch.setitem(pretrained.HUB_DIGESTS, "vgg16", DIGEST)
    for name in URLS:
        remote = RemoteFile(f"{server.url}/{name}.pth", DIGEST[:8])
        monkeypatch.setitem(pretrained.REMOTES, name, remote)
    return server


def test_the_eight_urls_match_torchvision():
    assert len(URLS) == 8
    for name, url in URLS.items():
        assert url == torchvision.models.get_model_weights(name).IMAGENET1K_V1.url


@pytest.mark.parametrize("source", ["hub", "torchvision"])
def test_every_model_is_downloaded_once_from_either_source(weights_server, source):
    paths = [get_hub_path(name) if source == "hub" else f"/{name}.pth" for name in URLS]
    weights_server.files = dict.fromkeys(paths, DATA)
    directory = Path("hub" if source == "hub" else torch.hub.get_dir()).absolute()
    for name in [*URLS, *URLS]:
        file = pretrained.fetch_pretrained(name)
        assert file.read_bytes() == DATA and file.is_relative_to(directory)
    assert weights_server.downloads == paths


def test_a_file_with_a_wrong_hash_is_not_cached(weights_server):
    weights_server.files = dict.fromkeys([get_hub_path("vgg16"), "/vgg16.pth"], DATA.upper())
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)expected SHA-256.*sha256 is.*put it in"):
            pretrained.fetch_pretrained("vgg16")


def test_offline_mode_uses_the_cache_of_previous_releases(weights_server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    weights_server.files = dict.fromkeys([get_hub_path("vgg11"), "/vgg11.pth"], DATA)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        pretrained.fetch_pretrained("vgg11")
    for name, filename in (("vgg11", "vgg11.pth"), ("vgg16", "model.safetensors")):
        (get_cache_directory(f"weights/{name}") / filename).write_bytes(DATA)
        assert pretrained.fetch_pretrained(name).read_bytes() == DATA
    assert not weights_server.downloads


def test_hf_endpoint_and_hf_home_are_used(weights_server):
    weights_server.files = dict.fromkeys([get_hub_path("vgg19"), "/vgg19.pth"], DATA)
    script = (
        "from vgg_lab.checkpoints.pretrained import *\n"
        f"REMOTES['vgg19'] = {pretrained.REMOTES['vgg19']}\n"
        "fetch_pretrained('vgg19')"
    )
    base_environment = {
        key: value for key, value in os.environ.items() if not key.startswith("HF_")
    }
    variables = {"HF_ENDPOINT": weights_server.url, "HF_HOME": str(Path("home").absolute())}
    variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
    subprocess.run([sys.executable, "-c", script], env=base_environment | variables, check=True)
    assert weights_server.downloads == [get_hub_path("vgg19")]
    assert [file.read_bytes() for file in Path("home").rglob("model.safetensors")] == [DATA]


def serve_on_hub(server, repository, state_dict):
    data = safetensors.torch.save({key: value.contiguous() for key, value in state_dict.items()})
    server.files[f"/{repository}/resolve/main/model.safetensors"] = data
    return hashlib.sha256(data).hexdigest()


def create_legacy_file():
    torch.save({}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    return stream.getvalue()


def build_pretrained_timm_model():
    description = {"_target_": "timm.create_model", "name": "test_resnet", "pretrained": True}
    return build_module_wrapper(description, get_pretrained_preprocessing(description), ["a", "b"])


@pytest.fixture
def unresponsive_hub(weights_server, monkeypatch):
    """A loopback socket that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        assert hub.PROBE_TIMEOUT_SECONDS < 60
        monkeypatch.setattr(hub, "PROBE_TIMEOUT_SECONDS", 0.1)
        yield


@pytest.mark.parametrize("name", URLS)
def test_every_name_loads_from_the_hub_despite_a_cached_legacy_file(
    weights_server, monkeypatch, name
):
    from timm.models import vgg

    monkeypatch.setattr(integrity, "_can_load_legacy_format", lambda: False)  # as in torch 2.16
    layers = [token if token == "M" else 4 for token in vgg.cfgs[name.removesuffix("_bn")]]
    norm_layer = torch.nn.BatchNorm2d if name.endswith("_bn") else None
    model = vgg.VGG(layers, norm_layer=norm_layer, mlp_ratio=0.002).eval()
    digest = serve_on_hub(weights_server, f"timm/{name}.tv_in1k", model.state_dict())
    monkeypatch.setitem(pretrained.HUB_DIGESTS, "vgg16", digest)
    cached_file = Path(torch.hub.get_dir(), "checkpoints", f"{name}.pth")
    cached_file.parent.mkdir(parents=True)
    cached_file.write_bytes(create_legacy_file())
    loaded, images = vgg_lab.load_model(name), torch.rand(1, 3, 224, 224)
    torch.testing.assert_close(loaded(images), model(loaded.normalize(images)))
    assert weights_server.downloads == [get_hub_path(name)]


def test_a_legacy_file_from_torchvision_raises_a_format_error(weights_server, monkeypatch):
    monkeypatch.setattr(integrity, "_can_load_legacy_format", lambda: False)
    weights_server.files["/vgg19.pth"] = data = create_legacy_file()
    remote = RemoteFile(f"{weights_server.url}/vgg19.pth", hashlib.sha256(data).hexdigest())
    monkeypatch.setitem(pretrained.REMOTES, "vgg19", remote)
    with pytest.raises(UserError, match=r"(?s)timm/vgg19.*non-zip format.*put it in"):
        pretrained.fetch_pretrained("vgg19")


def test_an_unresponsive_hub_times_out_once(weights_server, unresponsive_hub):
    weights_server.files["/vgg11.pth"] = DATA
    assert pretrained.fetch_pretrained("vgg11").read_bytes() == DATA
    for load in (lambda: pretrained.fetch_pretrained("vgg13"), build_pretrained_timm_model):
        with pytest.raises(UserError, match=r"Cannot download timm/.*Timeout"):
            load()


def test_a_longer_etag_timeout_is_used_and_logged(unresponsive_hub, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    monkeypatch.setattr(logging.getLogger("vgg_lab"), "propagate", True)
    with pytest.raises(UserError, match="Timeout"):
        hub.download_weights("timm/vgg11.tv_in1k")
    assert "Waiting for HF_HUB_ETAG_TIMEOUT=0.5 seconds" in caplog.text


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_an_overflowing_timeout_is_reported(weights_server, monkeypatch, variable):
    monkeypatch.setattr(huggingface_hub.constants, variable, 1_500_000_000)
    for load in (lambda: pretrained.fetch_pretrained("vgg13"), build_pretrained_timm_model):
        with pytest.raises(UserError, match=f"{variable}=1500000000 must be"):
            load()


def test_a_cached_timm_model_needs_no_request(weights_server, monkeypatch):
    import timm

    model = timm.create_model("test_resnet")
    serve_on_hub(weights_server, model.pretrained_cfg["hf_hub_id"], model.state_dict())
    assert torch.equal(build_pretrained_timm_model().module.conv1[0].weight, model.conv1[0].weight)
    # Any request would now raise OverflowError.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert torch.equal(build_pretrained_timm_model().module.conv1[0].weight, model.conv1[0].weight)
