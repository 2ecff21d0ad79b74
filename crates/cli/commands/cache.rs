use std::path::PathBuf;
use std::process::ExitCode;

use allot_api::{Client, Code, Error};
use allot_model::{BlobView, Digest};
use anyhow::{Context, Result};
use serde_json::json;

use crate::connection::connect;
use crate::ship::Shipper;
use crate::show::Column::{Left, Right};
use crate::show::{self, Cell, Column, Format, Listing, Row, ago, note, say, size};

/// List, add and remove files in the cluster's cache
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot cache ls
  allot run --file $(allot cache put model.bin)#model.bin -- wc -c model.bin")]
pub struct Cache {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List blobs: all of them for an admin, else your own and the public ones
    #[command(
        visible_alias = "list",
        after_help = "Example:\n  allot cache ls --json | jq 'map(.size) | add'"
    )]
    Ls,
    /// Upload files, keep them until they are removed, and print their checksums
    #[command(after_help = "Examples:
  allot cache put model.bin
  allot cache put --public jdk.tar.gz     # anyone may then write --archive sha256:HEX#jdk")]
    Put {
        /// A file, or a folder, which becomes an archive
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
        /// Let every user read and use them
        #[arg(long)]
        public: bool,
    },
    /// Give up your right to blobs. An admin removes them for everyone
    #[command(
        visible_alias = "remove",
        after_help = "Example:\n  allot cache rm $(sha256sum < model.bin | cut -c -64)"
    )]
    Rm {
        /// As `allot cache ls` or `put` shows it
        #[arg(value_name = "SHA256", required = true)]
        digests: Vec<Digest>,
    },
}

impl Cache {
    pub async fn run(self) -> Result<ExitCode> {
        let client = connect()?;
        match self.action {
            Action::Ls => Listing::print_pages(client.blobs(), self.format, "no blobs").await?,
            Action::Put { paths, public } => put(&client, &paths, public, self.format).await?,
            Action::Rm { digests } => return remove(&client, &digests, self.format).await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn put(client: &Client, paths: &[PathBuf], public: bool, format: Format) -> Result<()> {
    let mut shipper = Shipper::default();
    let digests: Vec<_> = paths.iter().map(|path| Ok(shipper.add(path, false)?.0)).collect::<Result<_>>()?;
    shipper.upload_missing(client, digests.iter().copied().collect()).await?;
    for (path, &digest) in paths.iter().zip(&digests) {
        let pinned = match client.pin_blob(digest, public).await {
            // To be able to use a blob is not enough: only one who has sent its bytes may pin it.
            Err(Error::Refused { code: Code::PermissionDenied, .. }) => {
                shipper.upload(client, &[digest]).await?;
                client.pin_blob(digest, public).await
            }
            other => other,
        };
        pinned.with_context(|| format!("cannot pin {}", path.display()))?;
    }
    if format.json {
        let entry =
            |(path, digest): (&PathBuf, _)| json!({ "path": path.to_string_lossy(), "sha256": digest });
        return show::json(&Vec::from_iter(paths.iter().zip(digests).map(entry)));
    }
    digests.iter().try_for_each(|digest| say!("{}{digest}", Digest::PREFIX))
}

/// One refusal does not spare the rest.
async fn remove(client: &Client, digests: &[Digest], format: Format) -> Result<ExitCode> {
    let mut removed = Vec::new();
    let mut code = ExitCode::SUCCESS;
    for digest in digests {
        if removed.contains(digest) {
            continue;
        }
        match client.remove_blob(*digest).await {
            Ok(()) => removed.push(*digest),
            Err(error @ Error::Refused { .. }) => {
                show::complain(&error.into());
                code = ExitCode::FAILURE;
            }
            Err(error) => return Err(error.into()),
        }
    }
    if format.json {
        show::json(&json!({ "removed": removed }))?;
    } else {
        removed.iter().for_each(|digest| note!("removed {digest}"));
    }
    Ok(code)
}

impl Row for BlobView {
    const COLUMNS: &[Column] =
        &[Left("SHA256"), Right("SIZE"), Right("REFS"), Left("KEPT"), Right("USED"), Left("LABEL")];

    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::new(self.sha256),
            Cell::new(size(self.size)),
            Cell::new(self.references),
            Cell::optional(if self.public { Some("public") } else { self.pinned.then_some("pinned") }),
            Cell::new(ago(self.used_at)),
            Cell::optional(self.label.as_ref()),
        ]
    }
}
