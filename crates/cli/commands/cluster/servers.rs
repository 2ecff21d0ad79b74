//! Adding and removing servers, and choosing which leads.

use std::time::Duration;

use allot_api::{Client, server_url};
use allot_model::ServerRole;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::connection::{Connection, connect};
use crate::show::{self, Format, note, plural, printable};

/// For a server that has only just been started.
const NEWCOMER_WAIT: Duration = Duration::from_secs(10);

/// Add a server, or replace one that has lost its disk
///
/// Start it with an empty directory first. It gets the log and the blobs as a learner, and only then a vote. A member
/// that has its name or its peer address, and no longer answers, is removed. For a member that has moved with its
/// directory, this records the new addresses. It is safe to repeat.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster add s4:7340")]
pub struct Add {
    /// The server's own address for clients, not the load balancer's
    #[arg(value_name = "URL", value_parser = server_url)]
    server: String,
}

/// Remove a server, unless the rest would have no quorum
///
/// If it leads, it hands over first. If it is running, it stops.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster remove s2")]
pub struct Remove {
    name: String,
}

/// Hand the leadership to another server, without the wait of a failover
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot cluster transfer\n  allot cluster transfer s2")]
pub struct Transfer {
    /// [default: any that is fit]
    name: Option<String>,
}

impl Add {
    pub async fn run(self, format: Format) -> Result<()> {
        let connection = Connection::find()?;
        let client = connection.client()?;
        let newcomer = Client::new([&self.server])?.trusting(&connection.trust()?);
        let identity = newcomer.retrying_for(NEWCOMER_WAIT).identify().await;
        let identity =
            identity.context("cannot reach the new server")?.pop().context("no server answered")?;
        let name = identity.name.clone();
        let change = client.add_server(identity, progress()).await?;
        if format.json {
            return show::json(&json!({ "name": name, "replaced": change.replaced }));
        }
        let instead = change.replaced.map(|old| format!(", in place of the {old} that was there"));
        note!("{}", printable(&format!("{name} is a member, and votes{}.", instead.unwrap_or_default())));
        advise_on_size(&client).await
    }
}

impl Remove {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let members = Vec::from_iter(client.cluster().await?.servers.into_iter().map(|server| server.name));
        ensure!(
            members.contains(&self.name),
            "there is no server {}; there are {}",
            self.name,
            members.join(", ")
        );
        client.remove_server(&self.name, progress()).await?;
        if format.json {
            return show::json(&json!({ "removed": self.name }));
        }
        note!("{} is no longer a member.", printable(&self.name));
        advise_on_size(&client).await
    }
}

impl Transfer {
    pub async fn run(self, format: Format) -> Result<()> {
        let leader = connect()?.transfer_leadership(self.name.as_deref()).await?.leader;
        if format.json {
            return show::json(&json!({ "leader": leader }));
        }
        note!("{} leads.", printable(&leader));
        Ok(())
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

async fn advise_on_size(client: &Client) -> Result<()> {
    let voters =
        client.cluster().await?.servers.iter().filter(|server| server.role != ServerRole::Learner).count();
    if voters % 2 == 0 {
        let fewer = plural(voters as u64 - 1, "server");
        show::warn(&[format!("{voters} servers survive no more failures than {fewer} would")]);
    }
    Ok(())
}
