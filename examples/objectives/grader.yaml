# First: python examples/objectives/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 8}
data: {train: graded-train.jsonl, eval: graded-eval.jsonl}
objective: {name: custom, path: grader.py:Grader}
optimizer: {lr: 1e-3}
train: {eval_every: 4}
output: {dir: ../../runs/grader}
