//! The shared cache: files on their way to tasks, and outputs on their way back.

mod bad_input;
mod failures;
mod inputs;
mod outputs;
mod retention;

use std::fs;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::harness::{Client, Cluster};

pub const UPLOADED: &str = "allot_cache_uploaded_bytes_total";
pub const MIB: u64 = 1 << 20;

/// Makes a file of random bytes, and returns its checksum.
pub fn random_file(client: &Client, name: &str, bytes: u64) -> String {
    client.home.sh(&format!("head -c {bytes} /dev/urandom > {name}"));
    checksum(client, name)
}

/// Returns a file's checksum, or an empty string if there is no such file.
pub fn checksum(client: &Client, name: &str) -> String {
    client.home.sh(&format!("sha256sum < {name} | cut -c -64")).trim_end().into()
}

/// Runs `allot LINE` with a script that runs in the task's own directory, and returns what was printed.
#[track_caller]
pub fn with_script(client: &Client, line: &str, script: &str) -> String {
    client.call(line).args(["--", "sh", "-ec", script]).output().ok()
}

#[track_caller]
pub fn submit(client: &Client, flags: &str, script: &str) -> u64 {
    with_script(client, &format!("submit {flags}"), script).trim_end().parse().unwrap()
}

/// Submits and cancels a job with a new file, which leaves a blob that may be evicted.
#[track_caller]
pub fn use_once(client: &Client, name: &str) {
    let job = submit(client, &format!("--pool none --file {name}"), "true");
    client.ok(&format!("cancel {job}"));
}

/// Returns a blob's entry in `cache ls`, or null.
#[track_caller]
pub fn listed(client: &Client, sum: &str) -> serde_json::Value {
    client.list("cache ls").into_iter().find(|blob| blob["sha256"] == sum).unwrap_or_default()
}

pub fn copy_on(server: &str, sum: &str) -> String {
    format!("{server}/data/blobs/{sum}")
}

/// Makes a server's copy unreadable, as a failing disk would, until the function that this returns is called.
pub fn make_unreadable(cluster: &Cluster, server: &str, sum: &str) -> impl FnOnce() + use<> {
    // A link to a folder can be opened and removed, but not read.
    let copy = copy_on(server, sum);
    cluster.home.sh(&format!("mkdir target; mv {copy} intact; ln -s $PWD/target {copy}"));
    let home = cluster.home.clone();
    // The two are swapped in one step, since a read in between would find no copy at all.
    move || renameat_with(CWD, home.path("intact"), CWD, home.path("target"), RenameFlags::EXCHANGE).unwrap()
}

/// Counts the files in a server's blob store, including partial uploads.
pub fn stored(cluster: &Cluster, server: &str) -> usize {
    let folders = ["blobs", "blobs/incoming"].map(|name| cluster.home.path(&format!("{server}/data/{name}")));
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    entries.filter(|entry| entry.path().is_file()).count()
}

/// How often an agent has logged that it `did` something to a blob.
fn times(cluster: &Cluster, node: &str, did: &str, sum: &str) -> usize {
    cluster.home.read(&format!("{node}/log")).matches(&format!("{did} blob {sum}")).count()
}
