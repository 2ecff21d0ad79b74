#!/usr/bin/env bash
# Measures what TLS and cgroups take from the rate of short tasks, on three servers and one agent of 8 slots.
# Usage: bench/security.sh [PATH-TO-ALLOT [TASKS [ROUNDS]]], where cgroups can be had.
set -euo pipefail
# shellcheck source=bench/cluster.sh
source "$(dirname "$0")/cluster.sh"
tasks=${2:-3000}
rounds=${3:-5}

# Usage: measure SCHEME CGROUPS
measure() {
  local began
  start_servers "$1"
  start_agent n1 --resources cpu=8,memory=16Gi --cgroups "$2"
  if "$2" && grep 'without limits' n1.log >&2; then exit 1; fi
  began=$(micros)
  "$allot" wait "$("$allot" submit --count "$tasks" -- /bin/true)" 2>/dev/null
  echo $((tasks * 1000000 / ($(micros) - began))) >>"$dir/$1-$2"
  stop_cluster
}
median() { sort -n "$dir/$1" | sed -n "$(((rounds + 1) / 2))p"; }

# The settings are measured in turns, so that a change in the machine's load affects them all equally.
for _ in $(seq "$rounds"); do
  for scheme in http https; do
    measure $scheme false
    measure $scheme true
  done
done
for row in "Neither:http-false" "TLS:https-false" "cgroups:http-true" "Both:https-true"; do
  rate=$(median "${row#*:}")
  printf '%-8s %5d tasks a second, %3d%% less\n' "${row%:*}" "$rate" $((100 - 100 * rate / $(median http-false)))
done
