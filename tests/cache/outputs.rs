//! What tasks leave, and `fetch`.

use serde_json::json;

use super::{MIB, checksum, random_file, submit, with_script};
use crate::harness::{Client, Cluster, until_exists};

/// Every file and empty folder below `dir`, on one line.
fn tree(client: &Client, dir: &str) -> String {
    client
        .home
        .sh(&format!("cd {dir}; find * .[!.]* ! -type d -o -empty | LC_ALL=C sort | xargs"))
        .trim_end()
        .into()
}

#[test]
fn files_folders_and_globs_come_back_in_a_folder_for_each_task() {
    let cluster = Cluster::with_cpus(2);
    let script = "mkdir -p deep/empty; echo $ALLOT_TASK_INDEX > deep/index; touch a.log b.log c.tmp result
        chmod +x result";
    with_script(&cluster, "run --count 2 --output result --output deep --output *.log", script);
    assert_eq!(cluster.ok("fetch 1"), "");
    let each =
        |task| ["a.log", "b.log", "deep/empty", "deep/index", "result"].map(|name| format!("{task}/{name}"));
    assert_eq!(tree(&cluster, "job-1"), [each(0), each(1)].concat().join(" "));
    assert_eq!(cluster.home.sh("test -x job-1/0/result; cat job-1/*/deep/index"), "0\n1\n");
}

#[test]
fn an_output_of_several_pieces_comes_back_from_a_failed_task_and_a_workdir() {
    let cluster = Cluster::with_cpus(1);
    let sum = random_file(&cluster, "data", 2 * MIB + 1);
    cluster.run("--output copy", "cp data copy; exit 3").exits(3);
    cluster.output("fetch 1 into/here").exits(0).says(&["1 task of job 1 did not succeed"]);
    assert_eq!(checksum(&cluster, "into/here/0/copy"), sum);
}

#[test]
fn a_job_of_several_groups_has_their_names_in_its_folders() {
    let cluster = Cluster::with_cpus(2);
    let file = "command = ['touch', 'x']\n[[group]]\nname = 'quiet'\n[[group]]\nname = 'map'\ncount = 2\noutputs = 'x'";
    cluster.home.write("job.toml", file);
    cluster.ok("run job.toml --key two");
    let fetched = cluster.list("fetch two out");
    assert_eq!(tree(&cluster, "out"), "map.0/x map.1/x");
    let fields = ["group", "index", "folder", "missing", "error"].map(|key| &fetched[1][key]);
    assert_eq!(json!(fields), json!(["map", 1, "out/map.1", [], null]));
}

#[test]
fn fetching_by_force_replaces_folders_and_follows_no_link() {
    let cluster = Cluster::with_cpus(2);
    with_script(&cluster, "run --count 2 --output sub", "mkdir sub; echo new > sub/x");
    cluster.home.sh("mkdir -p mine out/0; echo mine > mine/x; touch out/0/stale out/notes
        ln -s ../../mine out/0/sub; ln -s ../mine out/1");
    cluster.ok("fetch 1 out --force");
    assert_eq!(tree(&cluster, "out"), "0/sub/x 1/sub/x notes");
    assert_eq!((tree(&cluster, "mine"), cluster.home.read("mine/x")), ("x".into(), "mine\n".into()));
}

#[test]
fn what_is_missing_or_removed_is_named_and_the_rest_is_fetched() {
    let cluster = Cluster::with_cpus(2);
    let script = "echo $ALLOT_TASK_INDEX > always; [ $ALLOT_TASK_INDEX = 1 ] || touch sometimes";
    let run = cluster.call("run --count 3 --output always --output sometimes -- sh -c");
    run.args([script]).output().exits(1);
    let first =
        cluster.output("fetch 1 --json").exits(1).says(&[r#"task 1: the output "sometimes" is missing"#]);
    assert_eq!(tree(&cluster, "job-1"), "0/always 0/sometimes 1/always 2/always 2/sometimes");

    let reports: serde_json::Value = serde_json::from_str(&first.stdout).unwrap();
    cluster.ok(&format!("cache rm {}", reports[0]["sha256"].as_str().unwrap()));
    cluster.output("fetch 1 again").exits(1).says(&["task 0: its outputs have been removed", "task 1: "]);
    assert_eq!(tree(&cluster, "again"), "1/always 2/always 2/sometimes");
}

#[test]
fn a_job_that_left_nothing_says_so() {
    let cluster = Cluster::with_cpus(1);
    cluster.ok("run -- true");
    cluster.output("fetch 1").refused(&["job 1 has no outputs", "--output"]);
    assert!(!cluster.home.path("job-1").exists());

    cluster.output("run --output x -- ./absent").exits(127);
    cluster.output("fetch 2").refused(&["task 0: "]);
    let job = submit(&cluster, "--count 1000 --cpu 2 --output x", "true");
    cluster.ok(&format!("cancel {job}"));
    cluster.output(&format!("fetch {job}")).refused(&["1000 tasks never started"]);
}

#[test]
fn a_job_under_way_gives_what_it_has_and_only_to_its_owner_and_the_admins() {
    let cluster = Cluster::with_cpus(2);
    let [ana, bob] = ["ana", "bob"].map(|name| cluster.user(name));
    let gate = until_exists(&cluster.home.path("go").display().to_string());
    let job = submit(&ana, "--count 2 --output x", &format!("touch x; [ $ALLOT_TASK_INDEX = 0 ] || {gate}"));
    cluster.await_tasks(job, 1, "succeeded");
    ana.output("fetch 1 early").exits(0).says(&["1 task yet to finish"]);
    assert_eq!(tree(&cluster, "early"), "0/x");

    cluster.home.touch("go");
    cluster.wait(job);
    bob.output("fetch 1").refused(&["belongs to ana"]);
    cluster.ok("fetch 1");
    assert_eq!(tree(&cluster, "job-1"), "0/x 1/x");
}

#[test]
fn a_large_input_looks_like_any_other_and_odd_links_cost_no_output() {
    let cluster = Cluster::with_cpus(1);
    std::fs::create_dir(cluster.home.path("data")).unwrap();
    cluster.home.write("data/big", &"x".repeat(9 << 20));
    let script = "set -e; mkdir out; cp -r data out/; find data big -type f > out/found; \
        ln -s $PWD/out/found out/latest; ln -s nowhere stale.txt; echo kept > real.txt";
    let run = cluster.call("run --key k --file data --file data/big --output out --output *.txt");
    run.args(["--", "sh", "-c", script]).output().ok();
    cluster.ok("fetch k got");
    assert_eq!(cluster.home.read("got/0/out/data/big").len(), 9 << 20);
    assert_eq!(
        [cluster.home.read("got/0/out/latest"), cluster.home.read("got/0/real.txt")],
        ["data/big\nbig\n", "kept\n"]
    );
}
