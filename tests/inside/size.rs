//! What a task is told of its size, the CPUs that it is pinned to, and its copy of `allot`.

use crate::harness::{Client, Cluster, eventually_some, until_exists};

const PRINT_CPUS: &str = "sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status";

/// Starts a task of one CPU that runs until the file `release-NAME` exists, and returns its job and its CPUs.
fn occupy(client: &Client, name: &str) -> (u64, String) {
    let wait = until_exists(&format!("release-{name}"));
    let job = client.submit("--cpu 1", &format!("{PRINT_CPUS} > {name}; {wait}"));
    (job, eventually_some("a task starts", || Some(client.home.read(name)).filter(|it| it.ends_with('\n'))))
}

#[test]
fn thread_counts_follow_the_cpus_unless_the_job_sets_them() {
    let cluster = Cluster::with_cpus(128);
    let script = "echo $ALLOT_CPUS $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS $GOMAXPROCS \
                  $NUMEXPR_MAX_THREADS";
    for (flags, expected) in [
        ("--cpu 3", "3 3 3 3 3\n"),
        ("--cpu 0.1", "1 1 1 1 1\n"),
        ("--cpu 1.5", "2 2 2 2 2\n"),
        ("--cpu 4 --env OMP_NUM_THREADS=2,2 --env MKL_NUM_THREADS=7", "4 2,2 7 2 4\n"),
        ("--exclusive", "128 128 128 128 128 128\n"),
    ] {
        assert_eq!(cluster.run(flags, script).ok(), expected, "{flags}");
    }
    assert_eq!(cluster.run("--memory 1Gi", "echo $ALLOT_MEMORY").ok(), "1073741824\n");
    assert_eq!(cluster.run("--cpu 1", PRINT_CPUS).ok(), cluster.home.sh(PRINT_CPUS));
}

#[test]
fn pinned_tasks_and_their_steps_share_no_cpu_even_across_a_restart_of_the_agent() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=2048 --pin-cpus");
    let all = cluster.home.sh(PRINT_CPUS);
    let (first, own) = occupy(&cluster, "first");
    assert!(own.trim().parse::<u32>().is_ok(), "{own}");
    assert_eq!(cluster.call(&format!("exec {first} -- sh -c")).args([PRINT_CPUS]).output().ok(), own);
    for unpinned in ["--cpu 0.5", "--cpu 1.5", "--cpu 2000"] {
        assert_eq!(cluster.run(unpinned, PRINT_CPUS).ok(), all, "{unpinned}");
    }

    cluster.kill("n1");
    cluster.restart("n1");
    let (_, other) = occupy(&cluster, "second");
    // With only one CPU, the second task is not pinned.
    assert!(other.trim().parse::<u32>().is_ok() && (other != own || own == all), "{own} {other}");
    cluster.home.touch("release-first");
    cluster.wait(first);
    assert_eq!(occupy(&cluster, "third").1, own);
}

#[test]
fn allot_is_on_the_path_even_if_the_job_sets_it() {
    let cluster = Cluster::with_cpus(1);
    assert_eq!(cluster.ok("run --env PATH=/nowhere -- allot --version"), cluster.ok("--version"));
}

#[test]
#[ignore = "needs root"]
fn accounts_that_cannot_reach_the_agents_files_can_still_call_allot_over_tls() {
    let mut cluster = Cluster::secure(1);
    let closed = cluster.home.path("closed/allot");
    let binary = cluster.binary().display();
    cluster.home.sh(&format!(
        "mkdir -m 700 closed; ln '{binary}' closed/allot || cp '{binary}' closed/allot; chmod 700 ."
    ));
    let agents = cluster.with_env("ALLOT_TASK_USER", "").with_binary(&closed);
    for (name, flags) in [("reserved", ""), ("common", "--task-user nobody")] {
        cluster.add_agent_of(&agents, name, &format!("--label kind={name} {flags}"));
        let script = "[ $(id -u) != 0 ] && allot status $ALLOT_JOB_ID > /dev/null && command -v allot";
        let found =
            cluster.call(&format!("run --selector kind={name} -- sh -c")).args([script]).output().ok();
        cluster.stop(name);
        let is_temporary = found.starts_with("/tmp/allot-tools-");
        assert!(!is_temporary || !std::path::Path::new(found.trim()).exists(), "{found} is left behind");
    }
}
