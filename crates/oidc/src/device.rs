//! The device flow of RFC 8628.
//!
//! `openidconnect` polls in a loop of its own. Here each poll is one call from the user's program, to any server,
//! so this module makes the flow's two requests itself.

use allot_model::DeviceLogin;
use base64::prelude::{BASE64_STANDARD, Engine};
use openidconnect::core::CoreDeviceAuthorizationResponse;
use openidconnect::http::Request;
use openidconnect::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use openidconnect::url::{Url, form_urlencoded};
use openidconnect::{HttpRequest, HttpResponse};
use serde::Deserialize;

use crate::discovery::{Metadata, wants_secret_in_body};
use crate::http::check_url;
use crate::{Error, Person, Provider, Result, admit, quote};

const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
const LONGEST_CODE: usize = 8 << 10;

pub enum Poll {
    Pending,
    /// The user has not approved yet, and polls must come less often.
    SlowDown,
    Approved(Person),
}

#[derive(Deserialize)]
struct TokenReply {
    id_token: Option<String>,
    error: Option<String>,
}

impl Provider {
    /// Returns None if the provider has no device flow, or does not let this client use it.
    pub async fn begin_on_device(&self) -> Result<Option<DeviceLogin>> {
        let metadata = self.discovery.current().await?;
        let Some(endpoint) = &metadata.additional_metadata().device_authorization_endpoint else {
            return Ok(None);
        };
        admit(&self.device_starts)?;
        let scope = format!("openid {}", self.settings.scopes.join(" "));
        let request = self.form(&metadata, endpoint, &[("scope", scope.trim_end())])?;
        let response = self.http.send(request).await?;
        if response.status().is_client_error() {
            return Ok(None);
        }
        let reply: CoreDeviceAuthorizationResponse = parse(&response)?;
        let url = match reply.verification_uri_complete() {
            Some(complete) => Url::parse(complete.secret()).map_err(|_| malformed())?,
            None => reply.verification_uri().url().clone(),
        };
        check_url(&url)?;
        Ok(Some(DeviceLogin {
            url: url.into(),
            user_code: quote(reply.user_code().secret()),
            device_code: reply.device_code().secret().clone(),
            interval: reply.interval(),
            expires_in: reply.expires_in(),
        }))
    }

    /// Asks once whether the user has approved the sign-in.
    pub async fn poll(&self, device_code: &str) -> Result<Poll> {
        if !(1..=LONGEST_CODE).contains(&device_code.len()) {
            return Err(Error::Invalid("the device code is empty or too long".into()));
        }
        if admit(&self.device_polls).is_err() {
            return Ok(Poll::SlowDown);
        }
        let metadata = self.discovery.current().await?;
        let endpoint = metadata.token_endpoint().ok_or_else(malformed)?;
        let fields = [("grant_type", GRANT_TYPE), ("device_code", device_code)];
        let request = self.form(&metadata, endpoint.as_str(), &fields)?;
        let reply: TokenReply = parse(&self.http.send(request).await?)?;
        match reply.error.as_deref() {
            Some("authorization_pending") => Ok(Poll::Pending),
            Some("slow_down") => Ok(Poll::SlowDown),
            Some(error) => Err(Error::Refused(format!("the provider answered {}", quote(error)))),
            None => self.verify(metadata, reply.id_token, None).await.map(Poll::Approved),
        }
    }

    /// Builds a request that authenticates the client as section 2.3.1 of RFC 6749 says.
    fn form(&self, metadata: &Metadata, url: &str, fields: &[(&str, &str)]) -> Result<HttpRequest> {
        let id = &self.settings.client_id;
        let mut request = Request::post(url)
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut body = form_urlencoded::Serializer::new(String::new());
        body.extend_pairs(fields).append_pair("client_id", id);
        match &self.settings.client_secret {
            Some(secret) if wants_secret_in_body(metadata) => {
                body.append_pair("client_secret", secret);
            }
            Some(secret) => {
                let encode = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
                let pair = BASE64_STANDARD.encode(format!("{}:{}", encode(id), encode(secret)));
                request = request.header(AUTHORIZATION, format!("Basic {pair}"));
            }
            None => {}
        }
        request.body(body.finish().into_bytes()).map_err(|_| malformed())
    }
}

fn parse<T: serde::de::DeserializeOwned>(response: &HttpResponse) -> Result<T> {
    // The parser's own message could repeat a token.
    serde_json::from_slice(response.body()).map_err(|_| malformed())
}

fn malformed() -> Error {
    Error::Unavailable("its reply is malformed".into())
}
