"""Which edits to a user's code change the fingerprint of a run's modules."""

import importlib
from pathlib import Path

import pytest

from vgg_lab.launch.source_files import fingerprint_user_modules

SOURCES = {
    "project/__init__.py": "",
    "project/blocks/gate.py": "import torch\nfrom ..ops import scale\nfrom . import shapes\n",
    "project/blocks/shapes.py": "def get_shape():\n    import user_constants\n",
    "project/ops.py": "scale = 1\n",
    "project/unused.py": "",
    "user_constants.py": "",
    "site-packages/installed_loss/__init__.py": "",
    "site-packages/installed_loss/core.py": "",
}
CONFIG = {
    "model": {"blocks": {"G": {"_target_": "project.blocks.gate.Gate"}}},
    "data": {"transforms": [{"_target_": "installed_loss.Loss"}]},
}


@pytest.mark.parametrize("filename", SOURCES)
def test_an_edit_changes_the_fingerprint_if_the_config_imports_its_module(
    filename, monkeypatch, tmp_path
):
    for name, source in SOURCES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    importlib.invalidate_caches()
    original = fingerprint_user_modules(CONFIG)
    Path("project/ops.py").write_text("scale  =  1  # a comment\n")
    assert fingerprint_user_modules(CONFIG) == original
    Path(filename).write_text(SOURCES[filename] + "edited = True\n")
    assert (fingerprint_user_modules(CONFIG) == original) == (filename == "project/unused.py")


def test_libraries_are_not_user_modules():
    assert fingerprint_user_modules({"optimizer": {"_target_": "torch.optim.SGD"}}) is None
