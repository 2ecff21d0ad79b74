//! Verifies an ID token: its signature, algorithm, issuer, audience, times and nonce.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use openidconnect::core::{CoreIdToken, CoreIdTokenVerifier, CoreJwsSigningAlgorithm as Algorithm};
use openidconnect::{
    ClaimsVerificationError as Rejection, ClientId, Nonce, SignatureVerificationError as BadSignature,
};
use serde_json::Value;

use crate::discovery::Metadata;
use crate::{Error, Person, Provider, Result, describe};

/// How far the provider's clock may be ahead of this server's.
const CLOCK_SKEW: Duration = Duration::from_secs(120);
/// HMAC is left out, because anyone who knows the client secret could sign with it.
const ALGORITHMS: [Algorithm; 9] = [
    Algorithm::RsaSsaPkcs1V15Sha256,
    Algorithm::RsaSsaPkcs1V15Sha384,
    Algorithm::RsaSsaPkcs1V15Sha512,
    Algorithm::RsaSsaPssSha256,
    Algorithm::RsaSsaPssSha384,
    Algorithm::RsaSsaPssSha512,
    Algorithm::EcdsaP256Sha256,
    Algorithm::EcdsaP384Sha384,
    Algorithm::EdDsa,
];

impl Provider {
    /// `nonce` is None in the device flow, which has none.
    pub(crate) async fn verify(
        &self,
        metadata: Arc<Metadata>,
        id_token: Option<String>,
        nonce: Option<Nonce>,
    ) -> Result<Person> {
        let text = id_token.ok_or_else(|| refused("the provider sent no ID token"))?;
        let token: CoreIdToken = text.parse().map_err(|_| refused("the ID token is malformed"))?;
        let mut outcome = self.check(&metadata, &token, nonce.as_ref());
        // The provider may have a new key, even under the id of an old one.
        if let Err(Rejection::SignatureVerification(
            BadSignature::NoMatchingKey | BadSignature::CryptoError(_),
        )) = outcome
        {
            let newer = self.discovery.newer_than(&metadata).await?;
            outcome = self.check(&newer, &token, nonce.as_ref());
        }
        outcome.map_err(|error| refused(&format!("the ID token is not valid: {}", describe(&error))))?;
        let claims = payload(&text).ok_or_else(|| refused("the ID token is malformed"))?;
        check_authorized_party(&claims, &self.settings.client_id)?;
        check_start(&claims)?;
        Person::of(&claims, &self.settings)
    }

    fn check(
        &self,
        metadata: &Metadata,
        token: &CoreIdToken,
        nonce: Option<&Nonce>,
    ) -> Result<(), Rejection> {
        let client = ClientId::new(self.settings.client_id.clone());
        let verifier = CoreIdTokenVerifier::new_public_client(
            client,
            metadata.issuer().clone(),
            metadata.jwks().clone(),
        )
        .set_allowed_algs(ALGORITHMS)
        // `check_authorized_party` decides on a token that has other audiences too.
        .set_other_audience_verifier_fn(|_| true);
        match nonce {
            Some(nonce) => token.claims(&verifier, nonce).map(drop),
            None => token.claims(&verifier, |_: Option<&Nonce>| Ok::<(), String>(())).map(drop),
        }
    }
}

fn refused(cause: &str) -> Error {
    Error::Refused(cause.to_owned())
}

/// Reads the claims as plain JSON, because the settings may name any of them.
fn payload(token: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()
}

fn check_authorized_party(claims: &Value, client_id: &str) -> Result<()> {
    let is_ours = match claims["azp"].as_str() {
        Some(party) => party == client_id,
        None => claims["aud"].as_array().is_none_or(|audiences| audiences.len() == 1),
    };
    if is_ours { Ok(()) } else { Err(refused("the ID token's audience is another client")) }
}

fn check_start(claims: &Value) -> Result<()> {
    let latest = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + CLOCK_SKEW).as_secs_f64();
    if ["iat", "nbf"].into_iter().filter_map(|name| claims[name].as_f64()).any(|time| time > latest) {
        return Err(refused("the ID token is not valid yet; compare the provider's clock with the server's"));
    }
    Ok(())
}
