//! Metrics, logs, traces and usage.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::Value;
use tonic::{Request, Response, Status};

use crate::harness::{Cluster, Port, eventually, eventually_some, http_get, shipped};

/// Lets `prod` preempt one of two CPUs from `batch`, and then wait at a cap. Returns both pages of metrics.
fn after_a_preemption() -> (Cluster, String) {
    let mut cluster = Cluster::start(1, "");
    let port = Port::reserve();
    cluster.add_agent("n1", &format!("--resources cpu=2,memory=4Gi --metrics-listen {port}"));
    cluster.apply_queues(
        "[queue.batch]\nbudget = { cpu_hours = 100, period = 'day' }\n\
         [queue.prod]\nguaranteed = { cpu = '50%' }\nmax = { cpu = 1 }\npreemption.guarantee_timeout = '10ms'",
    );
    cluster.await_tasks(cluster.submit("-q batch -n 2", "sleep 3600"), 2, "running");
    cluster.await_tasks(cluster.submit("-q prod -n 3", "sleep 3600"), 1, "running");
    // Counters with labels appear at their first use.
    cluster.ok("exec 2 -- echo step");
    eventually("the queues' figures are new", || {
        cluster.metric("s1", r#"allot_queue_usage{queue="root.prod",pool="default",resource="cpu"}"#) == 1.0
    });
    let pages = [cluster.address("s1"), port.to_string()]
        .map(|address| http_get(&address, "/metrics").unwrap().1)
        .concat();
    (cluster, pages)
}

#[test]
fn metrics_tell_what_happened_and_each_has_help() {
    let (cluster, pages) = after_a_preemption();
    let expected = [
        r#"allot_queue_share{queue="root.batch",pool="default",resource="cpu"} 1"#,
        r#"allot_queue_guaranteed{queue="root.prod",pool="default",resource="cpu"} 1"#,
        r#"allot_queue_tasks{queue="root",state="waiting"} 3"#,
        r#"allot_queue_preemptions_total{queue="root.batch"} 1"#,
        r#"allot_preemptions_total{rule="guarantee"} 1"#,
        r#"allot_nodes{pool="default",state="ready"} 1"#,
        r#"allot_agent_tasks_ended_total{reason="preempted"} 1"#,
        "allot_task_wait_seconds_count 3",
        "allot_agent_connected 1",
    ];
    for line in &expected {
        assert!(pages.lines().any(|own| own == *line), "no {line} in\n{pages}");
    }
    assert!(cluster.metric("s1", r#"allot_queue_preempted_cpu_seconds_total{queue="root.batch"}"#) > 0.0);
    let named = |kind: &str| {
        BTreeSet::from_iter(pages.lines().filter_map(|line| line.strip_prefix(kind)?.split(' ').next()))
    };
    assert_eq!(named("# TYPE "), named("# HELP "));

    let mut served = BTreeSet::from_iter(pages.lines().filter_map(|line| line.split(['{', ' ']).next()));
    served.extend(named("# TYPE "));
    for file in ["cluster/alerts.yaml", "cluster/grafana.json", "docs/monitoring.md"] {
        let text = std::fs::read_to_string(shipped(file)).unwrap();
        let names = Vec::from_iter(
            text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                .filter(|word| word.starts_with("allot_") && !word.ends_with('_')),
        );
        assert!(names.len() > 10);
        for name in &names {
            assert!(served.contains(name), "{file} names {name}, which does not exist");
        }
    }

    cluster.ok("cancel 1 2");
    cluster.apply_queues("[queue.prod]");
    eventually("its series go with the queue", || {
        !http_get(&cluster.address("s1"), "/metrics").unwrap().1.contains("root.batch")
    });
}

#[test]
#[ignore = "needs promtool"]
fn promtool_passes_the_metrics_the_alerts_and_the_panels() {
    let (cluster, pages) = after_a_preemption();
    cluster.home.write("metrics", &pages);
    cluster.home.sh("promtool check metrics < metrics >&2");
    let promtool = |line: &str| cluster.call_through(Command::new("promtool"), line).output().ok();
    promtool(&format!("check config {}", shipped("cluster/prometheus.yaml")));
    promtool(&format!("test rules {}", shipped("cluster/alerts.test.yaml")));

    let board: Value =
        serde_json::from_str(&std::fs::read_to_string(shipped("cluster/grafana.json")).unwrap()).unwrap();
    let targets =
        board["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(target, n): (&Value, u32)| serde_json::json!({ "record": format!("r{n}"), "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m") });
    cluster.home.write("panels.json", &serde_json::json!({ "groups": [{ "name": "panels", "rules": Vec::from_iter(targets.zip(0..).map(rule)) }] }).to_string());
    promtool("check rules panels.json");
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes =
            request.into_inner().resource_spans.into_iter().flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[test]
fn an_attempt_is_traced_and_logged_with_the_request_that_submitted_it() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let collector = Collector::default();
    let port = Port::reserve();
    let listener = runtime.block_on(tokio::net::TcpListener::bind(port.to_string())).unwrap();
    let service = TraceServiceServer::new(collector.clone());
    runtime.spawn(async {
        tonic::transport::Server::builder()
            .serve_with_incoming(service, tonic::transport::server::TcpIncoming::from(listener))
            .await
    });
    let client = crate::harness::Client::new();
    let settings = [
        ("ALLOT_OTLP", &*format!("http://{port}")),
        ("ALLOT_LOG_FORMAT", "JSON"),
        ("ALLOT_LOG", "allot=debug"),
        ("OTEL_BSP_SCHEDULE_DELAY", "50"),
    ]
    .iter()
    .fold(client, |client, (key, value)| client.with_env(key, value));
    let dev = crate::harness::Dev::start(&settings, "--servers 1 --agents 1");
    dev.run("", "true").ok();

    let span = |name: &str| {
        eventually_some(&format!("{name} is exported"), || {
            collector.0.lock().unwrap().iter().find(|span| span.name == name).cloned()
        })
    };
    let submit = span("Submit");
    let attempt = span("attempt");
    assert_eq!((&attempt.trace_id, &attempt.parent_span_id), (&submit.trace_id, &submit.span_id));
    let request_in = |member: &str| {
        let lines = dev.home.lines(&format!("cluster/{member}/log"));
        let mut spans = lines.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()["span"].take());
        spans.find(|span| span["job"] == 1 && span["request"].is_string()).unwrap()["request"].take()
    };
    assert_eq!(request_in("s1"), request_in("n1"));
}

#[test]
fn usage_outlasts_its_jobs_and_a_restart() {
    let mut cluster = Cluster::start(1, "--keep-jobs-for 10ms").with_agents(1, 8);
    cluster.apply_queues("[queue.default]\n[pool.default]\ncost = 8");
    assert_eq!(cluster.ok("usage --json"), "[]\n");
    cluster.user("ana").submit("--cpu 2", "sleep 0.2");
    eventually("the job is forgotten", || cluster.list("jobs --all").is_empty());
    cluster.restart_servers();

    let [row] = cluster.list("usage --since 1h").try_into().unwrap();
    let figure = |key: &str| row[key].as_f64().unwrap();
    assert!(figure("cpu_hours") >= 0.4 / 3600.0 && row["queue"] == "root.default", "{row}");
    assert!(
        (figure("cost") / figure("cpu_hours") - 1.0).abs() < 1e-3
            && (figure("cpu_hours") / figure("memory_gib_hours") - 8.0).abs() < 1e-3,
        "{row}"
    );
    assert!(
        cluster
            .ok("usage --by user --csv")
            .starts_with("queue,user,pool,since,until,cpu_hours,memory_gib_hours,gpu_hours,cost\n,ana,,20")
    );
    cluster.output("usage --by team").exits(2).says(&["queue, user, pool"]);
}
