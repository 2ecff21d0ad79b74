//! Sets and removes secrets, and keeps everyone but their owner from getting them into a task.

use allot_model::{Event, Identity, JobChange, JobSpec, Name};

use super::Applier;
use crate::{CommandResult, Job, Rejection, Reply, Secret, SecretChange, SecretRefusal, State};

impl From<SecretRefusal> for Rejection {
    fn from(refusal: SecretRefusal) -> Self {
        Self::SecretRefused(refusal.into())
    }
}

impl Applier<'_> {
    pub(super) fn change_secret(&mut self, author: &Identity, change: SecretChange) -> CommandResult {
        ensure!(self.state.version() >= 2, Rejection::Malformed);
        let by = author.user.clone();
        match change {
            SecretChange::Set { name, value } => {
                self.state.secrets.set(&by, &name, Secret { value, set_at: self.state.stamp })?;
                self.events.push(Event::SecretSet { name, by });
            }
            SecretChange::Remove { user, name } => {
                ensure!(author.may_manage(&user), Rejection::NotAdmin);
                ensure!(
                    self.state.secrets.remove(&user, &name),
                    SecretRefusal::NotFound { user, name }.into()
                );
                self.events.push(Event::SecretRemoved { name, user, by });
            }
        }
        Ok(Reply::Done)
    }

    pub(super) fn remove_secrets_of(&mut self, user: &Name, by: &Name) {
        for name in self.state.secrets.names_of(user) {
            self.state.secrets.remove(user, &name);
            self.events.push(Event::SecretRemoved { name, user: user.clone(), by: by.clone() });
        }
    }
}

impl State {
    /// The secret that the job's tasks get under this name. A job of a removed user gets none of a later user who
    /// has the same name.
    pub fn secret_for(&self, job: &Job, name: &str) -> Option<&Secret> {
        self.users.get(&job.user).filter(|user| user.number == job.user_number)?;
        self.secrets.get(&job.user, name)
    }

    /// Whoever submits a job chooses its command, so an adapter or an admin may not name another user's secrets.
    pub(super) fn check_secrets(
        &self,
        author: &Identity,
        owner: &Name,
        spec: &JobSpec,
    ) -> Result<(), Rejection> {
        check_owner(author, owner, spec)?;
        match spec.secrets().find(|name| self.secrets.get(owner, name).is_none()) {
            Some(name) => {
                Err(SecretRefusal::NotFound { user: owner.clone(), name: name.as_str().into() }.into())
            }
            None => Ok(()),
        }
    }
}

impl Job {
    /// Refuses a change by another user that would start tasks which the owner did not ask for, or send them to
    /// other nodes. Those who may manage a job can read its output.
    pub(super) fn check_use_of_secrets(
        &self,
        author: &Identity,
        change: &JobChange,
    ) -> Result<(), Rejection> {
        let spreads_secrets = match change {
            JobChange::Retry { .. } => true,
            JobChange::Update(update) => update.count.is_some() || update.queue.is_some(),
            // A requeue gives no task more than a preemption would.
            JobChange::Hold(_) | JobChange::CancelTasks { .. } | JobChange::Requeue(_) => false,
        };
        if spreads_secrets { check_owner(author, &self.user, &self.spec) } else { Ok(()) }
    }
}

fn check_owner(author: &Identity, owner: &Name, spec: &JobSpec) -> Result<(), Rejection> {
    let is_allowed = author.person() == Some(owner) || spec.secrets().next().is_none();
    ensure!(is_allowed, SecretRefusal::NotOwner { owner: owner.clone() }.into());
    Ok(())
}
