#!/usr/bin/env bash
# Tunes a workload as a Slurm job array, a GPU for each shard, and then merges the shards.
#
#   examples/tune.sbatch WORKLOAD DATABASE SHARDS [options for kiln tune]
#
# Run it on a login node, in a folder that all nodes share and with kiln on the PATH. Choose the
# partition and the time limit with SBATCH_PARTITION and SBATCH_TIMELIMIT. RESOURCES replaces what a
# shard asks for. Each shard starts from DATABASE, and from where it stopped last time.
set -euo pipefail
read -ra resources <<<"${RESOURCES:---gres=gpu:1 --cpus-per-task=16}"

case ${1:-} in
--shard)
    shard=$3.shards/$SLURM_ARRAY_TASK_ID.db
    [[ ! -f $3 ]] || kiln db merge --db "$shard" "$3"
    kiln tune --workload "$2" --db "$shard" --shard "$SLURM_ARRAY_TASK_ID/$4" "${@:5}"
    ;;
--merge)
    kiln db merge --db "$3" "$3".shards/*.db
    ;;
*)
    if (($# < 3)) || [[ ! -f $1 || ! $3 =~ ^[1-9][0-9]*$ ]]; then
        sed -n '2,8s/^# \?//p' "$0" >&2
        exit 2
    fi
    mkdir -p "$2.shards"
    array=$(sbatch --parsable --job-name=kiln-tune --array="0-$(($3 - 1))" --output="$2.shards/%a.log" \
        "${resources[@]}" "$0" --shard "$@")
    # After any outcome: a shard that ran out of time keeps the winners that it found.
    merge=$(sbatch --parsable --job-name=kiln-merge --dependency="afterany:${array%%;*}" \
        --output="$2.shards/merge.log" "$0" --merge "$@")
    echo "Job $array tunes, and then job $merge merges into $2. Their logs are in $2.shards/."
    ;;
esac
