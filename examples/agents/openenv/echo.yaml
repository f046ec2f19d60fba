# First start echo_server.py, and put its address in OPENENV_URL, as docs/agent-examples.md shows.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: echo.jsonl, max_length: 256}
objective: {name: grpo, agent: echo.py:play, max_completion_length: 2, max_staleness: 0}
optimizer: {lr: 1e-5, schedule: constant, warmup: 0}
batch: {rows: 2}
train: {steps: 4}
output: {dir: ../../../runs/echo}
