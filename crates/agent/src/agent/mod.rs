//! The agent: it stands between the servers and the keeper, and holds nothing that they cannot tell it again.

mod capacity;
mod dial;
mod drain;
mod gpus;
mod identity;
mod launch;
mod link;
mod reconcile;
mod session;
mod tracker;
mod view;
mod wave;

use std::io;
use std::pin::pin;
use std::time::Duration;

use allot_api::proto;
use allot_model::{
    End, GPU_MODEL, GroupSpec, NodeId, Resource, StartFailure, check_address, check_identifier,
};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};
use tonic::Status;

use self::dial::{Dialer, Dismissed};
use self::drain::LogSaver;
use self::identity::Identity;
use self::launch::Launcher;
use self::link::{Keeper, Link};
use self::reconcile::{Reconciler, Stale};
use self::session::{News, Session};
use self::tracker::Tracker;
use self::view::View;
use self::wave::Wave;
use crate::account::Account;
use crate::cleanup::Cleaner;
use crate::directory::Directory;
use crate::protocol::{Event, Holding, Order, Unenforced, ViewId};
use crate::transfer::Transfers;
use crate::uptime::Uptime;
use crate::{Config, stop_tasks};

/// From the welcome to the first view, which may be large.
const FIRST_VIEW_DEADLINE: Duration = Duration::from_secs(60);
/// Keeps a keeper that dies at once from being started in a tight loop.
const KEEPER_RESTART_PAUSE: Duration = Duration::from_millis(50);

/// Runs the agent until `shutdown` resolves, or a fault that will not pass.
///
/// Either way its tasks run on under the keeper, where the next agent of the directory finds them.
/// Only an agent whose node another has taken, or an admin has removed, stops them first.
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    check_identifier("the node's name", &config.name)?;
    check_identifier("the pool's name", &config.pool)?;
    let dialer = Dialer::new(&config.servers, &config.token, config.trust.clone())?;
    check_address(&config.address)?;
    let mut capacity = capacity::capacity(&config.resources)?;
    let per_gpu = Resource::Gpu.scale();
    let gpus =
        gpus::Gpus::find(config.resources.get(&Resource::Gpu).map(|amount| (amount / per_gpu) as usize))
            .await?;
    capacity.set(&Resource::Gpu, gpus.ids.len() as u64 * per_gpu);
    let model = gpus.model.map(|model| (GPU_MODEL.to_owned(), model));
    let mut hello = proto::Hello {
        name: config.name.clone(),
        pool: config.pool.clone(),
        labels: model.into_iter().chain(config.labels.clone()).collect(),
        taints: config.taints.iter().map(|taint| taint.as_str().into()).collect(),
        address: config.address.clone(),
        capacity: Some((&capacity).into()),
        ..Default::default()
    };

    let task_user = Account::for_tasks(config.task_user.as_deref(), config.run_as_owner)?;
    if task_user.is_some() || config.run_as_owner {
        // Tasks must be able to read what is unpacked for them. Whatever is private says so itself.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    }
    let directory = Directory::at(&config.dir)?;
    let claimed = directory.clone();
    let (lock, identity) = tokio::task::spawn_blocking(move || {
        Identity::refuse_servers_directory(&claimed)?;
        claimed.create()?;
        anyhow::Ok((claimed.lock_for_agent()?, Identity::load_or_create(&claimed)?))
    })
    .await??;
    hello.boot_id = directory.boot()?;

    // Not cut short by a shutdown, which would leave a keeper starting where `stop_tasks` cannot see it.
    let keeper = Keeper { command: config.keeper_command.clone(), cgroups: config.cgroups };
    let (link, holding) = Link::open(&directory, &keeper).await?;
    let (transfers, found) = Transfers::open(&config, &directory, &holding, task_user.clone()).await?;
    let reconciler = Reconciler::new(Launcher::new(&config, gpus.ids, directory.clone(), task_user), found);

    let cleaner = Cleaner::new(directory.clone(), config.keep_tasks_for, config.keep_tasks_at_most);
    let log_saver = LogSaver::new(directory.clone(), transfers.client());
    let mut agent = Agent {
        directory,
        identity,
        hello,
        dialer,
        keeper,
        link,
        reconciler,
        transfers,
        log_saver,
        tracker: Tracker::new(config.name.clone()),
        wave: Wave::default(),
        fault: None,
        is_estranged: false,
    };
    agent.keeper_holds(holding);
    let outcome = tokio::select! {
        () = shutdown => Ok(()),
        fault = agent.run() => fault,
        never = cleaner.run() => match never {},
    };
    if outcome.as_ref().is_err_and(|error| error.is::<Dismissed>()) {
        // Whatever runs here has been given to others, and no view will come to say so.
        drop(lock);
        let stopping = tokio::task::spawn_blocking(move || stop_tasks(&config.dir, GroupSpec::DEFAULT_GRACE));
        stopping.await?.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
    // No failure, or a service manager would start the agent again and undo the removal.
    if let Some(Dismissed::Removed(why)) = outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
        tracing::warn!("{why}");
        return Ok(());
    }
    outcome
}

struct Agent {
    directory: Directory,
    identity: Identity,
    hello: proto::Hello,
    dialer: Dialer,
    keeper: Keeper,
    link: Link,
    reconciler: Reconciler,
    transfers: Transfers,
    log_saver: LogSaver,
    tracker: Tracker,
    wave: Wave,
    /// Why the keeper cannot start tasks.
    fault: Option<String>,
    /// It refused the last view. It sends no heartbeat until it takes one, so that the node is lost and not left looking ready.
    is_estranged: bool,
}

impl Agent {
    async fn run(mut self) -> anyhow::Result<()> {
        loop {
            let declared = (self.hello.max_tasks, self.hello.unenforced.clone());
            let status = match self.dial().await? {
                Ok(session) => {
                    metrics::gauge!("allot_agent_connected").set(1);
                    let status = self.attend(session, declared).await?;
                    metrics::gauge!("allot_agent_connected").set(0);
                    metrics::counter!("allot_agent_streams_lost_total").increment(1);
                    status
                }
                Err(status) => status,
            };
            self.dialer.failed(&status)?;
        }
    }

    /// Tries one server, and minds the keeper meanwhile.
    async fn dial(&mut self) -> anyhow::Result<Result<Session, Status>> {
        let Identity { directory_id, cluster } = &self.identity;
        let hello =
            proto::Hello { directory_id: *directory_id, cluster: cluster.clone(), ..self.hello.clone() };
        let mut dialling = pin!(self.dialer.dial(hello, self.directory.clone()));
        loop {
            self.mind_keeper().await?;
            tokio::select! {
                outcome = &mut dialling => return Ok(outcome),
                Some((id, progress)) = self.transfers.next() => self.reconciler.progressed(id, progress),
                exchanged = self.link.exchange() => self.check_link(exchanged).await?,
            }
        }
    }

    /// Returns why the session ended.
    async fn attend(
        &mut self,
        mut session: Session,
        declared: (Option<u32>, Vec<String>),
    ) -> anyhow::Result<Status> {
        self.identity.join(&self.directory, &session.cluster)?;
        self.hello.node = session.node.0;
        let mut ticks = tokio::time::interval(session.heartbeat_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut first_view_overdue = pin!(tokio::time::sleep(FIRST_VIEW_DEADLINE));
        // Until this stream has brought a view, nothing is reported: its epoch may be another.
        let mut last_view: Option<ViewId> = None;
        let mut beat_due = false;
        let mut settled_sent = None;
        let mut fault_sent = None;
        loop {
            self.mind_keeper().await?;
            if self.hello.max_tasks != declared.0 || self.hello.unenforced != declared.1 {
                return Ok(Status::aborted("a new keeper has other limits"));
            }
            let settled = last_view.and(self.reconciler.settled());
            let newly_settled = self.reconciler.is_lost() && settled > settled_sent;
            let gathering = self.wave.gathers_until(Instant::now());
            let news = newly_settled
                || self.fault != fault_sent
                || (last_view.is_some() && self.reconciler.has_exits() && gathering.is_none());
            tokio::select! {
                exchanged = self.link.exchange() => self.check_link(exchanged).await?,
                Some((id, progress)) = self.transfers.next() => self.reconciler.progressed(id, progress),
                news = session.inbox.next() => match news {
                    Ok(News::View(view)) => match self.accept(view, last_view) {
                        Ok(id) => (last_view, self.is_estranged) = (Some(id), false),
                        Err(status) => {
                            self.is_estranged = true;
                            return Ok(status);
                        }
                    },
                    Ok(News::Lease(sent_at)) => self.reconciler.renew(sent_at),
                    Ok(News::ForKeeper(order)) => self.link.offer(&order),
                    Err(status) => return Ok(status),
                },
                () = sleep_until(gathering.unwrap_or_else(Instant::now)), if gathering.is_some() => {}
                () = self.log_saver.finished() => beat_due = true,
                _ = ticks.tick() => {
                    self.reconciler.repeat_exits();
                    beat_due = true;
                }
                // If the stream has closed, its other half says why.
                Ok(room) = session.heartbeats.reserve(), if (beat_due || news) && !self.is_estranged => {
                    let exits = if last_view.is_some() { self.reconciler.take_exits() } else { Vec::new() };
                    room.send(proto::Heartbeat {
                        exits,
                        settled: settled.unwrap_or(0),
                        fault: self.fault.clone(),
                        sent_at: Uptime::now().0,
                        logs_saved: self.log_saver.saved(),
                    });
                    metrics::counter!("allot_agent_heartbeats_total").increment(1);
                    beat_due = false;
                    settled_sent = settled;
                    fault_sent = self.fault.clone();
                }
                () = &mut first_view_overdue, if last_view.is_none() => {
                    return Ok(Status::unavailable("the server sent no view"));
                }
            }
        }
    }

    /// A view that is refused ends its stream, since the deltas that follow would build on it.
    fn accept(&mut self, view: proto::View, last: Option<ViewId>) -> Result<ViewId, Status> {
        let save_logs = view.save_logs;
        let view = View::try_from(view).map_err(|error| Status::internal(format!("a bad view: {error}")))?;
        if view.base.is_some() && view.base != last {
            return Err(Status::aborted("a change to a view that was not the last one"));
        }
        let id = view.id;
        self.reconciler
            .apply(view)
            .map_err(|Stale| Status::aborted("its view is older than one already seen; if this node has been with another copy of the cluster, stop its tasks and empty its directory"))?;
        self.log_saver.follow(save_logs, NodeId(self.hello.node));
        if last.is_none() {
            self.dialer.succeeded();
        }
        Ok(id)
    }

    /// Takes in what the keeper has said, and queues what it should do.
    async fn mind_keeper(&mut self) -> anyhow::Result<()> {
        while let Some(event) = self.link.take().transpose() {
            match event {
                Ok(Event::Holding(holding)) => self.keeper_holds(holding),
                Ok(Event::Health(fault)) => self.note_health(fault),
                Ok(Event::Ended(id, end)) => {
                    self.tracker.ended(id, end);
                    self.wave.ended(id);
                    self.reconciler.ended(id, end);
                }
                Ok(Event::Spent(id, spent)) => self.reconciler.measured(id, spent),
                Ok(Event::Warning(warning)) => tracing::warn!("{warning}"),
                Err(error) => self.check_link(Err(error)).await?,
            }
        }
        while self.link.has_room()
            && let Some(order) = self.reconciler.next_order()
        {
            if let Order::Start(id, _) = order
                && let Some(group) = self.reconciler.group_of(id)
            {
                self.tracker.started(id, group);
                self.wave.started(id, Instant::now());
            }
            if let (Err(error), Order::Start(id, _)) = (self.link.queue(&order), order) {
                tracing::warn!("attempt {id} did not start: {error}");
                self.tracker.ended(id, End::CouldNotStart(StartFailure::Other));
                self.reconciler.ended(id, End::CouldNotStart(StartFailure::Other));
            }
        }
        for (id, chore) in self.reconciler.take_chores() {
            self.transfers.take_on(id, chore);
        }
        Ok(())
    }

    async fn check_link(&mut self, exchanged: io::Result<()>) -> anyhow::Result<()> {
        let Err(error) = exchanged else { return Ok(()) };
        tracing::warn!("lost the keeper ({error}); if it has died, its tasks will be reported lost");
        metrics::counter!("allot_agent_keeper_losses_total").increment(1);
        tokio::time::sleep(KEEPER_RESTART_PAUSE).await;
        let (link, holding) = Link::open(&self.directory, &self.keeper).await?;
        self.link = link;
        self.keeper_holds(holding);
        Ok(())
    }

    fn keeper_holds(&mut self, mut holding: Holding) {
        self.hello.max_tasks = Some(holding.most_attempts);
        self.transfers.set_may_mount(holding.shields_cache);
        match holding.unenforced.take() {
            Some(Unenforced { limits, .. }) if limits == self.hello.unenforced => {}
            Some(Unenforced { limits, why }) => {
                tracing::warn!("tasks run here without limits on {}: {why}", limits.join(", "));
                self.hello.unenforced = limits;
            }
            None => self.hello.unenforced.clear(),
        }
        self.note_health(holding.fault.take());
        self.tracker.keeper_holds(&holding);
        self.reconciler.keeper_holds(holding);
    }

    fn note_health(&mut self, fault: Option<String>) {
        match (&self.fault, &fault) {
            (None, Some(cause)) => tracing::warn!("this node takes no work for now: {cause}"),
            (Some(_), None) => tracing::info!("this node can start tasks again"),
            _ => {}
        }
        metrics::gauge!("allot_agent_faulty").set(u8::from(fault.is_some()));
        self.fault = fault;
    }
}
