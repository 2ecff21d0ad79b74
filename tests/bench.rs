//! The benchmarks run. Their figures are not checked here.

use crate::harness::Client;

#[test]
fn simulated_agents_run_tasks_on_real_servers_and_leave_nothing_behind() {
    let client = Client::new();
    let result = client.json("bench cluster --nodes 3 --queues 4 --task-time 10ms --duration 1s");
    assert!(
        result["jobs_submitted"].as_u64().unwrap() > 0 && result["placements_per_s"].is_f64(),
        "{result}"
    );
    assert!(client.home.processes().is_empty());
}

#[test]
fn the_core_keeps_its_nodes_nearly_full() {
    let result = Client::new().json("bench core --nodes 40 --queues 12 --duration 1ms");
    assert!(result["placements"].as_u64().unwrap() > 0 && result["placements_per_s"].is_f64(), "{result}");
    assert!((0.7..=1.0).contains(&result["fullness"].as_f64().unwrap()), "{result}");
}

#[test]
fn node_events_are_timed_in_a_full_cluster() {
    let result = Client::new().json("bench node-events --jobs 100 --nodes 2 --queues 3");
    assert!(
        result["waiting"].as_u64() > Some(0) && result["cpu_us_per_event"].as_f64() > Some(0.0),
        "{result}"
    );
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn real_processes_are_timed_and_leave_nothing_behind() {
    let client = Client::new();
    for (line, figures) in [
        ("tasks --count 20 --idle 1ms", ["/tasks_per_s", "/idle_agent/memory_mib"]),
        ("submit --starts 2 --count 30 --clients 4", ["/submissions_per_s", "/start_by_cli/median_ms"]),
        ("failover --kills 2", ["/next_submission/worst_ms", "/next_start/median_ms"]),
    ] {
        let result = client.json(&format!("bench {line}"));
        assert!(
            figures.iter().all(|figure| result.pointer(figure).unwrap().as_f64() > Some(0.0)),
            "{result}"
        );
        assert!(client.home.processes().is_empty());
    }
}

#[test]
fn a_history_is_filled_and_measured_before_and_after_a_restart() {
    let client = Client::new();
    let result = client.json("bench history --jobs 20");
    for figure in ["/filled/memory_mib", "/restarted/status_of_oldest/median_ms"] {
        assert!(result.pointer(figure).unwrap().as_f64() > Some(0.0), "{result}");
    }
    assert!(client.home.processes().is_empty());
}
