//! Stops a directory's tasks and its keeper from outside, and records that they stopped with the machine.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use allot_model::End;
use anyhow::ensure;
use bytes::BytesMut;
use rustix::process::Signal;

use super::{orphans, temp_dirs};
use crate::directory::Directory;
use crate::journal::Record;
use crate::procfs::{Process, Status};
use crate::protocol::{self, Codec, KeeperRequest};
use crate::{previous_release, remove};

/// How long after the grace period the processes may take to die of SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The file, in the keeper's folder, that names the last boot whose tasks all ended as the machine shut down.
const STOPPED_BOOT: &str = "stopped-boot";

/// Stops every task of a directory whose agent has exited: SIGTERM, and SIGKILL after `grace`.
///
/// They are recorded as lost with their node, so they run again when the cluster resumes. This blocks
/// until they and the keeper are gone, and needs no keeper to be alive.
pub fn stop_tasks(dir: &Path, grace: Duration) -> anyhow::Result<()> {
    let directory = Directory::at(dir)?;
    if !directory.keeper().exists() {
        return Ok(());
    }
    let _agent_lock = directory.lock_for_agent()?;
    let began = Instant::now();
    let wait = || {
        sleep(POLL_INTERVAL);
        let in_time = began.elapsed() < grace.saturating_add(KILL_TIMEOUT);
        ensure!(in_time, "the keeper or some tasks of {} will not stop", dir.display());
        Ok(())
    };

    let _keeper_lock = loop {
        if let Some(lock) = directory.try_lock_for_keeper()? {
            break lock;
        }
        // A keeper that does not answer is starting or exiting. A keeper that does answer reads the request only
        // while the connection stays open.
        if let Ok((_connection, keeper)) = request_shutdown(&directory, grace) {
            while keeper.is_running() {
                wait()?;
            }
        } else {
            wait()?;
        }
    };

    let (mut journal, mut orphans) = orphans::recover(&directory)?;
    let mut signal = Signal::TERM;
    while !orphans.is_empty() {
        for (id, tag) in orphans.sweep(signal) {
            temp_dirs::places(&directory, id, tag).iter().for_each(|dir| remove::discard(dir));
            directory.mark_ended(id);
            journal.record(Record::Ended(id, End::NodeLost));
            // If this is not written, the next keeper records the same exit reason.
            let _ = journal.flush();
        }
        if began.elapsed() >= grace {
            signal = Signal::KILL;
        }
        wait()?;
    }
    Ok(())
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Call this once the last task is gone. If the machine is shutting down, it leaves proof for the next boot that no
/// task of this boot still runs, so that the servers need not wait for leases to expire.
///
/// A machine that keeps running leaves no proof, since an image of its disk may boot elsewhere while it runs new tasks.
pub fn record_machine_shutdown(directory: &Directory) -> anyhow::Result<()> {
    if !has_systemd() {
        return Ok(());
    }
    let state = Command::new("systemctl").arg("is-system-running").stdin(Stdio::null()).output()?;
    if state.stdout.trim_ascii() == b"stopping" {
        let mut file = File::create(directory.keeper().join(STOPPED_BOOT))?;
        file.write_all(directory.boot()?.as_bytes())?;
        file.sync_all()?;
    }
    Ok(())
}

/// Returns the boot that [`record_machine_shutdown`] last recorded, or an empty string.
pub fn stopped_boot(directory: &Directory) -> String {
    fs::read_to_string(directory.keeper().join(STOPPED_BOOT)).unwrap_or_default()
}

fn request_shutdown(directory: &Directory, grace: Duration) -> io::Result<(UnixStream, Process)> {
    let sockets = directory.socket_dir()?;
    let mut connection = UnixStream::connect(sockets.join(protocol::SOCKET))
        .or_else(|_| UnixStream::connect(sockets.join(previous_release::SOCKET)))?;
    let pid = rustix::net::sockopt::socket_peercred(&connection)?.pid;
    let keeper = Status::of(pid.as_raw_pid()).ok_or(io::ErrorKind::NotFound)?.process;
    let mut request = BytesMut::new();
    Codec::new(allot_model::format::FIRST).put(&mut request, &KeeperRequest::Shutdown { grace })?;
    connection.write_all(&request)?;
    Ok((connection, keeper))
}
