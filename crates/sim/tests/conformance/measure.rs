//! Takes one measure of a case, in the form in which the case writes it. Each measure starts from a new
//! setup.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{Event, QueuePath, QueueView, ReasonView, Resources, Timeout};
use allot_policy::Planner;
use anyhow::{Context, Result};
use toml::{Table, Value};

use crate::case::{Case, Expectation, Measure, Size};
use crate::setup::{Options, Setup};

pub fn take(case: &Case, expectation: &Expectation) -> Result<Value> {
    let measure = expectation.measure;
    let counts_victims = matches!(measure, Measure::Victims | Measure::SettledVictims);
    let options = Options {
        victims_give_up: counts_victims,
        fill_idle_resources: measure == Measure::SettledVictims
            || counts_victims && case.quirks.iter().any(|tag| tag == "idle-room"),
        // This ensures that a starved app is still starved when it is measured.
        observe_only: measure == Measure::Starved,
        weigh_by_guarantee: measure == Measure::BalancedShare,
    };
    let setup = &mut Setup::new(case, options)?;
    Ok(match measure {
        Measure::Share | Measure::BalancedShare => by_queue(setup, |queue| units(&queue.share)),
        Measure::ShareFraction => fractions(setup),
        Measure::SteadyFraction => {
            setup.saturate_every_leaf()?;
            fractions(setup)
        }
        Measure::MinTimeoutS => by_queue(setup, |queue| seconds(queue.preemption.guarantee_timeout)),
        Measure::FairTimeoutS => by_queue(setup, |queue| seconds(queue.preemption.fair_share_timeout)),
        Measure::FairThreshold => {
            by_queue(setup, |queue| queue.preemption.fair_share_threshold.0.as_f64().into())
        }
        Measure::Order => order(setup, expectation.values.clone().try_into()?),
        Measure::Starved => starved(setup)?,
        Measure::Running => {
            let on_nodes = running_on(case, setup)?.into_iter();
            BTreeMap::from_iter(on_nodes.map(|(app, counts)| (app, counts.values().sum::<u32>()))).into()
        }
        Measure::RunningOn => running_on(case, setup)?.into(),
        Measure::Victims | Measure::SettledVictims => victims(case, setup)?.into(),
    })
}

fn by_queue(setup: &mut Setup, value: impl Fn(&QueueView) -> Value) -> Value {
    Table::from_iter(setup.world.queues().iter().map(|queue| (queue.path.to_string(), value(queue)))).into()
}

fn units(amounts: &Resources) -> Value {
    let units = Size::RESOURCES.map(|resource| {
        let amount = amounts.get(&resource);
        let scale = resource.scale();
        let whole = i64::try_from(amount / scale).ok().filter(|_| amount.is_multiple_of(scale));
        whole.map_or(Value::from(amount as f64 / scale as f64), Value::from)
    });
    units.to_vec().into()
}

fn fractions(setup: &mut Setup) -> Value {
    let cluster =
        setup.world.state().nodes().pools().values().fold(Resources::ZERO, |sum, pool| sum.plus(pool));
    by_queue(setup, |queue| {
        let part = |resource| queue.share.get(&resource) as f64 / cluster.get(&resource).max(1) as f64;
        Size::RESOURCES.map(part).to_vec().into()
    })
}

fn seconds(timeout: Timeout) -> Value {
    timeout.0.map_or("never".into(), |timeout| timeout.as_secs_f64().into())
}

/// The `named` queues that have a waiting task, in the order in which they would be served.
fn order(setup: &Setup, mut named: Vec<QueuePath>) -> Value {
    let state = setup.world.state();
    let mut planner = Planner::default();
    // Without sorting, the expected order would decide a tie between a queue and its parent.
    named.sort();
    let mut order = Vec::new();
    for job in state.nodes().pools().keys().flat_map(|pool| planner.serving_order(state, pool)) {
        let leaf = &setup.apps[&job].queue;
        let reached = named.extract_if(.., |queue| leaf == queue || leaf.is_below(queue));
        order.extend(reached.map(|queue| queue.to_string()));
    }
    order.into()
}

fn starved(setup: &mut Setup) -> Result<Value> {
    let end = setup.world.now() + Duration::from_secs(1);
    setup.run(Some(end))?;
    let is_due = |reason: &ReasonView| {
        ["under_guarantee", "under_share", "within_queue"].contains(&&*reason.kind)
            && reason.facts.at.is_some_and(|at| at <= end)
    };
    let mut starved = BTreeSet::new();
    for (job, app) in &setup.apps {
        if setup.world.explain(*job).context("a job is missing")?.reasons.iter().any(is_due) {
            starved.insert(&*app.id);
        }
    }
    Ok(Vec::from_iter(starved).into())
}

fn running_on<'a>(case: &'a Case, setup: &mut Setup) -> Result<BTreeMap<&'a str, BTreeMap<&'a str, u32>>> {
    setup.run(None)?;
    let count = |app: &str, node: &str| {
        let attempts =
            setup.world.state().nodes().named(node).into_iter().flat_map(|node| node.attempts.keys());
        attempts.filter(|attempt| setup.apps[&attempt.task.job].id == app).count() as u32
    };
    let on_nodes = |app| case.nodes.iter().map(|node| (&*node.name, count(app, &node.name))).collect();
    Ok(case.apps.iter().map(|app| (&*app.id, on_nodes(&app.id))).collect())
}

fn victims<'a>(case: &'a Case, setup: &mut Setup<'a>) -> Result<BTreeMap<&'a str, u32>> {
    setup.run(None)?;
    let mut lost: BTreeMap<_, _> = case.apps.iter().map(|app| (&*app.id, 0)).collect();
    for (_, event) in setup.world.take_events() {
        if let Event::TaskPreempted(record) = event {
            let app = setup.apps.get(&record.job).context("a protected task was preempted")?;
            *lost.entry(&app.id).or_default() += 1;
        }
    }
    Ok(lost)
}
