"""TRL's GRPOTrainer on the reference RL job, without recomputation. `rl.py` runs it."""

import argparse
import json
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from announce import Announce
from rl_job import GROUP, NEW_TOKENS, PROMPTS, checksum


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    args = parser.parse_args()

    with open(args.rows, encoding="utf-8") as file, tempfile.TemporaryDirectory() as out:  # noqa: PTH123
        data = Dataset.from_list(
            [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in file]
        )
        config = GRPOConfig(
            output_dir=out,
            use_cpu=True,
            bf16=args.precision == "bf16",
            max_steps=args.steps,
            learning_rate=1e-6,
            num_generations=GROUP,
            max_completion_length=NEW_TOKENS,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=PROMPTS * GROUP // args.micro_batch,
            gradient_checkpointing=False,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(args.model, checksum, config, train_dataset=data, callbacks=[Announce()])
        trainer.train()
    print(json.dumps([row for row in trainer.state.log_history if "completions/mean_length" in row]))


if __name__ == "__main__":
    main()
