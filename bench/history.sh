#!/usr/bin/env bash
# Measures one server with a long history: its memory and the time of queries, before and after a restart, and
# then its disk, and the time and memory of an export of every job.
# Usage: bench/history.sh [PATH-TO-ALLOT [JOBS]]
set -euo pipefail
allot=$(realpath "${1:-target/release/allot}")
jobs=${2:-1000000}
dir=$(mktemp -d)
export ALLOT_CONFIG=$dir/cluster/client.toml
trap 'rm -rf "$dir"' EXIT

"$allot" bench history --jobs "$jobs" --dir "$dir/cluster" | grep -v p99_ms
du -sh "$dir/cluster/s1/data" | awk '{ print "the directory of the server:", $1 }'

# The cluster is resumed, and registered where no other client looks for it.
XDG_STATE_HOME=$dir "$allot" dev --dir "$dir/cluster" 2>"$dir/log" &
dev=$!
trap 'kill "$dev"; wait "$dev" || true; rm -rf "$dir"' EXIT
until grep -q 'Cluster ready' "$dir/log"; do
  kill -0 "$dev" || { cat "$dir/log" >&2 && exit 1; }
  sleep 0.1
done
python3 - "$allot" "$jobs" <<'PYTHON'
import os, subprocess, sys, time

began = time.monotonic()
export = subprocess.Popen([sys.argv[1], "history", "--csv"], stdout=subprocess.PIPE)
rows = sum(1 for _ in export.stdout) - 1
_, status, usage = os.wait4(export.pid, 0)
seconds = time.monotonic() - began
print(f"history --csv: {rows} jobs in {seconds:.1f} s, with a client of {usage.ru_maxrss / 1024:.0f} MiB")
sys.exit(status != 0 or rows != int(sys.argv[2]))
PYTHON
