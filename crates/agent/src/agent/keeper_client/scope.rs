//! Starts the keeper in a systemd scope of its own, where systemd grants one.
//!
//! The scope's cgroup is delegated to the keeper, wherever the agent runs. It outlives the agent's unit, and at
//! shutdown systemd stops it while file systems are still mounted.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use super::clean_command;
use crate::keeper::has_systemd;

const PROPERTIES: [&str; 4] = [
    // This also makes `OOMPolicy=continue` the default, which systemd 252 does not let a scope name.
    "Delegate=yes",
    "TasksMax=infinity",
    // systemd signals every process in a scope. Only the keeper reacts to this signal, and it sends each task one
    // SIGTERM.
    "KillSignal=SIGURG",
    // The longest that a task's grace period can delay a shutdown.
    "TimeoutStopSec=10min",
];
/// A scope that starts after these units is stopped before them.
const AFTER: &str = "local-fs.target remote-fs.target network.target network-online.target nss-user-lookup.target autofs.service";
/// The variables by which `systemd-run` finds a user's service manager.
const USER_ENV: [&str; 2] = ["XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"];
/// How long systemd may take to answer.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for mounts that are under way, as they are at boot.
const MOUNT_WAIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A machine that runs containers may have thousands of mounts.
const MAX_MOUNTS: usize = 256;

/// The arguments of `systemd-run`.
pub struct Scope(Vec<String>);

impl Scope {
    /// Returns `None` if no scope can be had. The keeper then stays in the agent's cgroup.
    pub async fn find(keeper_command: &[OsString]) -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let cgroup = cgroup_to_leave(&memberships).filter(|_| has_systemd())?;
        let mut arguments = Vec::from(
            ["--scope", "--quiet", "--collect", "--no-ask-password", "--slice=allot.slice"].map(String::from),
        );
        arguments.push("--description=Allot keeper and tasks".into());
        arguments.extend(PROPERTIES.map(|property| format!("--property={property}")));
        if rustix::process::geteuid().is_root() {
            // A container that shares the host's /run has other process ids than the host's systemd.
            fs::read_to_string("/proc/1/comm").ok().filter(|name| name.trim_end() == "systemd")?;
            // systemd-run removes one level of backslashes from a list of units.
            let mounts = mounts().await.join(" ").replace('\\', r"\\");
            arguments.push(format!("--property=After={AFTER} {mounts}"));
            // The agent stops first, so that it does not start another keeper.
            arguments.extend(
                unit_of(cgroup).map(|unit| format!("--property=Before={}", unit.replace('\\', r"\\"))),
            );
        } else {
            let runtime_dir = std::env::var_os(USER_ENV[0])?;
            if !Path::new(&runtime_dir).join("systemd").is_dir() {
                return None;
            }
            arguments.push("--user".into());
        }

        let mut scope = Self(arguments);
        if keeper_command.iter().any(|word| word.as_encoded_bytes().contains(&b'$')) {
            // Only the releases that have this flag expand variables.
            scope.0.push("--expand-environment=no".into());
            if scope.try_out().await.is_ok() {
                return Some(scope);
            }
            scope.0.pop();
        }
        let tried = scope.try_out().await;
        tried.inspect_err(|error| tracing::warn!("systemd gives the keeper no scope: {error:#}")).ok()?;
        Some(scope)
    }

    /// Returns a command that enters a new scope, and then becomes `program`.
    pub fn command(&self, program: &OsStr) -> Command {
        let mut command = clean_command("systemd-run");
        command.envs(USER_ENV.iter().filter_map(|key| Some((key, std::env::var_os(key)?))));
        command.args(&self.0).arg(format!("--unit=allot-keeper-{:016x}", rand::random::<u64>()));
        command.arg("--").arg(program);
        command
    }

    /// With the keeper as the program, a refusal by systemd could not be told from the keeper's own failure.
    async fn try_out(&self) -> anyhow::Result<()> {
        output(&mut self.command(OsStr::new("true"))).await.map(drop)
    }
}

/// Returns this process's cgroup in the unified hierarchy, without which systemd does not wait for a scope to empty.
/// An agent that itself runs as a task must stay within that task's limits.
fn cgroup_to_leave(memberships: &str) -> Option<&str> {
    let unified = memberships.lines().find_map(|line| line.strip_prefix("0::"));
    unified.filter(|_| !memberships.contains("/task-"))
}

/// Returns the system's unit that contains a cgroup.
fn unit_of(cgroup: &str) -> Option<&str> {
    let name = cgroup.split('/').find(|name| !name.is_empty() && !name.ends_with(".slice"))?;
    let is_unit = name.ends_with(".service") || name.ends_with(".scope");
    // This scope is systemd itself, and is never stopped.
    (is_unit && name != "init.scope").then_some(name)
}

/// Lists the mount units. They are named one by one, since no target covers a mount with `nofail`.
async fn mounts() -> Vec<String> {
    let deadline = Instant::now() + MOUNT_WAIT;
    loop {
        let mut list = clean_command("systemctl");
        list.args(["list-units", "--type=mount", "--all", "--full", "--plain", "--no-legend"]);
        let (units, is_complete) = settled_mounts(&output(&mut list).await.unwrap_or_default());
        if is_complete || Instant::now() >= deadline {
            return units;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Leaves out the units that are waiting to start, since the scope would wait with them. Also returns whether there
/// were none.
fn settled_mounts(listing: &str) -> (Vec<String>, bool) {
    let mut units = Vec::new();
    let mut is_complete = true;
    for line in listing.lines() {
        // The columns are UNIT, LOAD, ACTIVE, SUB, JOB (which may be blank) and DESCRIPTION.
        match Vec::from_iter(line.split_whitespace())[..] {
            [_, _, _, _, "start", ..] => is_complete = false,
            [unit, "loaded", ..] => units.push(unit.to_owned()),
            _ => {}
        }
    }
    // Containers' mounts have the longest names.
    units.sort_by_key(String::len);
    units.truncate(MAX_MOUNTS);
    (units, is_complete)
}

async fn output(command: &mut Command) -> anyhow::Result<String> {
    let finished = timeout(TIMEOUT, command.kill_on_drop(true).output()).await;
    let output = finished.context("it does not answer")?.context("cannot run its tools")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_inside_a_task_or_without_the_unified_hierarchy_asks_for_no_scope() {
        assert_eq!(
            cgroup_to_leave("4:memory:/\n0::/system.slice/a.service\n"),
            Some("/system.slice/a.service")
        );
        assert_eq!(cgroup_to_leave("4:memory:/\n1:name=systemd:/system.slice/a.service\n"), None);
        assert_eq!(cgroup_to_leave("0::/allot.slice/allot-keeper-1.scope/allot-7-9/task-5\n"), None);
    }

    #[test]
    fn the_agents_unit_is_the_first_below_the_slices() {
        assert_eq!(unit_of("/system.slice/allot-agent.service/allot.self"), Some("allot-agent.service"));
        assert_eq!(
            unit_of("/user.slice/user-1.slice/user@1.service/app.slice/a.scope"),
            Some("user@1.service")
        );
        assert_eq!(["/", "/init.scope", "/custom"].map(unit_of), [None; 3]);
    }

    #[test]
    fn a_mount_that_is_under_way_is_left_out() {
        let listing = "mnt-big\\x2ddisk.mount loaded    active     mounted        /mnt/big-disk\n\
                       home.mount            loaded    inactive   dead           /home\n\
                       sysroot.mount         not-found inactive   dead           sysroot.mount\n";
        let units = Vec::from(["home.mount", r"mnt-big\x2ddisk.mount"].map(String::from));
        assert_eq!(settled_mounts(listing), (units.clone(), true));
        let booting = format!("{listing}nfs.mount loaded activating mounting start /nfs\n");
        assert_eq!(settled_mounts(&booting), (units, false));
    }
}
