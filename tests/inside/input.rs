//! Standard input, for `run` and `exec`.

use std::io::{Write, pipe};

use crate::harness::{Cluster, Signal, eventually};

#[test]
fn piped_input_reaches_the_task_whole() {
    let cluster = Cluster::with_cpus(1);
    let shell = |script: &str| cluster.shell(script).output().ok();
    assert_eq!(shell("seq 1000 | allot run -- wc -l"), "1000\n");
    assert_eq!(shell(": | allot run -- wc -l"), "0\n");

    // This is well past the point at which the client begins to read ahead.
    let sum = cluster.home.sh("head -c 5000000 /dev/urandom > data; cksum < data");
    let job = cluster.submit("--cpu 100m", "exec sleep 600");
    for command in ["run --cpu 100m", &format!("exec {job}")] {
        assert_eq!(shell(&format!("allot {command} -- cksum < data")), sum);
        assert_eq!(shell(&format!("cat data | allot {command} -- cksum")), sum);
        assert_eq!(shell(&format!("yes | allot {command} -- head -n 1")), "y\n");
    }
}

#[test]
fn a_shell_loop_keeps_what_the_task_does_not_read() {
    let cluster = Cluster::with_cpus(2);
    let job = cluster.submit("", "exec sleep 600");
    cluster.home.write("lines", "a\nb\nc\nd\n");
    for command in ["run", &format!("exec {job}")] {
        for (script, expected) in [("true", "a\nb\nc\nd\n"), ("read y", "a\nc\n")] {
            let each = format!("while read x; do allot {command} -- sh -c '{script}' || exit; echo $x; done");
            for whole in [format!("{each} < lines"), format!("cat lines | {each}")] {
                assert_eq!(cluster.shell(&whole).output().ok(), expected, "{whole}");
            }
        }
    }
}

#[test]
fn an_input_that_says_nothing_delays_only_a_task_that_reads() {
    let cluster = Cluster::with_cpus(1);
    let (reader, mut writer) = pipe().unwrap();
    let run = |flags: &str, script: &str| {
        cluster.call(&format!("run {flags}")).sh(script).stdin(reader.try_clone().unwrap()).spawn()
    };
    assert_eq!(run("", "echo done").finish().ok(), "done\n");
    assert_eq!(run("", "exec <&-; sleep 0.2; echo done").finish().ok(), "done\n");
    assert_eq!(run("--count 2", "true").finish().exits(0).stderr, "");

    let client = run("", "cat");
    writer.write_all(b"one\n").unwrap();
    eventually("the line comes back", || client.stdout() == "one\n");
    writer.write_all(b"two").unwrap();
    drop(writer);
    assert_eq!(client.finish().ok(), "one\ntwo");
}

#[test]
fn a_task_runs_again_only_if_it_has_read_nothing() {
    let cluster = Cluster::with_cpus(1);
    let run = |script: &str| {
        let line = format!("seq 3 | allot run --retries 2 --backoff 0s --workdir . -- sh -c '{script}'");
        cluster.shell(&line).output()
    };
    assert_eq!(run("[ -e again ] || { touch again; exit 1; }; cat").ok(), "1\n2\n3\n");
    run("read x; echo $x >> read; exit 5").exits(5);
    assert_eq!(cluster.home.lines("read"), ["1"]);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_task_that_is_moved_off_its_node_fails_if_it_has_read() {
    let cluster = Cluster::start(1, "").with_agents(2, 2);
    let run = |script: &str| {
        let (reader, mut writer) = pipe().unwrap();
        writer.write_all(b"one\ntwo\n").unwrap();
        let client = cluster.call("run").sh(script).stdin(reader).spawn();
        eventually("the task has started", || !client.stdout().is_empty());
        client
    };
    let drain = |job| {
        let node = cluster.task(job)["node"].as_str().unwrap().to_owned();
        cluster.ok(&format!("nodes drain {node} --deadline 0s --wait"));
        cluster.ok(&format!("nodes resume {node}"));
    };

    let client = run("[ $ALLOT_ATTEMPT = 1 ] || exec cat; echo unread; exec sleep 600");
    drain(1);
    assert_eq!(client.finish().ok(), "unread\none\ntwo\n");

    let client = run("read x; echo $x; exec sleep 600");
    drain(2);
    assert_eq!(client.finish().exits(1).says(&["input"]).stdout, "one\n");
    assert_eq!(cluster.task(2)["attempt"], 1);
    cluster.output("retry 2").refused(&["standard input"]);
}

#[test]
fn input_that_cannot_be_delivered_is_not_an_empty_input() {
    let cluster = Cluster::with_cpus(2);
    cluster.home.write("lines", "a\nb\n");
    cluster
        .shell("allot run --count 2 -- wc -l < lines")
        .output()
        .exits(1)
        .says(&["does not reach", "--file"]);
    let each = "while read x; do allot run --count 2 -- true || exit; echo $x; done < lines";
    assert_eq!(cluster.shell(each).output().says(&["does not reach"]).ok(), "a\nb\n");
}

#[test]
fn a_job_with_input_cannot_grow_and_is_not_offered_a_retry() {
    let cluster = Cluster::with_cpus(2);
    let (reader, writer) = pipe().unwrap();
    let client = cluster.call("run").sh("echo started; cat").stdin(reader).spawn();
    eventually("the task has started", || !client.stdout().is_empty());
    cluster.output("update 1 --count 2").refused(&["standard input"]);
    drop(writer);
    client.finish().ok();

    let gang = cluster.shell("seq 3 | allot run --count 2 --gang -- sh -c '! read x'").output().exits(1);
    assert!(gang.stderr.contains("allot logs") && !gang.stderr.contains("allot retry"), "{gang:?}");
}

#[test]
fn a_gangs_leader_gets_the_input_and_every_step_gets_a_copy() {
    let cluster = Cluster::with_cpus(2);
    let counts = |line: &str| {
        let printed = cluster.shell(&format!("seq 300000 | allot {line}")).output().ok();
        let mut lines = Vec::from_iter(printed.lines());
        lines.sort_unstable();
        lines.join(",")
    };
    assert_eq!(counts("run --count 2 --gang -- wc -l"), "[0] 300000,[1] 0");
    let job = cluster.submit("--count 2", "exec sleep 600");
    cluster.await_tasks(job, 2, "running");
    assert_eq!(counts(&format!("exec {job} --all -- wc -l")), "[0] 300000,[1] 300000");
}

#[test]
fn an_interrupted_input_does_not_look_like_its_end() {
    let cluster = Cluster::with_cpus(1);
    let (reader, mut writer) = pipe().unwrap();
    let mut client = cluster.call("run").sh("cat && touch whole").stdin(reader).spawn();
    writer.write_all(b"part\n").unwrap();
    eventually("the line comes back", || client.stdout() == "part\n");
    client.signal(Signal::INT);
    client.finish().exits(130);
    assert!(!cluster.home.path("whole").exists());
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn input_survives_the_death_of_the_leader_and_of_the_agent() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let leader = cluster.leader();
    let servers =
        [&leader].into_iter().chain(&cluster.followers()).map(|name| cluster.url(name)).collect::<Vec<_>>();
    let (reader, mut writer) = pipe().unwrap();
    let client =
        cluster.with_env("ALLOT_SERVERS", &servers.join(",")).call("run -- cat").stdin(reader).spawn();
    writer.write_all(b"one\n").unwrap();
    eventually("the line comes back", || client.stdout() == "one\n");
    cluster.kill(&leader);
    writer.write_all(b"two\n").unwrap();
    eventually("the next comes back", || client.stdout() == "one\ntwo\n");
    cluster.kill("n1");
    writer.write_all(b"three\n").unwrap();
    drop(writer);
    cluster.restart("n1");
    assert_eq!(client.finish().ok(), "one\ntwo\nthree\n");
}
