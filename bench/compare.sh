#!/usr/bin/env bash
# Compares two binaries' rates of short tasks that print a line, on three servers and one agent of 8 slots.
# Usage: bench/compare.sh OLD-ALLOT NEW-ALLOT [TASKS [ROUNDS]]
set -euo pipefail
[ $# -ge 2 ] || { sed -n 's/^# Usage/Usage/p;3q' "$0" >&2 && exit 2; }
# shellcheck source=bench/cluster.sh
source "$(dirname "$0")/cluster.sh"
declare -A binary=([old]=$(realpath "$1") [new]=$(realpath "$2"))
tasks=${3:-3000}
rounds=${4:-5}

# Usage: measure (old | new)
measure() {
  local began job
  allot=${binary[$1]}
  start_servers http
  start_agent n1 --resources cpu=8,memory=16Gi
  # The first task pays for whatever is set up only once.
  "$allot" run -- /bin/true 2>/dev/null
  began=$(micros)
  job=$("$allot" submit --count "$tasks" -- /bin/echo a line of output)
  "$allot" wait "$job" 2>/dev/null
  echo $((tasks * 1000000 / ($(micros) - began))) >>"$dir/$1"
  [ "$("$allot" logs "$job" | grep -c 'a line of output')" = "$tasks" ] ||
    { echo "The $1 binary lost some output" >&2 && exit 1; }
  stop_cluster
}
median() { sort -n "$dir/$1" | sed -n "$(((rounds + 1) / 2))p"; }

# The binaries take turns, and so does going first, so that a change in the machine's load affects both equally.
for round in $(seq "$rounds"); do
  if ((round % 2)); then order=(old new); else order=(new old); fi
  for which in "${order[@]}"; do measure "$which"; done
done
for which in old new; do
  printf '%s  %5d tasks a second, the median of %s\n' $which "$(median $which)" "$(paste -sd ' ' "$dir/$which")"
done
echo "The new binary runs at $((100 * $(median new) / $(median old)))% of the old one's rate."
