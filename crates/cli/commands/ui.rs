use anyhow::Result;
use serde_json::json;

use crate::connection::connect;
use crate::show::{self, Format, note, say};

/// Print a link that signs you in to the dashboard
///
/// The link works once, within an hour. The session lasts a week, or until your token expires or is revoked.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot ui
  xdg-open \"$(allot ui)\"")]
pub struct Ui;

impl Ui {
    pub async fn run(self, format: Format) -> Result<()> {
        let url = connect()?.sign_in_link().await?;
        if format.json {
            return show::json(&json!({ "url": url }));
        }
        note!("Open this within an hour. It signs one browser in as you.");
        say!("{url}")
    }
}
