# examples/diffusion/run.sh makes the rows, trains and scores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, columns: {system: system, user: order, assistant: json}}
objective: {name: diffusion, shift: true, block_size: 8, noise_high: 1.0}
optimizer: {lr: 2e-4, schedule: linear, warmup: 3}
batch: {rows: 12}
train: {steps: 70}
output: {dir: ../../runs/diffusion}
