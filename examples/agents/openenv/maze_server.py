"""Serves the maze of OpenEnv's catalogue, with a session for each episode. docs/agent-examples.md has the command."""

from maze_env import MazeAction, MazeObservation
from maze_env.server import MazeEnvironment
from openenv.core.env_server import create_app


class Maze(MazeEnvironment):
    def reset(self, start_cell, **options):
        return super().reset(start_cell=tuple(start_cell), **options)  # JSON makes it a list, which the maze refuses


app = create_app(Maze, MazeAction, MazeObservation, max_concurrent_envs=256)
