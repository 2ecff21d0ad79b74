//! Recurring jobs.

use crate::harness::{Client, Cluster, eventually};

fn add(client: &Client, name_and_flags: &str, cron: &str, script: &str) {
    client.call(&format!("schedule add {name_and_flags} --cron")).args([cron]).sh(script).output().ok();
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn each_firing_runs_once_through_five_kills_of_the_leader() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 4);
    add(&cluster, "tick", "*/2 * * * * *", "date -d $ALLOT_SCHEDULED_AT +%s >> fired");
    for _ in 0..5 {
        let before = cluster.home.lines("fired").len();
        let leader = cluster.leader();
        cluster.kill(&leader);
        eventually("it fires again", || cluster.home.lines("fired").len() > before);
        cluster.restart(&leader);
    }
    cluster.ok("schedule rm tick");
    let runs = cluster.list("jobs --schedule tick");
    for run in &runs {
        cluster.wait(run["id"].as_u64().unwrap());
    }
    let mut times =
        Vec::from_iter(cluster.home.lines("fired").iter().map(|time| time.parse::<u64>().unwrap()));
    times.sort_unstable();
    assert_eq!(times, Vec::from_iter((times[0]..).step_by(2).take(runs.len())));
}

#[test]
fn a_run_that_overlaps_is_skipped_or_waits_or_replaces() {
    let cluster = Cluster::with_cpus(4);
    for rule in ["skip", "wait", "replace"] {
        add(&cluster, &format!("{rule} --overlap {rule}"), "* * * * * *", "sleep 3600");
    }
    let count =
        |rule: &str, state: &str| cluster.list(&format!("jobs --schedule {rule} --state {state}")).len();
    eventually("each rule has been met twice", || {
        cluster.list("schedule ls")[1]["skipped"].as_u64() >= Some(2)
            && count("wait", "waiting") >= 2
            && count("replace", "cancelled") >= 2
    });
    assert_eq!([count("skip", "running"), count("skip", "cancelled"), count("wait", "running")], [1, 0, 1]);
    assert!(count("replace", "running") <= 1);

    let newest = || cluster.list("jobs --schedule wait").pop().unwrap()["id"].as_u64().unwrap();
    cluster.ok("cancel --schedule wait --state waiting");
    let cancelled = newest();
    eventually("it fires again", || newest() > cancelled);
    assert!(cluster.ok(&format!("why {}", newest())).contains("to end"));
    assert_eq!(count("wait", "running"), 1);
}

#[test]
fn a_schedule_is_its_owners_and_stops_with_their_tokens() {
    let cluster = Cluster::start(1, "");
    let ana = cluster.user("ana");
    let bob = cluster.user("bob");
    add(&ana, "mine", "* * * * * *", "true");
    bob.output("schedule rm mine").refused(&["mine"]);
    bob.output("schedule rm mine --user ana").refused(&["admin"]);
    bob.output("schedule add x --cron sometimes -- true").refused(&["not a cron expression"]);
    bob.output("schedule add x --cron @daily --time-zone Paris -- true").refused(&["Europe/Paris"]);
    cluster.ok("token revoke --user ana");
    eventually("it stops", || cluster.ok("schedule ls").contains("no longer has a valid token"));
    cluster.ok("schedule rm mine --user ana");
}
