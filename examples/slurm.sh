#!/bin/bash
# One job on several nodes. docs/clusters.md explains it. The flags are passed on:
#
#   sbatch --nodes 4 examples/slurm.sh --model Qwen/Qwen2.5-7B-Instruct --data train.jsonl
#
# Submit it from the project's directory, on a file system that all nodes share.

#SBATCH --job-name=async-ppo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# If a node fails, Slurm queues the job again under the same id, and so with the same --out.
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, the job finishes its step and saves.
#SBATCH --signal=TERM@600

set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570 # or torchrun kills the job 30 s after that signal
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --cpus-per-task "$SLURM_CPUS_ON_NODE" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 1 --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
    async_ppo.py --gpus "$SLURM_GPUS_ON_NODE" --out "runs/slurm-$SLURM_JOB_ID" --resume "$@"
