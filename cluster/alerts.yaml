# Every server reports the whole cluster's queues and nodes, hence `max` and not `sum`.
groups:
  - name: allot
    rules:
      - alert: AllotHasNoLeader
        expr: max(allot_raft_is_leader) == 0 or absent(allot_raft_is_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No server leads, so nothing is scheduled. See `allot cluster status`."
      - alert: AllotStatesDiffer
        expr: increase(allot_state_mismatches_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The state of {{ $labels.instance }} differs from another server's. Run `allot cluster verify`."
      - alert: AllotServerIsDown
        expr: up{job="allot-server"} == 0 or allot_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down or not ready."
      - alert: AllotServerLags
        expr: avg_over_time(allot_raft_lag_seconds[5m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is behind the leader."
      - alert: AllotServerWasRolledBack
        expr: increase(allot_raft_rollbacks_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A server has lost entries, as on an older copy of its directory. The log of {{ $labels.instance }} names it."
      - alert: AllotClockIsWrong
        expr: abs(allot_clock_offset_seconds) > 2 or increase(allot_clock_faults_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.instance }} is wrong, or was in the last hour. See `allot cluster status`."
      - alert: AllotTimeIsUnconfirmed
        expr: allot_deletion_delay_seconds > 3600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "No other server confirms the time on {{ $labels.instance }}, so deletion by age is delayed. Check its clock."
      - alert: AllotElectsOften
        expr: max(increase(allot_raft_leader_changes_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The leadership keeps changing. Look at the servers' disks and network."
      - alert: AllotCommitsAreSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(allot_raft_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in a hundred takes over half a second."
      - alert: AllotRefusesPeers
        expr: increase(allot_raft_refused_handshakes_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Something with no good certificate dials the peer port of {{ $labels.instance }}."
      - alert: AllotSchedulerRestarts
        expr: increase(allot_actor_restarts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The scheduler on {{ $labels.instance }} has panicked. Its log has the cause."
      - alert: AllotManyNodesAreSilent
        expr: max(allot_node_losses_deferred) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Many nodes fell silent together. Look at the balancer and the network."
      - alert: AllotNodesAreUnfit
        expr: max by (pool, state) (allot_nodes{state=~"lost|faulty"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $labels.state }} nodes. See `allot nodes`."
      - alert: AllotQueueStaysStarved
        expr: max by (queue) (allot_queue_starved) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} cannot get what it is owed. Run `allot why` on one of its jobs."
      - alert: AllotLosesMuchWork
        expr: max by (queue) (rate(allot_queue_preempted_cpu_seconds_total[1h])) > 0.25 * max by (queue) (sum without (pool) (avg_over_time(allot_queue_usage{resource="cpu"}[1h])))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the work of {{ $labels.queue }} is lost to preemption."
      - alert: AllotProviderFails
        expr: increase(allot_provider_failures_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "A pool cannot grow or shrink. See `allot pools`."
      - alert: AllotCacheLacksCopies
        expr: allot_cache_missing_copies > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot copy some blobs. Its disk may be full."
      - alert: AllotStoreIsNearlyFull
        expr: max(allot_store_nearly_full) == 1
        labels: {severity: critical}
        annotations:
          summary: "The blob store is nearly full, so its largest users are refused new work. Add space, or delete results."
      - alert: AllotCannotWriteHistory
        expr: sum(increase(allot_history_failures_total[5m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The leader cannot write to the blob store, so finished jobs stay in memory. Its log has the cause."
      - alert: AllotS3IsFailing
        expr: sum(rate(allot_store_failures_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests to the S3 store keep failing. The servers' logs have the cause."
