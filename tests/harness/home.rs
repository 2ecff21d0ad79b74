//! A test's directory, and the processes that belong to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::eventually_some;

const LOG_LINES_SHOWN: usize = 40;
/// How deep to look for logs: enough for `cluster/n1/data/keeper/log`.
const LOG_DEPTH: usize = 5;
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// The `HOME` and working directory of all that a test starts.
///
/// Dropping it kills whatever is left. It prints the logs if the test failed, and fails the test if a
/// log holds a panic.
pub struct Home {
    path: PathBuf,
    _dir: TempDir,
}

impl Home {
    pub fn new() -> Self {
        let dir = TempDir::with_prefix("allot-test-").unwrap();
        Self { path: dir.path().canonicalize().unwrap(), _dir: dir }
    }

    pub fn root(&self) -> &Path {
        &self.path
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Runs a script here, without Allot, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.path).output().unwrap();
        assert!(output.status.success(), "`{script}` failed:\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn touch(&self, name: &str) {
        self.write(name, "");
    }

    /// Returns a file's text, or an empty string if there is no such file.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(str::to_owned).collect()
    }

    /// Waits for a process's id to be written to a file.
    #[track_caller]
    pub fn pid(&self, name: &str) -> u32 {
        eventually_some(&format!("{name} holds a pid"), || self.read(name).strip_suffix('\n')?.parse().ok())
    }

    /// Lists the live processes that this test started, directly or not. Keepers and tasks leave their
    /// parents and sessions, but all inherit `HOME`, and no other process has this value of it.
    pub fn processes(&self) -> Vec<u32> {
        let mark = format!("HOME={}", self.path.display());
        let is_ours = |pid: &u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes())
        };
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_ours).collect()
    }

    fn kill_all(&self) {
        let began = Instant::now();
        let mut empty_scans = 0;
        // A process shows no environment during `exec`, so one empty scan is not enough.
        while empty_scans < 2 && began.elapsed() < KILL_TIMEOUT {
            let left = self.processes();
            empty_scans = if left.is_empty() { empty_scans + 1 } else { 0 };
            for pid in left {
                signal(pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.kill_all();
        for path in logs_under(&self.path, LOG_DEPTH) {
            let log = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
            if !std::thread::panicking() {
                assert!(!log.contains("panicked"), "a panic in {}:\n{log}", path.display());
            } else if !log.is_empty() {
                let lines: Vec<_> = log.lines().collect();
                let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
                eprintln!("--- {}\n{}", path.display(), tail.join("\n"));
            }
        }
    }
}

fn logs_under(dir: &Path, depth: usize) -> Vec<PathBuf> {
    let mut logs = Vec::new();
    for path in fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() && depth > 1 {
            logs.extend(logs_under(&path, depth - 1));
        } else if path.is_file() && path.ends_with("log") {
            logs.push(path);
        }
    }
    logs.sort();
    logs
}

/// Sends a signal, and does nothing if the process has exited.
pub fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal);
}

/// A zombie does not count as alive, since a container may have no process that reaps it.
pub fn is_alive(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| !fields.starts_with(['Z', 'X']))
}
