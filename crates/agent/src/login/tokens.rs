//! The token that a login node holds for each of its users. A user's commands share it, so that they add no
//! entry to the cluster's log.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use allot_api::{Client, Code, Error};
use allot_model::{RateLimit, VOUCHED_FOR};
use anyhow::{Result, anyhow};
use tokio::sync::Mutex;

use super::peer::Person;
use crate::config::Config;

const CONNECTIONS_PER_USER: usize = 16;
/// How many new tokens one user may cause at once, and how often after that.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(30);
/// This is long enough for an election.
const RETRY_FOR: Duration = Duration::from_secs(5);
/// Idle users are forgotten only once there are this many.
const FIRST_CLEANUP: usize = 10_000;

pub struct Tokens {
    node: Client,
    by_uid: parking_lot::Mutex<HashMap<u32, Slot>>,
}

/// One user's state. Each of the user's open connections holds a clone.
pub type Slot = Arc<Mutex<Held>>;

pub struct Held {
    token: Option<Issued>,
    new_tokens: RateLimit,
    /// Why the last request for a token failed, and when.
    failure: Option<(String, Instant)>,
}

struct Issued {
    secret: String,
    person: Person,
    /// This is wall-clock time, which also passes while the machine is suspended.
    at: SystemTime,
    checked_at: Instant,
}

impl Tokens {
    pub fn new(config: &Config) -> Result<Self> {
        let client = Client::new(&config.servers)?.trusting(&config.trust).retrying_for(RETRY_FOR);
        Ok(Self { node: client.with_token(&config.token)?, by_uid: Default::default() })
    }

    /// Returns None if the user has too many connections open.
    pub fn open(&self, uid: u32) -> Option<Slot> {
        let mut by_uid = self.by_uid.lock();
        if by_uid.len() >= FIRST_CLEANUP && by_uid.len() == by_uid.capacity() {
            by_uid.retain(|_, slot| {
                Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|held| held.token.is_some())
            });
        }
        let new = || Held { token: None, new_tokens: RateLimit::new(BURST, INTERVAL), failure: None };
        let slot = by_uid.entry(uid).or_insert_with(|| Arc::new(Mutex::new(new())));
        (Arc::strong_count(slot) <= CONNECTIONS_PER_USER).then(|| slot.clone())
    }

    /// Callers who wait for the same user share the outcome of one call to the cluster.
    pub async fn token_for(&self, slot: &Slot, person: Person) -> Result<String> {
        let arrived = Instant::now();
        let mut held = slot.lock().await;
        held.token.take_if(|token| token.person.name != person.name);
        if let Some(token) = held.token.as_mut().filter(|token| token.checked_at < arrived) {
            let is_revoked = self.is_revoked(&token.secret).await;
            token.checked_at = Instant::now();
            held.token.take_if(|_| is_revoked);
        }
        let is_current = held.token.as_ref().is_some_and(|token| {
            token.person == person && token.at.elapsed().is_ok_and(|age| age < VOUCHED_FOR / 2)
        });
        let has_just_failed = held.failure.as_ref().is_some_and(|(_, at)| *at >= arrived);
        if !is_current && !has_just_failed && held.new_tokens.allows(Instant::now()) {
            match self.node.vouch(&person.name, &person.groups).await {
                Ok(secret) => {
                    let (at, checked_at) = (SystemTime::now(), Instant::now());
                    held.token = Some(Issued { secret, person, at, checked_at });
                    held.failure = None;
                }
                Err(error) => held.failure = Some((describe(&error), Instant::now())),
            }
        }
        match (&held.token, &held.failure) {
            (Some(token), _) => Ok(token.secret.clone()),
            (None, Some((cause, _))) => Err(anyhow!("{cause}")),
            (None, None) => Err(anyhow!("you have had too many new tokens; try again in {INTERVAL:?}")),
        }
    }

    /// If the cluster does not answer, the token is kept, and the user's own command does the retrying.
    async fn is_revoked(&self, token: &str) -> bool {
        let Ok(user) = self.node.clone().retrying_for(Duration::ZERO).with_token(token) else { return true };
        matches!(user.whoami().await, Err(Error::Refused { code: Code::Unauthenticated, .. }))
    }
}

fn describe(error: &Error) -> String {
    match error {
        Error::Refused { code: Code::Unauthenticated, message } => {
            format!("the cluster refuses the node's own token: {message}")
        }
        other => other.to_string(),
    }
}
