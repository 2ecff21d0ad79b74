//! Tokens, and the identities and roles that they authenticate.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::format::Since;
use crate::name::{at_most, require};
use crate::quantity::check_duration;
use crate::{Invalid, Name, check_identifier, check_principal, limits};

/// Servers store only this hash of a token. Tokens are random, so a fast hash is enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenHash(pub [u8; 32]);

impl TokenHash {
    /// Every token starts with this, so that people and secret scanners recognise it.
    pub const PREFIX: &str = "allot_";
    /// A task's credential starts with this. No other token does, since the rest of it is hexadecimal.
    pub const TASK_PREFIX: &str = "allot_task_";

    /// Formats 256 random bits as a token.
    pub fn format_token(random: [u8; 32]) -> String {
        format!("{}{}", Self::PREFIX, crate::Digest(random))
    }

    pub fn of(secret: &str) -> Self {
        Self(Sha256::digest(secret).into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    User,
    /// An admin may do everything that the other roles may.
    Admin,
    /// An agent. The identity's `user` is its node's name.
    Node,
    /// A program that submits jobs for users, and manages those jobs.
    Adapter,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Where and for how long a token is valid.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenTerms {
    /// The lifetime counts from the token's creation. None means that the token is valid until it is revoked.
    pub lifetime: Option<Duration>,
    /// The pools that a node with this token may join.
    pub pools: Vec<Name>,
    /// Whether this is a login node's token, which may vouch for users.
    #[serde(with = "Since::<2>")]
    pub vouches: bool,
}

impl TokenTerms {
    pub fn check(&self, role: Role) -> Result<(), Invalid> {
        self.lifetime.map_or(Ok(()), |lifetime| check_duration("the token's lifetime", lifetime))?;
        require!(self.lifetime != Some(Duration::ZERO), "the token's lifetime is zero");
        at_most(self.pools.len(), limits::POOLS, "pools")?;
        require!(role == Role::Node || self.pools.is_empty(), "only a node's token names pools");
        require!(role != Role::Node || !self.pools.is_empty(), "a node's token must name a pool");
        require!(role == Role::Node || !self.vouches, "only a node's token may vouch for users");
        self.pools.iter().try_for_each(|pool| check_identifier("pool", pool))
    }
}

/// The user, groups and role that a token authenticates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    pub user: Name,
    pub groups: Vec<Name>,
    pub role: Role,
}

impl Identity {
    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    /// The user's name, unless this is a node or an adapter, whose name may happen to equal a user's.
    pub fn person(&self) -> Option<&Name> {
        matches!(self.role, Role::User | Role::Admin).then_some(&self.user)
    }

    /// Whether this identity may cancel what `owner` submitted, and see its commands and output.
    pub fn may_manage(&self, owner: &str) -> bool {
        self.is_admin() || self.person().is_some_and(|user| **user == *owner)
    }

    /// The name of the adapter that this identity acts as. An admin acts as `kube`.
    pub fn adapter(&self) -> Option<Name> {
        match self.role {
            Role::Adapter => Some(self.user.clone()),
            Role::Admin => Some("kube".into()),
            Role::User | Role::Node => None,
        }
    }

    pub fn speaks_for_node(&self, node: &str) -> bool {
        self.is_admin() || self.role == Role::Node && *self.user == *node
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_principal("user", &self.user)?;
        at_most(self.groups.len(), limits::GROUPS_PER_USER, "groups")?;
        require!(self.person().is_some() || self.groups.is_empty(), "only a user is in groups");
        self.groups.iter().try_for_each(|group| check_principal("group", group))
    }
}
