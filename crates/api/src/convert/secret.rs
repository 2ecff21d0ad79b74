//! Secrets.

use std::fmt;

use allot_model::SecretView;

use super::field::messages;
use crate::proto;

messages! {
    SecretView as proto::Secret { name, user, set_at, available };
}

impl From<&[u8]> for proto::SecretBytes {
    fn from(bytes: &[u8]) -> Self {
        Self { data: bytes.to_vec().into() }
    }
}

/// This replaces the derived implementation, so that a message can be printed without its secrets.
impl fmt::Debug for proto::SecretBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretBytes").finish_non_exhaustive()
    }
}
