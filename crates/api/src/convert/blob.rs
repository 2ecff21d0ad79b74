use allot_model::{BlobView, Digest, Input, InputKind, Invalid, OutputView, Timestamp};

use super::same_variants;
use crate::proto;

same_variants!(InputKind, proto::input::Kind, "kind of input", [File, Executable, Archive]);

pub fn digest(bytes: &[u8]) -> Result<Digest, Invalid> {
    bytes.try_into().map(Digest).map_err(|_| Invalid("a sha256 must be 32 bytes".into()))
}

impl From<Input> for proto::Input {
    fn from(Input { digest, name, kind }: Input) -> Self {
        Self { sha256: digest.0.into(), name, kind: proto::input::Kind::from(kind).into() }
    }
}

impl TryFrom<proto::Input> for Input {
    type Error = Invalid;

    fn try_from(input: proto::Input) -> Result<Self, Invalid> {
        Ok(Self { digest: digest(&input.sha256)?, kind: input.kind().try_into()?, name: input.name })
    }
}

impl From<BlobView> for proto::Blob {
    fn from(BlobView { sha256, size, references, pinned, public, label, used_at }: BlobView) -> Self {
        let label = label.as_deref().map(Into::into);
        Self { sha256: sha256.0.into(), size, references, pinned, public, label, used_at: used_at.0 }
    }
}

impl TryFrom<proto::Blob> for BlobView {
    type Error = Invalid;

    fn try_from(
        proto::Blob { sha256, size, references, pinned, public, label, used_at }: proto::Blob,
    ) -> Result<Self, Invalid> {
        let label = label.map(Into::into);
        let used_at = Timestamp(used_at);
        Ok(Self { sha256: digest(&sha256)?, size, references, pinned, public, label, used_at })
    }
}

impl From<OutputView> for proto::TaskOutputs {
    fn from(OutputView { group, index, attempt, sha256, size, missing }: OutputView) -> Self {
        Self { group: group.to_string(), index, attempt, sha256: sha256.0.into(), size, missing }
    }
}

impl TryFrom<proto::TaskOutputs> for OutputView {
    type Error = Invalid;

    fn try_from(
        proto::TaskOutputs { group, index, attempt, sha256, size, missing }: proto::TaskOutputs,
    ) -> Result<Self, Invalid> {
        Ok(Self { group: group.into(), index, attempt, sha256: digest(&sha256)?, size, missing })
    }
}
