# First start maze_server.py, and put its address in OPENENV_URL, as docs/agent-examples.md shows.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: maze.jsonl, max_length: 256}
objective: {name: grpo, agent: maze.py:play, max_completion_length: 3, max_staleness: 0}
optimizer: {lr: 1e-5, schedule: constant, warmup: 0}
batch: {rows: 2}
train: {steps: 4}
output: {dir: ../../../runs/maze}
