//! The autoscaler actor. It decides how pools grow and shrink, and calls their providers.
//!
//! A provider is told of a node only after the node is in the log. A new leader thus knows of every node that
//! may exist, and repeats the request.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{Name, Scaling, Timestamp, TokenHash};
use allot_state::{Decision, ProvisionStage, ProvisionedNode, Scale, State};
use ractor::ActorCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::actor::{ActorResult, Repeat};
use crate::context::Context;
use crate::provider::{self, Action, Request};

/// The least pause between checks, so that jobs which arrive together are handled together.
const PAUSE: Duration = Duration::from_millis(200);
/// The pause is also at least this many times as long as the last check took.
const PAUSE_PER_WORK: u32 = 9;
const DELETE_AGAIN_AFTER: Duration = Duration::from_secs(10);
const CALLS_AT_ONCE: usize = 16;
const TOKENS_AT_ONCE: usize = 1024;

pub(crate) struct Autoscaler {
    context: Context,
    policy: allot_policy::Autoscaler,
    calls: JoinSet<(Request, Result<(), String>)>,
    /// The nodes in the running calls. A node is never in two calls at once.
    in_call: BTreeSet<Name>,
    /// The nodes that their provider has agreed to create.
    promised: BTreeSet<Name>,
}

impl Repeat for Autoscaler {
    async fn start(context: Context, _: ActorCell) -> ActorResult<Self> {
        let (policy, calls, in_call, promised) = Default::default();
        Ok(Self { context, policy, calls, in_call, promised })
    }

    async fn step(&mut self) -> ActorResult {
        let mut steps = Vec::new();
        while let Some(ended) = self.calls.try_join_next() {
            let (request, outcome) = ended?;
            steps.extend(self.finish_call(request, outcome));
        }
        if !steps.is_empty() {
            self.context.decide(Decision::Scale(steps)).await;
        }
        let state = self.context.state();
        if !allot_policy::Autoscaler::is_needed(&state) {
            // The policy holds the last state that it saw.
            self.policy = allot_policy::Autoscaler::default();
            drop(state);
            self.context.changed().await;
            sleep(PAUSE).await;
            return Ok(());
        }
        self.call_providers(&state);
        let began = Instant::now();
        let now = state.clock_at(self.context.now());
        let mut policy = std::mem::take(&mut self.policy);
        let steps;
        (steps, self.policy) =
            tokio::task::spawn_blocking(move || (policy.decide(&state, now), policy)).await?;
        let pause = (began.elapsed() * PAUSE_PER_WORK).max(PAUSE);
        if !steps.is_empty() {
            self.context.decide(Decision::Scale(steps)).await;
            let state = self.context.state();
            self.call_providers(&state);
            drop(state);
            sleep(pause).await;
            return Ok(());
        }
        sleep(pause).await;
        if self.calls.is_empty() {
            let until = |wake: Timestamp| wake.since(now).saturating_sub(began.elapsed());
            let wait = self.policy.wake().map_or(Duration::MAX, until);
            let _ = timeout(wait, self.context.changed()).await;
        }
        Ok(())
    }
}

impl Autoscaler {
    /// Returns the steps that record the outcome of a call to a provider.
    fn finish_call(&mut self, request: Request, outcome: Result<(), String>) -> Vec<Scale> {
        let Request { action, pool, nodes, .. } = request;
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
        let all = &state.provisioning().nodes;
        self.promised.retain(|node| {
            all.get(node).is_some_and(|provisioned| provisioned.stage == ProvisionStage::Requested)
        });
        let mut batches = BTreeMap::<_, Vec<(&ProvisionedNode, Vec<Name>)>>::new();
        for (node, provisioned) in
            all.iter().filter(|(node, _)| !self.in_call.contains(*node) && !self.promised.contains(*node))
        {
            let action = match provisioned.stage {
                ProvisionStage::Requested => Action::Create,
                ProvisionStage::Unwanted => Action::Delete,
                ProvisionStage::Up | ProvisionStage::Retiring => continue,
            };
            let alike = batches.entry((action, &provisioned.pool, &provisioned.provider)).or_default();
            match alike.iter_mut().find(|(first, _)| first.template == provisioned.template) {
                Some((_, nodes)) => nodes.push(node.clone()),
                None => alike.push((provisioned, vec![node.clone()])),
            }
        }
        let batches = batches
            .into_iter()
            .flat_map(|((action, ..), alike)| alike.into_iter().map(move |batch| (action, batch)));
        for (action, (provisioned, nodes)) in batches.take(CALLS_AT_ONCE.saturating_sub(self.calls.len())) {
            self.in_call.extend(nodes.iter().cloned());
            let pool = provisioned.pool.clone();
            let node = (&*provisioned.template).into();
            let scaling = state.queues().rules().scaling(&pool);
            let limit = scaling.map_or(Scaling::DEFAULT_BOOT_TIMEOUT, |scaling| scaling.boot_timeout);

            let created = nodes.iter().filter(|_| action == Action::Create);
            let tokens =
                created.map(|node| (node.clone(), TokenHash::format_token(rand::random()))).collect();
            let request = Request { version: provider::VERSION, action, pool, nodes, tokens, node };
            self.calls.spawn(call_provider(
                self.context.clone(),
                provisioned.provider.clone(),
                request,
                limit,
            ));
        }
    }
}

/// Puts the new nodes' tokens in the log. A machine without a token could never join, so none must be ordered.
async fn issue_tokens(context: &mut Context, request: &mut Request) -> Result<(), String> {
    let issue_token = |(node, token): (&Name, &String)| Scale::IssueNodeToken {
        node: node.clone(),
        token: TokenHash::of(token),
    };
    let steps = Vec::from_iter(request.tokens.iter().map(issue_token));
    for chunk in steps.chunks(TOKENS_AT_ONCE) {
        context.decide(Decision::Scale(chunk.to_vec())).await;
    }
    let state = context.state();
    let stage = |node: &Name| state.provisioning().nodes.get(node).map(|provisioned| provisioned.stage);
    // A node that an earlier leader ordered may have joined meanwhile.
    request.tokens.retain(|node, _| stage(node) == Some(ProvisionStage::Requested));
    match request.tokens.iter().find(|(_, token)| state.tokens().find(&TokenHash::of(token)).is_none()) {
        Some((node, _)) => {
            Err(format!("the token for node {node} was refused, as when the cluster has too many tokens"))
        }
        None => Ok(()),
    }
}

/// Runs the provider, once any new nodes have their tokens.
async fn call_provider(
    mut context: Context,
    name: Name,
    mut request: Request,
    limit: Duration,
) -> (Request, Result<(), String>) {
    let mut outcome = issue_tokens(&mut context, &mut request).await;
    let mut sent = request.clone();
    sent.nodes.retain(|node| request.action == Action::Delete || request.tokens.contains_key(node));
    if outcome.is_ok() && !sent.nodes.is_empty() {
        let command = context.settings.providers.get(&*name).map_or(&[][..], Vec::as_slice);
        outcome =
            provider::call(command, &sent, limit).await.map_err(|cause| format!("provider {name} {cause}"));
    }
    if let Err(cause) = &outcome {
        tracing::warn!(action = ?request.action, nodes = ?request.nodes, cause);
        metrics::counter!("allot_provider_failures_total").increment(1);
        if request.action == Action::Delete {
            sleep(DELETE_AGAIN_AFTER).await;
        }
    }
    (request, outcome)
}
