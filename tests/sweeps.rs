//! Sweeps, finding their failures, and pipelines.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::{Cluster, eventually, until_exists};

#[test]
fn the_one_failure_of_twelve_is_on_the_screen_and_one_retry_completes_the_sweep() {
    let cluster = Cluster::with_cpus(4);
    let home = cluster.home.root().display();
    let gate = until_exists(&format!("{home}/go"));
    let script = format!(
        "#!/bin/sh\n{gate}\necho $1/$2 >> {home}/ran\n[ $1/$2 != 0.01/3 ] || [ -e {home}/mended ] || {{ echo loss is NaN >&2; exit 3; }}\necho fine"
    );
    cluster.home.write("train.sh", &script);
    let run = cluster
        .call("run --key sweep --param lr=0.1,0.01,0.001 --param seed=1,2,3,4 -- ./train.sh {lr} {seed}")
        .spawn();
    eventually("it is submitted", || cluster.output("status sweep").code == Some(0));
    let report = cluster.submit("--after sweep", "touch reported");
    cluster.home.touch("go");
    let run = run.finish().exits(1).says(&[
        "task 6 (lr=0.01 seed=3): exited with code 3",
        "| loss is NaN",
        "allot retry 1",
    ]);
    assert!(run.stdout.contains("[5 lr=0.01 seed=2] fine\n"));
    assert_eq!(cluster.ok("logs sweep --failed --stderr"), "[6 lr=0.01 seed=3] loss is NaN\n");
    assert_eq!(cluster.list("tasks sweep --state failed")[0]["values"], json!({ "lr": "0.01", "seed": "3" }));
    assert_eq!(cluster.status(report)["state"], "cancelled");

    cluster.home.touch("mended");
    cluster.output("retry sweep").says(&["retried 1 task of job 1", "job 2 had given up"]).ok();
    cluster.ok(&format!("wait sweep {report}"));
    assert_eq!((cluster.home.lines("ran").len(), cluster.home.path("reported").exists()), (13, true));
    assert_eq!(cluster.ok("logs sweep --task 6 --attempt 1 --stderr"), "loss is NaN\n");
    assert_eq!(cluster.ok("logs sweep --task 6 --attempt 2"), "fine\n");
    cluster.output("logs sweep --attempt 3").refused(&["attempt 3"]);
    cluster.output("retry sweep").refused(&["none of those tasks has failed"]);
    assert!(cluster.ok("events --job sweep").contains("job_retried"));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_second_stage_gets_the_first_ones_outputs_with_no_shared_directory() {
    let cluster = Cluster::start(1, "").with_agents(2, 2);
    let mut totals = BTreeMap::<String, u32>::new();
    cluster.home.sh("mkdir texts");
    for file in 0..100 {
        let words = Vec::from_iter((0..=file).map(|at| format!("w{}", at * file % 17)));
        for word in &words {
            *totals.entry(word.clone()).or_default() += 1;
        }
        cluster.home.write(&format!("texts/text {file}"), &words.join(" "));
    }
    cluster.home.sh("ls texts > list");
    let job = r#"
        [[group]]
        name = "count"
        each_line = "list"
        files = ["texts"]
        command = ["sh", "-c", 'tr " " "\n" < "texts/$1" | sort | uniq -c > counts', "sh", "{line}"]
        outputs = ["counts"]
        [[group]]
        name = "merge"
        outputs_of = "count"
        command = ["sh", "-c", "awk '{ sum[$2] += $1 } END { for (word in sum) print word, sum[word] }' count/*/counts | LC_ALL=C sort > totals"]
        outputs = ["totals"]"#;
    cluster.home.write("job.toml", job);
    cluster.ok("run job.toml");
    cluster.ok("fetch 1 out");
    assert_eq!(
        cluster.home.lines("out/merge.0/totals"),
        Vec::from_iter(totals.iter().map(|(word, count)| format!("{word} {count}")))
    );
}

#[test]
fn values_reach_arguments_outputs_and_the_environment_as_text() {
    let cluster = Cluster::with_cpus(2);
    cluster.home.write("rows.csv", "\u{feff}Name,odd one\r\n\r\na,\"$(touch pwned) *, {index}\"\r\nb,\r\n");
    let script = r#"printf '%s|' "$@" "$ALLOT_PARAM_NAME" $COLOUR | tee "$ALLOT_PARAM_NAME.txt""#;
    let run = cluster
        .with_env("COLOUR", "red")
        .call("run --each-row rows.csv --env COLOUR --output {name}.txt -- sh -c")
        .args([script, "sh", "{odd_one}", "{{name}}{index}"]);
    run.output().ok();
    cluster.ok("fetch 1 out");
    assert_eq!(
        ["out/0/a.txt", "out/1/b.txt"].map(|name| cluster.home.read(name)),
        ["$(touch pwned) *, {index}|{name}0|a|red|", "|{name}1|b|red|"]
    );
    assert_eq!(cluster.ok("run -- echo {index} {{x}}"), "{index} {{x}}\n");
    cluster.output("run --param lr=1 -- echo {rl}").refused(&["no value {rl}", "{lr}"]);
    cluster.output("run --each-row rows.csv -- echo {odd-one}").refused(&["as {odd_one}"]);
    cluster.output("run --env UNSET -- true").refused(&["UNSET", "not found"]);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_list_of_a_million_lines_goes_through_the_cache() {
    let cluster = Cluster::start(3, "").with_agents(1, 2);
    cluster.home.sh("seq 0 999999 | sed s/^/item-/ > list");
    let whole = cluster.ok("submit --cpu 64 --each-line list -- echo {line}").trim().parse().unwrap();
    assert_eq!(cluster.status(whole)["tasks"]["waiting"], 1_000_000);
    assert!(cluster.ok(&format!("status {whole} --spec")).len() < 1000);
    cluster.ok("run --key some --each-line list --indexes 7,500000-500001,999999 -- echo {line}");
    let expected =
        [7, 500_000, 500_001, 999_999].map(|index| format!("[{index} line=item-{index}] item-{index}\n"));
    assert_eq!(cluster.ok("logs some"), expected.concat());
    assert_eq!(cluster.list("cache ls").len(), 1);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_list_that_is_lost_fails_its_tasks_with_that_cause_and_one_that_is_out_of_reach_delays_them() {
    let mut cluster = Cluster::start(3, "");
    let [lost, distant] = [("lost", 1), ("distant", 2)].map(|(key, first)| {
        cluster.home.sh(&format!("seq {first} 5000 > {key}"));
        let known = cluster.list("cache ls");
        cluster.ok(&format!("submit --key {key} --each-line {key} --indexes 0 -- echo {{line}}"));
        let is_new = |blob: &serde_json::Value| known.iter().all(|old| old["sha256"] != blob["sha256"]);
        let sum = cluster.list("cache ls").into_iter().find(is_new).unwrap()["sha256"].take();
        let copy_on = |server| format!("{server}/data/blobs/{}", sum.as_str().unwrap());
        let copies = Vec::from_iter(cluster.servers().into_iter().map(copy_on));
        eventually("each server has it", || copies.iter().all(|copy| cluster.home.path(copy).exists()));
        copies
    });
    // Only a server that is down can say whether the lists are lost, and it has just one of them.
    let absent = cluster.followers().remove(0);
    cluster.kill(&absent);
    let removed = lost.iter().chain(distant.iter().filter(|copy| !copy.starts_with(&absent)));
    removed.for_each(|copy| std::fs::remove_file(cluster.home.path(copy)).unwrap());
    cluster.add_agent("n1", "--resources cpu=3,memory=64Gi");
    [1, 2].into_iter().for_each(|job| cluster.await_tasks(job, 1, "running"));
    cluster.ok("run -- true");

    cluster.restart(&absent);
    cluster.wait(2);
    assert!(cluster.ok("logs distant").ends_with("2\n"));
    cluster.output("wait lost").exits(1);
    cluster.output("logs lost").says(&["cannot read the sweep's list", "lost or damaged"]);
    for key in ["lost", "distant"] {
        cluster.output(&format!("logs {key} --attempt 2")).refused(&["attempt 2"]);
    }
}

#[test]
fn a_sweep_is_paced_and_gives_up_and_goes_on_when_retried() {
    let cluster = Cluster::with_cpus(4);
    let script = "mkdir alone || exit 9; echo $ALLOT_TASK_INDEX >> ran; rmdir alone; [ -e mended ]";
    cluster
        .run("--count 6 --max-running 1 --max-failures 2", script)
        .exits(1)
        .says(&["max_failures of 2", "2 failed, 4 cancelled"]);
    cluster.home.touch("mended");
    cluster.ok("retry 1 --wait");
    assert_eq!(cluster.home.lines("ran").concat(), "01012345");
}

#[test]
fn a_task_waits_only_for_the_one_of_its_own_index() {
    let cluster = Cluster::with_cpus(4);
    let first = cluster.submit(
        "--count 3",
        &format!("case $ALLOT_TASK_INDEX in 0) {};; 1) [ -e mended ];; esac", until_exists("go")),
    );
    let second = cluster.submit(&format!("--count 3 --after-each {first}"), "echo $ALLOT_TASK_INDEX >> ran");
    cluster.await_tasks(second, 1, "succeeded");
    assert!(cluster.ok(&format!("why {second}")).contains("the task of the same index in job 1"));
    cluster.home.touch("go");
    cluster.output(&format!("wait {second}")).exits(1);
    cluster.home.touch("mended");
    cluster.ok(&format!("retry {first}"));
    cluster.wait(second);
    assert_eq!(cluster.home.lines("ran").concat(), "201");
}

#[test]
fn a_retry_keeps_the_order_of_groups_and_indexes_choose_in_the_sweep_alone() {
    let cluster = Cluster::with_cpus(4);
    let file = r#"
        workdir = "."
        [[group]]
        name = "a"
        param.x = [1, 2, 3]
        command = ["sh", "-c", "[ -e mended ] && sleep 0.2 && echo a{x} >> ran"]
        [[group]]
        name = "b"
        after_any = "a"
        command = ["sh", "-c", "[ -e mended ] && echo b >> ran"]"#;
    cluster.home.write("job.toml", file);
    cluster.output("run --indexes 1 job.toml").exits(1).says(&["2 failed"]);
    cluster.home.touch("mended");
    cluster.ok("retry 1 --wait");
    assert_eq!(cluster.home.lines("ran"), ["a2", "b"]);
}

#[test]
fn logs_show_one_group_or_the_last_lines() {
    let cluster = Cluster::with_cpus(2);
    let file = "[[group]]\nname = 'a'\ncommand = ['seq', '200000']\n[[group]]\nname = 'b'\ncount = 2\ncommand = ['printf', 'x\\ny']";
    cluster.home.write("job.toml", file);
    cluster.wait(cluster.ok("submit job.toml").trim().parse().unwrap());
    assert_eq!(cluster.ok("logs 1 --group a --tail 2"), "199999\n200000\n");
    assert_eq!(cluster.ok("logs 1 --tail 1"), "[a.0] 200000\n[b.0] y\n[b.1] y\n");
    cluster.output("logs 1 --group c").refused(&["its groups are a, b"]);

    let job = cluster.submit("", &format!("seq 3; touch said; {}; echo 4", until_exists("go")));
    eventually("it has spoken", || cluster.ok(&format!("logs {job}")).ends_with("3\n"));
    let follower = cluster.call(&format!("logs {job} -f --tail 1")).spawn();
    eventually("it has caught up", || follower.stdout() == "3\n");
    cluster.home.touch("go");
    assert_eq!(follower.finish().ok(), "3\n4\n");
}

#[test]
fn a_jobs_spec_gives_the_same_job() {
    let cluster = Cluster::with_cpus(2);
    cluster.home.write("say.sh", "#!/bin/sh\necho \"$@\" | tee said");
    let file = r#"
        priority = 3
        max_failures = 5
        env = { "A.B" = "quote \" and \\" }
        [[group]]
        name = "one"
        command = ["./say.sh", "{x}", "{line}", "{{x}}"]
        param = { x = [1, 2.5] }
        each_line = ["p", "q"]
        indexes = "1-3"
        cpu = "250m"
        max_running = 1
        time_limit = "90m"
        outputs = ["said"]
        [[group]]
        name = "two"
        after_each = "one"
        outputs_of = "one"
        command = ["cat", "one/said"]"#;
    cluster.home.write("job.toml", file);
    cluster.ok("run job.toml");
    let spec = cluster.ok("status 1 --spec");
    cluster.home.sh("rm say.sh");
    cluster.home.write("again.toml", &spec);
    cluster.ok("run again.toml");
    assert_eq!((cluster.ok("status 2 --spec"), cluster.ok("logs 2")), (spec, cluster.ok("logs 1")));
    assert_eq!(cluster.ok("logs 2 --task two.3"), "2.5 q {x}\n");
}

#[test]
fn a_dry_run_says_now_later_or_never_and_changes_nothing() {
    let cluster = Cluster::with_cpus(4);
    cluster.home.touch("input");
    let job = cluster.submit("--cpu 2", "sleep 3600");
    cluster.await_tasks(job, 1, "running");
    let verdict =
        |flags: &str| cluster.output(&format!("submit --dry-run --json --file input {flags} -- true")).json();
    let now = verdict("--count 5");
    assert_eq!(
        [&now["starts"], &now["tasks_now"], &now["queue"]],
        [&json!("now"), &json!(2), &json!("root.default")]
    );
    assert_eq!([&verdict("--cpu 3")["starts"], &verdict("--cpu 5")["starts"]], ["later", "never"]);
    let said = cluster.ok("run --dry-run --cpu 5 -- true");
    assert!(["never start", "cpu=5", "cpu=4"].iter().all(|part| said.contains(part)), "{said}");
    cluster.output("submit --dry-run --queue defualt -- true").refused(&["root.default"]);
    assert_eq!((cluster.list("jobs").len(), cluster.list("cache ls").len()), (1, 0));
}
