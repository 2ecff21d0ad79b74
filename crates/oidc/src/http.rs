//! Makes the requests of `openidconnect` with the workspace's HTTP client, within limits on time and size.

use std::time::Duration;

use futures_util::future::BoxFuture;
use openidconnect::url::{Host, Url};
use openidconnect::{AsyncHttpClient, HttpRequest, HttpResponse};
use reqwest::Certificate;
use reqwest::redirect::Policy;

use crate::{Error, Result, describe, quote};

const TIMEOUT: Duration = Duration::from_secs(8);
const LARGEST_REPLY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Http(reqwest::Client);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HttpError(String);

impl From<reqwest::Error> for HttpError {
    fn from(error: reqwest::Error) -> Self {
        Self(describe(&error.without_url()))
    }
}

impl From<HttpError> for Error {
    fn from(error: HttpError) -> Self {
        Self::Unavailable(error.0)
    }
}

impl Http {
    pub fn new(issuer: &Url, ca: Option<&[u8]>) -> Result<Self> {
        // A redirect could take the client secret to another host.
        let mut builder = reqwest::Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        if is_loopback(issuer) {
            builder = builder.no_proxy();
        }
        if let Some(pem) = ca {
            let certificates = Certificate::from_pem_bundle(pem).ok().filter(|all| !all.is_empty());
            let wrong = || Error::Invalid("the CA's file has no certificate in PEM".into());
            builder = builder.tls_certs_only(certificates.ok_or_else(wrong)?);
        } else if issuer.scheme() == "http" {
            // A machine with no CAs can still use plain HTTP.
            builder = builder.tls_certs_only([]);
        }
        builder.build().map(Self).map_err(|error| Error::Invalid(describe(&error)))
    }

    pub async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let request = reqwest::Request::try_from(request)?;
        check_url(request.url())?;
        let mut reply = self.0.execute(request).await?;
        let mut response = HttpResponse::new(Vec::new());
        *response.status_mut() = reply.status();
        *response.headers_mut() = reply.headers().clone();
        if reply.status().is_server_error() {
            return Err(HttpError(format!("it answered {}", reply.status())));
        }
        while let Some(chunk) = reply.chunk().await? {
            if response.body().len() + chunk.len() > LARGEST_REPLY_BYTES {
                return Err(HttpError("its reply is too large".into()));
            }
            response.body_mut().extend_from_slice(&chunk);
        }
        Ok(response)
    }
}

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = HttpError;
    type Future = BoxFuture<'c, Result<HttpResponse, HttpError>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(self.send(request))
    }
}

/// Checks a URL of the provider, which a server calls or a user opens.
pub fn check_url(url: &Url) -> Result<(), HttpError> {
    if url.scheme() == "https" || url.scheme() == "http" && is_loopback(url) {
        return Ok(());
    }
    Err(HttpError(format!("{} must start with https://, unless it is on loopback", quote(url.as_str()))))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
