use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use allot_model::{Resource, Resources, check_identifier, format_amount};
use allot_scheduler::provider::{Action, Request, VERSION};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::connection::Connection;
use crate::dev_registry::SERVER_UID_VARIABLE;
use crate::files;

/// Provision nodes as agents on this machine, to try out autoscaling
///
/// The leader runs this provider with a request on standard input. `allot dev` configures it under the name
/// `local`. Its agents offer the resources in the pool's `node` setting, whatever the machine really has.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot provider --dir nodes < request.json

In a server's configuration:
  providers.local = [\"/usr/local/bin/allot\", \"provider\", \"--dir\", \"/var/lib/allot/nodes\"]")]
pub struct Provider {
    /// The directory in which each node gets a subdirectory
    #[arg(long)]
    dir: PathBuf,
    /// A client configuration file that lists the servers [default: found as a client finds it]
    #[arg(long, value_name = "FILE")]
    client: Option<PathBuf>,
    /// The account under which tasks run, as for `allot agent`
    #[arg(long, value_name = "NAME")]
    task_user: Option<String>,
    /// Run every user's tasks even if the agents cannot separate users, as for `allot agent`
    #[arg(long)]
    shared: bool,
    /// Stop the agents when the process with this id exits
    #[arg(long, hide = true)]
    follows: Option<i32>,
}

/// A directory of agents. Each agent keeps its `lock` file locked while it runs, so the pid of an agent that
/// has exited is never signalled.
pub struct LocalNodes(pub PathBuf);

impl Provider {
    pub fn run(self) -> Result<()> {
        let request: Request =
            serde_json::from_reader(std::io::stdin().lock()).context("the request is invalid")?;
        ensure!(request.version == VERSION, "version {} of the protocol is unknown", request.version);
        request.nodes.iter().try_for_each(|name| check_identifier("node", name))?;
        let nodes = files::absolute(&self.dir)?;
        for name in &request.nodes {
            let dir = nodes.join(&**name);
            match request.action {
                Action::Create => {
                    self.create(&dir, name, &request).with_context(|| format!("cannot start {name}"))?
                }
                Action::Delete => {
                    LocalNodes::delete(&dir).with_context(|| format!("cannot delete {name}"))?
                }
            }
        }
        Ok(())
    }

    fn create(&self, dir: &Path, name: &str, Request { pool, node, tokens, .. }: &Request) -> Result<()> {
        fs::create_dir_all(dir)?;
        let lock = File::create(dir.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked?,
        }
        let connection = match &self.client {
            Some(path) => Connection::load(path)?,
            None => Connection::find()?,
        };
        let offered: Resources = node.resources.parse()?;
        // Zeros are written too, because the agent would otherwise detect the machine's resources.
        let mut resources =
            BTreeMap::from([Resource::Cpu, Resource::Memory, Resource::Gpu].map(|it| (it, 0)));
        resources.extend(offered.iter());
        let resources = resources.iter().map(|(it, amount)| (it.to_string(), format_amount(it, *amount)));
        let token = tokens.get(name).context("the request has no token for it")?;
        let settings = json!({
            "name": name, "dir": "data", "address": "127.0.0.1", "pool": pool,
            "resources": BTreeMap::from_iter(resources), "labels": node.labels, "taints": node.taints,
        });
        let config = dir.join("agent.toml");
        files::write_private(&config, connection.to_file(token)? + &toml::to_string(&settings)?)?;

        let log = File::options().create(true).append(true).open(dir.join("log"))?;
        let mut agent = Command::new(std::env::current_exe()?);
        agent.args(["agent", "--config"]).arg(config);
        agent.args(self.task_user.iter().map(|name| format!("--task-user={name}")));
        agent.args(self.shared.then_some("--shared"));
        agent.args(self.follows.map(|pid| format!("--follows={pid}")));
        // Variables inherited from the server would override the agent's file.
        let is_setting = |name: &str| {
            name.starts_with("ALLOT_") && !["ALLOT_LOG", SERVER_UID_VARIABLE].contains(&name)
                || name == "CUDA_VISIBLE_DEVICES"
        };
        let inherited = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_setting));
        agent.env_clear().envs(inherited);
        let pid = agent.stdin(lock).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?.id();
        files::write_private(&dir.join("pid"), format!("{pid}\n"))
    }
}

impl LocalNodes {
    pub fn delete_all(&self) -> Result<()> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().is_dir()).try_for_each(|entry| Self::delete(&entry.path()))
    }

    fn delete(dir: &Path) -> Result<()> {
        let lock = match File::open(dir.join("lock")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            lock => lock?,
        };
        if lock.try_lock().is_err() {
            let pid = fs::read_to_string(dir.join("pid")).unwrap_or_default();
            let pid = pid.trim().parse().ok().and_then(Pid::from_raw);
            // The agent may already be exiting, because its node was removed from the cluster.
            let _ = pid.map(|pid| kill_process(pid, Signal::KILL));
            lock.lock()?;
        }
        allot_agent::stop_tasks(&dir.join("data"), Duration::ZERO)?;
        Ok(allot_agent::remove_tree(dir)?)
    }
}
