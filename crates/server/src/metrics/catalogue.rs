//! Every metric of a server.

use allot_telemetry::Kind::{Counter, Gauge, Histogram, LabelledCounter, LabelledGauge};
use allot_telemetry::Metric;

/// These metrics are updated as things happen.
#[rustfmt::skip]
pub const RECORDED: &[Metric] = &[
    Metric("allot_actor_restarts_total", Counter, "Times that the scheduler's actors were started again after a panic."),
    Metric("allot_agent_streams", Gauge, "Agents whose streams end at this server."),
    Metric("allot_build_info", LabelledGauge, "Always 1. Its label is the release."),
    Metric("allot_cache_blobs", Gauge, "Blobs in the shared cache."),
    Metric("allot_cache_bytes", Gauge, "The size of the shared cache."),
    Metric("allot_cache_damaged_copies_total", Counter, "Copies on this server that failed their checksum."),
    Metric("allot_cache_downloaded_bytes_total", Counter, "Bytes of blobs that this server sent."),
    Metric("allot_cache_evicted_bytes_total", Counter, "Bytes of blobs that were evicted."),
    Metric("allot_cache_evictions_total", Counter, "Blobs that were evicted."),
    Metric("allot_cache_hits_total", Counter, "Blobs that a client asked for and did not have to upload."),
    Metric("allot_cache_misses_total", Counter, "Blobs that a client asked for and had to upload."),
    Metric("allot_cache_missing_copies", Gauge, "Blobs that this server has yet to copy."),
    Metric("allot_cache_repairs_total", Counter, "Blobs that this server copied from another."),
    Metric("allot_cache_saved_bytes_total", Counter, "Bytes that clients did not have to upload."),
    Metric("allot_cache_uploaded_bytes_total", Counter, "Bytes of blobs that clients sent to this server."),
    Metric("allot_calls_total", LabelledCounter, "Calls to this server, by method and protocol."),
    Metric("allot_heartbeats_total", Counter, "Heartbeats that reached this server."),
    Metric("allot_jobs_finished_total", LabelledCounter, "Jobs that finished, by state."),
    Metric("allot_jobs_submitted_total", Counter, "Jobs that were accepted."),
    Metric("allot_lease_renewals_total", Counter, "Nodes' leases that this server renewed."),
    Metric("allot_node_losses_deferred", Gauge, "Silent nodes that are not yet declared lost, because so many fell silent together."),
    Metric("allot_nodes_lost_total", Counter, "Times that a node was declared lost."),
    Metric("allot_preemption_pass_seconds", Histogram, "How long the leader took to choose victims."),
    Metric("allot_preemptions_total", LabelledCounter, "Attempts that were preempted, by rule."),
    Metric("allot_provider_failures_total", Counter, "Calls to a provider that failed."),
    Metric("allot_raft_applied_index", Gauge, "The last entry of the log that this server has applied."),
    Metric("allot_raft_commit_seconds", Histogram, "On the leader, from writing an entry to having applied it."),
    Metric("allot_raft_entries_total", Counter, "Entries that this server wrote as the leader."),
    Metric("allot_raft_has_leader", Gauge, "Whether this server knows a leader."),
    Metric("allot_raft_is_leader", Gauge, "Whether this server leads a quorum."),
    Metric("allot_raft_lag_seconds", Gauge, "This server holds all that was acknowledged so long ago."),
    Metric("allot_raft_leader_changes_total", Counter, "Times that this server found a leader, after an election or a loss of touch."),
    Metric("allot_raft_log_sync_seconds", Histogram, "How long the log took to reach the disk."),
    Metric("allot_raft_peer_losses_total", LabelledCounter, "Times that another server stopped answering this one."),
    Metric("allot_raft_proposals_refused_total", Counter, "Proposals that found the queue to the log full."),
    Metric("allot_raft_proposals_total", Counter, "Proposals in the entries that this server wrote."),
    Metric("allot_raft_purged_index", Gauge, "The last entry that has been dropped from this server's log."),
    Metric("allot_raft_refused_handshakes_total", Counter, "Connections to the peer port that had no good certificate."),
    Metric("allot_raft_snapshot_bytes", Gauge, "The size of the newest snapshot."),
    Metric("allot_raft_snapshots_total", LabelledCounter, "Snapshots, by whether this server took them or the leader sent them."),
    Metric("allot_raft_term", Gauge, "The term of the last leader that this server knew."),
    Metric("allot_ready", Gauge, "Whether this server should be sent work."),
    Metric("allot_round_seconds", Histogram, "How long the leader took over a round of scheduling."),
    Metric("allot_stale_decisions_total", Counter, "Decisions that no longer stood when they were applied."),
    Metric("allot_state_mismatches_total", Counter, "Times that this server's state differed from another's."),
    Metric("allot_task_wait_seconds", Histogram, "At each start, how long its group had had a task ready."),
    Metric("allot_tasks_ended_total", LabelledCounter, "Attempts that ended, by reason."),
    Metric("allot_tasks_started_total", Counter, "Attempts that were started."),
];

/// These metrics are read from the state, so that a series disappears with its queue or pool. Amounts are in
/// cores, bytes and devices.
#[rustfmt::skip]
pub const FROM_STATE: &[Metric] = &[
    Metric("allot_nodes", LabelledGauge, "Nodes, by pool and state."),
    Metric("allot_pool_capacity", LabelledGauge, "What the pool's nodes offer, in cores, bytes or devices."),
    Metric("allot_pool_usage", LabelledGauge, "What the pool's tasks have asked for, in cores, bytes or devices."),
    Metric("allot_queue_demand", LabelledGauge, "What runs and what could, in cores, bytes or devices."),
    Metric("allot_queue_guaranteed", LabelledGauge, "The queue's guarantee, in cores, bytes or devices."),
    Metric("allot_queue_jobs", LabelledGauge, "Live jobs in and below the queue, by state."),
    Metric("allot_queue_max", LabelledGauge, "The queue's cap, in cores, bytes or devices."),
    Metric("allot_queue_preempted_cpu_seconds_total", LabelledCounter, "Work that the leaf lost to preemption: cores, times how long they had run."),
    Metric("allot_queue_preemptions_total", LabelledCounter, "Attempts of the leaf that were preempted."),
    Metric("allot_queue_share", LabelledGauge, "What the queue is entitled to now, in cores, bytes or devices."),
    Metric("allot_queue_starvation_seconds", LabelledGauge, "How long the queue's oldest starvation clock has run, or 0."),
    Metric("allot_queue_starved", LabelledGauge, "Whether one of the queue's starvation clocks has fired."),
    Metric("allot_queue_tasks", LabelledGauge, "Tasks in and below the queue, by state."),
    Metric("allot_queue_tasks_started_total", LabelledCounter, "Attempts that were started in the leaf."),
    Metric("allot_queue_usage", LabelledGauge, "What the queue's running tasks have asked for, in cores, bytes or devices."),
    Metric("allot_queue_wait_seconds_total", LabelledCounter, "The sum of how long the leaf's attempts waited."),
];
