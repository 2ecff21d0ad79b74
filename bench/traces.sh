#!/usr/bin/env bash
# Replays the KTH log, and packs Alibaba's three task lists with ten seeds each.
# Usage: bench/traces.sh FOLDER-OF-TRACES [PATH-TO-ALLOT]
# docs/performance.md says where the files come from. It fails if a figure is worse than its goal.
set -euo pipefail
traces=${1:?give the folder that holds the traces}
allot=${2:-target/release/allot}

figure() { sed -n "s/.*\"$1\": \([0-9.]*\).*/\1/p"; }

# Each goal is an order, its mean bounded slowdown, and its longest wait in hours.
for goal in 'fifo 93 73' 'shortest_first 35 100'; do
  read -r order slowdown hours <<<"$goal"
  began=${EPOCHREALTIME/[.,]/}
  report=$("$allot" simulate --json --swf "$traces/KTH-SP2.swf" --order "$order")
  echo "$(figure mean_bounded_slowdown <<<"$report") $(figure mean_wait_s <<<"$report") $(figure longest_wait_s <<<"$report")" |
    awk -v order="$order" -v slowdown="$slowdown" -v hours="$hours" -v micros=$((${EPOCHREALTIME/[.,]/} - began)) '{
      printf "KTH, %-15s slowdown %6.2f, mean wait %5.0f s, longest %5.1f h, in %.1f s\n", order, $1, $2, $3 / 3600, micros / 1e6
      exit !(NF == 3 && $1 <= slowdown && $3 <= hours * 3600) }'
done

for goal in default=96 gpuspec33=95.48 multigpu50=97.26; do
  for seed in $(seq 10); do
    report=$("$allot" simulate --json --seed "$seed" --openb-nodes "$traces/openb_node_list_gpu_node.csv" \
      --openb-tasks "$traces/openb_pod_list_${goal%=*}.csv")
    echo "$(figure allocated_percent_at_130 <<<"$report") $(figure allocated_percent_at_100 <<<"$report")"
  done | awk -v list="${goal%=*}" -v goal="${goal#*=}" '{ late += $1 / 10; early += $2 / 10 } END {
    printf "Alibaba, %-11s %.2f%% allocated at 130%%, %.2f%% at 100%%\n", list, late, early
    exit !(late >= goal) }'
done
