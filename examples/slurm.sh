#!/bin/bash
# Make a pack with a SLURM array. Run this on a login node, and again if any task failed:
#
#   examples/slurm.sh 's3://bucket/{0000..1999}.tar' -o s3://bucket/pack --size 256
#
# Each task does one part, and skips what an earlier attempt finished. The last job does whatever
# is left, and finishes the pack.
set -euo pipefail

parts=${PARTS:-64}
resources=(--gpus 1 --cpus-per-task 16 --time 4:00:00 --requeue)
encode=$(printf '%q ' vqtok encode --pack "$@")

array=$(sbatch --parsable "${resources[@]}" --array "0-$((parts - 1))" \
    --wrap "$encode --part \$SLURM_ARRAY_TASK_ID/$parts")
sbatch "${resources[@]}" --dependency "afterany:${array%%;*}" --wrap "$encode"
