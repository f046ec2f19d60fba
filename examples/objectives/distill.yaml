# First: python examples/objectives/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: answers-train.jsonl, eval: answers-eval.jsonl}
objective: {name: distill, teacher: ../../runs/dft/model}   # train dft.yaml first
optimizer: {lr: 2e-5}
train: {eval_every: 4}
output: {dir: ../../runs/distill}
