//! Users, as clients see them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{JobId, Name, Role, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct UserView {
    pub user: Name,
    pub groups: Vec<Name>,
    /// This is `admin` if the user has a valid admin token, and otherwise `user`.
    pub role: Role,
    /// The number from which nodes derive the uid of the user's tasks. No other user ever has it.
    pub number: u64,
    /// Further groups that only some of the user's tokens have. Setting the user's groups removes them.
    pub token_groups: Vec<Name>,
    /// The number of valid tokens, apart from browsers' sessions.
    pub tokens: u32,
    /// Whether an account at the OpenID provider signs in as this user.
    pub linked: bool,
    pub created_at: Timestamp,
}

/// What the removal of a user has ended, and what it has left. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UserRemoved {
    /// The number of tokens and sessions that were revoked.
    pub tokens: u32,
    /// The schedules that were removed.
    pub schedules: Vec<Name>,
    /// The user's waiting and running jobs, which continue. At most 1000 are listed.
    pub jobs: Vec<JobId>,
    /// The number of those jobs, including any that are not listed.
    pub live_jobs: u64,
}
