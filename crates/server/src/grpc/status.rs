//! Translates between the server's errors and gRPC statuses.

use allot_api::proto::{NO_QUORUM_REASON, REASON_KEY};
use tonic::Status;
use tonic::metadata::MetadataValue;

use crate::error::{Code, Error};

/// Converts in both directions, given the codes that have the same name on both sides.
macro_rules! same_codes {
    ($($code:ident),+) => {
        impl From<Error> for Status {
            fn from(Error { code, message }: Error) -> Self {
                match code {
                    $(Code::$code => Self::new(tonic::Code::$code, message),)+
                    Code::NoQuorum => {
                        let mut status = Self::unavailable(message);
                        status.metadata_mut().insert(REASON_KEY, MetadataValue::from_static(NO_QUORUM_REASON));
                        status
                    }
                }
            }
        }

        /// Converts the failure of an incoming stream, or a status that another server has passed on.
        impl From<Status> for Error {
            fn from(status: Status) -> Self {
                let code = match status.code() {
                    $(tonic::Code::$code => Code::$code,)+
                    _ => Code::Internal,
                };
                Self { code, message: status.message().into() }
            }
        }
    };
}

same_codes! {
    InvalidArgument, Unauthenticated, PermissionDenied, NotFound, AlreadyExists, FailedPrecondition, OutOfRange,
    ResourceExhausted, DeadlineExceeded, Unimplemented, Aborted, Unavailable, DataLoss, Internal
}
