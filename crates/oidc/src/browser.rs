//! The authorization code flow, with PKCE, for the dashboard and for `allot login` with a browser.

use allot_model::{BrowserLogin, Digest};
use openidconnect::core::{CoreAuthenticationFlow, CoreClient};
use openidconnect::{
    AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet,
    EndpointSet, Nonce, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, RequestTokenError, Scope,
    TokenResponse,
};

use crate::discovery::{Metadata, wants_secret_in_body};
use crate::http::check_url;
use crate::{Error, Person, Provider, Result, admit, quote};

const LONGEST_ARGUMENT: usize = 8 << 10;

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

impl Provider {
    /// Returns the page at which the user signs in. The provider then sends the browser to `redirect_uri`, if
    /// that is registered for the client.
    pub async fn begin_in_browser(&self, redirect_uri: &str) -> Result<BrowserLogin> {
        let redirect_uri = parse_redirect(redirect_uri)?;
        let metadata = self.discovery.current().await?;
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let nonce = nonce_of(verifier.secret());
        let (url, state, _) = self
            .client(&metadata, redirect_uri)
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, move || nonce)
            .add_scopes(self.settings.scopes.iter().cloned().map(Scope::new))
            .set_pkce_challenge(challenge)
            .url();
        check_url(&url)?;
        Ok(BrowserLogin { url: url.into(), state: state.into_secret(), verifier: verifier.into_secret() })
    }

    /// Exchanges the code that the browser brought back.
    pub async fn finish_in_browser(&self, redirect_uri: &str, code: &str, verifier: &str) -> Result<Person> {
        let redirect_uri = parse_redirect(redirect_uri)?;
        if [code, verifier].iter().any(|text| !(1..=LONGEST_ARGUMENT).contains(&text.len())) {
            return Err(Error::Invalid("the code or the verifier is empty or too long".into()));
        }
        admit(&self.code_exchanges)?;
        let metadata = self.discovery.current().await?;
        let client = self.client(&metadata, redirect_uri);
        let request = client
            .exchange_code(AuthorizationCode::new(code.to_owned()))
            .map_err(|error| Error::Unavailable(error.to_string()))?
            .set_pkce_verifier(PkceCodeVerifier::new(verifier.to_owned()));
        let reply = request.request_async(&self.http).await.map_err(|error| match error {
            RequestTokenError::ServerResponse(refusal) => {
                Error::Refused(format!("the provider answered {}", quote(&refusal.to_string())))
            }
            RequestTokenError::Request(error) => Error::from(error),
            // The parser's own message could repeat a token.
            _ => Error::Refused("the provider's reply is malformed".into()),
        })?;
        let id_token = reply.id_token().map(ToString::to_string);
        self.verify(metadata, id_token, Some(nonce_of(verifier))).await
    }

    fn client(&self, metadata: &Metadata, redirect_uri: RedirectUrl) -> Client {
        let id = ClientId::new(self.settings.client_id.clone());
        let secret = self.settings.client_secret.clone().map(ClientSecret::new);
        let auth = if wants_secret_in_body(metadata) { AuthType::RequestBody } else { AuthType::BasicAuth };
        CoreClient::from_provider_metadata(metadata.clone(), id, secret)
            .set_auth_type(auth)
            .set_redirect_uri(redirect_uri)
    }
}

/// The nonce is a hash of the verifier. So no server has to remember it, and a stolen code is useless even if
/// the provider ignores PKCE.
fn nonce_of(verifier: &str) -> Nonce {
    Nonce::new(Digest::of(format!("allot nonce {verifier}").as_bytes()).to_string())
}

fn parse_redirect(text: &str) -> Result<RedirectUrl> {
    let is_valid =
        |url: &RedirectUrl| text.len() <= LONGEST_ARGUMENT && matches!(url.url().scheme(), "http" | "https");
    let url = RedirectUrl::new(text.to_owned()).ok().filter(is_valid);
    url.ok_or_else(|| Error::Invalid("redirect_uri is not an HTTP URL".into()))
}
