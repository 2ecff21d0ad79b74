//! `cluster`: founding one, seeing how it is, and the list of what else an operator does to it.

mod archive;
mod backups;
mod certs;
mod servers;

use std::path::PathBuf;
use std::process::ExitCode;

use allot_api::new_token;
use allot_model::{Digest, ServerRole, ServerView};
use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use crate::connection::{self, Connection, connect};
use crate::show::Column::{Left, Right};
use crate::show::{self, Cell, Column, Format, Listing, Row, note, say};

/// Found a cluster, change its servers, or back it up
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
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    Certs(certs::Certs),
    /// Join new servers into a cluster, and print its first admin's token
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
        /// The authorities that may vouch for the servers [env: ALLOT_CA] [default: the system's]
        #[arg(long, value_name = "FILE")]
        ca: Option<PathBuf>,
    },
    /// Show the servers, and which of them leads
    #[command(after_help = "Example:\n  allot cluster status --json | jq -r .leader")]
    Status,
    Add(servers::Add),
    Remove(servers::Remove),
    Transfer(servers::Transfer),
    /// Check that every server holds the same state
    ///
    /// The exit code is 1 if one differs or does not answer.
    #[command(after_help = "Example:\n  allot cluster verify")]
    Verify,
    Backup(backups::Backup),
    Restore(backups::Restore),
    Recover(backups::Recover),
}

impl Cluster {
    pub async fn run(self) -> Result<ExitCode> {
        let format = self.format;
        match self.action {
            Action::Certs(command) => command.run(format),
            Action::Init { servers, user, ca } => {
                init(servers, ca, &user.unwrap_or_else(connection::login_name), format).await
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

async fn init(servers: Vec<String>, ca: Option<PathBuf>, user: &str, format: Format) -> Result<()> {
    let given = Connection {
        servers: Some(servers).filter(|servers| !servers.is_empty()),
        ca,
        ..Connection::default()
    };
    let known = match Connection::find() {
        // The file may be the one that is about to be written.
        Err(_) if given.servers.is_some() => Connection::from_variables(),
        found => found,
    };
    let connection = given.or(known?);
    connection
        .servers()
        .ok()
        .context("name the new servers, as in `allot cluster init s1:7340 s2:7340 s3:7340`")?;
    let client = connection.anonymous_client()?;
    let token = new_token();
    let cluster = client.init(user, &token).await.inspect_err(|error| {
        // Otherwise there might be a cluster that nobody can sign in to.
        if error.outcome_unknown() {
            note!("if the cluster was founded after all, its admin's token is {token}");
        }
    })?;
    if format.json {
        return show::json(&json!({ "cluster": cluster, "token": token }));
    }
    say!("{token}")?;
    let servers: Vec<_> = client.servers().map(str::to_owned).collect();
    note!(
        "Founded cluster {cluster}. The token is that of its admin, {user}, and is shown only this once.\n\
         To use it, put this in {}:\n\n{}",
        connection::user_file_in_words(),
        connection::client_file(&servers, "THE TOKEN") + &connection::ca_line(connection.ca.as_deref())?
    );
    Ok(())
}

async fn status(format: Format) -> Result<()> {
    let cluster = connect()?.cluster().await?;
    if format.json {
        return show::json(&cluster);
    }
    match &cluster.leader {
        Some(leader) => say!(
            "Cluster {}, at version {}, led by {}\n",
            cluster.id,
            cluster.version,
            show::printable(leader)
        )?,
        None => say!("Cluster {} has no leader: it needs a majority of its servers\n", cluster.id)?,
    }
    Listing::print(&cluster.servers, format, "no servers")
}

impl Row for ServerView {
    const COLUMNS: &[Column] = &[
        Left("NAME"),
        Left("ROLE"),
        Left("ADDRESS"),
        Left("PEER ADDRESS"),
        Right("APPLIED"),
        Left("RELEASE"),
    ];

    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::new(&self.name),
            Cell::alarming_if(self.role, self.role == ServerRole::Unreachable),
            Cell::new(&self.address),
            Cell::new(&self.peer_address),
            Cell::optional(self.applied),
            Cell::optional(self.release.as_ref()),
        ]
    }
}

#[derive(Serialize)]
struct Verified {
    name: String,
    digest: Option<Digest>,
}

async fn verify(format: Format) -> Result<()> {
    let verification = connect()?.verify().await?;
    let servers =
        Vec::from_iter(verification.servers.into_iter().map(|(name, digest)| Verified { name, digest }));
    let digests = std::collections::BTreeSet::from_iter(servers.iter().flat_map(|server| server.digest));
    let silent =
        Vec::from_iter(servers.iter().filter(|server| server.digest.is_none()).map(|server| &*server.name));
    if format.json {
        let agree = digests.len() == 1 && silent.is_empty();
        show::json(&json!({ "index": verification.index, "agree": agree, "servers": servers }))?;
    } else {
        Listing::print(&servers, format, "no servers")?;
    }
    if digests.len() > 1 {
        bail!("the servers' states differ at entry {}", verification.index);
    }
    if !silent.is_empty() {
        bail!("no digest came from {}", silent.join(", "));
    }
    if !format.json {
        note!("The servers agree at entry {}.", verification.index);
    }
    Ok(())
}

impl Row for Verified {
    const COLUMNS: &[Column] = &[Left("NAME"), Left("DIGEST")];

    fn cells(&self) -> Vec<Cell> {
        vec![Cell::new(&self.name), Cell::optional(self.digest)]
    }
}
