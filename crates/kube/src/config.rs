//! The settings of `allot kube`. A setting's doc comment is also the help of its flag.

use std::net::SocketAddr;
use std::path::PathBuf;

use allot_model::{Grantee, Invalid};
use allot_settings::{Kind, identifier, path};
use allot_tls::Credentials;
use anyhow::bail;

allot_settings::settings! {
    #[derive(Clone, PartialEq)]
    pub struct Config {
        /// Schedule the pods that have this schedulerName (repeatable). The webhook assigns the first.
        pub scheduler_names: Vec<String> =
            identifier("NAME").list(&["allot"], r#"["allot"]"#).flag("scheduler-name").default_text("allot"),
        /// The node label that names a node's pool.
        pub pool_label: String = Kind::new("KEY", parse_label_key).default("allot.io/pool"),
        /// Serve the admission webhook at this address, as in 0.0.0.0:8443.
        webhook_listen: Option<SocketAddr> = webhook_address().optional(),
        /// The webhook's certificate, in PEM.
        webhook_cert: Option<PathBuf> = path("FILE").optional(),
        /// The private key of --webhook-cert.
        webhook_key: Option<PathBuf> = path("FILE").optional(),
        /// A Kubernetes user or @group that may set a pod's owner (repeatable).
        pub trusted: Vec<Grantee> = Kind::new("USER", str::parse)
            .in_file(|value, _| value.parse())
            .list(&[], r#"["ana", "@ops"]"#)
            .flag("trust"),
    }
}

impl Config {
    /// Returns where and with which certificate to serve the webhook, or `None` if it is not to be served.
    pub fn webhook(&self) -> anyhow::Result<Option<(SocketAddr, Credentials)>> {
        match (self.webhook_listen, self.webhook_cert.clone(), self.webhook_key.clone()) {
            (Some(address), Some(cert), Some(key)) => Ok(Some((address, Credentials { cert, key }))),
            (None, None, None) => Ok(None),
            _ => bail!("the webhook needs all three of --webhook-listen, --webhook-cert and --webhook-key"),
        }
    }

    pub(crate) fn has_scheduler_name(&self, scheduler: &str) -> bool {
        self.scheduler_names.iter().any(|name| name == scheduler)
    }
}

fn webhook_address() -> Kind<SocketAddr> {
    const EXPECTED: &str = "`webhook_listen` is not an address, such as 0.0.0.0:8443";
    Kind::new("ADDRESS", |text| text.parse::<SocketAddr>().map_err(|error| Invalid(error.to_string())))
        .in_file(|value, _| value.text()?.parse().map_err(|_| value.error(EXPECTED)))
}

fn parse_label_key(text: &str) -> Result<String, Invalid> {
    let is_key = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    is_key
        .then(|| text.to_owned())
        .ok_or_else(|| Invalid(format!("{text:?} is not the key of a label, such as allot.io/pool")))
}
