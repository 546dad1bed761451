"""Paddle itself, in the venvs that `.ci/paddle DIR` makes, found through JDISPATCH_PADDLE_DIR."""

import os
import pathlib
import subprocess

import numpy as np
import pytest


@pytest.fixture(scope="session")
def paddle_dir():
    if not os.environ.get("JDISPATCH_PADDLE_DIR"):
        pytest.skip("needs Paddle: run `.ci/paddle DIR` and set JDISPATCH_PADDLE_DIR=DIR")
    return pathlib.Path(os.environ["JDISPATCH_PADDLE_DIR"]).absolute()


@pytest.fixture(scope="session")
def ask_paddle(paddle_dir):
    """Runs jobs, `name: (prefix, inputs)`, in one process, and returns `name: outputs`."""

    def ask(folder, jobs, *options, venv="venv"):
        for name, (prefix, inputs) in jobs.items():
            np.savez(folder / f"{name}.job.npz", *inputs, prefix=str(prefix))
        peer = pathlib.Path(__file__).with_name("peer.py")
        command = [paddle_dir / venv / "bin/python", "-I", peer, folder, *options]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-200:] + run.stderr[-3000:]
        answers = {}
        for name in jobs:
            with np.load(folder / f"{name}.answer.npz") as file:
                answers[name] = list(file.values())
        return answers

    return ask
