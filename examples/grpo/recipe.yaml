# First: python examples/grpo/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl}
objective:
  name: grpo
  rewards: [rewards.py:correct]
  num_generations: 8
  max_completion_length: 10
optimizer: {lr: 2e-5}  # for a run of a few steps; on real data, leave it at the default
batch: {rows: 8}
train: {steps: 24}
output: {dir: ../../runs/grpo}
