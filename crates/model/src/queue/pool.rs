//! The settings of a pool.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::string_enum;
use crate::{Access, Labels, Name, Resources, Taints, Weight};

/// A pool that the file does not mention has the defaults: it costs nothing, and is open to all unless
/// [`ClusterRules::closes_unnamed_pools`](crate::ClusterRules::closes_unnamed_pools) is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolSettings {
    pub allow: Option<Access>,
    /// The cost decides the order in which pools are tried, and does not limit their use.
    pub cost: Weight,
    pub packing: Packing,
    pub scaling: Option<Scaling>,
}

string_enum! {
    #[derive(Default, Deserialize)]
    Packing {
        /// A task goes to the fullest node that fits it, so that large gaps and whole GPUs stay free.
        #[default]
        Pack = "pack",
        Spread = "spread",
    }
}

/// How a pool grows and shrinks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scaling {
    /// The name of a command in the servers' configuration.
    pub provider: Name,
    pub node: Arc<NodeTemplate>,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub idle_timeout: Duration,
    /// A node that has not joined within this time is abandoned.
    pub boot_timeout: Duration,
}

impl Scaling {
    pub const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
    pub const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(600);
}

/// The resources, labels and taints of the nodes that a provider starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeTemplate {
    pub resources: Resources,
    pub labels: Labels,
    pub taints: Taints,
}
