//! Decrypts the secrets that a node's attempts need, for its desired state.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::proto::{self, SecretBytes};
use allot_model::{Digest, JobId, Name};
use allot_state::{Job, Secret, State};

use crate::error::{Error, Result};
use crate::server::Server;

/// Values by owner and name. Each is sent once, however many of the node's jobs use it.
type Values<'a> = BTreeMap<(&'a Name, &'a String), SecretBytes>;

impl Server {
    /// Adds the secrets of the attempts that may start. Returns the groups that cannot have theirs, with the causes.
    pub async fn add_secrets(&self, state: &State, view: &mut proto::View) -> BTreeMap<(JobId, u32), Error> {
        let groups = groups_with_secrets(state, view);
        let keys = keys_for(state, &groups);
        let search = self.find_secret_keys(&keys).await;
        let mut values = Values::new();
        let mut failures = BTreeMap::new();
        for (id, (job, names)) in groups {
            let mut own = Values::new();
            let decrypted = names.iter().try_for_each(|name| -> Result<()> {
                let secret = find(state, job, name)?;
                if !values.contains_key(&(&job.user, name)) {
                    own.insert((&job.user, name), self.decrypt(&job.user, name, secret, &search)?);
                }
                Ok(())
            });
            match decrypted {
                Ok(()) => values.extend(own),
                Err(error) => _ = failures.insert(id, error),
            }
        }
        view.secrets.extend(values.into_iter().map(|((user, name), value)| proto::TaskSecret {
            user: user.to_string(),
            name: name.clone(),
            value: Some(value),
        }));
        failures
    }

    /// `search` is the outcome of the search for the key.
    fn decrypt(&self, user: &str, name: &str, secret: &Secret, search: &Result<()>) -> Result<SecretBytes> {
        let Some(key) = self.secret_keys.get(secret.value.key) else {
            search.clone()?;
            return Err(Error::failed_precondition(format!(
                "secret {name} is unavailable, since the servers lack its key; set it again, or have an admin put \
                 the old secrets_key file in place"
            )));
        };
        let value = key.decrypt(user, name, &secret.value);
        let value = value.map_err(|_| Error::data_loss(format!("secret {name} is damaged; set it again")))?;
        Ok(SecretBytes { data: value.into() })
    }
}

type Groups<'a> = BTreeMap<(JobId, u32), (&'a Job, &'a [String])>;

fn groups_with_secrets<'a>(state: &'a State, view: &proto::View) -> Groups<'a> {
    let may_start = view.assigned.iter().filter(|it| it.stop.is_none() && !it.inherited);
    let group = |attempt: proto::AttemptId| {
        let job: &Job = state.jobs().get(JobId(attempt.job))?;
        let names = &job.spec.groups.get(attempt.group as usize)?.launch.as_ref()?.secrets;
        (!names.is_empty()).then_some(((job.id, attempt.group), (job, &names[..])))
    };
    may_start.filter_map(|assignment| assignment.attempt).filter_map(group).collect()
}

fn keys_for(state: &State, groups: &Groups) -> BTreeSet<Digest> {
    let mut keys = BTreeSet::new();
    for (job, names) in groups.values() {
        keys.extend(names.iter().filter_map(|name| state.secret_for(job, name)).map(|it| it.value.key));
    }
    keys
}

fn find<'a>(state: &'a State, job: &Job, name: &str) -> Result<&'a Secret> {
    let secret = state.secret_for(job, name);
    secret.ok_or_else(|| {
        Error::not_found(format!("secret {name} has been removed since the job was submitted"))
    })
}
