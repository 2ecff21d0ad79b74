#!/usr/bin/env bash
# Checks that scheduling costs what changed, by three ratios of CPU time: a full cluster with reservations and without,
# a node event with many jobs and with few, and jobs with distinct selectors and with one.
# Usage: bench/scheduling.sh [PATH-TO-ALLOT [FULL-CLUSTER-GENERATOR]]
# It fails if a ratio is above its goal. The generator takes `SECONDS [never]`, and prints a scenario in which no task
# ends in the first minute. Without one, the full cluster is not measured.
set -euo pipefail
allot=${1:-target/release/allot}
generator=${2:-${ALLOT_CI_DATA:-../shared}/peers/full-cluster.py}
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
status=0

first_figure() { sed -n "/\"$1\":/{s/.*: \([0-9.]*\).*/\1/p;q}" "$dir/report"; }

# Prints the least CPU time of three runs of the scenario on standard input, in seconds.
simulate() {
  local TIMEFORMAT='%3U %3S' LC_ALL=C
  cat >"$dir/scenario.toml"
  for _ in 1 2 3; do
    { time "$allot" simulate --json "$dir/scenario.toml" >"$dir/report" 2>&3; } 3>&2 2>&1 || exit
  done | awk 'NR == 1 || $1 + $2 < least { least = $1 + $2 } END { print least }'
}

# Usage: compare WHAT UNIT GOAL FIGURE ITS-NAME CONTROL ITS-NAME
compare() {
  awk -v what="$1" -v unit="$2" -v goal="$3" -v figure="$4" -v name="$5" -v control="$6" -v other="$7" 'BEGIN {
    printf "%s: %.0f %s %s, %.0f %s %s: %.2f times, against a goal of %s\n",
      what, figure, unit, name, control, unit, other, figure / control, goal
    exit !(figure > 0 && control > 0 && figure <= goal * control) }' || status=1
}

# Prints the microseconds for each finished task, without what it takes to fill the cluster.
full_cluster() {
  local filling whole
  filling=$(python3 "$generator" 59 "$@" | simulate) || exit
  whole=$(python3 "$generator" 300 "$@" | simulate) || exit
  awk "BEGIN { print ($whole - $filling) * 1e6 / $(first_figure succeeded) }"
}

node_event() {
  "$allot" bench node-events --json --jobs "$1" >"$dir/report" || exit
  first_figure cpu_us_per_event
}

# Prints the milliseconds for 1,000 jobs on 1,000 nodes. Job N avoids host N, or host 1 if the argument is 0.
selectors() {
  local n seconds
  seconds=$(for n in $(seq 1000); do
    printf '[[node]]\ncpu = 4\nmemory = "16Gi"\nlabels = { host = "h%d" }\n' "$n"
    printf '[[job]]\ncount = 20\nruns_for = ["1m", "5m"]\nselector = ["host!=h%d"]\n' $((1 + $1 * (n - 1)))
  done | simulate) || exit
  [ "$(first_figure succeeded)" = 20000 ] || { echo "Some tasks with selectors did not run" >&2 && exit 1; }
  awk "BEGIN { print $seconds * 1000 }"
}

if [ -f "$generator" ]; then
  with=$(full_cluster)
  without=$(full_cluster never)
  compare "A finished task in a full cluster" µs 2 "$with" "with reservations" "$without" without
else
  echo "A finished task in a full cluster: not run, since there is no $generator"
fi

many=$(node_event 100000)
few=$(node_event 4000)
compare "A node event" µs 3 "$many" "with 100,000 jobs" "$few" "with 4,000"

distinct=$(selectors 1)
alike=$(selectors 0)
compare "1,000 selectors" ms 3 "$distinct" "if distinct" "$alike" "if alike"
exit $status
