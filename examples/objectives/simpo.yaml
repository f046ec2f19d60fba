# First: python examples/objectives/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: pairs-train.jsonl, eval: pairs-eval.jsonl}
objective: {name: simpo}
optimizer: {lr: 1e-5}  # for a run of a few steps; on real data, leave it at the default
train: {eval_every: 4}
output: {dir: ../../runs/simpo}
