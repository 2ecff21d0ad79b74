//! Users' secrets. The state has only ciphertext: a server encrypts a value before it proposes it.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::limits::{SECRETS_BYTES, SECRETS_BYTES_PER_USER, SECRETS_PER_USER};
use allot_model::{Digest, Name, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// What a secret counts for besides its name and its ciphertext.
const RECORD_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ciphertext {
    /// The id of the key that decrypts it.
    pub key: Digest,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub value: Ciphertext,
    pub set_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SecretChange {
    /// Creates or replaces the author's secret of that name.
    Set {
        name: Name,
        value: Ciphertext,
    },
    Remove {
        user: Name,
        name: Name,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SecretRefusal {
    #[error("{user} has no secret {name}; see `allot secret ls`, and `allot secret set {name}`")]
    NotFound { user: Name, name: Name },
    #[error(
        "the job uses secrets of {owner}, so only {owner} may submit it, retry it, or change its count or queue"
    )]
    NotOwner { owner: Name },
    #[error(
        "{user} would pass the limit of {most} secrets, or of {kib} KiB for all of them",
        most = SECRETS_PER_USER,
        kib = SECRETS_BYTES_PER_USER >> 10
    )]
    TooMany { user: Name },
    #[error("the cluster has reached its limit of {mib} MiB of secrets", mib = SECRETS_BYTES >> 20)]
    Full,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secrets {
    /// The secrets by user and name.
    all: OrdMap<(Name, Name), Secret>,
    /// The number of secrets that each key decrypts. Keys with none are left out.
    #[serde(skip)]
    by_key: OrdMap<Digest, usize>,
    #[serde(skip)]
    bytes: usize,
}

impl Secrets {
    pub fn get(&self, user: &Name, name: &str) -> Option<&Secret> {
        self.all.get(&(user.clone(), Name::from(name)))
    }

    /// The secrets with their users and names, in that order, from the given pair on.
    pub fn starting_at(&self, user: Name, name: Name) -> impl Iterator<Item = (&Name, &Name, &Secret)> {
        self.all.range((user, name)..).map(|((user, name), secret)| (user, name, secret))
    }

    /// The ids of the keys that some secret needs.
    pub fn keys_in_use(&self) -> BTreeSet<Digest> {
        self.by_key.keys().copied().collect()
    }

    fn owned_by(&self, user: &Name) -> impl Iterator<Item = (&Name, &Secret)> {
        let rest = self.starting_at(user.clone(), Name::from(""));
        rest.take_while(move |(owner, ..)| *owner == user).map(|(_, name, secret)| (name, secret))
    }

    pub(crate) fn set(&mut self, user: &Name, name: &Name, secret: Secret) -> Result<(), SecretRefusal> {
        let others = self.owned_by(user).filter(|(other, _)| *other != name);
        let others = Vec::from_iter(others.map(|(name, secret)| cost(name, secret)));
        let added = cost(name, &secret);
        let fits =
            others.len() < SECRETS_PER_USER && others.iter().sum::<usize>() + added <= SECRETS_BYTES_PER_USER;
        ensure!(fits, SecretRefusal::TooMany { user: user.clone() });
        let freed = self.get(user, name).map_or(0, |earlier| cost(name, earlier));
        ensure!(self.bytes - freed + added <= SECRETS_BYTES, SecretRefusal::Full);
        self.remove(user, name);
        self.count(name, &secret);
        self.all.insert((user.clone(), name.clone()), secret);
        Ok(())
    }

    /// Returns whether there was such a secret.
    pub(crate) fn remove(&mut self, user: &Name, name: &Name) -> bool {
        let Some(secret) = self.all.remove(&(user.clone(), name.clone())) else { return false };
        self.bytes -= cost(name, &secret);
        if let Some(count @ 2..) = self.by_key.remove(&secret.value.key) {
            self.by_key.insert(secret.value.key, count - 1);
        }
        true
    }

    pub(crate) fn names_of(&self, user: &Name) -> Vec<Name> {
        self.owned_by(user).map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        for ((_, name), secret) in &self.all.clone() {
            self.count(name, secret);
        }
    }

    fn count(&mut self, name: &str, secret: &Secret) {
        self.bytes += cost(name, secret);
        *self.by_key.entry(secret.value.key).or_default() += 1;
    }
}

fn cost(name: &str, secret: &Secret) -> usize {
    RECORD_BYTES + name.len() + secret.value.bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(key: u8, bytes: usize) -> Secret {
        let value = Ciphertext { key: Digest([key; 32]), bytes: vec![0; bytes].into() };
        Secret { value, set_at: Timestamp(0) }
    }

    #[test]
    fn a_user_at_a_limit_can_replace_a_secret_and_stops_nobody_else() {
        let [ana, bo, first, more] = ["ana", "bo", "S0", "MORE"].map(Name::from);
        let mut secrets = Secrets::default();
        for number in 0..SECRETS_PER_USER {
            secrets.set(&ana, &format!("S{number}").into(), secret(1, 1)).unwrap();
        }
        let too_many = Err(SecretRefusal::TooMany { user: ana.clone() });
        assert_eq!(secrets.set(&ana, &more, secret(1, 1)), too_many);
        assert_eq!(secrets.set(&ana, &first, secret(1, SECRETS_BYTES_PER_USER)), too_many);
        assert_eq!(secrets.get(&ana, &first), Some(&secret(1, 1)));
        secrets.set(&ana, &first, secret(2, 9)).unwrap();
        secrets.set(&bo, &more, secret(3, 1)).unwrap();

        for name in secrets.names_of(&ana) {
            assert!(secrets.remove(&ana, &name));
        }
        assert_eq!(secrets.keys_in_use(), BTreeSet::from([Digest([3; 32])]));
        let mut rebuilt = Secrets { all: secrets.all.clone(), ..Secrets::default() };
        rebuilt.rebuild_indexes();
        assert_eq!(rebuilt, secrets);
    }
}
