use allot_model::PoolView;
use anyhow::Result;

use crate::connection::connect;
use crate::show::{Cell, Format, Listing, Row, amounts, left, optional, right};

/// List the pools, cheapest first, with whether you may use each and how it is autoscaling
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot pools
  allot pools --json | jq -r '.[] | select(.open) | .name'")]
pub struct Pools;

impl Pools {
    pub async fn run(self, format: Format) -> Result<()> {
        Listing::print(&connect()?.pools().await?, format, "")
    }
}

impl Row for PoolView {
    fn cells(&self) -> Vec<Cell> {
        let limit = optional(self.max_nodes.map(|max| format!("/{max}")));
        let changes =
            [(self.coming, "coming"), (self.going, "going")].into_iter().filter(|(nodes, _)| *nodes > 0);
        let mut provider = Vec::from_iter(self.provider.as_deref().map(String::from));
        provider.extend(changes.map(|(nodes, direction)| format!("{nodes} {direction}")));
        provider.extend(self.failure.as_deref().map(String::from));
        vec![
            left("POOL", &self.name),
            right("COST", self.cost),
            left("OPEN", if self.open { "yes" } else { "no" }),
            right("NODES", format_args!("{}{limit}", self.nodes)),
            left("IN USE", amounts(&self.usage)),
            left("CAPACITY", amounts(&self.capacity)),
            left("PROVIDER", provider.join(", ")).red_if(self.failure.is_some()),
        ]
    }
}
