//! Cgroups limit a task to its request, and accounts keep it from other users' files.

use serde_json::json;

use crate::harness::{Client, Cluster, Output, eventually, is_alive, until_exists};

/// Returns a command that uses so many MiB for a moment.
fn use_memory(mib: u32) -> String {
    format!("dd if=/dev/zero of=/dev/null bs={mib}M count=1")
}

/// Starts a cluster with a root agent, set up as an operator would, whose directory its tasks can reach.
fn as_root(flags: &str) -> Cluster {
    let mut cluster = Cluster::start(1, "");
    cluster.home.sh("chmod 755 .");
    cluster.add_agent_of(
        &cluster.with_env("ALLOT_TASK_USER", ""),
        "n1",
        &format!("--resources cpu=4 {flags}"),
    );
    cluster
}

fn sh(cluster: &Client, line: &str, script: &str) -> Output {
    cluster.call(line).args(["--", "sh", "-c", script]).output()
}

fn with_cgroups(flags: &str) -> Cluster {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", &format!("--resources cpu=4 {flags}"));
    assert_eq!(cluster.node("n1")["unenforced"], json!([]), "{}", cluster.home.read("n1/log"));
    cluster
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_end_a_task_that_takes_too_much_memory_and_not_its_neighbour() {
    let cluster = with_cgroups("");
    let neighbour = cluster.submit("--memory 64Mi", &format!("{}; {}", use_memory(40), until_exists("end")));
    cluster.await_tasks(neighbour, 1, "running");

    cluster
        .run("--memory 64Mi", &format!("exec {}", use_memory(600)))
        .exits(137)
        .says(&["out of memory, at a peak of 64Mi"]);
    // The task counts as out of memory whatever its first process does afterwards.
    for rest in ["exit 0", "exec sleep 3600"] {
        cluster
            .run("--memory 64Mi", &format!("{}; {rest}", use_memory(600)))
            .exits(137)
            .says(&["out of memory"]);
    }
    assert_eq!(cluster.task(neighbour + 1)["reason"], "out_of_memory");
    cluster.run("--memory 64Mi", "kill -9 $$").exits(137).says(&["signal"]);

    cluster.home.touch("end");
    cluster.wait(neighbour);
    let used = &cluster.status(neighbour)["groups"][0]["used"];
    assert!((40 << 20..=64 << 20).contains(&used["peak_memory"].as_u64().unwrap()), "{used}");
    assert!(used["cpu_time_us"].as_u64() > Some(0));
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_lie_beneath_the_agents_and_limit_processes() {
    let cluster = with_cgroups("--max-processes 20");
    let own = cluster.home.sh("cat /proc/self/cgroup");
    let tasks = cluster.run("", "cat /proc/self/cgroup").ok();
    for (own, tasks) in own.lines().zip(tasks.lines()) {
        assert!(tasks.starts_with(own.trim_end_matches("/allot.self")), "{tasks} is not beneath {own}");
    }
    let bomb = cluster.run("", "for i in $(seq 100); do sleep 3600 & echo $i; done");
    assert!((10..20).contains(&bomb.stdout.lines().count()), "{bomb:?}");
    assert!(bomb.stderr.contains("limit of 20 processes"), "{bomb:?}");
    assert!(!cluster.run("", "exit 1").stderr.contains("limit of"));

    let base = tasks.split('/').find(|name| name.starts_with("allot-")).unwrap();
    let left = format!("find /sys/fs/cgroup -path '*/{base}/task-*' -name 'memory.*' 2>/dev/null || true");
    eventually("the tasks' cgroups have gone", || cluster.home.sh(&left).is_empty());
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_count_no_earlier_tasks_cpu_time() {
    let cluster = with_cgroups("");
    let cpu_time = |script| {
        let job = cluster.submit("", script);
        cluster.wait(job);
        cluster.status(job)["groups"][0]["used"]["cpu_time_us"].as_u64().unwrap()
    };
    let busy = cpu_time("head -c 100000000 /dev/zero | sha256sum");
    assert!(cpu_time("true") < busy);
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_catch_a_daemon_that_hides_while_other_tasks_run() {
    let cluster = with_cgroups("");
    let neighbour = cluster.submit("", "exec sleep 3600");
    cluster.await_tasks(neighbour, 1, "running");
    let daemon = "(setsid prlimit --locks=1000 sh -c 'trap \"\" TERM; echo $$ > daemon; exec sleep 3600' &)";
    cluster.run("--grace 0s", &format!("{daemon}; until [ -s daemon ]; do sleep 0.01; done")).ok();
    assert!(!is_alive(cluster.home.pid("daemon")));
    assert_eq!(cluster.status(neighbour)["state"], "running");
}

#[test]
fn without_cgroups_tasks_run_and_are_measured_and_the_lack_is_shown() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--cgroups false");
    let daemon =
        "setsid sh -c 'echo $$ > daemon; exec sleep 3600' & until [ -s daemon ]; do sleep 0.01; done";
    let job = cluster.submit("--memory 64Mi", &format!("{}; {daemon}", use_memory(100)));
    cluster.wait(job);
    assert!(!is_alive(cluster.home.pid("daemon")));

    assert!(cluster.status(job)["groups"][0]["used"]["peak_memory"].as_u64() >= Some(100 << 20));
    let shown = cluster.ok(&format!("status {job}"));
    assert!(shown.contains("CPU ") && shown.contains("peak 10"), "{shown}");
    assert!(cluster.ok("nodes").contains("memory,cpu,processes"));
    assert_eq!(cluster.home.read("n1/log").matches("without limits on memory, cpu, processes").count(), 1);
}

#[test]
fn a_task_that_prints_without_end_fills_no_disk() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--output-limit 1Mi");
    let job = cluster.submit("", "yes | head -c 200000000; touch passed; exec yes");
    eventually("it has printed 200 MB", || cluster.home.path("passed").exists());
    cluster.ok(&format!("cancel {job}"));
    cluster.await_tasks(job, 1, "cancelled");
    let kib: u64 = cluster.home.sh("du -sk n1/data/tasks | cut -f1").trim().parse().unwrap();
    assert!(kib < 2048, "{kib}");
}

#[test]
#[ignore = "needs root"]
fn accounts_keep_a_root_agents_tasks_from_its_token_and_its_files() {
    let mut cluster = Cluster::start(1, "");
    cluster.home.write("agent.toml", &format!("token = '{}'", cluster.user("n1 --node").token()));
    cluster
        .home
        .sh("chmod 755 .; chmod 644 agent.toml; echo hush > secret; chmod 600 secret; mkdir -m 777 open");
    let bare = cluster.with_env("ALLOT_TASK_USER", "").with_env("ALLOT_TOKEN", "");
    cluster.add_agent_of(&bare, "n1", "--config agent.toml");

    let script =
        r#"id -un > /dev/stdout; id -G | wc -w; echo $USER; touch "$HOME/a" "$ALLOT_TASK_DIR/b"; ls"#;
    assert_eq!(sh(&cluster, "run", script).ok(), "nobody\n1\nnobody\na\nb\n");
    let closed = [
        "cat agent.toml",
        "cat /proc/$PPID/environ",
        "kill -0 $PPID",
        "ls n1/data/tasks",
        "ls n1/data/cache",
    ];
    for script in
        closed.into_iter().chain(["cat n1/data/keeper/journal", "cat n1/data/tasks/1.0.0.1/stdout.0"])
    {
        let said = cluster.run("", script).stderr;
        assert!(said.contains("Permission denied") || said.contains("not permitted"), "{script}: {said}");
    }

    // Outputs are read with the task's account, although the root agent could read this file.
    cluster.output("run --workdir . --output secret -- true").exits(1).says(&["secret", "Permission denied"]);
    cluster.output("run --workdir n1/data/keeper -- true").says(&["as nobody", "Permission denied"]);
}

#[test]
#[ignore = "needs root"]
fn accounts_own_their_inputs_and_outputs_even_below_a_closed_folder() {
    let cluster = as_root("");
    cluster.home.sh("chmod 700 .; mkdir -p small/in big; echo a > small/in/a; head -c 9000000 /dev/zero > big/zeros; tar cf big.tar big");
    let script = "echo b >> small/in/a; stat -c %U data/big/zeros; wc -c < data/big/zeros; mkdir out; cp small/in/a out; ln -s out/a link";
    let printed =
        sh(&cluster, "run --key k --file small --archive big.tar#data --output *t/* --output link", script);
    assert_eq!(printed.ok(), "nobody\n9000000\n");
    cluster.ok("fetch k");
    assert_eq!(cluster.home.sh("find . -path ./n1 -prune -o -name link -type f -exec cat {} +"), "a\nb\n");
    let inputs = "find n1/data/tasks -name small -o -name data -path '*/work/*' 2>/dev/null || true";
    eventually("its inputs have gone", || cluster.home.sh(inputs).is_empty());
}

#[test]
#[ignore = "needs root"]
fn accounts_of_owners_keep_users_apart() {
    let cluster = as_root("--run-as-owner");
    // A bare Debian has no ordinary user, but this account's id is high enough to count as one.
    let person = cluster.user("nobody");
    let stranger = cluster.user("no-such-account");
    assert_eq!(sh(&person, "run --output out", "id -un | tee out; stat -c %a .").ok(), "nobody\n700\n");
    stranger.output("run -- id").exits(1).says(&["has no account no-such-account"]);
    for name in ["root", "daemon"] {
        cluster.user(name).output("run -- id").exits(1).says(&["one of the system's accounts"]);
    }
    let job = sh(&person, "submit", "exec sleep 3600").ok().trim().parse().unwrap();
    cluster.await_tasks(job, 1, "running");
    let work = format!("n1/data/tasks/{job}.0.0.1/work");
    eventually("it has a directory", || cluster.home.path(&work).exists());
    let peek = format!("setpriv --reuid 4242 --regid 4242 --clear-groups ls {work} 2>&1 || true");
    assert!(cluster.home.sh(&peek).contains("Permission denied"));
    cluster
        .output("agent --name n2 --dir n2 --task-user no-such-account")
        .refused(&["task_user", "no account"]);
}
