//! Who may use a blob, and how long it is kept.

use serde_json::json;

use super::{MIB, UPLOADED, checksum, copy_on, listed, random_file, submit, use_once};
use crate::harness::{Cluster, Stall, eventually};

#[test]
fn a_checksum_grants_nothing_until_its_bytes_are_uploaded_or_public() {
    let cluster = Cluster::start(1, "");
    let [ana, bob, eve] = ["ana", "bob", "eve"].map(|name| cluster.user(name));
    let sum = random_file(&cluster, "secret", 1000);
    let by_sum = format!("submit --file sha256:{sum}#x -- true");
    let unknown = bob.output(&by_sum).exits(1).stderr;

    assert_eq!(ana.ok("cache put secret"), format!("sha256:{sum}\n"));
    ana.ok(&by_sum);
    assert_eq!(bob.output(&by_sum).exits(1).stderr, unknown);
    bob.output(&format!("cache rm {sum}")).refused(&["no blob"]);
    assert!(bob.list("cache ls").is_empty());
    bob.output(&format!("cache get {sum} stolen")).refused(&["no blob"]);
    assert!(!cluster.home.path("stolen").exists());

    bob.ok("submit --file secret -- true");
    assert_eq!(cluster.metric("s1", UPLOADED), 2000.0);
    bob.ok(&by_sum);

    eve.output(&by_sum).refused(&["no blob"]);
    ana.ok("cache put secret --public");
    eve.ok(&by_sum);
    assert_eq!(listed(&eve, &sum)["public"], true);
    assert_eq!(listed(&eve, &sum)["owners"], json!(["ana"]));
    assert!(cluster.ok("cache ls").contains(" ana,bob "));
    eve.ok(&format!("cache get sha256:{sum} shared"));
    assert_eq!(checksum(&cluster, "shared"), sum);
    eve.output(&format!("cache rm {sum}")).refused(&["not uploaded"]);
    ana.ok("cache put secret");
    eve.output(&by_sum).refused(&["no blob"]);
}

#[test]
fn blobs_are_put_listed_and_removed() {
    let cluster = Cluster::start(1, "");
    let [one, two] = ["one", "two"].map(|name| random_file(&cluster, name, 2048));
    use_once(&cluster.user("ana"), "one");
    // An admin may use ana's blob, but must send its bytes to pin it.
    assert_eq!(cluster.ok("cache put one two one"), format!("sha256:{one}\nsha256:{two}\nsha256:{one}\n"));
    assert_eq!(cluster.json("cache put two"), json!([{ "path": "two", "sha256": two }]));
    let job = submit(&cluster, "--file one", "true");
    let blob = listed(&cluster, &one);
    assert_eq!(json!([blob["size"], blob["references"], blob["pinned"]]), json!([2048, 1, true]));
    let table = cluster.ok("cache ls");
    assert!([&two, "2Ki", "pinned", "two"].iter().all(|part| table.contains(part)), "{table}");

    cluster.output(&format!("cache rm {one} sha256:{two}")).exits(1).says(&["in use by 1 live job"]);
    assert!(listed(&cluster, &two).is_null());
    cluster.ok(&format!("cancel {job}"));
    assert_eq!(cluster.json(&format!("cache rm {one}")), json!({ "removed": [one] }));
    assert!(cluster.list("cache ls").is_empty());
    cluster.output("cache rm abc").refused(&["64 hexadecimal digits"]);
}

#[test]
fn get_writes_an_ordinary_file_and_keeps_a_link() {
    let cluster = Cluster::start(1, "");
    cluster.home.sh("echo new > data; echo old > real; ln -s real link; mkdir folder");
    let sum = checksum(&cluster, "data");
    cluster.ok("cache put data");
    let saved = cluster.json(&format!("cache get {sum} copy"));
    assert_eq!(saved, json!({ "path": "copy", "sha256": sum, "size": 4 }));
    assert_eq!(cluster.home.sh("stat -c %a copy"), cluster.home.sh("stat -c %a data"));
    cluster.ok(&format!("cache get {sum} link"));
    assert_eq!(cluster.home.sh("readlink link; cat real copy"), "real\nnew\nnew\n");
    cluster.output(&format!("cache get {sum} folder")).refused(&["is a folder"]);
    cluster.output(&format!("cache get {sum} nowhere/copy")).refused(&["cannot write nowhere/copy"]);
}

#[test]
fn eviction_takes_the_least_recently_used_and_spares_what_is_kept() {
    let cluster = Cluster::start(1, "--cache-limit 4Mi");
    let [pinned, needed, old, recent, new, newer] =
        ["pinned", "needed", "old", "recent", "new", "newer"].map(|name| random_file(&cluster, name, MIB));
    cluster.ok("cache put pinned");
    let waiting = submit(&cluster, "--file needed", "true");
    for name in ["recent", "old", "recent"] {
        use_once(&cluster, name);
    }

    cluster.ok("cache put new");
    eventually("the oldest is evicted", || listed(&cluster, &old).is_null());
    assert!(!listed(&cluster, &recent).is_null());
    cluster.ok("cache put newer");
    eventually("the next is evicted", || listed(&cluster, &recent).is_null());
    eventually("both are counted", || cluster.metric("s1", "allot_cache_evictions_total") == 2.0);

    cluster.output("submit --file old -- true").refused(&["the cache is full", "old"]);
    assert!([pinned, needed, new, newer].iter().all(|sum| !listed(&cluster, sum).is_null()));
    cluster.ok(&format!("cancel {waiting}"));
    cluster.ok("submit --file old -- true");
}

#[test]
fn an_unused_blob_goes_with_age() {
    let cluster = Cluster::start(1, "--keep-blobs-for 1s");
    let [pinned, needed, idle] = ["pinned", "needed", "idle"].map(|name| random_file(&cluster, name, 100));
    cluster.ok("cache put pinned");
    submit(&cluster, "--file needed", "true");
    use_once(&cluster, "idle");
    eventually("it is evicted", || listed(&cluster, &idle).is_null());
    assert!([pinned, needed].iter().all(|sum| !listed(&cluster, sum).is_null()));
    eventually("its file is gone", || !cluster.home.path(&copy_on("s1", &idle)).exists());
}

#[test]
fn a_blob_that_goes_just_before_its_job_arrives_is_sent_again() {
    let cluster = Cluster::start(1, "");
    let sum = random_file(&cluster, "data", 100);
    cluster.ok("cache put data");
    // The proxy passes the client's query about the blob, and stalls the long submission that follows.
    let stall = Stall::after(20_000, &cluster.address("s1"));
    let client = cluster.with_env("ALLOT_SERVERS", &format!("{},{}", stall.address, cluster.address("s1")));
    let submission = client.call("submit --file data -- echo").args(["x".repeat(50_000)]).spawn();
    eventually("the job is on its way", || stall.is_reached());
    cluster.ok(&format!("cache rm {sum}"));
    drop(stall);
    assert_eq!(submission.finish().ok(), "1\n");
    assert_eq!(listed(&cluster, &sum)["references"], 1);
}
