//! Brings a development cluster up, and takes it down.

use std::path::Path;
use std::time::{Duration, Instant};

use allot_api::Client;
use allot_model::NodeState;
use anyhow::{Context, Result, ensure};
use tokio::time::{sleep, timeout};

use super::Shape;
use super::home::{Home, Plan};
use super::members::{Member, Members};
use super::pointer::{Pointer, running_client_file};
use crate::connection::{self, Connection};
use crate::daemon::LocalNodes;
use crate::files;
use crate::show::{self, amounts, note, plural, shell_words};

/// The folder of the provider `local`, and the servers' file in it.
const BOUGHT_NODES: &str = "bought";
const SERVER_FILE: &str = "server.toml";
const POLL_PERIOD: Duration = Duration::from_millis(5);
const AGENTS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cluster {
    home: Home,
    plan: Plan,
    members: Members,
    pointer: Option<Pointer>,
    ready: bool,
}

impl Cluster {
    /// Takes the directory and settles what to run in it, but starts nothing.
    pub fn plan(dir: Option<&Path>, shape: &Shape) -> Result<Self> {
        let mut home = Home::open(dir)?;
        let plan = home.plan(shape)?;
        Ok(Self { members: Members::new(home.lock())?, home, plan, pointer: None, ready: false })
    }

    /// Returns once jobs can run, and the user's clients can find it.
    pub async fn start(&mut self, queues: Option<&str>) -> Result<Client> {
        let began = Instant::now();
        let client = self.start_unannounced(queues).await?;
        self.pointer = Pointer::publish(&self.home.client_file())
            .inspect_err(|error| show::warn(&[format!("clients will need ALLOT_CONFIG: {error:#}")]))
            .ok();
        self.ready = true;
        note!(
            "Cluster ready in {:.2}s: {}, and {} with {} each",
            began.elapsed().as_secs_f64(),
            plural(client.servers().count() as u64, "server"),
            plural(self.plan.agents, "agent"),
            amounts(&self.plan.resources)
        );
        Ok(client)
    }

    pub fn dir(&self) -> &Path {
        self.home.path()
    }

    /// An admin's.
    pub fn token(&self) -> &str {
        &self.plan.token
    }

    pub async fn start_unannounced(&mut self, queues: Option<&str>) -> Result<Client> {
        let urls = self.plan.urls();
        let client = Client::new(&urls)?.with_token(&self.plan.token)?;

        self.set_up_provider(&urls)?;
        for (position, name) in self.plan.server_names().enumerate() {
            self.members.start(self.server(name, position))?;
        }
        let cluster = self.members.unless_one_dies(found(&client, &self.plan)).await?;
        self.plan.cluster = Some(cluster);
        self.home.save(&self.plan)?;

        for name in self.plan.agent_names() {
            self.members.start(self.agent(name, &urls))?;
        }
        self.members.unless_one_dies(prepare(&client, &self.plan, queues)).await?;
        self.members.keep_alive();

        files::write_private(&self.home.client_file(), connection::client_file(&urls, &self.plan.token))?;
        self.home.keep();
        Ok(client)
    }

    /// How to use the cluster from another terminal.
    pub fn directions(&self, link: &str) -> String {
        let file = self.home.client_file();
        let program = program();
        let found =
            Connection::find().is_ok_and(|connection| connection.token.as_ref() == Some(&self.plan.token));
        let setting = if found && running_client_file().as_ref() == Some(&file) {
            String::new()
        } else {
            format!("  export ALLOT_CONFIG={}\n", shell_words(&[file.to_string_lossy()]))
        };
        format!(
            "  servers    {}\n  files      {}\n  dashboard  {link}\n\nTry it from another terminal; Ctrl-C here stops it.\n\
             {setting}  {program} run -- echo hello\n  {program} nodes",
            self.plan.urls().join(" "),
            self.home.path().display()
        )
    }

    pub async fn stop(self) -> Result<()> {
        drop(self.pointer);
        let bought = LocalNodes(self.home.path().join(BOUGHT_NODES));
        let stopped = self.members.stop().await.and(bought.delete_all());
        if self.ready && self.home.is_kept() {
            note!(
                "Stopped. Resume it with: {} dev --dir {}",
                program(),
                shell_words(&[self.home.path().to_string_lossy()])
            );
        }
        stopped
    }

    /// Gives the servers the provider `local`.
    fn set_up_provider(&self, urls: &[String]) -> Result<()> {
        let dir = self.home.path().join(BOUGHT_NODES);
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        files::write_private(&dir.join("client.toml"), connection::client_file(urls, &self.plan.token))?;
        let mut command = vec![
            std::env::current_exe()?.display().to_string(),
            "provider".into(),
            format!("--dir={}", dir.display()),
            format!("--client={}", dir.join("client.toml").display()),
            format!("--follows={}", std::process::id()),
        ];
        command.extend(as_this_user());
        files::write_private(
            &dir.join(SERVER_FILE),
            format!("providers.local = {}\n", toml::Value::from(command)),
        )
    }

    fn server(&self, name: String, position: usize) -> Member {
        let mut flags = vec![
            format!("--config={}", self.home.path().join(BOUGHT_NODES).join(SERVER_FILE).display()),
            format!("--listen=127.0.0.1:{}", self.plan.ports.client[position]),
            format!("--peer-listen=127.0.0.1:{}", self.plan.ports.peer[position]),
        ];
        flags.extend(self.plan.cluster.iter().map(|id| format!("--cluster={id}")));
        Member { dir: self.home.path().join(&name), name, flags, agent_token: None }
    }

    fn agent(&self, name: String, urls: &[String]) -> Member {
        // Each agent would otherwise find the machine's GPUs, and offer the same ones.
        let mut flags = vec![
            format!("--servers={}", urls.join(",")),
            format!("--resources=gpu=0,{}", self.plan.resources),
            "--address=127.0.0.1".into(),
        ];
        flags.extend(as_this_user());
        Member { dir: self.home.path().join(&name), name, flags, agent_token: Some(self.plan.token.clone()) }
    }
}

/// This program as it was called, which under `cargo run` is not on the PATH.
fn program() -> String {
    shell_words(&[std::env::args_os().next().unwrap_or_else(|| "allot".into()).to_string_lossy()])
}

/// Waits for every server to answer, founds their cluster if there is none yet, and returns its id.
async fn found(client: &Client, plan: &Plan) -> Result<String> {
    // The client's own back-off would sleep through a part of the start.
    let eager = client.clone().retrying_for(Duration::ZERO);
    let deadline = Instant::now() + Client::RETRY_FOR;
    let identities = loop {
        match eager.identify().await {
            Ok(identities) => break identities,
            Err(_) if Instant::now() < deadline => sleep(POLL_PERIOD).await,
            Err(error) => return Err(error).context("a server did not come up"),
        }
    };
    for (identity, name) in identities.iter().zip(plan.server_names()) {
        ensure!(identity.name == name, "server {} has taken the port of {name}", identity.name);
    }
    match &plan.cluster {
        Some(id) => Ok(id.clone()),
        None => Ok(client.init(&connection::login_name(), &plan.token).await?),
    }
}

/// Applies the queues and waits for the agents.
async fn prepare(client: &Client, plan: &Plan, queues: Option<&str>) -> Result<()> {
    if let Some(file) = queues {
        show::warn(&client.apply_queues(file, false).await?.warnings);
    }
    let mut awaited: Vec<_> = plan.agent_names().collect();
    let joined = timeout(AGENTS_TIMEOUT, async {
        loop {
            let nodes = client.nodes().all().await?;
            let ready: Vec<_> = nodes.iter().filter(|node| node.state == NodeState::Ready).collect();
            awaited.retain(|name| !ready.iter().any(|node| *node.name == **name));
            if awaited.is_empty() {
                return Ok(());
            }
            sleep(POLL_PERIOD).await;
        }
    });
    joined
        .await
        .with_context(|| format!("{} did not join the cluster in {AGENTS_TIMEOUT:?}", awaited.join(", ")))?
}

/// The flag that an agent needs to run tasks as the user who started it.
fn as_this_user() -> Option<String> {
    rustix::process::geteuid().is_root().then(|| "--task-user=root".into())
}
