//! A rolling upgrade from the previous release, under load. `.ci/extended upgrade` builds that release and runs these.

mod steps;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crate::harness::{BINARY, Client, Cluster, eventually, is_alive, until_exists};

/// The variable that has the path of the previous release's binary.
const PREVIOUS_BINARY: &str = "ALLOT_PREVIOUS_BINARY";
const PREVIOUS_CLUSTER_VERSION: u64 = 1;
const SERVERS: [&str; 3] = ["s1", "s2", "s3"];
const NODES: [&str; 2] = ["n1", "n2"];

#[test]
#[ignore = "needs the previous release"]
fn servers_and_then_agents_are_upgraded_under_load() {
    let mut upgrade = Upgrade::begin();
    upgrade.upgrade_servers();
    // The new field is accepted as soon as the servers know it, whatever the agents' release.
    let job = upgrade.submit_with_new_field();
    upgrade.upgrade_agents();
    upgrade.finish(job);
}

#[test]
#[ignore = "needs the previous release"]
fn agents_and_then_servers_are_upgraded_under_load() {
    let mut upgrade = Upgrade::begin();
    upgrade.upgrade_agents();
    upgrade.upgrade_servers();
    let job = upgrade.submit_with_new_field();
    upgrade.finish(job);
}

#[test]
#[ignore = "needs the previous release"]
fn logs_from_before_the_upgrade_stay_readable_and_then_outlive_their_nodes() {
    let old = Client::new().with_binary(&previous_binary());
    let mut cluster = Cluster::start_with(old, 1, "");
    let new = cluster.with_binary(Path::new(BINARY));
    let nodes = ["old-drained", "new-drained", "upgraded", "old"];
    for node in nodes {
        cluster.add_agent(node, &format!("--resources cpu=1,memory=1Gi --label host={node}"));
    }
    cluster.stop("new-drained");
    cluster.restart_as(&new, "new-drained");
    let print_on = |node| {
        let job = new.submit(&format!("--selector host={node}"), "seq 3000");
        new.wait(job);
        job
    };
    let mut jobs = Vec::from(nodes.map(print_on));
    for node in ["old-drained", "new-drained"] {
        new.ok(&format!("nodes drain {node} --wait"));
        cluster.kill(node);
    }

    cluster.stop("s1");
    cluster.restart_as(&new, "s1");
    eventually("the cluster version rises", || {
        new.json("cluster status")["version"] != PREVIOUS_CLUSTER_VERSION
    });
    jobs.extend(["upgraded", "old"].map(print_on));
    cluster.stop("upgraded");
    cluster.restart_as(&new, "upgraded");
    eventually("the old logs are uploaded", || {
        let markers = fs::read_dir(cluster.home.path("upgraded/data/unsaved-logs")).into_iter().flatten();
        markers.map(|marker| marker.unwrap().file_name()).eq(["old-logs-marked"])
    });
    cluster.kill("upgraded");
    let expected = cluster.home.sh("seq 3000");
    let assert_whole =
        || jobs.iter().for_each(|job| assert!(new.ok(&format!("logs {job}")) == expected, "job {job}"));
    assert_whole();
    new.ok("nodes drain old --wait");
    cluster.kill("old");
    assert_whole();
}

fn previous_binary() -> PathBuf {
    let path = std::env::var_os(PREVIOUS_BINARY).unwrap_or_else(|| panic!("{PREVIOUS_BINARY} is not set"));
    fs::canonicalize(path).unwrap()
}

/// A cluster that starts with the previous release on every member.
struct Upgrade {
    // This field comes first, so that the submitters stop before the cluster does.
    submitters: Vec<Submitter>,
    cluster: Cluster,
    old_binary: PathBuf,
    old: Client,
    new: Client,
    /// One job for each node, whose task runs through the whole upgrade.
    long_jobs: Vec<u64>,
}

impl Upgrade {
    fn begin() -> Self {
        let old_binary = previous_binary();
        let flags = "--snapshot-after 24Ki";
        let mut cluster = Cluster::start_with(Client::new().with_binary(&old_binary), SERVERS.len(), flags);
        // Tasks that have files run in their own directories, and find the test's home by this variable.
        let old = cluster.with_env("TEST_HOME", cluster.home.root().to_str().unwrap());
        let new = old.with_binary(Path::new(BINARY));
        assert_ne!(old.ok("--version"), new.ok("--version"), "{PREVIOUS_BINARY} names this release");

        let mut long_jobs = Vec::new();
        for node in NODES {
            cluster.add_agent(node, &format!("--resources cpu=8,memory=16Gi --label host={node}"));
            long_jobs.push(start_long_job(&old, node));
        }
        let submitters = vec![Submitter::start(&old, "old"), Submitter::start(&new, "new")];
        let upgrade = Self { submitters, cluster, old_binary, old, new, long_jobs };
        upgrade.await_more_jobs();
        upgrade.assert_new_field_is_refused();
        upgrade
    }

    fn upgrade_servers(&mut self) {
        let old = self.old.clone();
        let new = self.new.clone();
        self.restart_server("s1", &new);
        self.check_mixed_servers();

        // The previous release reads the snapshot and the log that this release wrote.
        self.await_snapshot("s1");
        self.restart_server("s1", &old);
        self.cluster.ok("cluster transfer s1");
        self.await_more_jobs();
        self.assert_servers_agree();

        self.restart_server("s1", &new);
        self.catch_up_by_snapshot("s3", &old, "s1");
        self.restart_server("s2", &new);
        self.catch_up_by_snapshot("s2", &new, "s3");
        self.check_mixed_servers();

        self.restart_server("s3", &new);
        eventually("the cluster version rises", || self.cluster_version() > PREVIOUS_CLUSTER_VERSION);
        self.await_more_jobs();
        self.assert_servers_agree();
    }

    fn upgrade_agents(&mut self) {
        for node in NODES {
            self.cluster.stop(node);
            self.cluster.restart_as(&self.new, node);
            // The old keeper still has the long task, and the new agent runs further tasks beside it.
            assert_eq!(self.new.run(&format!("--selector host={node}"), "echo beside").ok(), "beside\n");
            assert_eq!(binary_of(self.keeper_of(node)), Some(self.old_binary.clone()));
            self.await_more_jobs();
        }
    }

    fn submit_with_new_field(&self) -> u64 {
        self.new.submit("--no-rerun", "echo once")
    }

    fn finish(mut self, job_with_new_field: u64) {
        for client in [&self.new, &self.old] {
            client.wait(job_with_new_field);
            assert_eq!(client.status(job_with_new_field)["state"], "succeeded");
            assert_eq!(client.ok(&format!("logs {job_with_new_field}")), "once\n");
        }

        self.cluster.home.touch("end");
        for (node, &job) in NODES.into_iter().zip(&self.long_jobs) {
            self.old.wait(job);
            assert_eq!(self.old.task(job)["attempt"], 1);
            assert_eq!(self.cluster.home.lines(&format!("starts-{node}")).len(), 1);
            assert_eq!(self.old.ok(&format!("logs {job}")), "started\nended\n");
            self.old.ok(&format!("fetch {job} long-{node}"));
            assert_eq!(self.cluster.home.read(&format!("long-{node}/0/result")), node);
        }
        self.await_more_jobs();
        for submitter in self.submitters.drain(..) {
            submitter.finish();
        }

        let new_binary = fs::canonicalize(BINARY).unwrap();
        for node in NODES {
            eventually(&format!("the idle keeper of {node} exits"), || !is_alive(self.keeper_of(node)));
            let keeper = self.old.run(&format!("--selector host={node}"), "readlink /proc/$PPID/exe").ok();
            assert_eq!(Path::new(keeper.trim_end()), new_binary);
        }
        self.assert_servers_agree();
        self.assert_old_servers_are_refused();
    }

    fn restart_server(&mut self, server: &str, release: &Client) {
        self.cluster.stop(server);
        self.start_server(server, release);
    }

    fn start_server(&mut self, server: &str, release: &Client) {
        self.cluster.restart_as(release, server);
        eventually(&format!("{server} is ready"), || self.cluster.is_ready(server));
        self.await_more_jobs();
    }

    /// Keeps a server stopped until the leader has purged the entries that it lacks, and so must send it a snapshot.
    fn catch_up_by_snapshot(&mut self, server: &str, release: &Client, leader: &str) {
        self.cluster.ok(&format!("cluster transfer {leader}"));
        self.cluster.stop(server);
        self.await_snapshot(leader);
        self.await_snapshot(leader);
        self.start_server(server, release);
        self.assert_servers_agree();
    }

    fn await_snapshot(&self, server: &str) {
        let path = self.cluster.home.path(&format!("{server}/data/snapshot"));
        let before = fs::read(&path).ok();
        eventually(&format!("{server} takes a snapshot"), || fs::read(&path).ok() != before);
    }

    /// Lets each server lead in turn, and passes blobs and logs through each.
    fn check_mixed_servers(&mut self) {
        for (position, leader) in SERVERS.into_iter().enumerate() {
            assert_eq!(self.cluster.json(&format!("cluster transfer {leader}"))["leader"], leader);
            self.await_more_jobs();
            self.assert_servers_agree();
            self.assert_new_field_is_refused();

            // A blob that one server is given reaches the disks of all.
            let receiver = SERVERS[(position + 1) % SERVERS.len()];
            self.cluster.home.write("blob", &format!("{}", rand::random::<u64>()));
            let blob = self.cluster.through(receiver).ok("cache put blob");
            let checksum = blob.trim_end().strip_prefix("sha256:").unwrap();
            for server in SERVERS {
                let copy = self.cluster.home.path(&format!("{server}/data/blobs/{checksum}"));
                eventually(&format!("{server} has the blob"), || copy.exists());
            }
        }
        // Each agent is connected to one server, so the other two ask that server for the logs.
        for server in SERVERS {
            for job in &self.long_jobs {
                assert_eq!(self.cluster.through(server).ok(&format!("logs {job}")), "started\n");
            }
        }
    }

    fn assert_new_field_is_refused(&self) {
        assert_eq!(self.cluster_version(), PREVIOUS_CLUSTER_VERSION);
        for server in SERVERS {
            let client = self.new.with_env("ALLOT_SERVERS", &self.cluster.url(server));
            client.output("submit --name refused --no-rerun -- true").refused(&["cluster version"]);
            client
                .output("submit --name refused --gang --within rack -- true")
                .refused(&["`within`", "cluster version"]);
            client.home.write("limit.toml", "[queue.default]\nmax_time_limit = '1h'");
            for flags in ["", "--dry-run"] {
                client.output(&format!("queues apply limit.toml {flags}")).refused(&["max_time_limit"]);
            }
        }
        assert!(self.old.list("jobs --name refused").is_empty());
    }

    fn assert_servers_agree(&mut self) {
        for member in SERVERS.into_iter().chain(NODES) {
            assert!(!self.cluster.has_ended(member), "{member} has stopped");
        }
        for client in [&self.old, &self.new] {
            let verification = client.json("cluster verify");
            assert_eq!(verification["agree"], true);
            assert_eq!(verification["servers"].as_array().unwrap().len(), SERVERS.len());
        }
    }

    /// Once the cluster version has risen, the previous release can neither join nor open a server's directory.
    fn assert_old_servers_are_refused(&mut self) {
        let address = self.cluster.spare_server("s4", "");
        self.new.output(&format!("cluster add {address}")).refused(&["version"]);
        assert!(!self.new.ok("cluster verify").contains("s4"));

        self.cluster.stop("s1");
        self.cluster.try_restart("s1").unwrap_err().exits(1).says(&["version"]);
        // The failed start has done the directory no harm.
        self.start_server("s1", &self.new.clone());
        self.assert_servers_agree();
    }

    fn cluster_version(&self) -> u64 {
        self.old.json("cluster status")["version"].as_u64().unwrap()
    }

    /// Returns the id of the keeper that started the node's long task.
    fn keeper_of(&self, node: &str) -> u32 {
        self.cluster.home.pid(&format!("starts-{node}"))
    }

    /// Waits until each submitter has run a job from start to end.
    fn await_more_jobs(&self) {
        let targets: Vec<_> = self.submitters.iter().map(|submitter| submitter.jobs_done() + 2).collect();
        for (submitter, target) in self.submitters.iter().zip(targets) {
            eventually("more jobs have run", || submitter.jobs_done() >= target);
        }
    }
}

/// Starts a job that records each of its starts, and makes an output from its input once the file `end` exists.
fn start_long_job(client: &Client, node: &str) -> u64 {
    client.home.write("long-input", node);
    let wait = until_exists("\"$TEST_HOME/end\"");
    let script = format!(
        "echo started; echo $PPID >> \"$TEST_HOME/starts-{node}\"; {wait}; cp long-input result; echo ended"
    );
    let line =
        format!("submit --env TEST_HOME --selector host={node} --file long-input --output result -- sh -c");
    let job = client.call(&line).args([script]).output().ok().trim_end().parse().unwrap();
    client.home.pid(&format!("starts-{node}"));
    job
}

fn binary_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// A thread that runs one job after another. It panics if a call fails, or if a task starts twice.
struct Submitter {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Progress {
    jobs_done: AtomicUsize,
    must_stop: AtomicBool,
}

impl Submitter {
    fn start(client: &Client, name: &'static str) -> Self {
        let progress = Arc::new(Progress::default());
        let thread = thread::spawn({
            let client = client.clone();
            let progress = progress.clone();
            move || {
                let mut texts = Vec::new();
                while !progress.must_stop.load(Ordering::Relaxed) {
                    let text = format!("{name}-{}", texts.len());
                    run_short_job(&client, name, &text);
                    texts.push(text);
                    progress.jobs_done.fetch_add(1, Ordering::Relaxed);
                }
                assert_eq!(client.home.lines(&format!("starts-{name}")), texts);
            }
        });
        Self { progress, thread: Some(thread) }
    }

    fn jobs_done(&self) -> usize {
        assert!(!self.thread.as_ref().unwrap().is_finished(), "a submitter has failed");
        self.progress.jobs_done.load(Ordering::Relaxed)
    }

    fn finish(mut self) {
        self.stop().unwrap();
    }

    fn stop(&mut self) -> thread::Result<()> {
        self.progress.must_stop.store(true, Ordering::Relaxed);
        self.thread.take().map_or(Ok(()), JoinHandle::join)
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// Sends `text` to a task as an input, and expects it back in the task's log and in its output.
fn run_short_job(client: &Client, name: &str, text: &str) {
    let text = format!("{text}\n");
    client.home.write(&format!("input-{name}"), &text);
    let script = format!("cat input >> \"$TEST_HOME/starts-{name}\"; tee result < input");
    let line = format!("run --env TEST_HOME --key {name} --file input-{name}#input --output result -- sh -c");
    assert_eq!(client.call(&line).args([script]).output().ok(), text);
    client.ok(&format!("fetch {name} result-{name}"));
    assert_eq!(client.home.read(&format!("result-{name}/0/result")), text);
}
