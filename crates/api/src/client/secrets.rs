//! Calls about secrets.

use allot_model::format::Since;
use allot_model::{SecretView, check_secret_name, check_secret_value};
use serde::Serialize;

use super::failover::{Kind, call};
use super::{Client, Pages, Result, decode_all, request_id};
use crate::proto;

/// Stands for these calls in the check of the cluster's version, whose refusal names the field.
#[derive(Serialize)]
struct Feature {
    #[serde(serialize_with = "Since::<2>::variant")]
    secrets: (),
}

const SECRETS: Feature = Feature { secrets: () };

impl Client {
    /// Creates or replaces the caller's secret of that name. Attempts that are placed from now on get this value.
    pub async fn set_secret(&self, name: &str, value: &[u8]) -> Result<()> {
        check_secret_name(name)?;
        check_secret_value(value)?;
        self.check_version(&SECRETS).await?;
        let request = proto::SetSecretRequest {
            request_id: request_id(),
            name: name.into(),
            value: Some(value.into()),
        };
        call!(self, Kind::Change, set_secret, request).await.map(drop)
    }

    /// Lists the caller's secrets, without their values. An admin may ask for those of `all_users`.
    pub fn secrets(&self, all_users: bool) -> Pages<SecretView> {
        Pages::new(self, String::new(), move |client, from| async move {
            client.check_version(&SECRETS).await?;
            let request = proto::ListSecretsRequest { from, all_users };
            let reply = call!(client, Kind::Read, list_secrets, request).await?;
            Ok((decode_all(reply.secrets)?, reply.next))
        })
    }

    /// Removes one of the caller's secrets. An admin may name another `user`. Tasks that have it keep running.
    pub async fn remove_secret(&self, name: &str, user: Option<&str>) -> Result<()> {
        check_secret_name(name)?;
        self.check_version(&SECRETS).await?;
        let request = proto::RemoveSecretRequest {
            request_id: request_id(),
            name: name.into(),
            user: user.map(Into::into),
        };
        call!(self, Kind::Change, remove_secret, request).await.map(drop)
    }
}
