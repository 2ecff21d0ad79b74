//! The provider's endpoints and signing keys, which are fetched when they are needed and then cached.

use std::sync::Arc;
use std::time::Duration;

use openidconnect::core::{
    CoreAuthDisplay, CoreClaimName, CoreClaimType, CoreClientAuthMethod, CoreGrantType, CoreJsonWebKey,
    CoreJweContentEncryptionAlgorithm, CoreJweKeyManagementAlgorithm, CoreResponseMode, CoreResponseType,
    CoreSubjectIdentifierType,
};
use openidconnect::{AdditionalProviderMetadata, IssuerUrl, ProviderMetadata};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::http::Http;
use crate::{Error, Result, describe};

/// A key that the provider has withdrawn is trusted for at most this long.
const KEPT_FOR: Duration = Duration::from_secs(300);
/// The least time between two fetches, however many callers ask.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DeviceEndpoint {
    pub device_authorization_endpoint: Option<String>,
}

impl AdditionalProviderMetadata for DeviceEndpoint {}

pub type Metadata = ProviderMetadata<
    DeviceEndpoint,
    CoreAuthDisplay,
    CoreClientAuthMethod,
    CoreClaimName,
    CoreClaimType,
    CoreGrantType,
    CoreJweContentEncryptionAlgorithm,
    CoreJweKeyManagementAlgorithm,
    CoreJsonWebKey,
    CoreResponseMode,
    CoreResponseType,
    CoreSubjectIdentifierType,
>;

pub struct Discovery {
    issuer: IssuerUrl,
    http: Http,
    last: Arc<Mutex<Option<Fetch>>>,
}

struct Fetch {
    ended: Instant,
    result: Result<Arc<Metadata>>,
}

impl Discovery {
    pub fn new(issuer: IssuerUrl, http: Http) -> Self {
        Self { issuer, http, last: Arc::default() }
    }

    pub async fn current(&self) -> Result<Arc<Metadata>> {
        self.get(None).await
    }

    /// Returns a later copy than `outdated`, whose keys did not verify a signature.
    pub async fn newer_than(&self, outdated: &Arc<Metadata>) -> Result<Arc<Metadata>> {
        self.get(Some(outdated)).await
    }

    async fn get(&self, outdated: Option<&Arc<Metadata>>) -> Result<Arc<Metadata>> {
        let mut last = self.last.clone().lock_owned().await;
        if let Some(Fetch { ended, result }) = &*last {
            match result {
                Ok(metadata) if outdated.is_some_and(|old| Arc::ptr_eq(old, metadata)) => {}
                Ok(_) if ended.elapsed() >= KEPT_FOR => {}
                Err(_) if ended.elapsed() >= FETCH_INTERVAL => {}
                _ => return result.clone(),
            }
        }
        let (issuer, http) = (self.issuer.clone(), self.http.clone());
        // The fetch is a task of its own. Otherwise callers who hang up could start one fetch after another.
        let fetch = tokio::spawn(async move {
            let previous = last.as_ref().map(|fetch| (fetch.ended, fetch.result.is_err()));
            if let Some((ended, _)) = previous {
                sleep_until(ended + FETCH_INTERVAL).await;
            }
            let found = Metadata::discover_async(issuer, &http).await;
            let result = found.map(Arc::new).map_err(|error| Error::Unavailable(describe(&error)));
            if let Err(error) = &result
                && !previous.is_some_and(|(_, had_failed)| had_failed)
            {
                tracing::warn!("{error}");
            }
            *last = Some(Fetch { ended: Instant::now(), result: result.clone() });
            result
        });
        fetch.await.map_err(|error| Error::Unavailable(error.to_string()))?
    }
}

/// Whether the client secret goes in a request's body. The standard's default is a header.
pub fn wants_secret_in_body(metadata: &Metadata) -> bool {
    metadata.token_endpoint_auth_methods_supported().is_some_and(|methods| {
        methods.contains(&CoreClientAuthMethod::ClientSecretPost)
            && !methods.contains(&CoreClientAuthMethod::ClientSecretBasic)
    })
}
