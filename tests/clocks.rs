//! Servers whose clocks are wrong. libfaketime shifts the wall clock of one process.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use allot_model::Timestamp;

use crate::harness::{Client, Cluster, eventually};

const HOUR: Duration = Duration::from_secs(3600);

fn libfaketime() -> PathBuf {
    let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders = [&debian, "/usr/lib64", "/usr/lib", "/usr/local/lib"].into_iter();
    let mut libraries = folders.map(|folder| PathBuf::from(folder).join("faketime/libfaketimeMT.so.1"));
    libraries.find(|library| library.exists()).expect("libfaketime is installed")
}

/// Sets a server's clock so many days from the true time. The server notices within a second or two.
fn shift(cluster: &Cluster, server: &str, days: i32) {
    cluster.home.write("staged", &format!("{days:+}d\n"));
    fs::rename(cluster.home.path("staged"), cluster.home.path(&format!("{server}.clock"))).unwrap();
}

fn restart_shifted(cluster: &mut Cluster, server: &str, days: i32) {
    cluster.kill(server);
    start_shifted(cluster, server, days);
}

fn start_shifted(cluster: &mut Cluster, server: &str, days: i32) {
    shift(cluster, server, days);
    let faked = cluster
        .with_env("LD_PRELOAD", libfaketime().to_str().unwrap())
        .with_env("FAKETIME_TIMESTAMP_FILE", cluster.home.path(&format!("{server}.clock")).to_str().unwrap())
        .with_env("FAKETIME_CACHE_DURATION", "1")
        .with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .with_env("FAKETIME_DISABLE_SHM", "1")
        .with_env("NO_FAKE_STAT", "1");
    cluster.restart_as(&faked, server);
}

fn await_offset(cluster: &Cluster, server: &str, days: i32) {
    eventually(&format!("{server} reports that its clock is {days} days off"), || {
        (cluster.metric(server, "allot_clock_offset_seconds") / 86_400.0 - f64::from(days)).abs() < 0.01
    });
}

/// Whether a time in JSON is within an hour of the true time plus so many days.
fn is_near(time: &serde_json::Value, days: u32) -> bool {
    let expected = SystemTime::now() + HOUR * 24 * days;
    let [early, late] = [expected - HOUR, expected + HOUR].map(|time| Timestamp::from(time).to_string());
    time.as_str().is_some_and(|time| (early.as_str()..late.as_str()).contains(&time))
}

fn cluster_time_is_near(cluster: &Cluster, days: u32) -> bool {
    is_near(&cluster.status(cluster.submit("", "true"))["submitted_at"], days)
}

/// Things that a wrong clock could harm.
struct Work {
    /// A user whose token expires in a day.
    ana: Client,
    /// A finished job whose results are kept for a day.
    finished: u64,
    running: u64,
}

impl Work {
    fn start(cluster: &Cluster) -> Self {
        let ana = cluster.user("ana --expires 1d");
        cluster.home.write("cached", "nothing needs this once the job has finished");
        let finished = ana.submit("--keep 1d --file cached --output name", "touch name");
        cluster.wait(finished);
        let running = cluster.submit("", "sleep 3600");
        cluster.await_tasks(running, 1, "running");
        cluster.call("schedule add minutely --cron").args(["* * * * *", "--", "true"]).output().ok();
        Self { ana, finished, running }
    }

    #[track_caller]
    fn assert_results_are_kept(&self, cluster: &Cluster) {
        cluster.ok(&format!("fetch {} results", self.finished));
        cluster.home.sh("test -f results/0/name || test -f results/name; rm -r results");
    }

    #[track_caller]
    fn assert_unharmed(&self, cluster: &Cluster) {
        assert!(cluster_time_is_near(cluster, 0));
        for server in cluster.servers() {
            self.ana.with_env("ALLOT_SERVERS", &cluster.url(&server)).ok("jobs");
        }
        self.assert_results_are_kept(cluster);
        assert!(cluster.ok("cache ls").contains("cached"));
        let schedule = cluster.list("schedule ls").remove(0);
        assert!(is_near(&schedule["next"], 0) && schedule["runs"].as_u64() < Some(10), "{schedule}");
        assert_little_usage(cluster);
    }
}

#[track_caller]
fn assert_little_usage(cluster: &Cluster) {
    let rows = cluster.list("usage --since 30d");
    assert!(rows.iter().map(|row| row["cpu_hours"].as_f64().unwrap()).sum::<f64>() < 1.0, "{rows:?}");
}

#[test]
#[ignore = "needs libfaketime"]
fn one_wrong_clock_harms_nothing_and_is_reported() {
    for servers in [1, 2, 3] {
        let mut cluster = Cluster::start(servers, "").with_agents(1, 4);
        let work = Work::start(&cluster);
        restart_shifted(&mut cluster, "s1", 0);
        eventually("s1 leads", || cluster.output("cluster transfer s1").code == Some(0));
        for (days, report) in [(8, "ahead"), (-8, "behind")] {
            shift(&cluster, "s1", days);
            await_offset(&cluster, "s1", days);
            work.assert_unharmed(&cluster);
            let status = cluster.ok("cluster status");
            assert!(status.contains("The clock of s1 is") && status.contains(report), "{status}");
            shift(&cluster, "s1", 0);
            await_offset(&cluster, "s1", 0);
            assert!(cluster.home.read("s1/log").contains(&format!("clock is 8 days {report}")));
        }
        work.assert_unharmed(&cluster);
        assert_eq!(cluster.metric("s1", "allot_clock_faults_total"), 2.0);
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn a_server_that_starts_with_a_wrong_clock_can_follow_and_lead() {
    for (servers, days) in [(1, 8), (1, -8), (2, 8), (3, -8)] {
        let mut cluster = Cluster::start(servers, "").with_agents(1, 4);
        let work = Work::start(&cluster);
        // No server is left that knows the time.
        let others = cluster.servers().split_off(1);
        others.iter().for_each(|name| cluster.kill(name));
        restart_shifted(&mut cluster, "s1", days);
        others.iter().for_each(|name| cluster.restart(name));
        await_offset(&cluster, "s1", days);
        for leader in cluster.servers().iter().rev() {
            eventually("it leads", || cluster.output(&format!("cluster transfer {leader}")).code == Some(0));
            work.assert_unharmed(&cluster);
        }
    }
}

/// Makes a stopped server's saved time look as if it were from before a reboot.
fn pretend_reboot(cluster: &Cluster, server: &str) {
    let path = format!("{server}/data/time.toml");
    let saved = cluster.home.read(&path);
    let (text, _) = saved.split_once("[boot]").unwrap();
    let checksum = crc32fast::hash(text.as_bytes());
    cluster.home.write(&path, &format!("{text}\n# Do not edit. CRC-32: {checksum:08x}\n"));
}

#[test]
#[ignore = "needs libfaketime"]
fn a_lone_server_that_boots_ahead_deletes_and_charges_nothing_and_its_schedules_recover() {
    let mut cluster = Cluster::start(1, "").with_agents(1, 4);
    let work = Work::start(&cluster);
    for _ in 0..2 {
        cluster.kill("s1");
        pretend_reboot(&cluster, "s1");
        start_shifted(&mut cluster, "s1", 8);
        eventually("the schedule follows", || is_near(&cluster.list("schedule ls")[0]["next"], 8));
        assert!(cluster.ok("cluster status").contains("Deletion by age runs 8d"));
        assert!(cluster.ok("cache ls").contains("cached"));
        assert_little_usage(&cluster);
    }
    shift(&cluster, "s1", 0);
    eventually("the schedule returns", || is_near(&cluster.list("schedule ls")[0]["next"], 0));
    work.assert_unharmed(&cluster);
    assert!(is_near(&cluster.tasks(work.running)[0]["started_at"], 0));
    assert_eq!(cluster.json("cluster status")["deletion_delay_seconds"], 0);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_true_downtime_and_a_correction_of_every_clock_are_followed() {
    let mut cluster = Cluster::start(2, "");
    let ana = cluster.user("ana --expires 1d");
    for server in cluster.servers() {
        cluster.kill(&server);
    }
    for server in cluster.servers() {
        start_shifted(&mut cluster, &server, 8);
    }
    assert!(cluster_time_is_near(&cluster, 8));
    ana.output("jobs").refused(&["expired"]);
    assert_eq!(cluster.json("cluster status")["deletion_delay_seconds"], 0);

    for server in cluster.servers() {
        shift(&cluster, &server, 0);
    }
    eventually("the cluster time follows", || cluster_time_is_near(&cluster, 0));
}
