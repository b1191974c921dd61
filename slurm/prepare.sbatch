#!/usr/bin/env bash
# Tokenises a corpus on several nodes, one part for each task of a job array.
#
#   sbatch --array=0-15 slurm/prepare.sbatch pile --split train --output data/pile \
#       --tokenizer EleutherAI/gpt-neox-20b --valid-share 0.001
#
# Arguments are those of `m2m prepare`. Submitting again finishes any part that was cut short.
#
##SBATCH --account=YOUR_ACCOUNT
##SBATCH --partition=YOUR_PARTITION
#SBATCH --job-name=m2m-prepare
#SBATCH --array=0-7
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# ---- Your site ----------------------------------------------------------------------------------
# module load python
python=${M2M_PYTHON:-python}         # one that has this package, such as .venv/bin/python
container=()                         # such as (apptainer exec /images/m2m.sif)
srun_options=()                      # such as (--container-image=/images/m2m.sqsh)
# -------------------------------------------------------------------------------------------------

if ((SLURM_ARRAY_TASK_MIN != 0 || SLURM_ARRAY_TASK_MAX + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "The array must be whole, as in --array=0-15. Parts that are done are not redone." >&2
    exit 2
fi

for argument in "$@"; do
    if [[ $argument =~ ^--parts?(=|$) ]]; then
        echo "The array sets --parts and --part. Leave out $argument, and give sbatch --array." >&2
        exit 2
    fi
done

exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${srun_options[@]}" "${container[@]}" \
    "$python" -m mamba2_megatron prepare \
    --parts "$SLURM_ARRAY_TASK_COUNT" --part "$SLURM_ARRAY_TASK_ID" "$@"
