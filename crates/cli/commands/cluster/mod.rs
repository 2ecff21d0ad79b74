//! `allot cluster`: initialising a cluster, showing its status, and the list of the other operator commands.

mod archive;
mod backups;
mod certs;
mod servers;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use allot_api::{SigningKey, new_token};
use allot_model::{Digest, ServerRole, ServerView};
use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use crate::connection::{self, Connection, connect};
use crate::show::{self, Cell, Format, Listing, Row, left, note, optional, printable, right, say};

/// Initialise a cluster, change its servers, or back it up
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot cluster certs s1 s2 s3
  allot cluster init --ca certs/ca.pem s1:7340 s2:7340 s3:7340
  allot cluster status
  allot cluster add s4:7340
  allot cluster backup allot.tar")]
pub struct Cluster {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Certs(certs::Certs),
    /// Initialise a cluster from new servers, and print its first admin's token
    ///
    /// The first server wants proof that it is yours. That is the CA's key, if it is beside --ca as ca.key is
    /// beside ca.pem; or, on loopback, that you are the server's user or root; or else --key.
    #[command(
        after_help = "Example:\n  export ALLOT_TOKEN=$(allot cluster init --ca certs/ca.pem s1:7340 s2:7340 s3:7340)"
    )]
    Init {
        /// Each server's address for clients [default: the configured servers]
        #[arg(value_name = "URL", value_delimiter = ',')]
        servers: Vec<String>,
        /// The first admin's name [default: your login]
        #[arg(long)]
        user: Option<String>,
        /// The CA certificates with which to verify the servers [env: ALLOT_CA] [default: the system's]
        #[arg(long, value_name = "FILE")]
        ca: Option<PathBuf>,
        /// The private key of the first server's certificate or of its CA, or the cluster.key in its directory.
        /// The key is not sent [default: the CA's key beside --ca]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Show the servers, and which of them is the leader
    #[command(after_help = "Example:\n  allot cluster status --json | jq -r .leader")]
    Status,
    Add(servers::Add),
    Remove(servers::Remove),
    Transfer(servers::Transfer),
    /// Check that every server has the same state
    ///
    /// The exit code is 1 if a server's state differs, or if a server does not answer.
    #[command(after_help = "Example:\n  allot cluster verify")]
    Verify,
    Backup(backups::Backup),
    Restore(backups::Restore),
    Recover(backups::Recover),
}

impl Cluster {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        match self.action {
            Action::Certs(command) => command.run(format),
            Action::Init { servers, user, ca, key } => {
                init(servers, ca, key, &user.unwrap_or_else(connection::login_name), format).await
            }
            Action::Status => status(format).await,
            Action::Add(command) => command.run(format).await,
            Action::Remove(command) => command.run(format).await,
            Action::Transfer(command) => command.run(format).await,
            Action::Verify => verify(format).await,
            Action::Backup(command) => return command.run(format).await,
            Action::Restore(command) => command.run(format).await,
            Action::Recover(command) => command.run(format),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

async fn init(
    servers: Vec<String>,
    ca: Option<PathBuf>,
    key: Option<PathBuf>,
    user: &str,
    format: Format,
) -> Result<()> {
    let servers = Some(servers).filter(|servers| !servers.is_empty());
    let given = Connection { servers, ca, ..Connection::default() };
    let known = match Connection::find() {
        // ALLOT_CONFIG may name a file that the user has yet to write.
        Err(_) if given.servers.is_some() => Connection::from_variables(),
        found => found,
    };
    let connection = given.or(known?);
    let hint = "name the new servers, as in `allot cluster init s1:7340 s2:7340 s3:7340`";
    connection.servers().ok().context(hint)?;
    let client = connection.anonymous_client()?;
    let key = match key {
        Some(path) => Some(SigningKey::read(&path)?),
        None => connection.ca.as_ref().and_then(|ca| SigningKey::read(&ca.with_extension("key")).ok()),
    };
    let token = new_token();
    let cluster = client.init_with_key(user, &token, key.as_ref()).await.inspect_err(|error| {
        // Without the token, there might be a cluster that nobody can sign in to.
        if error.outcome_unknown() {
            note!("if the cluster was initialised after all, its admin's token is {token}");
        }
    })?;
    if format.json {
        return show::json(&json!({ "cluster": cluster, "token": token }));
    }
    say!("{token}")?;
    let servers = Some(client.servers().map(str::to_owned).collect());
    note!(
        "Initialised cluster {cluster}. The token is that of its admin, {user}, and is shown only this once.\n\
         To use it, put this in {}:\n\n{}",
        connection::describe_user_file(),
        Connection { servers, ..connection }.to_file("THE TOKEN")?
    );
    Ok(())
}

async fn status(format: Format) -> Result<()> {
    let cluster = connect()?.cluster().await?;
    if format.json {
        return show::json(&cluster);
    }
    let id = &cluster.id;
    match cluster.leader.as_deref().map(printable) {
        Some(leader) => say!("Cluster {id}, at version {}, led by {leader}\n", cluster.version)?,
        None => say!("Cluster {id} has no leader: it needs a majority of its servers\n")?,
    }
    Listing::print(&cluster.servers, format, "no servers")?;
    for server in cluster.servers.iter().filter(|server| server.clock_is_wrong) {
        say!(
            "\nThe clock of {} is {}. The server goes by the cluster time instead.",
            printable(&server.name),
            optional(clock(server))
        )?;
    }
    if cluster.deletion_delay_seconds > 0 {
        say!(
            "\nDeletion by age runs {} late, because no majority of the servers' clocks confirms the time.",
            show::span(Duration::from_secs(cluster.deletion_delay_seconds))
        )?;
    }
    Ok(())
}

fn clock(server: &ServerView) -> Option<String> {
    let seconds = server.clock_offset_seconds?;
    if !server.clock_is_wrong {
        return Some("ok".into());
    }
    let distance = show::span(Duration::from_secs(seconds.abs().round() as u64));
    Some(format!("{distance} {}", if seconds > 0.0 { "ahead" } else { "behind" }))
}

impl Row for ServerView {
    fn cells(&self) -> Vec<Cell> {
        vec![
            left("NAME", &self.name),
            left("ROLE", self.role).red_if(self.role == ServerRole::Unreachable),
            left("ADDRESS", &self.address),
            left("PEER ADDRESS", &self.peer_address),
            right("APPLIED", optional(self.applied)),
            right("BEHIND", optional(self.behind)),
            left("CLOCK", optional(clock(self))).red_if(self.clock_is_wrong),
            left("RELEASE", optional(self.release.as_ref())),
        ]
    }
}

#[derive(Serialize)]
struct ServerDigest {
    name: String,
    digest: Option<Digest>,
}

async fn verify(format: Format) -> Result<()> {
    let verification = connect()?.verify().await?;
    let servers =
        Vec::from_iter(verification.servers.into_iter().map(|(name, digest)| ServerDigest { name, digest }));
    let digests = std::collections::BTreeSet::from_iter(servers.iter().flat_map(|server| server.digest));
    let unreachable =
        Vec::from_iter(servers.iter().filter(|server| server.digest.is_none()).map(|server| &*server.name));
    if format.json {
        let agree = digests.len() == 1 && unreachable.is_empty();
        show::json(&json!({ "index": verification.index, "agree": agree, "servers": servers }))?;
    } else {
        Listing::print(&servers, format, "no servers")?;
    }
    if digests.len() > 1 {
        bail!("the servers' states differ at entry {}", verification.index);
    }
    if !unreachable.is_empty() {
        bail!("no digest came from {}", unreachable.join(", "));
    }
    if !format.json {
        note!("The servers agree at entry {}.", verification.index);
    }
    Ok(())
}

impl Row for ServerDigest {
    fn cells(&self) -> Vec<Cell> {
        vec![left("NAME", &self.name), left("DIGEST", optional(self.digest))]
    }
}
