//! The half of the agent's main loop that faces the keeper. It runs whether or not there is a session with a server.

use std::io;
use std::time::Duration;

use allot_model::{End, StartFailure, format};
use tokio::time::Instant;

use super::keeper_client::KeeperClient;
use super::{Agent, is_idle};
use crate::protocol::{KeeperEvent, KeeperRequest, KeeperState, Unenforced};

/// This delay prevents a keeper that dies at once from being restarted in a tight loop.
const KEEPER_RESTART_DELAY: Duration = Duration::from_millis(50);

impl Agent {
    /// Handles the events that have arrived from the keeper, and queues the next requests and transfer steps.
    pub(super) async fn serve_keeper(&mut self) -> anyhow::Result<()> {
        while let Some(event) = self.keeper.take().transpose() {
            match event {
                Ok(KeeperEvent::State(state)) => self.sync_with_keeper(state),
                Ok(KeeperEvent::Health(fault)) => self.set_fault(fault),
                Ok(KeeperEvent::Ended(id, end)) => {
                    self.metrics.ended(id, end);
                    self.exit_batch.ended(id);
                    self.holdings.release(id);
                    self.reconciler.ended(id, end);
                }
                Ok(KeeperEvent::Spent(id, spent)) => self.reconciler.measured(id, spent),
                Ok(KeeperEvent::Step(reply)) => self.steps.keeper_replied(reply),
                Ok(KeeperEvent::Warning(warning)) => tracing::warn!("{warning}"),
                Err(error) => self.reconnect_to_keeper_on_error(Err(error)).await?,
            }
        }
        self.replace_outdated_keeper().await?;
        while self.keeper.has_capacity()
            && let Some(mut request) = self.reconciler.next_request(&self.launcher)
        {
            match &mut request {
                KeeperRequest::Start(id, spec) => {
                    if let Some(group) = self.reconciler.group_of(*id) {
                        let ports = group.launch.as_ref().map_or(&[][..], |launch| &launch.ports);
                        self.holdings.give(*id, ports, spec);
                        self.logs.starting(*id, &group.user, spec);
                    }
                }
                KeeperRequest::Forget(id) => self.logs.forget(*id),
                _ => {}
            }
            let queued = self.keeper.queue(&request);
            let KeeperRequest::Start(id, _) = request else { continue };
            if let Some(group) = self.reconciler.group_of(id) {
                self.metrics.started(id, group);
                self.exit_batch.started(id, Instant::now());
            }
            if let Err(error) = queued {
                tracing::warn!("attempt {id} did not start: {error}");
                self.holdings.release(id);
                self.metrics.ended(id, End::CouldNotStart(StartFailure::Other));
                self.reconciler.ended(id, End::CouldNotStart(StartFailure::Other));
            }
        }
        self.steps.release_early(|id| self.reconciler.is_yet_to_start(id));
        while self.keeper.has_capacity()
            && let Some(request) = self.steps.next_request()
        {
            // A request that is too large for the keeper expires.
            let _ = self.keeper.queue(&KeeperRequest::Step(request));
        }
        for (id, step) in self.reconciler.take_transfer_steps() {
            self.transfers.submit(id, step);
        }
        self.logs.start_uploads();
        Ok(())
    }

    /// Replaces a keeper of an older release, once no attempt is live.
    ///
    /// No start is lost, because an attempt counts as live from the moment that its start is queued, and nothing more
    /// is queued until the new keeper has answered. No exit is lost, because the new keeper reads the journal.
    pub(super) async fn replace_outdated_keeper(&mut self) -> anyhow::Result<()> {
        let is_outdated = self.keeper.version() < format::LATEST && !self.replaced_keeper;
        // A keeper with a full disk reports exits that it could not journal, so it must stay to remember them.
        if is_outdated && self.reconciler.is_idle() && is_idle(&self.directory.journal()) {
            self.replaced_keeper = true;
            tracing::info!("replacing the idle keeper of version {}", self.keeper.version());
            self.keeper.shut_down(&self.directory).await?;
            self.open_keeper().await?;
        }
        Ok(())
    }

    pub(super) async fn reconnect_to_keeper_on_error(
        &mut self,
        outcome: io::Result<()>,
    ) -> anyhow::Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        tracing::warn!("lost the keeper ({error}); if it has died, its tasks will be reported lost");
        metrics::counter!("allot_agent_keeper_losses_total").increment(1);
        tokio::time::sleep(KEEPER_RESTART_DELAY).await;
        self.open_keeper().await
    }

    async fn open_keeper(&mut self) -> anyhow::Result<()> {
        let (keeper, state) = KeeperClient::open(&self.directory, &self.launcher.config).await?;
        self.keeper = keeper;
        self.steps.keeper_lost();
        self.sync_with_keeper(state);
        Ok(())
    }

    pub(super) fn sync_with_keeper(&mut self, mut state: KeeperState) {
        // A keeper is never newer than its agent, so this is the lower of their two versions.
        self.hello.version = self.keeper.version();
        self.hello.max_tasks = Some(state.max_attempts);
        self.transfers.set_may_mount(state.cache_is_read_only);
        let Unenforced { limits, why } = state.unenforced.take().unwrap_or_default();
        if !limits.is_empty() && limits != self.hello.unenforced {
            tracing::warn!("tasks run here without limits on {}: {why}", limits.join(", "));
        }
        self.hello.unenforced = limits;
        let is_old = self.keeper.version() < 2;
        let why_unfenced =
            is_old.then(|| "the keeper is of release 0.1, until its tasks have ended".to_owned());
        self.launcher.gpus.set_unfenced(why_unfenced.or(state.why_unfenced.take()));
        self.set_fault(state.fault.take());
        self.metrics.sync_with_keeper(&state);
        self.holdings.sync_with_keeper(&state.held);
        self.logs.sync_with_keeper(&state);
        self.reconciler.sync_with_keeper(state);
    }

    fn set_fault(&mut self, fault: Option<String>) {
        match (&self.fault, &fault) {
            (None, Some(cause)) => tracing::warn!("this node takes no work for now: {cause}"),
            (Some(_), None) => tracing::info!("this node can start tasks again"),
            _ => {}
        }
        metrics::gauge!("allot_agent_faulty").set(u8::from(fault.is_some()));
        self.fault = fault;
    }
}
