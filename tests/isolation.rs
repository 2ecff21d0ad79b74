//! Cgroups limit a task to its request, and accounts keep it from other users' files.

use serde_json::json;

use crate::harness::{BINARY, Client, Cluster, Output, eventually, is_alive, until_exists};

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

/// Like [`as_root`], with an agent that a shell starts as `LAUNCHER allot agent FLAGS`, after running `setup`.
fn through(setup: &str, launcher: &str, flags: &str) -> Cluster {
    let mut cluster = Cluster::start(1, "");
    // Another account may be unable to reach the build's folder.
    cluster.home.sh(&format!("chmod 755 .; ln '{BINARY}' allot 2>/dev/null || cp '{BINARY}' allot; {setup}"));
    let script = format!("#!/bin/sh\nexec {launcher} '{}' \"$@\"\n", cluster.home.path("allot").display());
    // A file that this process has had open for writing could be busy in another test's child.
    cluster.home.write("launcher.txt", &script);
    cluster.home.sh("install -m 755 launcher.txt launcher");
    let client = cluster.with_env("ALLOT_TASK_USER", "").with_env("ALLOT_SHARED", "");
    cluster.add_agent_of(&client.with_binary(&cluster.home.path("launcher")), "n1", flags);
    cluster
}

/// Starts a cluster whose agent has the uid 4242, which has no name.
fn not_as_root(flags: &str) -> Cluster {
    let setup = "mkdir -p n1/data; chown 4242:4242 n1/data";
    through(setup, "setpriv --reuid 4242 --regid 4242 --clear-groups", flags)
}

fn uid_of(user: &Client) -> u32 {
    sh(user, "run", "id -u").ok().trim().parse().unwrap()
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
    assert_eq!(cluster.run("", "true").limit_warnings, "");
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
        let is_beneath = tasks.starts_with(own.trim_end_matches("/allot.self"));
        assert!(is_beneath || tasks.contains("/allot.slice/"), "{tasks} is not beneath {own}");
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
#[ignore = "needs cgroups"]
fn cgroups_hold_a_step_to_its_tasks_memory() {
    let cluster = with_cgroups("");
    let [job, neighbour] = [(); 2].map(|()| cluster.submit("--memory 64Mi", "exec sleep 3600"));
    for job in [job, neighbour] {
        cluster.await_tasks(job, 1, "running");
        sh(&cluster, &format!("exec {job}"), &use_memory(20)).exits(0);
    }
    sh(&cluster, &format!("exec {job}"), &use_memory(600)).exits(137);
    cluster.await_tasks(job, 1, "failed");
    assert_eq!(cluster.task(job)["reason"], "out_of_memory");
    assert_eq!(sh(&cluster, &format!("exec {neighbour}"), "echo $ALLOT_ATTEMPT").ok(), "1\n");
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
    for flags in ["", "--count 3"] {
        let warnings = cluster.run(flags, "true").exits(0).limit_warnings;
        assert_eq!(warnings.matches("on n1 (cpu, memory, processes)").count(), 1, "{warnings}");
    }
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
    assert_eq!(sh(&cluster, "run", script).ok(), "allot-admin\n1\nallot-admin\nb\n");
    assert_eq!(cluster.run("", "cat /proc/$PPID/environ").exits(1).stdout, "");
    let closed = [
        "cat agent.toml",
        "cat n1/data/identity.toml",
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
    cluster.output("run --workdir n1/data/keeper -- true").says(&["as allot-admin", "Permission denied"]);
}

#[test]
#[ignore = "needs root"]
fn accounts_own_their_inputs_and_outputs_even_below_a_closed_folder() {
    let cluster = as_root("");
    cluster.home.sh("chmod 700 .; mkdir -p small/in big; echo a > small/in/a; head -c 9000000 /dev/zero > big/zeros; tar cf big.tar big");
    let script = "echo b >> small/in/a; touch ~/file; stat -c %U small/in/a ~/file; wc -c < data/big/zeros; mkdir out; cp small/in/a out; ln -s out/a link";
    let printed =
        sh(&cluster, "run --key k --file small --archive big.tar#data --output *t/* --output link", script);
    assert_eq!(printed.ok(), "allot-admin\nallot-admin\n9000000\n");
    cluster.ok("fetch k");
    assert_eq!(cluster.home.sh("find . -path ./n1 -prune -o -name link -type f -exec cat {} +"), "a\nb\n");
    let inputs = "find n1/data/tasks -name small -o -name data -path '*/work/*' 2>/dev/null || true";
    eventually("its inputs have gone", || cluster.home.sh(inputs).is_empty());
}

#[test]
#[ignore = "needs root"]
fn accounts_reach_their_directory_by_name_and_nothing_else_in_a_closed_folder() {
    let cluster = as_root("");
    cluster.home.sh("chmod 700 .; echo hush > beside; head -c 9000000 /dev/zero > large");
    let script = r#"echo a > a; cat "$ALLOT_TASK_DIR/a"; wc -c < "$ALLOT_TASK_DIR/large"; whoami"#;
    assert_eq!(sh(&cluster, "run --file large", script).ok(), "a\n9000000\nallot-admin\n");
    let beside = format!("cat '{}'", cluster.home.path("beside").display());
    assert_eq!(sh(&cluster, "run", &beside).exits(1).stdout, "");
    cluster.output("run --workdir . -- true").says(&["Permission denied"]);
}

#[test]
#[ignore = "needs root and git"]
fn accounts_can_use_a_git_repository_that_is_mounted_from_the_cache() {
    let cluster = as_root("");
    cluster.home.sh("git init -q repo; head -c 9000000 /dev/zero > repo/large");
    assert_eq!(sh(&cluster, "run --file repo", "git -C repo status --porcelain").ok(), "?? large\n");
}

#[test]
#[ignore = "needs root"]
fn accounts_of_owners_keep_users_apart() {
    let cluster = as_root("--run-as-owner");
    // A bare Debian has no ordinary user, but this account's id is high enough to count as one.
    let person = cluster.user("nobody");
    let stranger = cluster.user("no-such-account");
    assert_eq!(sh(&person, "run --output out", "id -un | tee out; stat -c %a .").ok(), "nobody\n700\n");
    assert_ne!(sh(&person, "run", "stat -c %d /dev/shm").ok(), cluster.home.sh("stat -c %d /dev/shm"));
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

#[test]
#[ignore = "needs root"]
fn accounts_are_the_same_on_every_node_and_have_a_name_and_a_home() {
    let mut cluster = as_root("--label node=1");
    cluster.add_agent_of(&cluster.with_env("ALLOT_TASK_USER", ""), "n2", "--label node=2");
    let users = ["ana", "root", "system:etl"].map(|name| cluster.user(name));
    let uids = users.each_ref().map(uid_of);
    assert!(uids[0] > 2_100_000_000 && uids[0] < uids[1] && uids[1] < uids[2], "{uids:?}");
    let names = ["allot-ana".into(), "allot-root".into(), format!("allot-{}", uids[2])];
    let script = r#"echo $(id -u) $(id -G) $(whoami) $(id -gn) $USER $LOGNAME $(stat -c %a ~)
        [ "$(getent passwd $USER | cut -d: -f6)" = "$HOME" ] && touch ~/kept"#;
    for ((user, uid), name) in users.iter().zip(uids).zip(names) {
        for node in [1, 2] {
            let printed = sh(user, &format!("run --selector node={node}"), script).ok();
            assert_eq!(printed, format!("{uid} {uid} {name} {name} {name} {name} 700\n"));
        }
    }
    assert_eq!(sh(&users[0], "run", "ls ~").ok(), "kept\n");
    assert_eq!(sh(&users[0], "run --env HOME=/elsewhere", "echo $HOME").ok(), "/elsewhere\n");
    assert!(!cluster.home.sh("cat /etc/passwd /etc/group").contains("allot-ana"));
    cluster.output("agent --name n3 --dir n3 --first-task-uid 0").refused(&["is not a uid from 1000"]);
}

#[test]
#[ignore = "needs root"]
fn accounts_keep_a_task_from_another_users_files_and_processes() {
    let cluster = as_root("");
    let (ana, bob) = (cluster.user("ana"), cluster.user("bob"));
    cluster.home.sh(
        "mkdir -m 1777 open; echo hush > small; yes hush | head -c 9000000 > large; chmod 600 small large",
    );
    let script = r#"for dir in open "$ALLOT_TASK_DIR" "$TMPDIR" ~ /dev/shm; do echo hush > "$dir/anas"; done
        printf '%s\n' open/anas "$ALLOT_TASK_DIR/anas" "$ALLOT_TASK_DIR/small" "$ALLOT_TASK_DIR/large" \
            "$TMPDIR/anas" ~/anas /dev/shm/anas /proc/$$/environ /proc/$$/cmdline /proc/$$/mem > open/paths
        (cat /dev/shm/anas "$ALLOT_TASK_DIR/small" "$ALLOT_TASK_DIR/large" > /dev/null) || exit 1
        echo $$ > open/pid; exec sleep 300"#;
    let job = ana.submit("--env PRIVATE=hush --file small --file large", script);
    let pid = cluster.home.pid("open/pid");

    let cached = cluster.home.sh("find n1/data/cache -type f");
    let paths = cluster.home.lines("open/paths");
    assert!(paths.len() == 10 && !cached.is_empty(), "{paths:?} {cached}");
    for path in paths.iter().map(String::as_str).chain(cached.lines()) {
        assert_eq!(bob.run("", &format!("head -c 5 '{path}'")).exits(1).stdout, "", "{path}");
    }
    bob.run("", &format!("kill -9 {pid}")).exits(1).says(&["not permitted"]);
    assert!(is_alive(pid));
    // The user's own tasks share all but /dev/shm.
    let own = ana.run("", &format!("kill -0 {pid} && cat open/anas ~/anas && ls -A /dev/shm"));
    assert_eq!(own.ok(), "hush\nhush\n");
    ana.ok(&format!("cancel {job}"));
    ana.await_tasks(job, 1, "cancelled");
}

#[test]
#[ignore = "needs root"]
fn accounts_hold_for_steps_also_in_a_member_that_runs_no_command() {
    let cluster = as_root("");
    cluster.home.sh("chmod 700 .");
    let ana = cluster.user("ana");
    let job = sh(&ana, "submit --gang-size 2 --leader-only", "exec sleep 3600").ok().trim().parse().unwrap();
    ana.await_tasks(job, 2, "running");
    let script = r#"echo $(whoami) $(id -G | wc -w) $(umask) $(ls -d /proc/1 2> /dev/null) $(ls /dev/shm)
        touch "$ALLOT_TASK_DIR/file" ~/file /dev/shm/of-$ALLOT_RANK"#;
    for rank in [0, 1] {
        let exec = format!("exec {job} --task {rank}");
        assert_eq!(sh(&ana, &exec, script).ok(), "allot-ana 1 0027\n");
        // An admin's step has the task's account too.
        assert_eq!(sh(&cluster, &exec, script).ok(), format!("allot-ana 1 0027 of-{rank}\n"));
        let terminal = sh(&ana, &format!("{exec} -t"), "stat -c '%U %a' $(tty)").exits(0);
        assert_eq!(terminal.stdout.trim(), "allot-ana 600");
    }
    ana.output(&format!("exec {job} --workdir /root -- true")).says(&["as allot-ana", "Permission denied"]);
    ana.ok(&format!("cancel {job}"));
    ana.await_tasks(job, 2, "cancelled");
}

#[test]
#[ignore = "needs root"]
fn accounts_follow_the_machines_accounts_and_mounts() {
    // The agent's machine is a mount namespace with an /etc of its own.
    let setup = "mkdir -m 755 etc later; mkdir -m 1777 open; cp /etc/passwd /etc/group etc; chmod 644 etc/*
        echo allot-ana:x:4242:4242::/:/bin/sh >> etc/passwd";
    let launcher = r#"unshare -m sh -ec 'mount --bind etc /etc; mount --make-rshared /; exec "$0" "$@"'"#;
    let mut cluster = through(setup, launcher, "--first-task-uid 1500000");
    let ana = cluster.user("ana");
    let uid = uid_of(&ana);
    let script = "echo $$ > open/pid
        for i in $(seq 1200); do [ -e later/file ] && id late1 && whoami > open/name && exit; sleep 0.05; done; exit 1";
    let job = ana.submit("", script);
    cluster.home.pid("open/pid");

    // This replaces the file as `useradd` does, with accounts that have the next users' uids.
    let lines = format!("for i in 1 2 3; do echo late$i:x:$(({uid} + i)):4242::/:/bin/sh; done");
    cluster
        .home
        .sh(&format!("(cat etc/passwd; {lines}) > etc/new; chmod 644 etc/new; mv etc/new etc/passwd"));
    let later = cluster.home.path("later").display().to_string();
    let agent = cluster.pid("n1");
    cluster
        .home
        .sh(&format!("nsenter -t {agent} -m sh -ec 'mount -t tmpfs later {later}; touch {later}/file'"));
    ana.wait(job);
    assert_eq!(cluster.home.read("open/name"), format!("allot-{uid}\n"));
    cluster.user("bob").output("run -- id").exits(1).says(&["first_task_uid", "belongs to the account late"]);
}

#[test]
#[ignore = "needs root"]
fn accounts_are_separate_where_mounting_is_not_allowed() {
    let cluster = through("true", "setpriv --bounding-set -sys_admin --inh-caps -sys_admin", "");
    let ana = cluster.user("ana");
    assert_ne!(uid_of(&ana), uid_of(&cluster.user("bob")));
    assert_eq!(
        sh(&ana, "run", "touch ~/file; echo $USER $(stat -c %a ~ ~/file)").ok(),
        "allot-ana 700 640\n"
    );
    assert_eq!(cluster.home.read("n1/log").matches("cannot mount these for tasks").count(), 1);
}

#[test]
#[ignore = "needs root"]
fn accounts_of_an_explicit_task_user_serve_everyone() {
    let cluster = as_root("--task-user nobody");
    for user in ["ana", "bob"] {
        assert_eq!(sh(&cluster.user(user), "run", "id -un; umask").ok(), "nobody\n0022\n");
    }
}

#[test]
#[ignore = "needs root"]
fn accounts_of_an_agent_that_is_not_root_serve_only_its_user_and_admins() {
    let cluster = not_as_root("");
    let waiting: u64 = sh(&cluster.user("ana"), "submit", "true").ok().trim().parse().unwrap();
    assert_eq!([uid_of(&cluster), uid_of(&cluster.user("4242"))], [4242; 2]);
    assert_eq!(cluster.task(waiting)["state"], "waiting");
    assert!(cluster.ok(&format!("why {waiting}")).contains("shared"));
    assert!(cluster.home.read("n1/log").contains("cannot separate users"));
}

#[test]
#[ignore = "needs root"]
fn accounts_of_a_shared_agent_that_is_not_root_serve_everyone() {
    let cluster = not_as_root("--shared");
    assert_eq!(uid_of(&cluster.user("ana")), 4242);
}

#[test]
#[ignore = "needs cgroups"]
fn cgroups_count_a_tasks_dev_shm_as_its_memory() {
    let cluster = as_root("");
    let script = format!("head -c 50000000 /dev/zero > /dev/shm/file; {}", use_memory(30));
    sh(&cluster, "run --memory 64Mi", &script).exits(137).says(&["out of memory"]);
}
