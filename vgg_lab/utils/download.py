"""Atomic downloads with checksums and fallback mirrors."""

import hashlib
import http.client
import threading
import urllib.request
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from tqdm.auto import tqdm

from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import open_atomically, remove_partial_writes

# Two sources that stall at the last moment still fail within a minute.
CONNECT_TIMEOUT_SECONDS = 8
READ_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class RemoteFile:
    """A file on a server. `digest` is its hash in hex, or a prefix of it."""

    url: str
    digest: str
    algorithm: str = "sha256"

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def fetch_file(sources: Sequence[RemoteFile], directory: Path) -> Path:
    """Return a cached copy in `directory` of any source, or download the first available one."""
    directory.mkdir(parents=True, exist_ok=True)
    failures = []
    with FileLock(directory / ".download.lock"):
        for source in sources:
            if (path := directory / source.filename).is_file():
                return path
        remove_partial_writes(directory)
        for source in sources:
            try:
                return _download_file(source, directory / source.filename)
            except (OSError, http.client.HTTPException) as error:
                failures.append(f"  {source.url}: {error}")
    hint = f"Download {sources[0].filename} on another machine and put it in {directory}"
    raise UserError("\n".join(["The download failed:", *failures, hint]))


def _open_url(url: str, method: str, timeout: float) -> http.client.HTTPResponse:
    """Return the response to a request, or raise TimeoutError after `timeout` seconds in total.

    A socket's timeout applies to each of a host's addresses in turn, and not at all to DNS.
    """
    response: Future[http.client.HTTPResponse] = Future()

    def send_request() -> None:
        try:
            request = urllib.request.Request(url, method=method)
            response.set_result(urllib.request.urlopen(request, timeout=timeout))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=send_request, daemon=True).start()
    try:
        return response.result(timeout)
    except TimeoutError:
        raise TimeoutError(f"no response within {timeout:g} seconds") from None


def _download_file(source: RemoteFile, path: Path) -> Path:
    # An unreachable host must fail in seconds, but a slow server gets a longer timeout.
    _open_url(source.url, "HEAD", CONNECT_TIMEOUT_SECONDS).close()
    digest = hashlib.new(source.algorithm)
    with (
        _open_url(source.url, "GET", READ_TIMEOUT_SECONDS) as response,
        open_atomically(path) as file,
        tqdm(total=response.length, desc=path.name, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while chunk := response.read(1 << 20):
            file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
        if not digest.hexdigest().startswith(source.digest):
            raise OSError(f"its {source.algorithm} is {digest.hexdigest()}, not {source.digest}")
    return path
