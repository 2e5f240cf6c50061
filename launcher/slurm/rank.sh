#!/bin/sh
# Runs one rank: rank.sh GPUS_PER_NODE GPUS_PER_PROCESS COMMAND...
#
# Slurm's step records hide failed ranks, and --kill-on-bad-exit replaces their exit code. So the
# first rank to fail says so in the file "failed", beside this script.

pm_per_node=$1 pm_per_process=$2
shift 2

# A whole node may have been allocated, and the case may want only some of its GPUs.
if [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
    CUDA_VISIBLE_DEVICES=$(echo "$CUDA_VISIBLE_DEVICES" | command -p cut -d, -f"1-$pm_per_node")
fi
# Left to itself, JAX takes only the device numbered SLURM_LOCALID.
pm_first=$((SLURM_LOCALID * pm_per_process))
pm_ids=$(command -p seq -s, "$pm_first" "$((pm_first + pm_per_process - 1))")
export JAX_LOCAL_DEVICE_IDS="${JAX_LOCAL_DEVICE_IDS:-$pm_ids}"

"$@" &
pm_program=$!
# JAX catches SIGTERM and carries on, holding its GPUs until the cluster's KillWait is over.
trap 'command -p sleep 2; kill -KILL "$pm_program" 2>/dev/null; exit 143' TERM
wait "$pm_program"
pm_status=$?

if [ "$pm_status" -ne 0 ]; then
    (set -C && echo "failed=$pm_status $SLURM_PROCID $SLURMD_NODENAME" >"${0%/*}/failed") 2>/dev/null
fi
exit "$pm_status"
