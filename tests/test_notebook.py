"""The tutorial and `vgg_lab.run()`, in a real Jupyter kernel."""

import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

import vgg_lab
from tests.support import TINY, load_run_checkpoint, read_result, run_command
from vgg_lab.utils.errors import UserError

TUTORIAL = Path(__file__).parent.parent / "examples" / "tutorial.ipynb"


def test_tutorial_runs_and_exports_an_onnx_model():
    notebook = NotebookClient(nbformat.read(TUTORIAL, 4), timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("\rEpoch" in output.get("text", "") for output in outputs), "no progress bar"
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
    (exported,) = Path("outputs").glob("*_export_*")
    assert read_result(exported)["held_out"]["agreement"] > 0.9


def test_interrupting_the_kernel_saves_the_run():
    overrides = [
        *TINY,
        "trainer.max_epochs=9999",
        "trainer.log_every_n_steps=1",
        "hydra.run.dir=run",
    ]
    manager, client = start_new_kernel()
    try:
        request = client.execute(f"import vgg_lab; vgg_lab.run('train', *{overrides})")
        deadline = time.monotonic() + 120
        while not Path("run/checkpoints/last.ckpt").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        manager.interrupt_kernel()
        while (response := client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert response["content"]["ename"] == "KeyboardInterrupt"
    assert read_result("run")["status"] == "interrupted"
    step = load_run_checkpoint("run")["global_step"]
    run_command("train", "resume=run", f"trainer.max_steps={step + 1}")
    assert read_result("run")["step"] == step + 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["train", "sed=1"], "^There is no key sed. Did you mean seed"),
        (["trian"], "Did you mean train"),
        (["train", "loss._target_=__main__.Mine"], "writefile"),
    ],
)
def test_failed_command_raises_its_error_message(argv, message):
    with pytest.raises(UserError, match=message):
        vgg_lab.run(*argv)
