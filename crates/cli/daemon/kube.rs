use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use allot_api::server_url;
use allot_kube::{Config, Webhook};
use allot_model::file::{self, ParseError, Value};
use allot_model::{Access, Grantee, Invalid};
use allot_tls::Credentials;
use anyhow::{Result, bail};

use super::{Telemetry, like_flag, parse_name};
use crate::connection::Connection;
use crate::files;
use crate::signals::StopSignals;

const KEYS: &[&str] = &[
    "servers",
    "token",
    "ca",
    "scheduler_names",
    "pool_label",
    "webhook_listen",
    "webhook_cert",
    "webhook_key",
    "trusted",
    "log_format",
    "otlp",
];

/// Schedule the pods of a Kubernetes cluster
///
/// It finds Kubernetes through KUBECONFIG or its service account, and the servers and a token as a client does.
/// Several may run: one schedules, and the others stand by. Flags override variables, which override the file.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ALLOT_TOKEN=$(allot token create kube --adapter) allot kube
  allot kube --scheduler-name yunikorn --pool-label karpenter.sh/nodepool
  allot kube --config /etc/allot/kube.toml")]
pub struct Kube {
    /// A file of these settings
    #[arg(long, env = "ALLOT_KUBE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The servers, or their load balancer [env: ALLOT_SERVERS]
    #[arg(long, value_name = "URL,...", value_delimiter = ',', value_parser = server_url)]
    servers: Option<Vec<String>>,
    /// The authorities that may vouch for the servers [env: ALLOT_CA] [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args, Default)]
struct Settings {
    /// Schedule the pods that have this schedulerName (repeatable) [default: allot]
    #[arg(long = "scheduler-name", env = "ALLOT_SCHEDULER_NAMES", value_name = "NAME", value_delimiter = ',', value_parser = parse_name)]
    scheduler_names: Option<Vec<String>>,
    /// The label of a node that names its pool [default: allot.io/pool]
    #[arg(long, env = "ALLOT_POOL_LABEL", value_name = "KEY", value_parser = parse_label_key)]
    pool_label: Option<String>,
    /// Serve the admission webhook here, as in 0.0.0.0:8443
    #[arg(long, env = "ALLOT_WEBHOOK_LISTEN", value_name = "ADDRESS")]
    webhook_listen: Option<SocketAddr>,
    /// The webhook's certificate, in PEM
    #[arg(long, env = "ALLOT_WEBHOOK_CERT", value_name = "FILE")]
    webhook_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "ALLOT_WEBHOOK_KEY", value_name = "FILE")]
    webhook_key: Option<PathBuf>,
    /// A Kubernetes user or @group that may say whose a pod is (repeatable)
    #[arg(long = "trust", env = "ALLOT_TRUSTED", value_name = "USER", value_delimiter = ',')]
    trusted: Option<Vec<Grantee>>,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Kube {
    pub async fn run(self) -> Result<()> {
        let file = self.config.as_ref().map(|path| files::load(path, Settings::parse)).transpose()?;
        let (file, file_connection) = file.unwrap_or_default();
        let flagged = Connection { servers: self.servers, ca: self.ca, ..Connection::default() };
        let mut connection = flagged.or(Connection::from_variables()?).or(file_connection);
        if connection.servers.is_none() || connection.token.is_none() {
            connection = connection.or(Connection::find()?);
        }
        let _logging = self.settings.telemetry.start(&file.telemetry, "allot-kube")?;
        let config = self.settings.over(file)?;
        let client = connection.client()?;
        let mut signals = StopSignals::catch()?;
        allot_kube::run(config, client, async { _ = signals.next().await }).await
    }
}

fn parse_label_key(text: &str) -> Result<String, Invalid> {
    let is_key = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    is_key
        .then(|| text.to_owned())
        .ok_or_else(|| Invalid(format!("{text:?} is not the key of a label, such as allot.io/pool")))
}

impl Settings {
    fn parse(text: &str, folder: &Path) -> Result<(Self, Connection), ParseError> {
        file::read(text, KEYS, |table| {
            let path = |key| table.read(key, |value| Ok(folder.join(value.text()?)));
            let address = |value: Value| {
                value
                    .text()?
                    .parse()
                    .map_err(|_| value.error("`webhook_listen` is not an address, such as 0.0.0.0:8443"))
            };
            let settings = Self {
                telemetry: Telemetry::read(&table)?,
                scheduler_names: table.read("scheduler_names", |names| {
                    names.one_or_more(r#"["allot"]"#)?.into_iter().map(like_flag(parse_name)).collect()
                })?,
                pool_label: table.read("pool_label", like_flag(parse_label_key))?,
                webhook_listen: table.read("webhook_listen", address)?,
                webhook_cert: path("webhook_cert")?,
                webhook_key: path("webhook_key")?,
                trusted: table.read("trusted", |names| {
                    names.one_or_more(r#"["ana", "@ops"]"#)?.into_iter().map(Value::parse).collect()
                })?,
            };
            Ok((settings, Connection::read(&table, folder)?))
        })
    }

    fn over(self, file: Self) -> Result<Config> {
        let trusted = Access(self.trusted.or(file.trusted).unwrap_or_default());
        let webhook = match (
            self.webhook_listen.or(file.webhook_listen),
            self.webhook_cert.or(file.webhook_cert),
            self.webhook_key.or(file.webhook_key),
        ) {
            (Some(listen), Some(cert), Some(key)) => {
                Some(Webhook { listen, credentials: Credentials { cert, key }, trusted })
            }
            (None, None, None) => None,
            _ => bail!("the webhook needs all three of --webhook-listen, --webhook-cert and --webhook-key"),
        };
        let defaults = Config::default();
        Ok(Config {
            scheduler_names: self
                .scheduler_names
                .or(file.scheduler_names)
                .filter(|names| !names.is_empty())
                .unwrap_or(defaults.scheduler_names),
            pool_label: self.pool_label.or(file.pool_label).unwrap_or(defaults.pool_label),
            webhook,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_file_has_the_defaults_and_shows_every_key() {
        let shipped = include_str!("../../../config/kube.toml");
        let load = |text: &str| {
            Settings::default().over(Settings::parse(text, Path::new("/etc/allot")).unwrap().0).unwrap()
        };
        assert_eq!(load(shipped), Config::default());

        let full = crate::daemon::uncommented(shipped);
        assert_eq!(full.parse::<toml::Table>().unwrap().len(), KEYS.len());
        assert_eq!(load(&full).webhook.unwrap().credentials.key, Path::new("/etc/allot/webhook.key"));
    }
}
