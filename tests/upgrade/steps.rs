//! Steps, signals and standard input while servers, agents or keepers of the previous release remain.

use std::path::Path;

use super::{PREVIOUS_CLUSTER_VERSION, previous_binary};
use crate::harness::{BINARY, Client, Cluster, eventually, is_alive, until_exists};

#[test]
#[ignore = "needs the previous release"]
fn steps_and_input_work_once_the_servers_the_agent_and_the_keeper_are_upgraded() {
    let mut cluster =
        Cluster::start_with(Client::new().with_binary(&previous_binary()), 3, "").with_agents(1, 4);
    let new = cluster.with_binary(Path::new(BINARY));
    let job = cluster.submit("", &format!("echo $PPID > keeper; {}", until_exists("end")));
    let old_keeper = cluster.home.pid("keeper");
    cluster.home.write("lines", "a\nb\n");

    upgrade(&mut cluster, &new, "s1");
    for server in ["s1", "s2"] {
        check_old_cluster(&new.with_env("ALLOT_SERVERS", &cluster.url(server)), job);
    }

    upgrade(&mut cluster, &new, "s2");
    upgrade(&mut cluster, &new, "s3");
    eventually("the cluster version rises", || {
        new.json("cluster status")["version"] != PREVIOUS_CLUSTER_VERSION
    });
    let reader = new.shell("allot run -- cat < lines").spawn();
    eventually("it says why it waits", || reader.stderr().contains("add </dev/null"));
    check_old_node(&new, job);
    assert_eq!(new.run("", "echo ${ALLOT_TOKEN:-none}").ok(), "none\n");

    cluster.stop("n1");
    cluster.restart_as(&new, "n1");
    check_old_node(&new, job);
    // The agent supplies a task's credential, so that does not wait for the keeper.
    new.run("", "allot status $ALLOT_JOB_ID").ok();
    assert_eq!(reader.stdout(), "");

    cluster.home.touch("end");
    new.wait(job);
    assert_eq!(new.task(job)["attempt"], 1);
    eventually("the old keeper exits", || !is_alive(old_keeper));
    assert_eq!(reader.finish().ok(), "a\nb\n");
    check_new_node(&new, &cluster);
}

fn upgrade(cluster: &mut Cluster, new: &Client, server: &str) {
    cluster.stop(server);
    cluster.restart_as(new, server);
    eventually(&format!("{server} is ready"), || cluster.is_ready(server));
}

fn check_old_cluster(new: &Client, job: u64) {
    for line in [
        &format!("exec {job} -- true"),
        &format!("signal {job} KILL"),
        &format!("requeue {job}"),
        &format!("port-forward {job} web"),
        "run -t -- true",
        "submit --port web -- true",
        "submit --nodes 2 -- true",
        "submit --exclusive -- true",
        "submit --time-limit 1h --signal USR1 -- true",
    ] {
        new.output(line).refused(&["cluster version"]);
    }
    let each = "while read x; do allot run -- true || exit; echo $x; done < lines";
    assert_eq!(new.shell(each).output().says(&["does not reach", "too old"]).ok(), "a\nb\n");
}

/// What the previous release could run still runs, and what it cannot do is refused.
fn check_old_node(new: &Client, job: u64) {
    for line in [format!("exec {job} -- true"), format!("signal {job} KILL")] {
        new.output(&line).refused(&["release 0.1"]);
    }
    assert!(new.run("--gang --count 2", "echo $ALLOT_GANG_SIZE").ok().contains("[1] 2\n"));
}

fn check_new_node(new: &Client, old: &Client) {
    let job = new.submit("--gang-size 2 --end-with-leader", &until_exists("end$ALLOT_RANK"));
    assert_eq!(new.ok(&format!("exec {job} -- printenv WORLD_SIZE")), "2\n");
    new.ok(&format!("requeue {job}"));
    eventually("it runs again", || new.tasks(job).iter().all(|task| task["attempt"] == 2));
    new.home.touch("end0");

    // The previous release's client meets exit reasons and events that it does not know.
    old.wait(job);
    assert_eq!(old.tasks(job).len(), 2);
    old.ok(&format!("events --job {job}"));
    old.ok(&format!("logs {job}"));
}
