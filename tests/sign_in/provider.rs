//! A small OpenID provider on loopback, which issues whatever ID token a test asks for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use aws_lc_rs::{digest, hmac};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use url::Url;

pub const SECRET: &str = "hush-client-secret";

#[derive(Clone, Copy, Default)]
pub enum Signature {
    #[default]
    Right,
    OtherKey,
    Unsigned,
    /// HS256, with the client secret as the key.
    Hmac,
}

#[derive(Default)]
pub struct Behaviour {
    /// These replace the claims of a valid token.
    pub claims: Value,
    pub signature: Signature,
    /// Selects the signing key, which is the only one that is published.
    pub key: u8,
    pub is_down: bool,
    pub is_device_approved: bool,
    pub requests: usize,
    issuer: String,
    /// The parameters of the authorization request for which each unused code was issued.
    codes: HashMap<String, HashMap<String, String>>,
}

type Shared = Arc<Mutex<Behaviour>>;
type Reply = (StatusCode, Json<Value>);

pub struct Provider {
    pub behaviour: Shared,
    pub runtime: Runtime,
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Provider {
    pub fn start() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let issuer = format!("http://{}", listener.local_addr().unwrap());
        let behaviour = Arc::new(Mutex::new(Behaviour { issuer, ..Behaviour::default() }));
        let router: Router = Router::new()
            .route("/.well-known/openid-configuration", get(discovery))
            .route("/keys", get(keys))
            .route("/device", post(device))
            .route("/token", post(token))
            .with_state(behaviour.clone());
        runtime.spawn(async move { axum::serve(listener, router).await });
        Self { behaviour, runtime }
    }

    pub fn issuer(&self) -> String {
        self.behaviour.lock().issuer.clone()
    }

    /// Does what the provider's page would once a user has signed in there. Returns the code, and the URL that the
    /// browser goes back to.
    pub fn authorize(&self, page: &str) -> (String, Url) {
        let parameters: HashMap<_, _> = Url::parse(page).unwrap().query_pairs().into_owned().collect();
        assert_eq!(parameters["code_challenge_method"], "S256");
        assert!(!page.contains(SECRET));
        let code = allot_api::new_token();
        let back = [("code", &code), ("state", &parameters["state"])];
        let back = Url::parse_with_params(&parameters["redirect_uri"], back).unwrap();
        self.behaviour.lock().codes.insert(code.clone(), parameters);
        (code, back)
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn key_pair(key: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[key; 32]).unwrap()
}

fn answer(shared: &Shared, reply: impl FnOnce(&mut Behaviour) -> Result<Value, &'static str>) -> Reply {
    let mut behaviour = shared.lock();
    behaviour.requests += 1;
    if behaviour.is_down {
        return (StatusCode::BAD_GATEWAY, Json(Value::Null));
    }
    match reply(&mut behaviour) {
        Ok(body) => (StatusCode::OK, Json(body)),
        Err(error) => (StatusCode::BAD_REQUEST, Json(json!({ "error": error }))),
    }
}

async fn discovery(State(shared): State<Shared>) -> Reply {
    answer(&shared, |Behaviour { issuer, .. }| {
        Ok(json!({
            "issuer": issuer,
            "authorization_endpoint": format!("{issuer}/authorize"),
            "device_authorization_endpoint": format!("{issuer}/device"),
            "token_endpoint": format!("{issuer}/token"),
            "jwks_uri": format!("{issuer}/keys"),
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["EdDSA", "HS256", "none"],
        }))
    })
}

async fn keys(State(shared): State<Shared>) -> Reply {
    answer(&shared, |behaviour| {
        let public = encode(key_pair(behaviour.key).public_key());
        Ok(
            json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "kid": behaviour.key.to_string(), "x": public }] }),
        )
    })
}

async fn device(State(shared): State<Shared>) -> Reply {
    answer(&shared, |behaviour| {
        Ok(json!({
            "device_code": "hush-device-code",
            "user_code": "WDJB-MJHT",
            "verification_uri": format!("{}/activate", behaviour.issuer),
            "expires_in": 600,
            "interval": 1,
        }))
    })
}

async fn token(State(shared): State<Shared>, headers: HeaderMap, body: String) -> Reply {
    let form: HashMap<_, _> = url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
    answer(&shared, |behaviour| {
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("allot:{SECRET}")));
        if headers.get("authorization").is_none_or(|given| given.as_bytes() != expected.as_bytes()) {
            return Err("invalid_client");
        }
        let nonce = match form.get("code") {
            Some(code) => {
                let asked = behaviour.codes.remove(code).ok_or("invalid_grant")?;
                let challenge = encode(digest::digest(&digest::SHA256, form["code_verifier"].as_bytes()));
                if asked["code_challenge"] != challenge || asked["redirect_uri"] != form["redirect_uri"] {
                    return Err("invalid_grant");
                }
                Some(asked["nonce"].clone())
            }
            None if behaviour.is_device_approved => None,
            None => return Err("authorization_pending"),
        };
        Ok(json!({ "access_token": "unused", "token_type": "Bearer", "id_token": behaviour.id_token(nonce) }))
    })
}

impl Behaviour {
    fn id_token(&self, nonce: Option<String>) -> String {
        let mut claims = json!({
            "iss": self.issuer,
            "aud": "allot",
            "sub": "1",
            "iat": now(),
            "exp": now() + 300,
            "preferred_username": "ana",
        });
        if let Some(nonce) = nonce {
            claims["nonce"] = nonce.into();
        }
        for (name, value) in self.claims.as_object().into_iter().flatten() {
            claims[name] = value.clone();
        }
        let algorithm = match self.signature {
            Signature::Right | Signature::OtherKey => "EdDSA",
            Signature::Unsigned => "none",
            Signature::Hmac => "HS256",
        };
        let header = json!({ "alg": algorithm, "kid": self.key.to_string() });
        let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let signature = match self.signature {
            Signature::Right => encode(key_pair(self.key).sign(signed.as_bytes())),
            Signature::OtherKey => encode(key_pair(!self.key).sign(signed.as_bytes())),
            Signature::Unsigned => String::new(),
            Signature::Hmac => {
                encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), signed.as_bytes()))
            }
        };
        format!("{signed}.{signature}")
    }
}
