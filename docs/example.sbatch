#!/bin/bash
# A plain script for those who write their own. `samestep slurm` writes one that also requeues itself.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
# Three minutes before the limit, samestep saves and exits with 75. Submitting the script again resumes.
#SBATCH --signal=USR1@180

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" .venv/bin/samestep train my.yaml --gpus 4
