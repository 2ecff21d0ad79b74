//! Decides how pools grow and shrink, and has their providers carry that out.
//!
//! A provider hears of a node only once the log has it, so a new leader knows of all that may exist, and asks again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{Name, Scaling, TokenHash};
use allot_state::{Decision, ProvisionStage, ProvisionedNode, Scale, State};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::context::{Context, wall_clock};
use crate::provider::{self, Action, Request};

/// Between looks, so that jobs which come together are served together.
const PAUSE: Duration = Duration::from_millis(200);
/// And at least this many times as long as the last look took.
const REST_PER_WORK: u32 = 9;
const DELETE_AGAIN_AFTER: Duration = Duration::from_secs(10);
const CALLS_AT_ONCE: usize = 16;
const TOKENS_AT_ONCE: usize = 1024;

pub(crate) struct Autoscaler;

pub(crate) struct Desk {
    context: Context,
    policy: allot_policy::Autoscaler,
    calls: JoinSet<(Request, Result<(), String>)>,
    /// The nodes in those calls. A provider is never asked about one twice at once.
    in_call: BTreeSet<Name>,
    /// Those that their provider has said are on their way.
    promised: BTreeSet<Name>,
}

impl Desk {
    async fn attend(&mut self) -> Result<(), ActorProcessingErr> {
        let mut steps = Vec::new();
        while let Some(ended) = self.calls.try_join_next() {
            let (request, outcome) = ended?;
            steps.extend(self.take_in(request, outcome));
        }
        if !steps.is_empty() {
            self.context.decide(Decision::Scale(steps)).await;
        }
        let state = self.context.state();
        if !allot_policy::Autoscaler::is_needed(&state) {
            drop(state);
            self.context.changed().await;
            sleep(PAUSE).await;
            return Ok(());
        }
        self.call_providers(&state);
        let began = Instant::now();
        let now = state.clock_at(wall_clock());
        let mut policy = std::mem::take(&mut self.policy);
        let steps;
        (steps, self.policy) =
            tokio::task::spawn_blocking(move || (policy.decide(&state, now), policy)).await?;
        let rest = (began.elapsed() * REST_PER_WORK).max(PAUSE);
        if !steps.is_empty() {
            self.context.decide(Decision::Scale(steps)).await;
            let state = self.context.state();
            self.call_providers(&state);
            drop(state);
            sleep(rest).await;
            return Ok(());
        }
        sleep(rest).await;
        if self.calls.is_empty() {
            let wait = self
                .policy
                .wake()
                .map_or(Duration::MAX, |wake| wake.since(now).saturating_sub(began.elapsed()));
            let _ = timeout(wait, self.context.changed()).await;
        }
        Ok(())
    }

    fn take_in(
        &mut self,
        Request { action, pool, nodes, .. }: Request,
        outcome: Result<(), String>,
    ) -> Vec<Scale> {
        nodes.iter().for_each(|node| _ = self.in_call.remove(node));
        match (action, outcome) {
            (Action::Create, Ok(())) => self.promised.extend(nodes),
            (Action::Create, Err(cause)) => return vec![Scale::GiveUp { pool, nodes, cause: cause.into() }],
            (Action::Delete, Ok(())) => return nodes.into_iter().map(Scale::Deleted).collect(),
            (Action::Delete, Err(_)) => {}
        }
        Vec::new()
    }

    fn call_providers(&mut self, state: &State) {
        let machines = &state.provisioning().nodes;
        self.promised.retain(|node| {
            machines.get(node).is_some_and(|machine| machine.stage == ProvisionStage::Requested)
        });
        let mut batches = BTreeMap::<_, Vec<(&ProvisionedNode, Vec<Name>)>>::new();
        for (node, machine) in machines
            .iter()
            .filter(|(node, _)| !self.in_call.contains(*node) && !self.promised.contains(*node))
        {
            let action = match machine.stage {
                ProvisionStage::Requested => Action::Create,
                ProvisionStage::Unwanted => Action::Delete,
                ProvisionStage::Up | ProvisionStage::Retiring => continue,
            };
            let alike = batches.entry((action, &machine.pool, &machine.provider)).or_default();
            match alike.iter_mut().find(|(first, _)| first.template == machine.template) {
                Some((_, nodes)) => nodes.push(node.clone()),
                None => alike.push((machine, vec![node.clone()])),
            }
        }
        let batches = batches
            .into_iter()
            .flat_map(|((action, ..), alike)| alike.into_iter().map(move |batch| (action, batch)));
        for (action, (machine, nodes)) in batches.take(CALLS_AT_ONCE.saturating_sub(self.calls.len())) {
            self.in_call.extend(nodes.iter().cloned());
            let pool = machine.pool.clone();
            let node = (&*machine.template).into();
            let limit = state
                .queues()
                .rules()
                .scaling(&pool)
                .map_or(Scaling::DEFAULT_BOOT_TIMEOUT, |scaling| scaling.boot_timeout);
            let command =
                self.context.settings.providers.get(&*machine.provider).cloned().unwrap_or_default();
            let newcomers = nodes.iter().filter(|_| action == Action::Create);
            let tokens = newcomers.map(|node| (node.clone(), TokenHash::spell(rand::random()))).collect();
            let request = Request { version: provider::VERSION, action, pool, nodes, tokens, node };
            self.calls.spawn(ask(self.context.clone(), machine.provider.clone(), command, request, limit));
        }
    }
}

async fn ask(
    context: Context,
    name: Name,
    command: Vec<String>,
    request: Request,
    limit: Duration,
) -> (Request, Result<(), String>) {
    let entrust = |(node, token): (&Name, &String)| Scale::IssueNodeToken {
        node: node.clone(),
        token: TokenHash::of(token),
    };
    let steps = Vec::from_iter(request.tokens.iter().map(entrust));
    for some in steps.chunks(TOKENS_AT_ONCE) {
        // One that is lost ends the reign, and the next asks again.
        context.decide(Decision::Scale(some.to_vec())).await;
    }
    let outcome =
        provider::call(&command, &request, limit).await.map_err(|cause| format!("provider {name} {cause}"));
    if let Err(cause) = &outcome {
        tracing::warn!(action = ?request.action, nodes = ?request.nodes, cause);
        metrics::counter!("allot_provider_failures_total").increment(1);
        if request.action == Action::Delete {
            sleep(DELETE_AGAIN_AFTER).await;
        }
    }
    (request, outcome)
}

impl Actor for Autoscaler {
    type Msg = ();
    type State = Desk;
    type Arguments = Context;

    async fn pre_start(&self, myself: ActorRef<()>, context: Context) -> Result<Desk, ActorProcessingErr> {
        myself.cast(())?;
        let (policy, calls, in_call, promised) = Default::default();
        Ok(Desk { context, policy, calls, in_call, promised })
    }

    async fn handle(&self, myself: ActorRef<()>, (): (), desk: &mut Desk) -> Result<(), ActorProcessingErr> {
        desk.attend().await?;
        Ok(myself.cast(())?)
    }
}
