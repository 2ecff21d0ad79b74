//! The connection to an S3-compatible store, as the settings and the `AWS_*` variables describe it.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allot_raft::ClusterId;
use anyhow::{Context, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::signer::{Method, Signer, Url};
use object_store::{ClientConfigKey, RetryConfig};
use tokio::time::timeout;

use super::bucket::{Bucket, Object};
use crate::Config;
use crate::store_url::StoreUrl;

/// A download must begin within this time, and may then take as long as it needs.
const URL_LIFETIME: Duration = Duration::from_secs(300);
/// Signing waits only if the credentials have to be renewed.
const SIGNING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct S3 {
    client: Arc<AmazonS3>,
    prefix: Path,
    /// This needs the cluster's id, which a new server does not have yet.
    bucket: OnceLock<Arc<Bucket>>,
}

impl S3 {
    /// Sends no request, so that a server can start while the store is down.
    pub fn new(url: &StoreUrl, config: &Config) -> anyhow::Result<Self> {
        let client = configure(AmazonS3Builder::from_env(), config)?.with_bucket_name(&url.bucket).build()?;
        Ok(Self { client: client.into(), prefix: url.prefix.clone(), bucket: OnceLock::new() })
    }

    pub fn bucket(&self, cluster: ClusterId) -> &Arc<Bucket> {
        self.bucket.get_or_init(|| Bucket::new(self.client.clone(), &self.prefix, cluster).into())
    }

    pub async fn signed_url(&self, object: Object) -> Option<String> {
        let path = self.bucket.get()?.path_of(object);
        let signed = timeout(SIGNING_TIMEOUT, self.client.signed_url(Method::GET, &path, URL_LIFETIME)).await;
        signed.ok()?.ok().map(String::from)
    }
}

fn configure(mut builder: AmazonS3Builder, config: &Config) -> anyhow::Result<AmazonS3Builder> {
    if let Some(endpoint) = &config.store_endpoint {
        builder = builder.with_config(Key::S3Endpoint, endpoint);
    }
    let value = |key: Key| builder.get_config_value(&key).filter(|value| !value.is_empty());
    let has_keys = value(Key::AccessKeyId).is_some();
    // These are the cases in which the library does not turn to the instance's metadata service.
    let has_role = value(Key::WebIdentityTokenFile).and(value(Key::RoleArn)).is_some()
        || value(Key::ContainerCredentialsRelativeUri).is_some()
        || value(Key::ContainerCredentialsFullUri).and(value(Key::ContainerAuthorizationTokenFile)).is_some();
    ensure!(
        has_keys || has_role || config.store_instance_credentials,
        "there are no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set store_instance_credentials \
         to use the role of this cloud instance"
    );
    if let Some(endpoint) = value(Key::S3Endpoint).or(value(Key::Endpoint)) {
        let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.with_context(|| format!("the endpoint {endpoint:?} is not an https:// or http:// URL"))?;
        if url.scheme() == "http" {
            let allow_http = value(Key::Client(ClientConfigKey::AllowHttp)).unwrap_or_default();
            let is_allowed = matches!(&*allow_http.to_lowercase(), "true" | "1" | "yes" | "y" | "on");
            ensure!(
                is_allowed || config.plain_text || is_loopback(&url),
                "blobs would travel to {endpoint} without TLS; use https://, or set AWS_ALLOW_HTTP=true if the \
                 network is trusted"
            );
            builder = builder.with_allow_http(true);
            if has_keys {
                // Otherwise a machine with no CAs could make no client at all.
                builder = builder.with_config(Key::Client(ClientConfigKey::NoSystemCertificates), "true");
            }
        }
    }
    // Retries are few, because after a failure a server can use the disks instead.
    let retry =
        RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    Ok(builder.with_retry(retry))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only checks the settings. No client is made.
    fn refusal(variables: &[(Key, &str)]) -> String {
        let builder =
            variables.iter().fold(AmazonS3Builder::new(), |all, (key, it)| all.with_config(*key, *it));
        configure(builder, &Config::default()).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn the_instance_is_not_asked_for_credentials_by_default() {
        for variables in [&[][..], &[(Key::AccessKeyId, "")], &[(Key::RoleArn, "role")]] {
            assert!(refusal(variables).contains("no keys"));
        }
        assert_eq!(refusal(&[(Key::AccessKeyId, "id")]), "");
        assert_eq!(refusal(&[(Key::RoleArn, "role"), (Key::WebIdentityTokenFile, "token")]), "");
    }

    #[test]
    fn plain_http_is_for_loopback_unless_it_is_allowed() {
        let with = |endpoint: &str, allow_http: &str| {
            let allow_http = (Key::Client(ClientConfigKey::AllowHttp), allow_http);
            refusal(&[(Key::AccessKeyId, "id"), (Key::Endpoint, endpoint), allow_http])
        };
        for endpoint in
            ["http://127.0.0.1:9000", "http://[::1]:9000/", "http://localhost", "https://s3.invalid"]
        {
            assert_eq!(with(endpoint, "false"), "");
        }
        assert!(with("http://s3.invalid", "false").contains("without TLS"));
        assert_eq!(with("http://s3.invalid", "true"), "");
        assert!(with("localhost:9000", "true").contains("is not an https://"));
    }
}
