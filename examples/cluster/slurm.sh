#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
# Ten minutes before the time limit the run saves and stops. Submit it again to go on.
srun --kill-on-bad-exit treadle train examples/cluster/qwen3-30b-moe.yaml
