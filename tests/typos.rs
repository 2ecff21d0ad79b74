//! Ordinary mistakes that must not end in a wrong result.

use serde_json::json;

use crate::harness::{Cluster, http_reply, http_send};

/// Submits a job file over HTTP, and returns the status and the reply.
fn post(cluster: &Cluster, file: &str) -> (u16, String) {
    let headers = ["Content-Type: application/toml", &format!("Authorization: Bearer {}", cluster.token())];
    let sent = http_send(&cluster.address("s1"), "POST /api/v1/jobs", &headers, file);
    let (status, _, body) = http_reply(sent.unwrap()).unwrap();
    (status, body)
}

/// Runs a job, and returns what its tasks printed, in order of index and without labels.
#[track_caller]
fn printed(cluster: &Cluster, line: &str, arguments: &[&str]) -> Vec<String> {
    let job = cluster.call(&format!("submit {line}")).args(arguments).output().ok();
    cluster.ok(&format!("wait {job}"));
    let unlabelled = |line: &str| line.split_once("] ").map_or(line, |(_, text)| text).to_owned();
    cluster.ok(&format!("logs {job}")).lines().map(unlabelled).collect()
}

#[test]
fn placeholders_are_filled_wherever_they_are_written() {
    let cluster = Cluster::with_cpus(4);
    assert_eq!(printed(&cluster, "-n 2 -- echo {index}", &[]), ["0", "1"]);
    assert_eq!(printed(&cluster, "-n 1 -- echo {index} {{index}}", &[]), ["0 {index}"]);
    let others = r#"{print} {} {{x}} {"a":{index}}"#;
    assert_eq!(
        printed(&cluster, "-n 2 -e I={index}{x} -- sh -c", &[r#"echo "$I $0""#, others])[1],
        r#"1{x} {print} {} {{x}} {"a":1}"#
    );
    let pairs = printed(&cluster, "-p a=[1,2],(3,4) -p b:=[5,6] -- echo x{a}{b}", &[]);
    assert_eq!(pairs, ["x[1,2][5,6]", "x(3,4)[5,6]"]);
    for tasks in ["", "-n 1", "-p a=1"] {
        let own = cluster.with_env("FORMAT", "{a} {index} {{index}} {message}");
        let line = format!("run -e FORMAT {tasks} -- printenv FORMAT");
        assert_eq!(own.ok(&line), "{a} {index} {{index}} {message}\n");
    }
    cluster.home.sh("mkdir run-08 run-10");
    let line = "-p lr=08..10..2 -e LR={lr} --workdir run-{lr} --output out --checkpoint at-{index} -- sh -c";
    assert_eq!(
        printed(&cluster, line, &["echo $LR $(basename $(pwd -P)) | tee out"]),
        ["08 run-08", "10 run-10"]
    );
    assert_eq!(
        printed(
            &cluster,
            "-p pages:=1-5 -p on=2026-12-30 -p at=12:30 -p of=1:2,1:4 -- echo {pages} {on} {at} {of}",
            &[]
        ),
        ["1-5 2026-12-30 12:30 1:2", "1-5 2026-12-30 12:30 1:4"]
    );
}

#[test]
fn a_mistake_is_refused_from_flags_from_a_file_and_over_http() {
    let cluster = Cluster::start(1, "");
    for (flags, keys, cause) in [
        ("--memory 4000", "memory = 4000", "did you mean 4000Mi"),
        ("--resource memory=16", "resources.memory = '16'", "16Mi or 16Gi"),
        ("-p seed=1-5", "param.seed = '1-5'", "1..5"),
        ("-p seed=1:5", "param.seed = '1:5'", "1..5"),
        ("-p seed=[1,2]", "param.seed = '1 2'", "for several values"),
        ("-p seed=1;2", "param.seed = '1;2'", "for several values"),
        ("-p seed=range(1,5)", "param.seed = 'range(1,5)'", "1..4"),
        ("-n 2 --output {index:03d}", "count = 2\noutputs = '{index:03d}'", "takes no format"),
        ("-p lr=1 -e LR={rl}", "param.lr = 1\nenv.LR = '{rl}'", "no value {rl}"),
        ("-p lr=1 --checkpoint {rl}", "param.lr = 1\ncheckpoints = '{rl}'", "no value {rl}"),
        ("--label Schedule=x", "labels.NAMESPACE = 'x'", "is reserved"),
        ("-p lr=1 --label lr={lr}", "param.lr = 1\nlabels.lr = '{lr}'", "the whole job's"),
        (
            "--output a --optional-output ./a",
            "outputs = 'a'\noptional_outputs = 'a/'",
            "both required and optional",
        ),
        ("--workdir . -n 3 --output out", "workdir = '/w'\ncount = 3\noutputs = 'out'", "put {index}"),
        ("--workdir . -n 3 --checkpoint at", "workdir = '/w'\ncount = 3\ncheckpoints = 'at'", "put {index}"),
    ] {
        cluster.output(&format!("submit {flags} -- true")).refused(&[cause]);
        let file = format!("command = ['true']\n{keys}");
        cluster.home.write("job.toml", &file);
        cluster.output("submit job.toml").refused(&[cause]);
        let (status, reply) = post(&cluster, &file);
        assert!(status == 400 && reply.contains(cause), "{keys}: {reply}");
    }
    cluster.home.write("queues.toml", "[queue.a]\nmax.memory = 64000");
    for line in [
        "queues apply queues.toml",
        "agent --resources memory=64000",
        "dev --port 0 --resources memory=64000",
        "retry 1 --memory 64000",
    ] {
        cluster.output(line).refused(&["did you mean 64000Mi"]);
    }
    assert!(cluster.list("jobs").is_empty());
}

#[test]
fn a_value_is_never_run_as_code() {
    let cluster = Cluster::with_cpus(2);
    let plain = String::from_iter((0..1000).map(|number| format!("file-{number}\n")));
    cluster.home.write("short", "O'Brien.txt\nx; echo INJECTED");
    cluster.home.write("long", &format!("{plain}x; echo INJECTED"));
    cluster.home.write("plain", &plain);
    for list in ["short", "long"] {
        let submit =
            cluster.call(&format!("submit --each-line {list} -- env bash -lc")).args(["wc '{line}'"]);
        submit.output().refused(&["as code", "\"$ALLOT_PARAM_LINE\""]);
    }
    let safe =
        printed(&cluster, "--each-line long --indexes 1000 -- sh -c", &["echo \"$1\"", "sh", "{line}"]);
    assert_eq!(safe, ["x; echo INJECTED"]);
    // The servers check a list that is named by its checksum, which the client has not read.
    let (status, reply) = post(&cluster, &cluster.ok("status 1 --spec").replace("$1", "{line}"));
    assert!(status == 400 && reply.contains("as code"), "{reply}");
    assert_eq!(printed(&cluster, "--each-line plain --indexes 7 -- sh -c", &["echo {line}"]), ["file-7"]);
}

#[test]
fn a_script_that_is_edited_while_its_job_waits_runs_as_it_was_submitted() {
    let cluster = Cluster::with_cpus(2);
    cluster.home.sh("mkdir bin; echo 'WORD=sibling' > bin/lib.sh; touch bin/run.sh; chmod +x bin/run.sh");
    let script = |word| format!("#!/bin/sh\n. \"$(dirname \"$0\")/lib.sh\"\necho {word} $WORD $1");
    cluster.home.write("bin/run.sh", &script("submitted"));
    let gate = cluster.submit("--cpu 64", "true");
    let jobs = ["./bin/run.sh", "env A=1 sh -e bin/run.sh"]
        .map(|command| cluster.ok(&format!("submit --after-any {gate} --workdir . -- {command} argument")));
    cluster.home.write("bin/run.sh", &script("edited"));
    cluster.ok(&format!("cancel {gate}"));
    for job in jobs {
        cluster.ok(&format!("wait {job}"));
        assert_eq!(cluster.ok(&format!("logs {job}")), "submitted sibling argument\n");
    }
    assert_eq!(cluster.home.sh("ls -A bin"), "lib.sh\nrun.sh\n");
    cluster.output("logs 2").says(&["./bin/run.sh has changed since the job was submitted"]);
    // With its folder gone, the copy runs from the task's own directory.
    cluster.home.sh("mkdir gone; echo 'echo kept' > gone/run.sh");
    let gate = cluster.submit("--cpu 64", "true");
    let job = cluster.ok(&format!("submit --after-any {gate} --workdir . -- sh gone/run.sh"));
    cluster.home.sh("rm -r gone");
    cluster.ok(&format!("cancel {gate}"));
    assert_eq!(cluster.ok(&format!("logs --follow {job}")), "kept\n");
    // A script that has not changed runs under its own name.
    cluster.home.write("name.sh", "echo $0");
    assert_eq!(cluster.ok("run --workdir . -- sh name.sh"), "name.sh\n");
}

#[test]
fn a_spreadsheet_is_read_as_it_was_saved_and_a_dry_run_shows_its_ends() {
    let cluster = Cluster::with_cpus(2);
    cluster.home.write("rows.csv", ";index;name;Rate (%)\r\n0;10;a;1,5\r\n1;20;b;2\r\n");
    let line = "--each-row rows.csv -- echo";
    assert_eq!(printed(&cluster, line, &["{name} {index_column} {rate}"]), ["a 10 1,5", "b 20 2"]);
    let refusal = |word| cluster.call(&format!("submit {line}")).args([word]).output();
    refusal("{Rate (%)}").refused(&["as {Rate}"]);
    refusal("{index}").refused(&["{index_column}", "ALLOT_TASK_INDEX"]);

    cluster.home.sh("(echo name,size; echo ,MB; seq 2000 | sed s/$/,1/; echo Total,2000) > rows.csv");
    let shown = cluster.ok(&format!("submit --dry-run {line} {{name}}"));
    assert!(
        shown.contains("row 1: name= size=MB\n") && shown.contains("row 2002: name=Total size=2000\n"),
        "{shown}"
    );
    let rows = &cluster.output(&format!("submit --dry-run --json {line} {{name}}")).json()["rows"];
    assert_eq!(rows[3]["values"], json!({ "name": "Total", "size": "2000" }));
}

#[test]
fn a_stale_file_does_not_become_an_output_through_a_checkpoint() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.write("model", "of an earlier job");
    let line = "run --workdir . --checkpoint model --output model --retries 1 --backoff 10ms -- true";
    cluster.output(line).exits(1).says(&["after 2 attempts"]);
}
