//! Each bad input gets a clear error, leaves no partial blob, and harms no other job.

use super::{MIB, UPLOADED, random_file, stored, with_script};
use crate::harness::{Cluster, Stall, eventually};

/// Submits each bad file with a good one, which must not be uploaded either.
fn assert_refused(cluster: &Cluster, cases: &[(&str, &[&str])]) {
    cluster.home.write("good", "good");
    for (flags, causes) in cases {
        cluster.output(&format!("submit --file good {flags} -- true")).refused(causes);
    }
    assert_eq!(cluster.metric("s1", UPLOADED), 0.0);
    assert!(cluster.list("jobs").is_empty() && cluster.list("cache ls").is_empty());
}

#[test]
fn bad_paths_and_names_are_refused_before_anything_is_sent() {
    let cluster = Cluster::start(1, "");
    cluster.home.sh("mkdir a b piped; echo a > a/job.jar; echo b > b/job.jar; mkfifo pipe piped/inner
        ln -s nowhere dangling");
    let unknown = format!("--file sha256:{}", "0".repeat(64));
    assert_refused(
        &cluster,
        &[
            ("--file absent", &["absent", "No such file"]),
            ("--file absent#name", &["absent", "No such file"]),
            ("--file dangling", &["dangling", "No such file"]),
            ("--file=", &["is empty"]),
            ("--file pipe", &["pipe is neither a file nor a folder"]),
            ("--file /dev/zero", &["/dev/zero is neither"]),
            ("--file piped", &["piped", "inner"]),
            ("--file a/job.jar --file b/job.jar", &[r#"both named "job.jar""#]),
            ("--file a/job.jar#good/inside", &["would lie inside"]),
            ("--file a/job.jar#../out", &["leaves the task's directory"]),
            ("--file a/job.jar#/out", &["leaves the task's directory"]),
            ("--file a/job.jar#", &["names nothing"]),
            ("--output ../out", &["leaves the task's directory"]),
            (&unknown, &["needs a name"]),
            (&format!("{unknown}#x"), &["no blob 0000"]),
            // The kernel reports this file's size as 0, so it looks like a file that grows while it is read.
            ("--file /proc/self/status", &["/proc/self/status", "changed while"]),
        ],
    );
    cluster.home.write("job.toml", "command = ['true']\nfiles = ['absent']");
    cluster.output("dev job.toml").refused(&["job.toml", "absent"]);
}

#[test]
fn bad_archives_are_refused_before_anything_is_sent() {
    let cluster = Cluster::start(1, "");
    random_file(&cluster, "data", 100_000);
    // The last archive has a header that declares a sparse file of 65 GiB.
    cluster.home.sh("tar czf whole.tgz data; head -c 50000 whole.tgz > cut.tgz; echo words > text.zip
        mkdir inner linked; (cd inner; tar cPf ../up.tar ../data); ln -s ../data linked/out
        tar cf link.tar -C linked out
        truncate -s 65G hole; tar cf - hole | head -c 10240 > huge.tar; rm hole");
    assert_refused(
        &cluster,
        &[
            ("--archive text.zip", &["text.zip", "not a zip"]),
            ("--archive cut.tgz", &["cut.tgz", "broken"]),
            ("--archive up.tar", &["up.tar", "../data", "leaves the folder"]),
            ("--archive link.tar", &["link.tar", "leaves the folder"]),
            ("--file linked", &["linked", "leaves the folder"]),
            ("--archive huge.tar", &["huge.tar", "64 GiB"]),
        ],
    );
}

#[test]
fn a_bad_archive_that_is_already_cached_fails_only_its_own_task() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("echo words > text; mkdir inner; cd inner; tar cPf ../up.tar ../text");
    for (name, cause) in [("text", "not a zip"), ("up.tar", "leaves the folder")] {
        let sum = cluster.ok(&format!("cache put {name}"));
        cluster.output(&format!("run --archive {}#env -- true", sum.trim_end())).exits(1).says(&[cause]);
    }
    assert_eq!(with_script(&cluster, "run --file text", "cat text"), "words\n");
    assert!(cluster.events("node_faulty").is_empty());
}

#[test]
fn a_file_that_changes_during_its_upload_is_named() {
    let cluster = Cluster::start(1, "");
    for change in ["echo other bytes | dd of=data bs=1 seek=5000000 conv=notrunc", "truncate -s 4M data"] {
        random_file(&cluster, "data", 5 * MIB);
        let stall = Stall::after(MIB / 2, &cluster.address("s1"));
        let servers = format!("{},{}", stall.address, cluster.address("s1"));
        let submission =
            cluster.with_env("ALLOT_SERVERS", &servers).call("submit --file data -- true").spawn();
        eventually("the upload has begun", || stall.is_reached());
        cluster.home.sh(change);
        drop(stall);
        submission.finish().refused(&["data", "changed while it was being read"]);
    }
    assert!(cluster.list("jobs").is_empty() && cluster.list("cache ls").is_empty());
}

#[test]
fn a_full_cache_refuses_files_and_outputs_and_spares_other_jobs() {
    let cluster = Cluster::start(1, "--cache-limit 1Mi").with_agents(1, 1);
    random_file(&cluster, "big", 2 * MIB);
    cluster.output("run --file big -- true").refused(&["big", "the cache is full"]);
    cluster.run("--output big", "touch big").exits(1).says(&["the cache is full"]);
    assert_eq!(cluster.task(1)["reason"], "outputs_not_saved");
    assert_eq!(stored(&cluster, "s1"), 0);

    cluster.home.write("small", "fits");
    assert_eq!(cluster.ok("run --file small -- cat small"), "fits");
}

#[test]
fn a_file_or_folder_larger_than_the_cache_is_refused_unread() {
    let cluster = Cluster::start(1, "--cache-limit 1Mi");
    // Hashing this much would outlast the test.
    cluster.home.sh("mkdir -p folder/inner; truncate -s 900G folder/inner/huge");
    for line in [
        "submit --file folder/inner/huge -- true",
        "run --file folder -- true",
        "cache put folder/inner/huge",
    ] {
        cluster.output(line).refused(&["folder", "900Gi", "larger than the whole cache"]);
    }
}

#[test]
fn a_server_that_cannot_write_says_so_and_carries_on() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("echo fine > data; cd s1/data/blobs; rmdir incoming; touch incoming");
    cluster
        .with_env("ALLOT_RETRY_FOR", "2s")
        .output("run --file data -- true")
        .refused(&["cannot upload data"]);
    cluster.ok("run -- true");
    assert!(cluster.list("cache ls").is_empty());

    cluster.home.sh("cd s1/data/blobs; rm incoming; mkdir incoming");
    assert_eq!(cluster.ok("run --file data -- cat data"), "fine\n");
}
