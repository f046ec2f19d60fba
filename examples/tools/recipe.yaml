# First: python examples/tools/make_rows.py
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, chat_template: template.jinja, max_length: 256}
objective:
  name: grpo
  environment_factory: stockroom.py:Stockroom
  rewards: [stockroom.py:reported]
  max_completion_length: 48
  max_tool_calling_iterations: 1
optimizer: {lr: 1e-5}
batch: {rows: 4}
train: {steps: 8}
output: {dir: ../../runs/tools}
