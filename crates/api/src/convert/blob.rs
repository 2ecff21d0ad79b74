//! Blobs, as inputs and outputs of tasks.

use allot_model::{BlobView, Input, InputKind, OutputView};

use super::field::messages;
use super::same_variants;
use crate::proto;

same_variants!(InputKind, proto::input::Kind, "kind of input", [File, Executable, Archive]);

messages! {
    Input as proto::Input { digest as sha256, kind, name };
    BlobView as proto::Blob { sha256, size, references, pinned, public, label, used_at, owners };
    OutputView as proto::TaskOutputs { group, index, attempt, sha256, size, missing };
}
