"""TRL's DPOTrainer on a file of pairs, without recomputation. `objectives.py` runs it."""

import argparse
import json
import tempfile

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer

from announce import Announce


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows")
    for name in ("--steps", "--pairs", "--micro-batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as out:
        config = DPOConfig(
            output_dir=out,
            use_cpu=True,
            bf16=args.precision == "bf16",
            max_steps=args.steps,
            learning_rate=1e-6,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.pairs // args.micro_batch,
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = load_dataset("json", data_files=args.rows, split="train", cache_dir=out)
        trainer = DPOTrainer(args.model, args=config, train_dataset=data, callbacks=[Announce()])
        trainer.train()
    print(json.dumps([row["loss"] for row in trainer.state.log_history if "loss" in row]))


if __name__ == "__main__":
    main()
