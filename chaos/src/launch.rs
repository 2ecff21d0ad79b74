//! Prepares a run, and starts its driver where it can leave nothing behind.
//!
//! As root the driver gets mount, network and pid namespaces of its own, so the kernel removes every process, mount,
//! loop device and link when it ends. It ends when its standard input does, which is when this process dies, however
//! that happens.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::options::{Options, Settings};
use crate::progress::note;
use crate::rig::STALL_LOCK;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const UNSHARE: [&str; 5] = ["--mount", "--net", "--pid", "--fork", "--mount-proc"];
/// The script of the namespaces' first process. It reaps orphans, and at the end waits until no disk is
/// stalled.
const INIT: &str = r#"mount -t tmpfs chaos /run && mount --make-shared /run && mount -t tmpfs chaos /dev/shm || exit
"$@"; status=$?; flock "$0" true; exit $status"#;

/// Returns the folder with the history.
pub fn launch(options: &Options) -> Result<PathBuf> {
    let this = std::env::current_exe()?;
    let seed = options.seed.unwrap_or_else(|| rand::random_range(0..1_000_000));
    let binary = options.binary.clone().map_or_else(build, Ok)?;
    let default = || Path::new(WORKSPACE).join(format!("target/chaos/{seed}-{}", std::process::id()));
    let out = options.out.clone().unwrap_or_else(default);
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    ensure!(fs::read_dir(&out)?.next().is_none(), "{} is not empty", out.display());
    let settings = Settings {
        seed,
        duration: options.duration,
        kinds: options.faults.clone(),
        servers: options.servers.as_deref().map(str::parse).transpose()?,
        binary: binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))?,
        out: out.canonicalize()?,
        isolated: may_isolate(),
    };
    note(format_args!("Seed {seed}; the history and logs go to {}", settings.out.display()));

    let mut command = Command::new(&this);
    if settings.isolated {
        command = Command::new("unshare");
        command.args(UNSHARE).args(["sh", "-c", INIT, STALL_LOCK]).arg(&this);
    }
    // The driver has its own process group, so Ctrl-C does not reach it and it can clean up.
    command.arg("drive").arg(serde_json::to_string(&settings)?).stdin(Stdio::piped()).process_group(0);
    let mut driver = command.spawn().context("cannot start the driver")?;
    let _lifeline = driver.stdin.take();
    ensure!(driver.wait()?.success(), "the run was not carried out; see {}", settings.out.display());
    Ok(settings.out)
}

fn may_isolate() -> bool {
    let mut probe = Command::new("unshare");
    probe.args(UNSHARE).args(["sh", "-c", INIT, STALL_LOCK, "ip", "link", "add", "type", "veth"]);
    probe.output().is_ok_and(|output| output.status.success())
}

/// Builds `allot` in this program's own profile.
fn build() -> Result<PathBuf> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(WORKSPACE).args(["build", "--package", "allot", "--bin", "allot"]);
    cargo.args(cfg!(not(debug_assertions)).then_some("--release"));
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo; give --binary")?;
    ensure!(output.status.success(), "cannot build allot");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let built = messages.flatten().filter_map(|message| Some(message["executable"].as_str()?.into())).last();
    built.context("cargo built no program")
}
