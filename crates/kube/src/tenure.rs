//! Waits to become the one active adapter, and is that for as long as it can.

use std::collections::HashSet;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_api::{Error, Tenure};
use allot_model::{AdapterNews, Timestamp};
use anyhow::{Result, bail};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use crate::actions::{Action, Outcome, Writer};
use crate::config::Config;
use crate::engine::Engine;
use crate::watch::Change;

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(250);
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// Explanations wait while so many writes are on their way.
const BACKLOG: usize = 1000;
const CHANGES_IN_A_BATCH: usize = 1024;
/// For the writes that are on their way when it is told to stop.
const WINDING_UP: Duration = Duration::from_secs(5);

pub async fn serve(
    config: &Arc<Config>,
    allot: &allot_api::Client,
    kubernetes: &kube::Client,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let mut stop = pin!(stop);
    loop {
        let tenure = tokio::select! {
            tenure = attach(allot) => tenure?,
            () = &mut stop => return Ok(()),
        };
        tracing::info!("scheduling pods for {}", config.scheduler_names.join(", "));
        let mut spell = Spell::new(config, allot, kubernetes, tenure.clone());
        let ended = tokio::select! {
            result = spell.schedule() => result.err(),
            () = &mut stop => None,
        };
        // A successor lists pods afresh, and must find every binding of ours there. Failing that, it waits out the lease.
        if timeout(WINDING_UP, spell.writer.stop()).await.is_ok() {
            let _ = timeout(WINDING_UP, tenure.leave()).await;
        }
        match ended {
            Some(error) => tracing::warn!("no longer scheduling: {error}"),
            None => return Ok(()),
        }
        sleep(ASK_AGAIN_AFTER).await;
    }
}

async fn attach(allot: &allot_api::Client) -> Result<Tenure> {
    let mut has_said = false;
    loop {
        match allot.attach_adapter().await {
            Ok(Some(tenure)) => return Ok(tenure),
            Ok(None) if std::mem::replace(&mut has_said, true) => {}
            Ok(None) => tracing::info!("standing by, since another process is the adapter"),
            Err(error @ Error::Unavailable { .. }) => tracing::warn!("{error}"),
            Err(error) => bail!(error),
        }
        sleep(ASK_AGAIN_AFTER).await;
    }
}

/// With when it was asked for.
type Answer = Pin<Box<dyn Future<Output = (Instant, allot_api::Result<AdapterNews>)> + Send>>;

struct Spell<'a> {
    allot: &'a allot_api::Client,
    tenure: Tenure,
    engine: Engine,
    known: (u64, u64),
    lease: watch::Sender<Instant>,
    writer: Arc<Writer>,
    writes: JoinSet<Outcome>,
    /// They start with the tenure, so that they show all that the adapter before has done.
    watches: JoinSet<()>,
    changes: mpsc::Receiver<Box<Change>>,
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

impl<'a> Spell<'a> {
    fn new(
        config: &Arc<Config>,
        allot: &'a allot_api::Client,
        kubernetes: &kube::Client,
        tenure: Tenure,
    ) -> Self {
        let (lease, leased) = watch::channel(Instant::now());
        let (sender, changes) = mpsc::channel(CHANGES_IN_A_BATCH);
        let writer = Arc::new(Writer::new(kubernetes.clone(), leased));
        let watches = crate::watch::start(kubernetes, config, &sender);
        Self {
            allot,
            tenure,
            engine: Engine::new(config.clone()),
            known: (0, 0),
            lease,
            writer,
            writes: JoinSet::new(),
            watches,
            changes,
        }
    }

    /// Asking is also the heartbeat.
    fn ask(&self, wait: bool) -> Answer {
        let tenure = self.tenure.clone();
        let known = self.known;
        Box::pin(async move { (Instant::now(), tenure.watch(known, wait).await) })
    }

    fn learn(&mut self, (asked, news): (Instant, allot_api::Result<AdapterNews>)) -> Result<()> {
        let news = news?;
        self.known = news.version;
        self.lease.send_replace(asked + news.lease);
        self.engine.learn(news);
        Ok(())
    }

    fn start(&mut self, actions: Vec<Action>) {
        actions.into_iter().for_each(|action| drop(self.writes.spawn(self.writer.clone().carry_out(action))));
    }

    async fn schedule(&mut self) -> Result<std::convert::Infallible> {
        self.learn(self.ask(false).await)?;
        let mut answer = self.ask(true);
        let mut listed = HashSet::new();
        let mut changes = Vec::new();
        let mut tick = interval(TICK);
        let mut inquiries = JoinSet::new();
        let mut next_inquiry = Instant::now();
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                answered = &mut answer => {
                    self.learn(answered)?;
                    answer = self.ask(true);
                }
                _ = self.changes.recv_many(&mut changes, CHANGES_IN_A_BATCH) => {}
                Some(outcome) = self.writes.join_next() => self.engine.settle(outcome?, now()),
                Some(inquiry) = inquiries.join_next() => {
                    let (took, obstacles): (Duration, allot_api::Result<_>) = inquiry?;
                    next_inquiry = Instant::now() + REPORT_EVERY.max(10 * took).min(10 * REPORT_EVERY);
                    let explanations = self.engine.report(obstacles.unwrap_or_default(), BACKLOG.saturating_sub(self.writes.len()), now());
                    self.start(explanations);
                }
                Some(_) = self.watches.join_next() => bail!("a watch has ended"),
                _ = tick.tick() => if inquiries.is_empty() && Instant::now() >= next_inquiry && self.engine.has_waiting_pods() {
                    let allot = self.allot.clone();
                    let began = Instant::now();
                    inquiries.spawn(async move {
                        let obstacles = allot.obstacles().await;
                        (began.elapsed(), obstacles)
                    });
                },
            }
            for change in changes.drain(..) {
                listed.insert(std::mem::discriminant(&*change));
                self.engine.observe(*change);
            }
            while let Some(outcome) = self.writes.try_join_next() {
                self.engine.settle(outcome?, now());
            }
            if listed.len() == self.watches.len() && self.reconcile().await? {
                tick.reset_immediately();
                answer = self.ask(true);
            }
        }
    }

    /// Returns whether Allot was told anything.
    async fn reconcile(&mut self) -> Result<bool> {
        let orders = self.engine.reconcile(now());
        self.start(orders.actions);
        if orders.moves.is_empty() {
            return Ok(false);
        }
        let refusals = self.tenure.steer(&orders.moves).await?;
        self.learn(self.ask(false).await)?;
        refusals.into_iter().for_each(|(at, cause)| self.engine.refused(&orders.subjects[at], cause, now()));
        Ok(true)
    }
}
