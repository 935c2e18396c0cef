"""Kill training at random times, and check that it ends with the uninterrupted run's weights.

python -m tests.kill_and_resume --kills 30
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.support import (
    TINY,
    Command,
    assert_same_weights,
    read_result,
    run_command,
    run_job,
    write_image_dataset,
)

MAX_KILLS_PER_RUN = 3


def kill_and_resume(root, kill_count, rank_count, seed=0):
    rng = random.Random(seed)
    image_directory = write_image_dataset(root / "images", count=30, suffix="jpg")
    overrides = [
        *TINY,
        "data=folder",
        f"data.root={image_directory}",
        "data.batch_size=8",
        "data.num_workers=2",
    ]
    overrides += [
        f"trainer.devices={rank_count}",
        "trainer.max_epochs=30",
        "checkpoint.minutes=0.001",
    ]
    overrides += ["ema=0.9", "early_stopping=1", "label_smoothing=0.5", "optimizer.lr=0.3"]
    uninterrupted = run_job("train", root / "uninterrupted", *overrides)
    assert uninterrupted["step"] < 30 * 9, "early stopping must end the run"
    signals = itertools.cycle([signal.SIGKILL, signal.SIGTERM])
    delivered_count = 0
    for attempt in range(10 * kill_count):
        directory = root / f"run{attempt}"
        for resume_count in range(min(MAX_KILLS_PER_RUN, kill_count - delivered_count)):
            arguments = (
                [f"resume={directory}"]
                if resume_count
                else [*overrides, f"hydra.run.dir={directory}"]
            )
            command = Command("train", *arguments)
            _wait_until_started(command, directory, resume_count)
            time.sleep(rng.uniform(0, uninterrupted["train_seconds"] / 2))
            if read_result(directory)["status"] == "finished":
                command.wait()
                break
            signal_number, send_signal = next(signals), rng.choice([os.kill, os.killpg])
            send_signal(command.process.pid, signal_number)
            assert not command.wait(60).list_surviving_pids(), command.output
            if (result := read_result(directory))["status"] == "finished":
                break
            assert command.exit_code != 0
            assert signal_number == signal.SIGKILL or result["status"] == "interrupted", (
                command.output
            )
            delivered_count += 1
            step = result.get("step", 0)
            print(f"{rank_count} rank(s): {signal_number.name} after checkpoint {step}")
        run_command("train", f"resume={directory}")
        for name in ("last", "best"):
            assert_same_weights(root / "uninterrupted", directory, name=name)
        assert read_result(directory)["val"] == uninterrupted["val"]
        if delivered_count == kill_count:
            break
    return delivered_count


def _wait_until_started(command, directory, resume_count):
    while (
        not (directory / "result.json").exists()
        or len(read_result(directory).get("resumes", [])) < resume_count
    ):
        assert command.process.is_alive(), command.wait().output
        time.sleep(0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    kill_count = parser.parse_args().kills // 2
    for rank_count in (1, 2):
        with tempfile.TemporaryDirectory() as root:
            delivered_count = kill_and_resume(Path(root), kill_count, rank_count, seed=rank_count)
        print(f"{rank_count} rank(s): {delivered_count} kills, all final weights match")
