use allot_model::{StoredItem, UserStorage};
use anyhow::Result;

use crate::connection::connect;
use crate::show::{self, Cell, Format, Listing, Row, left, optional, right, say, size};

/// Show how much of your storage quota you use, and what you could delete
///
/// An admin sees every user. A user who is over their quota has new jobs and uploads refused.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot quota
  allot quota --json | jq '.users[0].used'")]
pub struct Quota;

impl Quota {
    pub async fn run(self, format: Format) -> Result<()> {
        let storage = connect()?.storage().await?;
        if format.json {
            return show::json(&storage);
        }
        say!("The store has {} in use, of {}.\n", size(storage.used), size(storage.capacity))?;
        Listing::print(&storage.users, format, "nothing is stored")?;
        if !storage.largest.is_empty() {
            say!("\nThe largest things that you could delete:")?;
            Listing::print(&storage.largest, format, "")?;
        }
        show::warn(
            storage.nearly_full.then_some("the store is nearly full, so its largest users are refused"),
        );
        Ok(())
    }
}

impl Row for UserStorage {
    fn cells(&self) -> Vec<Cell> {
        let is_over = self.quota.is_some_and(|quota| self.used > quota);
        let percentage = |quota: u64| format!("{:.0}%", 100.0 * self.used as f64 / quota.max(1) as f64);
        vec![
            left("USER", &self.user),
            right("USED", size(self.used)).red_if(is_over),
            right("QUOTA", self.quota.map_or("none".into(), size)),
            right("FULL", optional(self.quota.map(percentage))).red_if(is_over),
        ]
    }
}

impl Row for StoredItem {
    fn cells(&self) -> Vec<Cell> {
        let what = match self.job {
            Some(job) if self.live => format!("the files and results of live job {job}"),
            Some(job) => format!("the results of job {job}"),
            None => "an uploaded file".into(),
        };
        vec![right("SIZE", size(self.size)), left("WHAT", what), left("TO DELETE IT", self.delete_command())]
    }
}
