//! Stages attempts' inputs and checkpoints, and saves their outputs and checkpoints, with one async task for each
//! attempt.
//!
//! An attempt's plan is on disk from before its start until the servers have its exit. The next agent therefore
//! knows which blobs the attempt uses and which outputs to save, even if the desired state no longer says so.

mod checkpoint;
mod copy;
mod inputs;
mod outputs;
mod patience;
mod plan;
mod pwd;
mod script;
mod upload;
mod watchdog;
mod workdir;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use allot_api::{Client, proto};
use allot_model::{AttemptId, Digest, End, StartFailure};
use anyhow::Context;
use futures_util::FutureExt;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

pub use self::outputs::was_stopped;
use self::plan::{Plan, RunsAs};
pub use self::pwd::has_parent_component;
pub use self::script::Script;
use crate::account::Account;
use crate::blocking::blocking;
use crate::cache::{self, Cache, Pin};
use crate::cleanup::free_scratch;
use crate::config::Config;
use crate::directory::Directory;
use crate::output::append_to_stderr;
use crate::protocol::{Inputs, Stop};
use crate::remove::discard;
use crate::task_accounts::{Choice, TaskAccounts};

/// This file stores the exit reason once the outputs are dealt with, so that every agent reports the same result.
const END: &str = "end";
const GIVEN_UP: &str = "the servers have ended this attempt, so what it had not yet stored is not saved";
/// A download that gives up restarts from its first byte, so it retries for a long time.
const RETRY_FOR: Duration = Duration::from_secs(3600);
const CONCURRENT_LARGE_COPIES: usize = 2;
const CONCURRENT_LARGE_UPLOADS: usize = 4;
/// Uploads of a single piece have permits of their own, so that they never wait for large ones.
const CONCURRENT_SMALL_UPLOADS: usize = 16;
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a task's earlier attempts have left for this one.
#[derive(Clone, Copy, Default)]
pub struct Earlier {
    pub checkpoint: Option<Digest>,
    /// `None` for a first attempt.
    pub job_started_at: Option<SystemTime>,
    /// Whether the previous attempt was interrupted, so that what it wrote counts as this attempt's.
    pub resumes: bool,
}

/// A request from the reconciler.
pub enum TransferStep {
    Prepare(Arc<proto::Group>, Earlier),
    /// The attempt must fail to start, for this reason.
    Refuse(StartFailure, String),
    /// The attempt has files to save, but no transfer from the previous agent.
    Adopt,
    /// The attempt's processes are gone, so its files can be saved.
    Finish {
        end: End,
        has_run: bool,
    },
    /// The servers want the attempt to end, so it cannot wait for ever for the store.
    Stop(Stop),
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
    /// The task's account, if it has been looked up and is not the agent's.
    pub owner: Option<Account>,
    /// The submitted copy of a script that has changed, which runs in its place.
    pub script: Option<Script>,
    /// The `workdir` without its `..`, if it has any.
    pub pwd: Option<PathBuf>,
}

impl From<Inputs> for Prepared {
    fn from(inputs: Inputs) -> Self {
        Self { inputs, owner: None, script: None, pwd: None }
    }
}

struct Shared {
    directory: Directory,
    cache: Arc<Cache>,
    client: Client,
    accounts: Arc<TaskAccounts>,
    /// Whether tasks see the cache read-only.
    may_mount: AtomicBool,
    large_copies: Semaphore,
    large_uploads: Semaphore,
    small_uploads: Semaphore,
    progress: mpsc::UnboundedSender<(AttemptId, Progress)>,
}

/// The channels are unbounded, but carry only a few messages for each attempt.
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
        accounts: Arc<TaskAccounts>,
    ) -> anyhow::Result<(Self, Vec<AttemptId>)> {
        let client = Client::new(&config.servers)?.trusting(&config.trust).with_token(&config.token)?;
        let client = client.on_delay(|causes| tracing::warn!("a blob is waiting for the cluster: {causes}"));
        let client = client.retrying_for(RETRY_FOR).fetching_directly(|cause| {
            tracing::warn!("cannot fetch from S3, so blobs come through the servers: {cause}")
        });
        let reader = client.clone();
        let source: cache::Source = Box::new(move |digest| {
            let client = reader.clone();
            async move { client.download(digest, None).await }.boxed()
        });
        let to_clean = directory.clone();
        let reclaim: cache::Reclaim = Box::new(move |is_enough| free_scratch(&to_clean, is_enough));
        let to_scan = directory.clone();
        let limit = config.cache_limit;
        let boot = directory.boot()?;
        let unpacker = accounts.common.clone();
        let opened = blocking(move || {
            let plans =
                Vec::from_iter(to_scan.transferring()?.map(|id| (id, Plan::load(&to_scan.transfer(id)))));
            io::Result::Ok((Cache::open(to_scan.cache(), limit, boot, source, reclaim, unpacker)?, plans))
        });
        let (cache, plans) =
            opened.await.with_context(|| format!("cannot use {}", directory.cache().display()))?;

        let (sender, progress) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            directory: directory.clone(),
            cache: cache.clone(),
            client,
            accounts,
            may_mount: AtomicBool::new(false),
            large_copies: Semaphore::new(CONCURRENT_LARGE_COPIES),
            large_uploads: Semaphore::new(CONCURRENT_LARGE_UPLOADS),
            small_uploads: Semaphore::new(CONCURRENT_SMALL_UPLOADS),
            progress: sender,
        });
        let mut transfers = Self { shared, steps: HashMap::new(), tasks: JoinSet::new(), progress };
        let recovered = plans.iter().map(|(id, _)| *id).collect();
        for (id, plan) in plans {
            transfers.spawn_transfer(id, plan, None);
        }
        cache.set_evicting(true);
        transfers.tasks.spawn(keep_trimmed(cache));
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
            TransferStep::Prepare(group, earlier) => {
                // The servers placed the task before they knew of the restriction. A fault of the node costs the task
                // no retry.
                if let Some(why) = self.shared.accounts.refusal(&group) {
                    return self.refuse(id, StartFailure::NodeFault, why);
                }
                match Plan::new(group.launch.clone().unwrap_or_default(), self.runs_as(&group)) {
                    Ok(plan) => self.spawn_transfer(id, plan, Some(earlier)),
                    Err(error) => self.refuse(id, StartFailure::BadInput, error.to_string()),
                }
            }
            TransferStep::Refuse(kind, why) => self.refuse(id, kind, why),
            TransferStep::Adopt => self.spawn_transfer(id, Plan::unreadable("it is gone".into()), None),
            TransferStep::Drop => _ = self.steps.remove(&id).map(|steps| steps.send(step)),
            _ => _ = self.steps.get(&id).map(|steps| steps.send(step)),
        }
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> Option<(AttemptId, Progress)> {
        self.progress.recv().await
    }

    fn refuse(&mut self, id: AttemptId, kind: StartFailure, why: String) {
        self.spawn_transfer(id, Plan::default(), None);
        let _ = self.shared.progress.send((id, Progress::Prepared(Inputs::Failed(kind, why).into())));
    }

    fn runs_as(&self, group: &proto::Group) -> RunsAs {
        match self.shared.accounts.choose(group) {
            Choice::Owner(name) => RunsAs::Owner(name),
            Choice::Account(account) => RunsAs::TaskUser(account),
            Choice::Agent => RunsAs::Agent,
        }
    }

    /// `to_prepare` is `None` if the attempt needs no preparing.
    fn spawn_transfer(&mut self, id: AttemptId, plan: Plan, to_prepare: Option<Earlier>) {
        let pins =
            plan.inputs.iter().map(|input| (input.digest, self.shared.cache.pin(input.digest))).collect();
        let (sender, steps) = mpsc::unbounded_channel();
        self.steps.insert(id, sender);
        let transfer =
            Transfer { shared: self.shared.clone(), id, plan, earlier: to_prepare.unwrap_or_default() };
        self.tasks.spawn(Arc::new(transfer).run(pins, steps, to_prepare.is_some()));
    }
}

/// The pins disappear with the agent while the tasks that need the blobs keep running, so eviction must stop first.
impl Drop for Transfers {
    fn drop(&mut self) {
        self.shared.cache.set_evicting(false);
    }
}

/// Keeps the cache within its limit, and out of the way of tasks that fill the disk.
async fn keep_trimmed(cache: Arc<Cache>) {
    loop {
        let cache = cache.clone();
        let trim = move || {
            cache.trim();
            cache.give_way();
        };
        let _ = tokio::task::spawn_blocking(trim).await;
        tokio::time::sleep(DISK_CHECK_INTERVAL).await;
    }
}

type Pins = BTreeMap<Digest, Pin>;

struct Transfer {
    shared: Arc<Shared>,
    id: AttemptId,
    plan: Plan,
    /// This is known only to the agent that prepared the attempt.
    earlier: Earlier,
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
        if let Some(TransferStep::Finish { end, has_run }) = step {
            step = None;
            if let Some(script) = self.remove_script_copy().await.filter(|_| has_run) {
                self.note([format!(
                    "{script} has changed since the job was submitted; the submitted copy ran"
                )])
                .await;
            }
            let recorded = if is_new { None } else { self.recorded_end().await };
            let end = match recorded {
                Some(recorded) => recorded,
                None if self.plan.saves_files() => {
                    // The servers' own order follows, if there is one, and has the real grace period.
                    let first = was_stopped(end).then_some(Stop { end, grace: Duration::MAX });
                    let (stop, stopped) = watch::channel(first);
                    let mut saving = pin!(async {
                        if has_run && !self.is_still_staged().await {
                            self.save(end, stopped).await
                        } else {
                            end
                        }
                    });
                    let end = loop {
                        tokio::select! {
                            end = &mut saving => break end,
                            next = steps.recv() => match next {
                                // The agent is exiting. The next agent saves the files.
                                None => return,
                                Some(TransferStep::Stop(why)) => _ = stop.send_replace(Some(why)),
                                next => {
                                    step = next;
                                    self.note([GIVEN_UP.to_owned()]).await;
                                    break End::Cancelled;
                                }
                            },
                        }
                    };
                    self.record_end(end).await;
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
        self.remove_script_copy().await;
        self.clean_up(keep_inputs, true).await;
        self.report(Progress::Dropped);
    }

    /// If so, the attempt never started, since the keeper moves the staging directory at the start.
    async fn is_still_staged(self: &Arc<Self>) -> bool {
        self.run_blocking(|this| fs::exists(this.shared.directory.staged(this.id))).await.unwrap_or(false)
    }

    async fn record_end(self: &Arc<Self>, end: End) {
        let recorded = self.run_blocking(move |this| {
            fs::create_dir_all(this.dir())?;
            plan::write_file(&this.dir().join(END), &end)
        });
        let _ = recorded.await;
    }

    /// Adds lines to the attempt's standard error.
    async fn note(self: &Arc<Self>, lines: impl Into<Vec<String>>) {
        let text: String = lines.into().iter().map(|line| format!("allot: {line}\n")).collect();
        if text.is_empty() {
            return;
        }
        let lines = text.clone();
        let added =
            self.run_blocking(move |this| append_to_stderr(&this.shared.directory.attempt(this.id), &lines));
        if let Err(error) = added.await {
            tracing::warn!(attempt = %self.id, "cannot add to its standard error ({error}): {}", text.trim());
        }
    }

    /// Returns the exit reason that an earlier agent recorded after dealing with the outputs.
    async fn recorded_end(&self) -> Option<End> {
        let path = self.dir().join(END);
        blocking(move || plan::read_file(&path)).await.ok()
    }

    async fn clean_up(self: &Arc<Self>, keep_inputs: bool, is_last: bool) {
        let cleaned = self.run_blocking(move |this| {
            this.remove_inputs(keep_inputs);
            discard(&this.unpacking_dir());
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
