#!/usr/bin/env bash
# Trains on several nodes until the run is done, requeueing itself as often as that takes.
#
#   sbatch --nodes=8 slurm/train.sbatch experiment=pile_1_3b run.dir=/scratch/me/1_3b
#
# Arguments are overrides for `m2m train`. docs/slurm.md explains the rest.
# If the first is `check`, it runs `m2m check` with the others instead, once and in the same way.
#
##SBATCH --account=YOUR_ACCOUNT
##SBATCH --partition=YOUR_PARTITION
#SBATCH --job-name=m2m-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --distribution=block:block
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# ---- Your site ----------------------------------------------------------------------------------
# module load cuda
python=${M2M_PYTHON:-python}         # one that has this package, such as .venv/bin/python
container=()                         # such as (apptainer exec --nv /images/m2m.sif)
srun_options=()                      # such as (--container-image=/images/m2m.sqsh)
max_crashes=${M2M_MAX_CRASHES:-3}    # with no save between, that are worth another try
# -------------------------------------------------------------------------------------------------

command=train
if [[ ${1:-} == check ]]; then
    command=check
    shift
fi

# The exit statuses of `m2m train`. Any other is a crash.
readonly DONE=0 REFUSED=2 INTERRUPTED=75

# A busy controller drops requests, and one that is lost here would end the run.
patiently() {
    for pause in 1 5 15 60; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

M2M_NODES=$(patiently scontrol show hostnames "$SLURM_JOB_NODELIST")
first_node=${M2M_NODES%%$'\n'*}
MASTER_ADDR=$(patiently scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
export M2M_NODES MASTER_ADDR
# Another port at each restart, in case the last one was taken.
export MASTER_PORT=${MASTER_PORT:-$((20000 + (SLURM_JOB_ID + 101 * ${SLURM_RESTART_COUNT:-0}) % 10000))}
# On each node's own disk: ranks that compile into one network folder corrupt or stall each other.
export TRITON_CACHE_DIR=${M2M_NODE_DISK:-/tmp}/m2m-triton-$UID-$SLURM_JOB_ID
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Rank 0 deletes this file at each save, so that crashes days apart do not add up.
export M2M_CRASH_COUNT_FILE=$PWD/.m2m-crashes-$SLURM_JOB_ID

# Outlive a pre-emption's signal, for as long as the ranks take to save.
trap : TERM USR1

# One task per GPU, so that signals reach every rank. Ranks end each other, after leaving their
# stacks and agreeing on a status; --wait kills any that is past listening. Slurm's default would
# deal neighbouring ranks to alternate sockets, and so put half of them far from their GPUs.
status=0
srun --kill-on-bad-exit=0 --wait=60 --distribution=block:block \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${srun_options[@]}" "${container[@]}" "$python" -m mamba2_megatron "$command" "$@" || status=$?
[[ $command == train ]] || exit "$status"

crashes=$(cat "$M2M_CRASH_COUNT_FILE" 2>/dev/null || echo 0)
rm -f "$M2M_CRASH_COUNT_FILE"

# A job that no longer runs was cancelled, or was pre-empted and is requeued by Slurm.
state=$(patiently squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) || state=RUNNING
if ((status == DONE || status == REFUSED)) || [[ $state != *RUNNING* ]]; then
    exit "$status"
elif ((status == INTERRUPTED)); then
    echo "Stopped on a signal: requeueing."
elif ((crashes < max_crashes)); then
    echo $((crashes + 1)) >"$M2M_CRASH_COUNT_FILE"
    echo "Crashed with status $status: requeueing, try $((crashes + 1)) of $max_crashes."
else
    echo "Crashed with status $status, and no tries are left: giving up."
    exit "$status"
fi
# With Incomplete, Slurm does not revive a job that was cancelled since its state was read.
patiently scontrol requeue Incomplete "$SLURM_JOB_ID"
