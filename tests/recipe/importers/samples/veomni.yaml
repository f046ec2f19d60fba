# Paths start from tests/data/samples. Full fine-tuning. The Adam betas must import as (0.9, 0.95).
model:
  model_path: HuggingFaceTB/SmolLM2-135M-Instruct
  ops_implementation:
    attn_implementation: sdpa
data:
  train_path: messages.jsonl
  data_type: conversation
  datasets_type: mapping
  text_keys: messages
  chat_template: tokenizer
  max_seq_len: 256
train:
  dyn_bsz: false
  micro_batch_size: 1
  global_batch_size: 2
  num_train_epochs: 2
  optimizer:
    type: adamw
    lr: 2.0e-5
    lr_decay_style: cosine
    lr_warmup_ratio: 0.25
  accelerator:
    fsdp_config:
      fsdp_mode: fsdp2
  checkpoint:
    output_dir: outputs/veomni
