# For `promtool test rules`.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'allot_raft_is_leader{instance="s1"}', values: '1 1 0+0x60'}
      - {series: 'allot_raft_is_leader{instance="s2"}', values: '0+0x5 1+0x60'}
      - {series: 'allot_queue_starved{instance="s1", queue="root.prod"}', values: '1+0x60'}
      - {series: 'allot_queue_starved{instance="s2", queue="root.prod"}', values: '1+0x60'}
      - {series: 'allot_queue_preempted_cpu_seconds_total{queue="root.batch"}', values: '0+180x120'}
      - {series: 'allot_queue_usage{queue="root.batch", pool="default", resource="cpu"}', values: '8+0x120'}
    promql_expr_test:
      - eval_time: 4m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="AllotHasNoLeader"}', value: 1}]
      - eval_time: 20m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="AllotQueueStaysStarved"}', value: 1}]
      - eval_time: 100m
        expr: count by (queue) (ALERTS{alertstate="firing", alertname="AllotLosesMuchWork"})
        exp_samples: [{labels: '{queue="root.batch"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allot_raft_is_leader{instance="s1"}', values: '1+0x200'}
      - {series: 'allot_clock_offset_seconds{instance="s1"}', values: '0+0x200'}
      - {series: 'allot_clock_faults_total{instance="s1"}', values: '0 0 1+0x200'}
      - {series: 'allot_history_failures_total{instance="s1"}', values: '0 0 1+0x77 2+1x120'}
      - {series: 'allot_store_nearly_full{instance="s1"}', values: '0+0x120 1+0x80'}
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="AllotClockIsWrong"}', value: 1}]
      - eval_time: 110m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="AllotCannotWriteHistory"}', value: 1}]
      - eval_time: 130m
        expr: count(ALERTS{alertstate="firing", alertname="AllotStoreIsNearlyFull"})
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'allot_raft_is_leader{instance="s1"}', values: '1+0x100'}
      - {series: 'allot_raft_rollbacks_total{instance="s1"}', values: '0 0 1+0x100'}
      - {series: 'allot_deletion_delay_seconds{instance="s1"}', values: '900+0x69 691200+0x30'}
      - {series: 'allot_clock_offset_seconds{instance="s1"}', values: '1.5+0x100'}
      - {series: 'allot_clock_offset_seconds{instance="s2"}', values: '0+0x79 -691200+0x20'}
    promql_expr_test:
      - eval_time: 10m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="AllotServerWasRolledBack"}', value: 1}]
      - eval_time: 90m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="AllotTimeIsUnconfirmed", instance="s1"}', value: 1}
          - {labels: '{alertname="AllotClockIsWrong", instance="s2"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'allot_store_failures_total{instance="s1"}', values: '0 0 5+0x27 6+1x30'}
    promql_expr_test:
      - eval_time: 15m
        expr: count(ALERTS{alertstate="firing", alertname="AllotS3IsFailing"})
        exp_samples: []
      - eval_time: 45m
        expr: count(ALERTS{alertstate="firing", alertname="AllotS3IsFailing"})
        exp_samples: [{labels: '{}', value: 1}]
