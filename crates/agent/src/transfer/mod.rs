//! Stages attempts' inputs and saves their outputs, with one async task for each attempt.
//!
//! An attempt's plan is on disk from before its start until the servers have its exit. The next agent therefore
//! knows which blobs the attempt uses and which outputs to save, even if the desired state no longer says so.

mod inputs;
mod outputs;
mod plan;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_api::{Client, proto};
use allot_model::{AttemptId, Digest, End, StartFailure};
use anyhow::Context;
use futures_util::FutureExt;

use tokio::sync::Semaphore;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinSet;

use self::plan::{Plan, RunsAs};
use crate::account::Account;
use crate::blocking::blocking;
use crate::cache::{self, Cache, Pin};
use crate::config::Config;
use crate::directory::Directory;
use crate::protocol::Inputs;
use crate::remove::discard;

/// This file stores the exit reason once the outputs are dealt with, so that every agent reports the same result.
const END: &str = "end";
/// A download that gives up restarts from its first byte, so it retries for a long time.
const RETRY_FOR: Duration = Duration::from_secs(3600);
const CONCURRENT_LARGE_COPIES: usize = 2;
const CONCURRENT_UPLOADS: usize = 4;

/// A request from the reconciler.
pub enum TransferStep {
    Prepare(Arc<proto::Group>),
    /// The attempt's processes are gone, so its outputs can be saved.
    Finish(End),
    /// The attempt was cancelled, so its outputs are not needed.
    Cancel,
    /// The servers no longer list the attempt, so its files can be removed.
    Drop,
}

/// A report to the reconciler.
pub enum Progress {
    Prepared(Prepared),
    Finished(End),
    Dropped,
}

#[derive(Clone)]
pub struct Prepared {
    pub inputs: Inputs,
    /// The job owner's account, if this node runs tasks as their owners.
    pub owner: Option<Account>,
}

impl From<Inputs> for Prepared {
    fn from(inputs: Inputs) -> Self {
        Self { inputs, owner: None }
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

/// The channels are unbounded, but carry at most three messages for each attempt.
pub struct Transfers {
    shared: Arc<Shared>,
    steps: HashMap<AttemptId, mpsc::UnboundedSender<TransferStep>>,
    tasks: JoinSet<()>,
    progress: UnboundedReceiver<(AttemptId, Progress)>,
}

impl Transfers {
    /// Resumes the previous agent's transfers, and also returns their attempts.
    pub async fn open(
        config: &Config,
        directory: &Directory,
        task_user: Option<Account>,
    ) -> anyhow::Result<(Self, Vec<AttemptId>)> {
        let client = Client::new(&config.servers)?.trusting(&config.trust).with_token(&config.token)?;
        let client = client.on_delay(|causes| tracing::warn!("a blob is waiting for the cluster: {causes}"));
        let client = client.retrying_for(RETRY_FOR);
        let reader = client.clone();
        let source: cache::Source = Box::new(move |digest| {
            let client = reader.clone();
            async move { client.download(digest, None).await }.boxed()
        });
        let to_scan = directory.clone();
        let limit = config.cache_limit;
        let boot = directory.boot()?;
        let unpacker = task_user.clone();
        let opened = blocking(move || {
            let plans =
                Vec::from_iter(to_scan.transferring()?.map(|id| (id, Plan::load(&to_scan.transfer(id)))));
            io::Result::Ok((Cache::open(to_scan.cache(), limit, boot, source, unpacker)?, plans))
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
            large_copies: Semaphore::new(CONCURRENT_LARGE_COPIES),
            uploads: Semaphore::new(CONCURRENT_UPLOADS),
            progress: sender,
        });
        let mut transfers = Self { shared, steps: HashMap::new(), tasks: JoinSet::new(), progress };
        let recovered = plans.iter().map(|(id, _)| *id).collect();
        for (id, plan) in plans {
            transfers.spawn_transfer(id, plan, false);
        }
        cache.set_evicting(true);
        transfers.tasks.spawn_blocking(move || cache.trim());
        Ok((transfers, recovered))
    }

    pub fn client(&self) -> Client {
        self.shared.client.clone()
    }

    pub fn set_may_mount(&self, may_mount: bool) {
        self.shared.may_mount.store(may_mount, Ordering::Relaxed);
    }

    pub fn submit(&mut self, id: AttemptId, step: TransferStep) {
        while self.tasks.try_join_next().is_some() {}
        match step {
            TransferStep::Prepare(group) => {
                match Plan::new(group.launch.clone().unwrap_or_default(), self.runs_as(&group)) {
                    Ok(plan) => self.spawn_transfer(id, plan, true),
                    Err(error) => {
                        self.spawn_transfer(id, Plan::default(), false);
                        let failed = Inputs::Failed(StartFailure::BadInput, error.to_string());
                        let _ = self.shared.progress.send((id, Progress::Prepared(failed.into())));
                    }
                }
            }
            TransferStep::Drop => _ = self.steps.remove(&id).map(|steps| steps.send(step)),
            _ => _ = self.steps.get(&id).map(|steps| steps.send(step)),
        }
    }

    /// It is safe to cancel.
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

    fn spawn_transfer(&mut self, id: AttemptId, plan: Plan, is_new: bool) {
        let pins =
            plan.inputs.iter().map(|input| (input.digest, self.shared.cache.pin(input.digest))).collect();
        let (sender, steps) = mpsc::unbounded_channel();
        self.steps.insert(id, sender);
        let transfer = Transfer { shared: self.shared.clone(), id, plan };
        self.tasks.spawn(Arc::new(transfer).run(pins, steps, is_new));
    }
}

/// The pins disappear with the agent while the tasks that need the blobs keep running, so eviction must stop first.
impl Drop for Transfers {
    fn drop(&mut self) {
        self.shared.cache.set_evicting(false);
    }
}

type Pins = BTreeMap<Digest, Pin>;

struct Transfer {
    shared: Arc<Shared>,
    id: AttemptId,
    plan: Plan,
}

impl Transfer {
    async fn run(self: Arc<Self>, pins: Pins, mut steps: UnboundedReceiver<TransferStep>, is_new: bool) {
        // A blocking thread that writes to the attempt's directory cannot be cancelled, so it locks this until it is
        // done.
        let writing = Arc::new(tokio::sync::Mutex::new(()));
        let preparing = async {
            if is_new {
                self.report(Progress::Prepared(self.prepare(&pins, &writing).await));
            }
            std::future::pending().await
        };
        let mut step = tokio::select! { step = steps.recv() => step, never = preparing => never };
        drop(writing.lock().await);
        drop(pins);

        let mut keep_inputs = false;
        if let Some(TransferStep::Finish(end)) = step {
            step = None;
            let recorded = if is_new { None } else { self.recorded_end().await };
            let end = match recorded {
                Some(recorded) => recorded,
                None if self.must_save_outputs(end) => {
                    let end = tokio::select! {
                        end = self.save_outputs(end) => end,
                        next = steps.recv() => {
                            // A closed channel means that the agent is exiting. The next agent saves the outputs.
                            let Some(next) = next else { return };
                            step = Some(next);
                            End::Cancelled
                        }
                    };
                    let _ =
                        self.run_blocking(move |this| plan::write_file(&this.dir().join(END), &end)).await;
                    end
                }
                None => end,
            };
            // Outputs that could not be saved may be among the inputs.
            keep_inputs = end == End::OutputsNotSaved;
            self.report(Progress::Finished(end));
            self.clean_up(keep_inputs, false).await;
        }
        while !matches!(step, Some(TransferStep::Drop)) {
            let Some(next) = steps.recv().await else { return };
            step = Some(next);
        }
        self.clean_up(keep_inputs, true).await;
        self.report(Progress::Dropped);
    }

    /// Returns the exit reason that an earlier agent recorded after dealing with the outputs.
    async fn recorded_end(&self) -> Option<End> {
        let path = self.dir().join(END);
        blocking(move || plan::read_file(&path)).await.ok()
    }

    async fn clean_up(self: &Arc<Self>, keep_inputs: bool, is_last: bool) {
        let cleaned = self.run_blocking(move |this| {
            this.remove_inputs(keep_inputs);
            discard(&if is_last { this.dir() } else { this.shared.directory.staged(this.id) });
            this.shared.cache.trim();
            Ok(())
        });
        let _ = cleaned.await;
    }

    async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        blocking(move || act(&this)).await
    }

    fn dir(&self) -> PathBuf {
        self.shared.directory.transfer(self.id)
    }

    fn report(&self, progress: Progress) {
        let _ = self.shared.progress.send((self.id, progress));
    }
}
