"""torchvision's eight ImageNet VGGs, by name, from the Hugging Face hub or torchvision's server."""

import hashlib
import logging
from pathlib import Path

import torch.hub

from vgg_lab.checkpoints.integrity import is_unsupported_legacy_file
from vgg_lab.utils import hub
from vgg_lab.utils.download import RemoteFile, fetch_file
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import get_cache_directory

log = logging.getLogger(__name__)

# torchvision publishes the first eight digits of each file's SHA-256.
_TORCHVISION_DIGESTS = {
    "vgg11": "8a719046",
    "vgg13": "19584684",
    "vgg16": "397923af",
    "vgg19": "dcbb9e9d",
    "vgg11_bn": "6002323d",
    "vgg13_bn": "abd245e5",
    "vgg16_bn": "6c64b313",
    "vgg19_bn": "c79401a0",
}
REMOTES = {
    name: RemoteFile(f"https://download.pytorch.org/models/{name}-{digest}.pth", digest)
    for name, digest in _TORCHVISION_DIGESTS.items()
}
HUB_DIGESTS = {"vgg16": "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"}


def fetch_pretrained(name: str) -> Path:
    """Return a pretrained model's file: a loadable copy on disk, or else a download."""
    from huggingface_hub import constants  # slow to import, and needed only for a name

    remote, repository = REMOTES[name], f"timm/{name}.tv_in1k"
    cache_directory = get_cache_directory(f"weights/{name}")
    torch_cache = Path(torch.hub.get_dir()) / "checkpoints"
    candidates = [
        cache_directory / hub.WEIGHTS_FILENAME,
        cache_directory / remote.filename,
        torch_cache / remote.filename,
        hub.find_cached_weights(repository),
    ]
    for path in candidates:
        if path and path.is_file() and not is_unsupported_legacy_file(path):
            return path
    hint = (
        f"Or download {hub.WEIGHTS_FILENAME} from the hub's {repository} on another machine, "
        f"and put it in {cache_directory}"
    )
    if constants.HF_HUB_OFFLINE:
        raise UserError(
            f"HF_HUB_OFFLINE is set, and no file of {name} that this torch can load is on disk. "
            f"Unset it. {hint}"
        )
    # The hub is tried first, because some of torchvision's files have the format of PyTorch 1.5.
    try:
        return _download_from_hub(name, repository)
    except UserError as hub_error:
        log.warning("%s\nTrying %s", hub_error, remote.url)
        try:
            file = fetch_file([remote], torch_cache)
        except UserError as error:
            raise UserError(f"{hub_error}\n{error}\n{hint}") from None
        if is_unsupported_legacy_file(file):
            raise UserError(
                f"{hub_error}\ntorchvision's {file} is in the non-zip format of PyTorch before "
                f"1.6, which torch {torch.__version__} cannot load safely.\n{hint}"
            ) from None
        return file


def _download_from_hub(name: str, repository: str) -> Path:
    file = hub.download_weights(repository)
    if name in HUB_DIGESTS and _compute_sha256(file) != HUB_DIGESTS[name]:
        for path in {file.resolve(), file.absolute()}:  # A later run would trust the cached file.
            path.unlink()
        raise UserError(f"The hub's {repository} does not have the expected SHA-256.")
    return file


def is_published(file: Path) -> bool:
    """Return whether the SHA-256 of `file` is that of a pretrained model."""
    digests = (*(remote.digest for remote in REMOTES.values()), *HUB_DIGESTS.values())
    return _compute_sha256(file).startswith(digests)


def _compute_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
