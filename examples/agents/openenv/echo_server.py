"""Serves the environment that `openenv init echo_env` writes, with a session for each episode."""

from echo_env import EchoAction, EchoObservation
from echo_env.server import EchoEnvironment
from openenv.core.env_server import create_app

app = create_app(EchoEnvironment, EchoAction, EchoObservation, max_concurrent_envs=256)
