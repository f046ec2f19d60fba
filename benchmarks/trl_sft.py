"""TRL's side of the reference job. Prints a line for each step, and then one of JSON."""

import argparse
import json
import tempfile

import datasets
from transformers import logging
from trl import SFTConfig, SFTTrainer

from announce import Announce
from job import LR, ROWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    logging.disable_progress_bar()

    with open(args.data, encoding="utf-8") as file:  # noqa: PTH123
        rows = [json.loads(line) for line in file]
    pairs = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    with tempfile.TemporaryDirectory() as out:
        config = SFTConfig(
            output_dir=out,
            use_cpu=True,
            bf16=args.precision == "bf16",
            max_steps=args.steps,
            learning_rate=LR,
            lr_scheduler_type="constant",
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=ROWS // args.micro_batch,
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            args.model, args=config, train_dataset=datasets.Dataset.from_list(pairs), callbacks=[Announce()]
        )
        trainer.train()
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    result = {
        "tokens": [sum(lengths[step * ROWS : (step + 1) * ROWS]) for step in range(args.steps)],
        "losses": [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
