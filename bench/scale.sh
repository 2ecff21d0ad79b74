#!/usr/bin/env bash
# Measures 100,000 jobs with 500,000 running tasks: memory, commits during snapshots, a failover and a restart.
# Usage: bench/scale.sh [PATH-TO-ALLOT]
set -euo pipefail
allot=$(realpath "${1:-target/release/allot}")
dir=$(mktemp -d)
export ALLOT_CONFIG=$dir/cluster/client.toml

millis() { echo $((${EPOCHREALTIME/[.,]/} / 1000)); }
await() {
  until "$@" >/dev/null 2>&1; do
    kill -0 "$bench"
    sleep 0.05
  done
}

# Snapshots come sooner than by default, so that there is no long wait for one.
ALLOT_SNAPSHOT_AFTER=2Mi "$allot" bench cluster --dir "$dir/cluster" --nodes 23200 --job-size 5 --task-time 30m \
  --duration 1h 2>"$dir/log" &
bench=$!
trap 'kill "$bench"; wait "$bench" || true; rm -rf "$dir"' EXIT
await grep measuring "$dir/log"
read -r leader address < <("$allot" cluster status --json | python3 -c '
import json, sys
print(*next((it["name"], it["address"]) for it in json.load(sys.stdin)["servers"] if it["role"] == "leader"))')

# Prints the number of commits so far, how many of them took at most 50 ms, and the number of snapshots.
counts() {
  curl -s "$address/metrics" | awk '
    /^allot_raft_commit_seconds_count/ { all = $2 }
    /^allot_raft_commit_seconds_bucket\{le="0.05"/ { quick = $2 }
    /^allot_raft_snapshots_total/ { snapshots += $2 }
    END { print all, quick, snapshots + 0 }'
}
snapshot() { stat -c %Y.%s "$dir/cluster/$leader/data/snapshot"; }
is_new() { [ "$(snapshot)" != "$1" ]; }
read -r all quick snapshots < <(counts)
sleep 5
await is_new "$(snapshot)"
sleep 2
read -r all2 quick2 snapshots2 < <(counts)
echo "$((all2 - all)) commits around $((snapshots2 - snapshots)) snapshots, $((all2 - all - quick2 + quick)) over 50 ms"
"$allot" queues | sed -n 1,2p
for server in s1 s2 s3; do
  awk -v name=$server '/^VmHWM/ { printf "peak memory of %s: %.0f MiB\n", name, $2 / 1024 }' \
    "/proc/$(cat "$dir/cluster/$server/pid")/status"
done

has_started() { "$allot" status "$1" --json | grep -E '"started_at": *"'; }
began=$(millis)
kill -KILL "$(cat "$dir/cluster/$leader/pid")"
# Locking its directory keeps the killed server from restarting and competing with the others for cores.
exec {lock}<"$dir/cluster/$leader/data/lock"
flock "$lock"
job=$("$allot" submit --queue root.d0.t0.q0 -- work)
echo "from the leader's death until a job is accepted: $(($(millis) - began)) ms"
await has_started "$job"
echo "and until it is placed: $(($(millis) - began)) ms"
sleep 5
exec {lock}<&-
began=$(millis)
await curl -fs "$address/readyz"
echo "until the server is back and ready, with up to a second before it is started: $(($(millis) - began)) ms"
