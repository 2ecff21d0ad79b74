//! Failures as gRPC statuses. The code tells a client whether to try again; the message is for a person.

use allot_model::{Invalid, nearest};
use allot_raft::Error;
use allot_state::{Rejection, Reply, State};
use tonic::{Code, Status};

use crate::readiness::Unready;

pub(crate) fn invalid(Invalid(message): Invalid) -> Status {
    Status::invalid_argument(message)
}

pub(crate) fn unexpected(reply: &Reply) -> Status {
    match reply {
        Reply::Done => Status::internal("the log gave an unexpected answer"),
        _ => Status::invalid_argument("that request id was used for another kind of change"),
    }
}

pub(crate) fn of_log(error: Error) -> Status {
    match error {
        Error::NotBootstrapped => Unready::Unfounded.into(),
        Error::NoLeader => Unready::NoQuorum.into(),
        Error::TooLarge { .. } => Status::invalid_argument(error.to_string()),
        _ => Status::unavailable(error.to_string()),
    }
}

pub(crate) fn of_rejection(rejection: &Rejection, state: &State) -> Status {
    use Rejection::*;
    let code = match rejection {
        Malformed | BlobTooLarge | AmbiguousKey { .. } | NotALeaf(_) => Code::InvalidArgument,
        UnknownAuthor => Code::Unauthenticated,
        NotAdmin
        | NotYourBlob(_)
        | NotOwner { .. }
        | MayNotSubmit { .. }
        | Unplaced(_)
        | PriorityTooHigh { .. }
        | WrongRole
        | PoolClosed { .. } => Code::PermissionDenied,
        NoSuchSchedule { .. }
        | NoSuchJob(_)
        | NoSuchNode(_)
        | NoSuchQueue(_)
        | NoSuchToken(_)
        | NoTokenOf(_)
        | NodeUnwanted(_) => Code::NotFound,
        KeyInUse { .. } | TokenExists | AdapterBusy(_) => Code::AlreadyExists,
        UpdateRefused { .. }
        | UnlikeIndexes { .. }
        | KeyPassed { .. }
        | NoSuchBlob(_)
        | BlobInUse { .. }
        | AlreadyBootstrapped
        | Draining(_)
        | LeafInUse(_)
        | ParentInUse(_)
        | LastAdmin
        | NotNew
        | BackupIncomplete
        | BackupUnreadable
        | BackupTooNew { .. }
        | NodeInUse { .. }
        | NodeLeased { .. }
        | AdapterFenced(_)
        | Mirrored { .. }
        | PoolInUse { .. } => Code::FailedPrecondition,
        NameInUse(_)
        | TooManyJobs
        | TooManyJobsOf(_)
        | TooManyBytesOf(_)
        | TooManyBlobs
        | CacheFull { .. }
        | TooManyNodes
        | TooManyTokens
        | TooManySchedules
        | TooManyQueues => Code::ResourceExhausted,
        Overloaded | StaleLeaderEpoch => Code::Unavailable,
    };
    let hint = match rejection {
        NoSuchQueue(path) | NotALeaf(path) => {
            let leaves = state.queues().in_tree_order().filter(|queue| queue.leaf && !queue.draining);
            nearest(path.as_str(), leaves.map(|queue| queue.path.as_str())).map(|leaf| {
                format!("; the nearest that takes jobs is {leaf} (`allot queues` lists them all)")
            })
        }
        NoSuchNode(name) => nearest(name, state.nodes().all().values().map(|node| &*node.spec.name))
            .map(|node| format!("; the nearest is {node} (`allot nodes` lists them all)")),
        _ => None,
    };
    Status::new(code, format!("{rejection}{}", hint.unwrap_or_default()))
}
