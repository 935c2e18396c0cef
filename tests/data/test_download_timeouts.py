"""A server that accepts a connection and then stalls causes a `UserError`."""

import socket
import threading
import time
from pathlib import Path

import pytest
from torchvision import datasets

from vgg_lab.data.datasets import get_source
from vgg_lab.utils import download
from vgg_lab.utils.errors import UserError


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(download, "CONNECT_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize("source", ["mnist", "svhn", "cifar100"])
def test_an_unresponsive_server_times_out(source, listener, monkeypatch):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    monkeypatch.setattr(datasets.MNIST, "mirrors", [url])
    monkeypatch.setattr(datasets.SVHN, "split_list", {"train": [url + "a.mat", "a.mat", "0"]})
    monkeypatch.setattr(datasets.CIFAR100, "url", url + "a.tar.gz")
    start_time = time.monotonic()
    with pytest.raises(UserError, match=r"no response within 0\.2 seconds"):
        get_source(source).find_splits(None)["train"]()
    assert time.monotonic() - start_time < 10


def test_a_stalled_transfer_times_out(listener, monkeypatch):
    monkeypatch.setattr(download, "CONNECT_TIMEOUT_SECONDS", 10)
    connections = []

    def send_headers():
        for _ in ("HEAD", "GET"):
            connections.append(listener.accept()[0])
            connections[-1].sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\n")

    threading.Thread(target=send_headers, daemon=True).start()
    remote = download.RemoteFile(f"http://127.0.0.1:{listener.getsockname()[1]}/a.bin", "0")
    with pytest.raises(UserError, match=r"timed out|no response"):
        download.fetch_file([remote], Path("downloads"))
    assert not list(Path("downloads").glob("*a.bin*"))
    for connection in connections:
        connection.close()
