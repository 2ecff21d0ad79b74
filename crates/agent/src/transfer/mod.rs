//! Brings attempts their inputs and saves their outputs, each attempt on a task of its own.
//!
//! An attempt's plan is on disk from before its start until the servers have its end. So the next agent knows what
//! it uses and what it owes, even if no view tells of it any longer.

mod inputs;
mod outputs;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use allot_api::{Client, proto};
use allot_model::{AttemptId, Digest, End, Input, Invalid, StartFailure, inner_path};
use anyhow::Context;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::Config;
use crate::account::Account;
use crate::cache::{self, Cache, Lease, blocking, discard};
use crate::directory::Directory;
use crate::protocol::{self, Holding, Inputs};

const PLAN: &str = "plan";
/// The end to report, once the outputs are settled. An attempt has one result, whichever agent reports it.
const END: &str = "end";
/// A download that is given up starts again from its first byte.
const RETRY_FOR: Duration = Duration::from_secs(3600);
const LARGE_COPIES_AT_ONCE: usize = 2;
const UPLOADS_AT_ONCE: usize = 4;

/// From the reconciler.
pub enum Chore {
    Prepare(Arc<proto::Group>),
    /// Its processes are gone.
    Finish(End),
    /// Nobody wants its outputs.
    Cancel,
    /// The servers have no more use for it.
    Drop,
}

/// To the reconciler.
pub enum Progress {
    Prepared(Prepared),
    Finished(End),
    Dropped,
}

#[derive(Clone)]
pub struct Prepared {
    pub inputs: Inputs,
    /// Where tasks run as their owners.
    pub owner: Option<Account>,
}

impl From<Inputs> for Prepared {
    fn from(inputs: Inputs) -> Self {
        Self { inputs, owner: None }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Plan {
    inputs: Vec<Input>,
    outputs: Vec<String>,
    workdir: Option<String>,
    runs_as: RunsAs,
}

/// Is settled when the plan is made, since the next agent may be set up otherwise.
#[derive(Default, Serialize, Deserialize)]
enum RunsAs {
    #[default]
    Agent,
    TaskUser(Account),
    Owner(String),
}

impl Plan {
    fn new(launch: proto::Launch, runs_as: RunsAs) -> Result<Self, Invalid> {
        let input = |input| {
            let input = Input::try_from(input)?;
            Ok(Input { name: inner_path("the name", &input.name)?, ..input })
        };
        let inputs = launch.inputs.into_iter().map(input).collect::<Result<_, Invalid>>()?;
        Ok(Self { inputs, outputs: launch.outputs, workdir: launch.workdir, runs_as })
    }

    /// Blocks.
    fn account(&self) -> anyhow::Result<Option<Account>> {
        match &self.runs_as {
            RunsAs::Agent => Ok(None),
            RunsAs::TaskUser(account) => Ok(Some(account.clone())),
            RunsAs::Owner(name) => Account::of_person(name).map(Some),
        }
    }
}

struct Shared {
    directory: Directory,
    cache: Arc<Cache>,
    client: Client,
    task_user: Option<Account>,
    run_as_owner: bool,
    /// Whether tasks see the cache read-only.
    may_mount: AtomicBool,
    large_copies: Semaphore,
    uploads: Semaphore,
    progress: mpsc::UnboundedSender<(AttemptId, Progress)>,
}

/// Its channels carry at most three messages for each attempt.
pub struct Transfers {
    shared: Arc<Shared>,
    chores: HashMap<AttemptId, mpsc::UnboundedSender<Chore>>,
    tasks: JoinSet<()>,
    progress: mpsc::UnboundedReceiver<(AttemptId, Progress)>,
}

impl Transfers {
    /// Takes up what the last agent left. Returns those attempts, with whether the keeper has each.
    pub async fn open(
        config: &Config,
        directory: &Directory,
        holding: &Holding,
        task_user: Option<Account>,
    ) -> anyhow::Result<(Self, Vec<(AttemptId, bool)>)> {
        let client = Client::new(&config.servers)?
            .trusting(&config.trust)
            .with_token(&config.token)?
            .retrying_for(RETRY_FOR);
        let client = client.on_delay(|causes| tracing::warn!("a blob is waiting for the cluster: {causes}"));
        let reader = client.clone();
        let source: cache::Source = Box::new(move |digest| {
            let client = reader.clone();
            async move { client.download(digest, None).await }.boxed()
        });
        let place = directory.clone();
        let limit = config.cache_limit;
        let boot = directory.boot()?;
        let unpacker = task_user.clone();
        let opened = blocking(move || {
            let plans =
                place.transferring()?.map(|id| (id, read(place.transfer(id).join(PLAN)).unwrap_or_default()));
            io::Result::Ok((
                Cache::open(place.cache(), limit, boot, source, unpacker)?,
                plans.collect::<Vec<(_, Plan)>>(),
            ))
        });
        let (cache, plans) =
            opened.await.with_context(|| format!("cannot use {}", directory.cache().display()))?;

        let (sender, progress) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            directory: directory.clone(),
            cache: cache.clone(),
            client,
            task_user,
            run_as_owner: config.run_as_owner,
            may_mount: AtomicBool::new(false),
            large_copies: Semaphore::new(LARGE_COPIES_AT_ONCE),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            progress: sender,
        });
        let mut transfers = Self { shared, chores: HashMap::new(), tasks: JoinSet::new(), progress };
        let mut found = Vec::new();
        for (id, plan) in plans {
            let is_held = holding.attempts.iter().any(|(held, _)| *held == id);
            transfers.begin(id, plan, false);
            if !is_held {
                transfers.take_on(id, Chore::Drop);
            }
            found.push((id, is_held));
        }
        cache.set_evicting(true);
        transfers.tasks.spawn_blocking(move || cache.trim());
        Ok((transfers, found))
    }

    pub fn client(&self) -> Client {
        self.shared.client.clone()
    }

    pub fn set_may_mount(&self, may_mount: bool) {
        self.shared.may_mount.store(may_mount, Ordering::Relaxed);
    }

    pub fn take_on(&mut self, id: AttemptId, chore: Chore) {
        while self.tasks.try_join_next().is_some() {}
        match chore {
            Chore::Prepare(group) => {
                match Plan::new(group.launch.clone().unwrap_or_default(), self.runs_as(&group)) {
                    Ok(plan) => self.begin(id, plan, true),
                    Err(error) => {
                        self.begin(id, Plan::default(), false);
                        let failed = Inputs::Failed(StartFailure::BadInput, error.to_string());
                        let _ = self.shared.progress.send((id, Progress::Prepared(failed.into())));
                    }
                }
            }
            Chore::Drop => _ = self.chores.remove(&id).map(|chores| chores.send(chore)),
            _ => _ = self.chores.get(&id).map(|chores| chores.send(chore)),
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<(AttemptId, Progress)> {
        self.progress.recv().await
    }

    fn runs_as(&self, group: &proto::Group) -> RunsAs {
        match &self.shared.task_user {
            _ if self.shared.run_as_owner => RunsAs::Owner(group.user.clone()),
            Some(account) => RunsAs::TaskUser(account.clone()),
            None => RunsAs::Agent,
        }
    }

    fn begin(&mut self, id: AttemptId, plan: Plan, is_new: bool) {
        let leases =
            plan.inputs.iter().map(|input| (input.digest, self.shared.cache.lease(input.digest))).collect();
        let (sender, chores) = mpsc::unbounded_channel();
        self.chores.insert(id, sender);
        let transfer = Transfer { shared: self.shared.clone(), id, plan };
        self.tasks.spawn(Arc::new(transfer).run(leases, chores, is_new));
    }
}

/// The leases go with the agent, but the tasks that need them run on.
impl Drop for Transfers {
    fn drop(&mut self) {
        self.shared.cache.set_evicting(false);
    }
}

type Leases = BTreeMap<Digest, Lease>;

struct Transfer {
    shared: Arc<Shared>,
    id: AttemptId,
    plan: Plan,
}

impl Transfer {
    async fn run(self: Arc<Self>, leases: Leases, mut chores: mpsc::UnboundedReceiver<Chore>, is_new: bool) {
        // Held by whatever writes to the attempt's folder from another thread, which cannot be cut short.
        let writing = Arc::new(tokio::sync::Mutex::new(()));
        let preparing = async {
            if is_new {
                self.tell(Progress::Prepared(self.prepare(&leases, &writing).await));
            }
            std::future::pending().await
        };
        let mut chore = tokio::select! { chore = chores.recv() => chore, never = preparing => never };
        drop(writing.lock().await);
        drop(leases);

        let mut keep_inputs = false;
        if let Some(Chore::Finish(end)) = chore {
            chore = None;
            let recorded = if is_new {
                None
            } else {
                self.on_disk(|this| Ok(read(this.folder().join(END)))).await.ok().flatten()
            };
            let end = match recorded {
                Some(recorded) => recorded,
                None if self.owes_outputs(end) => {
                    let end = tokio::select! {
                        end = self.save_outputs(end) => end,
                        next = chores.recv() => {
                            // With none the agent is on its way out, and the next one saves them.
                            let Some(next) = next else { return };
                            chore = Some(next);
                            End::Cancelled
                        }
                    };
                    let _ = self
                        .on_disk(move |this| fs::write(this.folder().join(END), protocol::serialize(&end)?))
                        .await;
                    end
                }
                None => end,
            };
            // What could not be saved may lie among them.
            keep_inputs = end == End::OutputsNotSaved;
            self.tell(Progress::Finished(end));
            self.tidy(keep_inputs, false).await;
        }
        while !matches!(chore, Some(Chore::Drop)) {
            let Some(next) = chores.recv().await else { return };
            chore = Some(next);
        }
        self.tidy(keep_inputs, true).await;
        self.tell(Progress::Dropped);
    }

    async fn tidy(self: &Arc<Self>, keep_inputs: bool, is_last: bool) {
        let tidied = self.on_disk(move |this| {
            this.remove_inputs(keep_inputs);
            discard(&if is_last { this.folder() } else { this.shared.directory.staged(this.id) });
            this.shared.cache.trim();
            Ok(())
        });
        let _ = tidied.await;
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        blocking(move || act(&this)).await
    }

    fn folder(&self) -> PathBuf {
        self.shared.directory.transfer(self.id)
    }

    fn tell(&self, progress: Progress) {
        let _ = self.shared.progress.send((self.id, progress));
    }
}

fn read<T: serde::de::DeserializeOwned>(path: PathBuf) -> Option<T> {
    protocol::deserialize(&fs::read(path).ok()?).ok()
}
