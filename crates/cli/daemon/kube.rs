use std::path::PathBuf;

use allot_kube::Config;
use anyhow::Result;

use super::settings::{CONNECTION_KEYS, ConnectionFlags, DaemonFlags};
use crate::signals::StopSignals;

/// Schedule the pods of a Kubernetes cluster
///
/// It finds Kubernetes through KUBECONFIG or its service account, and finds the servers and a token as a client
/// does. Several replicas may run: one schedules, and the others stand by. Flags override environment variables,
/// which override the configuration file.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ALLOT_TOKEN=$(allot token create kube --adapter) allot kube
  allot kube --scheduler-name yunikorn --pool-label karpenter.sh/nodepool
  allot kube --config /etc/allot/kube.toml")]
pub struct Kube {
    /// A configuration file with these settings
    #[arg(long, env = "ALLOT_KUBE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    flags: DaemonFlags<Config>,
}

impl Kube {
    pub async fn run(self) -> Result<()> {
        let (config, telemetry, from_file) = self.flags.load(self.config.as_deref(), CONNECTION_KEYS)?;
        let connection = self.connection.resolve(from_file)?;
        let _logging = telemetry.start("allot-kube")?;
        // A mistake in the settings is reported before a missing token is.
        config.webhook()?;
        let client = connection.client()?;
        let mut signals = StopSignals::catch()?;
        allot_kube::run(config, client, async { _ = signals.next().await }).await
    }
}
