"""The examples with OpenEnv, against its real servers on loopback. scripts/test-openenv.sh runs these."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import example_agents
from example_agents import EXAMPLES, phrase_model, turns_of

pytest.importorskip("openenv.core", reason="scripts/test-openenv.sh runs these")


@contextlib.contextmanager
def environment_server(module, packages, monkeypatch):
    """Start an example's server, which finds the environment in the folder `packages`, and set OPENENV_URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", f"{module}:app", "--app-dir", EXAMPLES / "agents/openenv"]
        command += ["--fd", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | {"PYTHONPATH": str(packages)})
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        httpx2.get(f"{url}/health", timeout=300, trust_env=False).raise_for_status()
        monkeypatch.setenv("OPENENV_URL", url)
        yield
    finally:
        server.terminate()
        server.wait()


def test_the_echo_environment(tmp_path, monkeypatch):
    command = [Path(sys.executable).with_name("openenv"), "init", "echo_env", "--output-dir", tmp_path]
    subprocess.run(
        command, check=True, env=os.environ | {"PATH": ""}
    )  # with uv at hand, it would also write a lock file
    model = phrase_model(tmp_path / "model", ["Oak", "Willow", "Rhododendron"])
    with environment_server("echo_server", tmp_path, monkeypatch):
        steps, episodes = example_agents.train("openenv/echo.yaml", model, tmp_path / "run", {})

    pay = {"Oak": 0.3, "Willow": 0.6, "Rhododendron": 1.0}
    for episode in episodes:
        first, echo, second = (message["content"] for message in episode["completion"])
        assert echo == first
        assert episode["reward"] == pytest.approx(pay[first] + pay[second])
    assert [step["agent/branches"] for step in steps] == [1, 1]


@pytest.mark.skipif("OPENENV_CHECKOUT" not in os.environ, reason="OPENENV_CHECKOUT names no clone of OpenEnv")
def test_the_maze(tmp_path, monkeypatch):
    model = phrase_model(tmp_path / "model", ["Right!", "Down!", "Hmm"])
    with environment_server("maze_server", Path(os.environ["OPENENV_CHECKOUT"], "envs"), monkeypatch):
        changes = {"data.train": [{"start": [5, 7]}]}
        steps, episodes = example_agents.train("openenv/maze.yaml", model, tmp_path / "run", changes)

    # The exit is two cells to the right, and there is a wall below.
    for episode in episodes:
        moves = [turn["content"] for turn in turns_of(episode)]
        walked = [0, -0.05, 9.95][moves.count("Right!")]
        assert episode["reward"] == pytest.approx(walked - 0.75 * moves.count("Down!") - moves.count("Hmm"))
        for turn, seen in enumerate(episode["completion"][1::2], 1):
            assert seen["content"].startswith(f"You are at [{5 + moves[:turn].count('Right!')}, 7].")
    assert max(episode["reward"] for episode in episodes) > 5
    assert [step["agent/branches"] for step in steps] == [1, 1]
