//! Parameter sweeps.

use allot_model::{Invalid, List, Placeholders, Rows, Sweep};

use super::digest;
use crate::proto;
use crate::proto::sweep::Placeholders as WirePlaceholders;

impl From<Sweep> for proto::Sweep {
    fn from(Sweep { list, params, placeholders }: Sweep) -> Self {
        let params = params.into_iter().map(|(name, values)| proto::sweep::Param { name, values }).collect();
        let placeholders = match placeholders {
            Placeholders::InCommand => WirePlaceholders::InCommand,
            Placeholders::Everywhere => WirePlaceholders::Everywhere,
            Placeholders::OnlyIndex => WirePlaceholders::OnlyIndex,
        };
        let bare = Self { params, placeholders: placeholders.into(), ..Self::default() };
        match list {
            None => bare,
            Some(List { names: columns, rows: Rows::Inline(values) }) => Self { columns, values, ..bare },
            Some(List { names: columns, rows: Rows::Cached { digest, pieces } }) => {
                Self { columns, sha256: digest.0.into(), pieces, ..bare }
            }
        }
    }
}

impl TryFrom<proto::Sweep> for Sweep {
    type Error = Invalid;

    fn try_from(
        proto::Sweep { params, columns, values, sha256, pieces, placeholders }: proto::Sweep,
    ) -> Result<Self, Invalid> {
        if !values.len().is_multiple_of(columns.len()) {
            return Err(Invalid("the sweep's values do not fill its columns".into()));
        }
        let rows = if sha256.is_empty() {
            Rows::Inline(values)
        } else {
            Rows::Cached { digest: digest(&sha256)?, pieces }
        };
        let list = (!columns.is_empty() || !sha256.is_empty()).then_some(List { names: columns, rows });
        let placeholders = match WirePlaceholders::try_from(placeholders) {
            Ok(WirePlaceholders::InCommand) => Placeholders::InCommand,
            Ok(WirePlaceholders::Everywhere) => Placeholders::Everywhere,
            Ok(WirePlaceholders::OnlyIndex) => Placeholders::OnlyIndex,
            Err(_) => return Err(Invalid("unknown kind of placeholders".into())),
        };
        let params = params.into_iter().map(|param| (param.name, param.values)).collect();
        Ok(Self { list, params, placeholders })
    }
}
