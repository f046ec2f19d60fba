# Teaches a small chat model to write a yarn shop's orders as JSON. The rows are made from model-written patterns.
# The held-out rows have fibres and colours that training never sees.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl}
optimizer: {lr: 1e-4, schedule: linear}
batch: {rows: 8}
train: {steps: 10, eval_every: 5}
output: {dir: ../../runs/quickstart}
