"""Release 0.3.0 added per-image difficulty to checkpoints. Only a run that uses it is stored."""

import json
import shutil
from pathlib import Path

import torch

from tests.released.test_release_0_1_0 import assert_same_scores
from tests.support import load_run_checkpoint, read_result, run_command

RELEASE_DIRECTORY = Path(__file__).parent / "0.3.0"


def test_a_run_with_hard_images_and_progressive_resizing_ends_on_the_same_weights():
    shutil.copytree(RELEASE_DIRECTORY, ".", dirs_exist_ok=True)
    assert "Resuming at step 23" in run_command("train", "resume=hard_images")
    trained, expected_state = (
        load_run_checkpoint("hard_images"),
        torch.load("hard_images_at_the_end.pt"),
    )
    torch.testing.assert_close(trained["state_dict"], expected_state, atol=1e-3, rtol=0)
    expected = json.loads(Path("expected.json").read_text())["resumed"]["hard_images"]
    assert_same_scores(read_result("hard_images")["test"], expected)
