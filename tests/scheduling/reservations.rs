//! A reserved start is kept, and other starts are estimated.

use serde_json::{Value, json};

use super::{await_reason, seconds_between};
use crate::harness::{Client, Cluster, eventually, eventually_some, http_reply, http_send, until_exists};

/// On two nodes of 4 CPUs, fills one for ten minutes or until the file `end` exists, and submits a gang that needs
/// both. Returns the gang and its reserved start.
fn reserve_for_a_gang(user: &Client) -> (u64, Value) {
    let first = user.submit("--cpu 4 --time-limit 10m", &until_exists("end"));
    user.await_tasks(first, 1, "running");
    let gang = user.submit("--gang --count 2 --cpu 4 --time-limit 1h", "exec sleep 3600");
    let start = await_reserved_start(user, gang);
    let first = user.status(first);
    assert!((599..=601).contains(&seconds_between(&first["started_at"], &start)), "{start}: {first}");
    assert_eq!(
        [first.get("expected_start"), first.get("reserved")],
        [Some(&Value::Null), Some(&json!(false))]
    );
    (gang, start)
}

#[track_caller]
fn await_reserved_start(client: &Client, job: u64) -> Value {
    eventually_some("the start is reserved", || {
        let status = client.status(job);
        (status["reserved"] == true).then(|| status["expected_start"].clone())
    })
}

#[test]
fn no_later_job_and_no_update_delays_a_reserved_start() {
    let cluster = Cluster::start(1, "").with_agents(2, 4);
    let [ana, bo] = ["ana", "bo"].map(|user| cluster.user(user));
    let (gang, start) = reserve_for_a_gang(&ana);
    assert!(ana.ok(&format!("status {gang}")).contains("which is reserved"));

    let long = bo.submit("--cpu 4 --time-limit 2d", "true");
    assert_eq!(await_reason(&bo, long, "kept_for_another")["job"], gang);
    let estimate = eventually_some("the start is estimated", || {
        Some(bo.status(long)).filter(|status| status["expected_start"].is_string())
    });
    assert_eq!(estimate["reserved"], false);
    assert!((3540..=3660).contains(&seconds_between(&start, &estimate["expected_start"])), "{estimate}");
    eventually("why has the estimate", || bo.ok(&format!("why {long}")).contains("only an estimate"));
    let header = format!("Authorization: Bearer {}", bo.token());
    eventually("HTTP has the estimate", || {
        let sent = http_send(&cluster.address("s1"), &format!("GET /api/v1/jobs/{long}"), &[&header], "");
        let (_, _, body) = http_reply(sent.unwrap()).unwrap();
        serde_json::from_str::<Value>(&body).unwrap()["expected_start"].is_string()
    });
    let listed = cluster.list("jobs --state waiting");
    let listed = listed.iter().map(|job| json!([job["reserved"], job["expected_start"].is_string()]));
    assert_eq!(Vec::from_iter(listed), [json!([true, true]), json!([false, false])]);

    let short = bo.submit("--cpu 4 --time-limit 3m", &until_exists("end"));
    bo.await_tasks(short, 1, "running");
    bo.output(&format!("update {short} --time-limit 2d")).refused(&["reserv", &format!("job {gang}")]);
    bo.ok(&format!("update {short} --time-limit 4m"));
    assert!(seconds_between(&start, &await_reserved_start(&ana, gang)).abs() <= 1);

    cluster.home.touch("end");
    ana.await_tasks(gang, 2, "running");
    assert_eq!(bo.status(long)["state"], "waiting");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_reserved_start_outlasts_its_leader_and_slips_only_with_a_cause() {
    let mut cluster = Cluster::start(3, "").with_agents(2, 4);
    let [ana, bo] = ["ana", "bo"].map(|user| cluster.user(user));
    let (gang, start) = reserve_for_a_gang(&ana);
    let long = bo.submit("--cpu 4 --time-limit 2d", "true");
    let leader = cluster.leader();
    cluster.kill(&leader);

    // Once this has run, the new leader has had the chance to start the long job.
    bo.run("--time-limit 2m", "true").ok();
    for server in cluster.servers().iter().filter(|server| **server != leader) {
        let status = cluster.through(server).status(gang);
        assert_eq!(status["reserved"], true, "{status}");
        assert!(seconds_between(&start, &status["expected_start"]).abs() <= 2, "{start}: {status}");
    }
    assert_eq!(bo.status(long)["state"], "waiting");

    cluster.ok("nodes drain n2");
    assert_eq!(await_reason(&ana, gang, "slipped")["node"], "n2");
    assert_eq!(ana.status(gang)["reserved"], false);
}
