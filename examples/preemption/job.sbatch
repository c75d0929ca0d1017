#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120
# SLURM sends SIGUSR1 to the tasks two minutes before the time is up. They save, and exit with
# 128 + 10. The job keeps its id when it is requeued, and so does the run. After
# `runstore stop` they save too, but exit with 3, and the job is not requeued.

export RUNSTORE_RUN_ID="job-$SLURM_JOB_ID"
export MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_PORT="${MASTER_PORT:-29500}"

# Not through torchrun, which would die of the signal instead of passing it on.
srun bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python train.py "$@"' - "$@"
status=$?
case $status in
    138) scontrol requeue "$SLURM_JOB_ID" ;;
    3) echo "Stopped on request, and not requeued." ;;
esac
exit "$status"
