import http.server
import importlib.util
import os
import sys
import threading
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist runs tests in parallel
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
)

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import TINY, run_job, write_image_dataset

MISSING_MODULES = [
    name
    for name in ("onnxruntime", "h5py")
    if sys.version_info >= (3, 15) and not importlib.util.find_spec(name)
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skip a test that fails only because a module has no build for Python 3.15."""
    try:
        return (yield)
    except Exception as error:
        for name in MISSING_MODULES:
            if f"This needs {name}," in str(error) or f"No module named '{name}'" in str(error):
                pytest.skip(f"needs {name}, which has no build for Python 3.15")
        raise


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VGG_LAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache" / "torch"))


@pytest.fixture
def skip_figures(monkeypatch):
    """Disable plotting, for tests that start many training runs and read no figure."""
    monkeypatch.setenv("SKIP_FIGURES", "1")


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "digits"
    run_job("train", directory, *TINY, "trainer.max_epochs=6")
    return directory


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def image_run(tmp_path_factory, image_directory):
    directory = tmp_path_factory.mktemp("runs") / "images"
    data = [
        "data=folder",
        f"data.root={image_directory}",
        "data.image_size=16",
        "data.batch_size=8",
    ]
    run_job("train", directory, *TINY, *data, "trainer.max_epochs=8")
    return directory


@pytest.fixture
def server():
    """Serve `server.files` on loopback, and record each GET in `server.downloads`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in httpd.files else 404)
            self.send_header("Content-Length", str(len(httpd.files.get(self.path, b""))))
            for header in httpd.headers.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            httpd.downloads.append(self.path)
            data = httpd.files[self.path]
            self.wfile.write(data[: len(data) // 2] if "cut" in self.path else data)

        def log_message(self, *arguments):
            pass

    httpd = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.files, httpd.headers, httpd.downloads = {}, {}, []
    httpd.url = f"http://127.0.0.1:{httpd.server_port}"
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    yield httpd
    httpd.shutdown()
    httpd.server_close()
