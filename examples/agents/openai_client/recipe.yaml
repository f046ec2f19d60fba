# First: python examples/agents/openai_client/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, max_length: 256}
objective: {name: grpo, agent: play.py:play, max_completion_length: 8, max_staleness: 0}
optimizer: {lr: 1e-5, schedule: constant, warmup: 0}
batch: {rows: 4}
train: {steps: 8}
output: {dir: ../../../runs/finder}
