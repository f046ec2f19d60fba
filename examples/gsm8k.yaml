# Grade-school maths. Save the two splits of openai/gsm8k as JSONL beside this file, or give their paths as overrides.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: gsm8k/train.jsonl
  eval: gsm8k/test.jsonl
  columns: {user: question, assistant: answer}
optimizer: {lr: 1e-4}
batch: {rows: 16}
train: {steps: 100, eval_every: 20}
output: {dir: ../runs/gsm8k, save_every: 20}
