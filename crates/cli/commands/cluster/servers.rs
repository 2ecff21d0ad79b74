//! Membership changes (adding and removing servers) and leadership transfer.

use std::time::Duration;

use allot_api::{Client, server_url};
use allot_model::ServerRole;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::connection::{Connection, connect};
use crate::show::{self, Format, note, plural, printable};

/// How long to wait for the new server, which may only just have been started.
const NEW_SERVER_WAIT: Duration = Duration::from_secs(10);

/// Add a server, or replace one that has lost its disk
///
/// Start the server with an empty directory first. It receives the log and the blobs as a learner, and only
/// then becomes a voter. A member that has the same name or peer address, and no longer answers, is removed.
/// If a member has moved with its directory, this command records its new addresses. It is safe to repeat.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster add s4:7340")]
pub struct Add {
    /// The server's own address for clients, not the load balancer's
    #[arg(value_name = "URL", value_parser = server_url)]
    server: String,
}

/// Remove a server, unless the others would then have no quorum
///
/// If the server is the leader, it transfers its leadership first. If it is running, it stops.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster remove s2")]
pub struct Remove {
    name: String,
}

/// Transfer the leadership to another server, without the delay of a failover
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot cluster transfer\n  allot cluster transfer s2")]
pub struct Transfer {
    /// The new leader [default: any suitable server]
    name: Option<String>,
}

impl Add {
    pub async fn run(self, format: Format) -> Result<()> {
        let connection = Connection::find()?;
        let client = connection.client()?;
        let new_server = Client::new([&self.server])?.trusting(&connection.trust()?);
        let identity = new_server.retrying_for(NEW_SERVER_WAIT).identify().await;
        let identity =
            identity.context("cannot reach the new server")?.pop().context("no server answered")?;
        let name = identity.name.clone();
        let change = client.add_server(identity, progress()).await?;
        let instead = change.replaced.as_ref().map(|old| format!(", in place of the {old} that was there"));
        let message = format!("{name} is a member, and votes{}.", instead.unwrap_or_default());
        format.report(json!({ "name": name, "replaced": change.replaced }), message)?;
        warn_if_even(&client, format).await
    }
}

impl Remove {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let members = Vec::from_iter(client.cluster().await?.servers.into_iter().map(|server| server.name));
        let name = &self.name;
        ensure!(members.contains(name), "there is no server {name}; there are {}", members.join(", "));
        client.remove_server(name, progress()).await?;
        format.report(json!({ "removed": name }), format!("{name} is no longer a member."))?;
        warn_if_even(&client, format).await
    }
}

impl Transfer {
    pub async fn run(self, format: Format) -> Result<()> {
        let leader = connect()?.transfer_leadership(self.name.as_deref()).await?.leader;
        format.report(json!({ "leader": leader }), format!("{leader} leads."))
    }
}

fn progress() -> impl FnMut(&str) {
    let mut last = String::new();
    move |pending| {
        if pending != last {
            note!("{}", printable(pending));
            pending.clone_into(&mut last);
        }
    }
}

async fn warn_if_even(client: &Client, format: Format) -> Result<()> {
    if format.json {
        return Ok(());
    }
    let voters =
        client.cluster().await?.servers.iter().filter(|server| server.role != ServerRole::Learner).count();
    if voters % 2 == 0 {
        let fewer = plural(voters as u64 - 1, "server");
        show::warn([format!("{voters} servers survive no more failures than {fewer} would")]);
    }
    Ok(())
}
