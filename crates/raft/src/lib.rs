//! A replicated log of opaque bytes: openraft over sled and tonic.
//!
//! A [`Replica`] is one server's copy of the log. The leader batches *proposals*, made on any server, into
//! *entries*. Once a majority has flushed an entry, every server applies it to its state machine. A *leader
//! period* is one unbroken stretch of time in which a server leads with a quorum. A directory is *bound* to a
//! cluster for life, when the cluster is bootstrapped or when the server is added to it.
//!
//! The crate knows nothing of what the bytes mean. Its API is not generic and exposes no openraft type, so
//! openraft is compiled here and nowhere else.

/// Returns the error unless the condition is true.
macro_rules! ensure {
    ($condition:expr, $error:expr) => {
        if !$condition {
            return Err($error);
        }
    };
}

/// Formats an [`Error::Refused`].
macro_rules! refused {
    ($($message:tt)+) => { $crate::Error::Refused(format!($($message)+)) };
}

mod bootstrap;
mod clock;
mod compaction;
mod config;
mod error;
mod leadership;
mod lifecycle;
mod member;
mod membership;
mod peer;
mod proposals;
mod queue;
mod reads;
mod replica;
mod rollback;
mod server;
mod service;
mod startup;
mod status;
mod store;
mod survey;
mod traits;
mod types;

pub use clock::{CLOCK_TOLERANCE, Clock, ClusterTime};
pub use config::Config;
pub use error::{Error, OpenError};
pub use member::{ClusterId, Leadership, Member, MemberStatus, ParseIdError, Role, ServerId};
pub use queue::Applied;
pub use replica::Replica;
pub use store::{Recovery, explain_storage_panic, recover};
pub use traits::{Handler, Preamble, StateMachine};

/// The largest proposal.
pub const MAX_PROPOSAL_BYTES: usize = 1 << 20;

/// The largest request or reply of [`Replica::call`].
pub const MAX_CALL_BYTES: usize = 2 << 20;
