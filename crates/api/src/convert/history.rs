//! The audit log, and what fills the blob store.

use allot_model::{AuditEntry, StorageView, StoredItem, UserStorage};

use super::field::messages;
use crate::proto;

messages! {
    AuditEntry as proto::AuditEntry { at, user, action, job, details };
    StorageView as proto::Storage { capacity, used, nearly_full, users, largest };
    UserStorage as proto::storage::User { user, used, quota };
    StoredItem as proto::storage::Item { job, sha256, size, live };
}
