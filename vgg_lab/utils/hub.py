"""Downloads from the Hugging Face hub that fail quickly when it does not respond."""

import logging
import threading
from pathlib import Path
from typing import Any

from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)

WEIGHTS_FILENAME = "model.safetensors"
PROBE_TIMEOUT_SECONDS = 20
MAX_TIMEOUT_SECONDS = 2**31 // 1000  # The HTTP client passes poll() 32-bit milliseconds.


def find_cached_weights(repository: str, cache_directory: str | None = None) -> Path | None:
    """Return the repository's safetensors file from the hub's cache, without a request."""
    import huggingface_hub  # slow to import

    file = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILENAME, cache_directory)
    return Path(file) if isinstance(file, str) else None


def download_weights(repository: str) -> Path:
    """Download the repository's safetensors file into the hub's cache."""
    import huggingface_hub

    check_hub_responds(repository)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILENAME))
    except Exception as error:  # The HTTP client's exceptions share no narrower base class.
        raise _create_download_error(repository, error) from None


def resolve_timm_weights(config: Any, cache_directory: str | None = None) -> dict[str, Any]:
    """Return the `pretrained_cfg_overlay` with which timm does not block on the hub.

    Args:
        config: timm's `PretrainedCfg` of the model.
        cache_directory: The hub's cache, if it is not the default one.
    """
    if not (repository := config.hf_hub_id):
        return {}
    # timm sends a request even for a cached file, so it gets that file's path instead.
    if not config.hf_hub_filename and (file := find_cached_weights(repository, cache_directory)):
        return {"file": str(file), "custom_load": False}
    check_hub_responds(repository)
    return {}


def check_hub_responds(repository: str) -> None:
    """Raise `UserError` unless one request succeeds. The hub's client would retry for minutes."""
    import huggingface_hub
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return
    for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if not 0 < (seconds := getattr(constants, variable)) <= MAX_TIMEOUT_SECONDS:
            raise UserError(
                f"Cannot download {repository}: {variable}={seconds} must be from 1 to "
                f"{MAX_TIMEOUT_SECONDS} seconds. Unset it, or set {variable}=600."
            )
    url = huggingface_hub.hf_hub_url(repository, WEIGHTS_FILENAME)
    timeout = max(PROBE_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
    warning = f"No response from {url} yet. Waiting for HF_HUB_ETAG_TIMEOUT={timeout} seconds."
    warning_timer = threading.Timer(PROBE_TIMEOUT_SECONDS, log.warning, [warning])
    if timeout > PROBE_TIMEOUT_SECONDS:
        warning_timer.start()
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=timeout)
    except errors.EntryNotFoundError:
        pass  # The hub responds, and timm has other filenames to try.
    except Exception as error:
        raise _create_download_error(repository, error) from None
    finally:
        warning_timer.cancel()


def _create_download_error(repository: str, error: Exception) -> UserError:
    from huggingface_hub import constants

    cause = str(error).strip().partition("\n")[0]
    return UserError(
        f"Cannot download {repository} from {constants.ENDPOINT}: {type(error).__name__}: {cause}\n"
        "Check the network connection, or set HF_ENDPOINT to a mirror of the hub."
    )
