#!/usr/bin/env bash
# Measures the time of `exec`, of a step on 100 tasks, and of a large standard input, with the memory that it takes.
# It needs the size of the input on the disk of TMPDIR.
# Usage: bench/steps.sh [PATH-TO-ALLOT [MIB]]
set -euo pipefail
# shellcheck source=bench/cluster.sh
source "$(dirname "$0")/cluster.sh"
mib=${2:-1024}

show() { awk -v name="$1" -v a="$2" -v b="$3" -v unit="$4" 'BEGIN { printf "%-52s %8.1f %s\n", name, a / b, unit }'; }
peak_kib() { awk '/^VmHWM/ { print $2 }' "/proc/$1/status" 2>/dev/null; }

# Usage: report TITLE RUNS COMMAND...
report() {
  local began
  for _ in $(seq "$2"); do
    began=$(micros)
    "${@:3}" </dev/null
    echo $(($(micros) - began))
  done | sort -n >timings
  show "$1, median of $2" "$(sed -n "$(($2 / 2 + 1))p" timings)" 1000 ms
  show "$1, slowest" "$(tail -n 1 timings)" 1000 ms
}

has_started() { [ "$("$allot" exec "$1" --all -- echo </dev/null 2>/dev/null | wc -l)" -eq "$2" ]; }

# Usage: send MIB
# Pipes that much of the file through a task's sha256sum, and sets `took` and `client_kib`.
send() {
  local began client now
  head -c "$1M" data | sha256sum >sent
  began=$(micros)
  head -c "$1M" data | "$allot" run -- sha256sum >received &
  client=$!
  # The peak is sampled, since it goes with the process.
  while now=$(peak_kib "$client") && [ -n "$now" ]; do
    client_kib=$now
    sleep 0.02
  done
  wait "$client"
  took=$(($(micros) - began))
  cmp sent received
}

start_servers http
for node in n1 n2 n3 n4; do start_agent $node --resources cpu=25,memory=64Gi; done

job=$("$allot" submit -- sleep 1h)
await has_started "$job" 1
report "exec -- true" 101 "$allot" exec "$job" -- true
"$allot" cancel "$job" >/dev/null 2>&1

job=$("$allot" submit --count 100 --cpu 1 --memory 64Mi -- sleep 1h)
await has_started "$job" 100
report "exec --all -- true on 100 tasks" 11 "$allot" exec "$job" --all -- true
"$allot" cancel "$job" >/dev/null 2>&1

# A new cluster has no peaks from the steps above.
stop_cluster
start_servers http
start_agent n1
head -c "${mib}M" /dev/urandom >data
send 16
declare -A watched before
for name in "${!pid[@]}"; do watched[$name]=${pid[$name]}; done
watched[keeper]=$("$allot" run -- sh -c "echo \$PPID" </dev/null)
for name in "${!watched[@]}"; do before[$name]=$(peak_kib "${watched[$name]}"); done
show "peak memory of the client with 16 MiB of input" "$client_kib" 1024 MiB
send "$mib"
show "peak memory of the client with $mib MiB" "$client_kib" 1024 MiB
show "$mib MiB through standard input, intact" "$took" 1000000 s
for name in s1 s2 s3 n1 keeper; do
  show "growth of the peak memory of $name" $(($(peak_kib "${watched[$name]}") - ${before[$name]})) 1024 MiB
done
