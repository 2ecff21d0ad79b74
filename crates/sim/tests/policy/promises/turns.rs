//! The job that is first in turn starts, or is promised the earliest start that brute force can find. So no later job
//! that was placed in the same round can have delayed it.

use allot_model::{
    DEFAULT_POOL, GroupSpec, Hardware, Name, Order, Precedence, Resource, Resources, Timestamp,
};
use allot_state::{Decision, Job, Node, Reservation, State};

use super::budgets::fits_whole_budgets;
use super::run::seconds;
use super::slips::{expected_end, has_priority};
use super::{Counts, Fault, Round, is_capped, queues_of};
use crate::reference::may_run_on;

const FOR_EVER: Timestamp = Timestamp(u64::MAX);

pub fn check(round: &Round, counts: &mut Counts) -> Result<(), Fault> {
    let state = round.before;
    let Some(first) = plain_first_in_turn(state) else { return Ok(()) };
    // An earlier reservation stands, whoever is first now, unless that job has a higher priority.
    let stands = |reservation: &Reservation| {
        let job = state.jobs().get(reservation.job).unwrap();
        is_waiting(job) && !reservation.nodes.is_empty() && !has_priority(state, first, job)
    };
    // A job that is given a size of node has its turn in the next round.
    let is_sized = |decision: &Decision| match decision {
        Decision::SizeWholeNodes(sizes) => sizes.iter().any(|size| size.job == first.id),
        _ => false,
    };
    if state.reservations_in(DEFAULT_POOL).iter().any(stands)
        || round.starts().any(|(job, _)| job == first.id)
        || round.decisions.iter().any(is_sized)
    {
        return Ok(());
    }
    let attempts = state.jobs().live().flat_map(|job| job.live_attempts().map(move |attempt| (job, attempt)));
    let ends =
        attempts.filter_map(|(job, (id, live))| expected_end(live, &job.spec.groups[id.task.group as usize]));
    let mut times = Vec::from_iter(ends);
    // Nobody knows when a task that is overdue will end.
    if times.iter().any(|end| *end <= round.now) || !fits_at(state, first, DEFAULT_POOL, FOR_EVER) {
        return Ok(());
    }
    times.push(round.now);
    times.sort();
    let earliest = times.into_iter().find(|time| fits_at(state, first, DEFAULT_POOL, *time));
    let reservation = round.after.reservations_in(DEFAULT_POOL).iter().find(|it| it.job == first.id);
    let promise = reservation.and_then(Reservation::promise);
    let is_passed = round.starts().next().is_some();
    let settings = &state.queues().get(first.queue).unwrap().settings;
    let reserve_after = settings.reserve_after.0.unwrap();
    let (is_right, rule) = match earliest {
        Some(time) if time == round.now => (false, "the first in turn starts if it fits"),
        Some(_) if promise.is_none() => (false, "the first in turn is promised a start"),
        // This order leaves slack in a promise, for shorter jobs.
        Some(time) if settings.order == Order::ShortestFirst => {
            (promise >= Some(time), "a promise can be kept")
        }
        Some(time) => (promise == Some(time), "the first in turn is promised the earliest start"),
        None if is_passed && first.groups[0].waiting_since() + reserve_after <= round.now => {
            (reservation.is_some(), "the first in turn is reserved before it is passed")
        }
        None => return Ok(()),
    };
    counts.add(if is_passed { "first in turn, and passed" } else { "first in turn" });
    let [earliest, promise] = [earliest, promise].map(|time| time.map(seconds));
    let detail = || {
        format!(
            "at {}s job {} could start at {earliest:?}, and has {promise:?}",
            seconds(round.now),
            first.id
        )
    };
    if is_right { Ok(()) } else { Err(Fault(rule, detail())) }
}

/// Checks that no job which could run still waits, once the cluster is at rest.
pub fn check_nothing_is_left(state: &State) -> Result<(), Fault> {
    let could_run = |job: &Job| {
        let mut asked = job.clone();
        for group in
            std::sync::Arc::make_mut(&mut asked.spec).groups.iter_mut().filter(|group| group.exclusive)
        {
            group.set_node_size(
                Hardware::default(),
                Hardware { gpu: u64::MAX, cpu: u64::MAX, memory: u64::MAX },
            );
        }
        let pool = |pool: &Name| {
            job.spec.pool.as_ref().is_none_or(|own| own == pool) && fits_at(state, &asked, pool, FOR_EVER)
        };
        !queues_of(state, job).any(is_capped)
            && fits_whole_budgets(state, job)
            && state.nodes().pools().keys().any(pool)
    };
    let left = state.jobs().live().find(|job| is_waiting(job) && !asks_for_gpus(job) && could_run(job));
    left.map_or(Ok(()), |job| {
        Err(Fault("every job that can run does", format!("job {} still waits", job.id)))
    })
}

fn is_waiting(job: &Job) -> bool {
    job.is_live() && job.groups[0].startable() > 0
}

fn asks_for_gpus(job: &Job) -> bool {
    job.spec.groups[0].request.get(&Resource::Gpu) > 0
}

/// The job that is first whatever else is placed, if it has never run and waits only for room in the only pool.
fn plain_first_in_turn(state: &State) -> Option<&Job> {
    let waiting = || state.jobs().live().map(|job| &**job).filter(|job| is_waiting(job));
    let first =
        waiting().find(|job| waiting().all(|other| other.id == job.id || is_ahead(state, job, other)))?;
    let is_plain = first.started_at.is_none()
        && !asks_for_gpus(first)
        && queues_of(state, first).all(|queue| !is_capped(queue) && !queue.settings.has_budget())
        && state
            .nodes()
            .all()
            .values()
            .all(|node| *node.spec.pool == *DEFAULT_POOL && node.nominations.is_empty());
    is_plain.then_some(first)
}

/// Whether the manual's order puts `job` first beyond doubt. Every task asks for CPUs.
fn is_ahead(state: &State, job: &Job, other: &Job) -> bool {
    let leaf = &state.queues().get(job.queue).unwrap().settings;
    let runs = |is_counted: &dyn Fn(&Job) -> bool| {
        state.jobs().live().any(|job| is_counted(job) && job.live_attempts().next().is_some())
    };
    let runs_on = |is_counted: &dyn Fn(&Job) -> bool| {
        let is_steady = |job: &Job| job.live_attempts().any(|(_, attempt)| attempt.stop.is_none());
        state.jobs().live().any(|job| is_counted(job) && is_steady(job))
    };
    if has_priority(state, job, other) {
        return true;
    }
    let same_priority = job.spec.priority == other.spec.priority;
    if (job.queue, &job.user) == (other.queue, &other.user) {
        return same_priority
            && job.id < other.id
            && match leaf.order {
                Order::Fifo => true,
                Order::Fair => job.started_at.is_none(),
                Order::ShortestFirst => false,
            };
    }
    if leaf.usage_half_life.is_some() {
        return false;
    }
    if job.queue == other.queue {
        return (same_priority || leaf.precedence == Precedence::UserLimitFirst)
            && !runs(&|any| any.queue == job.queue && any.user == job.user)
            && runs_on(&|any| any.queue == job.queue && any.user == other.user);
    }
    let theirs = state.queues().get(other.queue).unwrap();
    theirs.parent == state.queues().get(job.queue).unwrap().parent
        && theirs.settings.unqualified.guaranteed.is_empty()
        && !runs(&|any| any.queue == job.queue)
        && runs_on(&|any| any.queue == other.queue)
}

/// A node, with the groups of the tasks that it would have.
struct Room<'a> {
    node: &'a Node,
    others: Vec<&'a GroupSpec>,
    members: Vec<&'a GroupSpec>,
}

impl Room<'_> {
    fn takes(&self, member: &GroupSpec) -> bool {
        let all = || self.others.iter().chain(&self.members);
        let used = all().fold(Resources::ZERO, |sum, group| sum.plus(&group.request));
        may_run_on(member, self.node)
            && member.request.fits_in(&self.node.spec.capacity.minus(&used))
            && all().all(|other| !other.exclusive && !member.exclusive)
            && self.members.iter().all(|other| !other.one_per_node || !member.one_per_node)
    }
}

/// Whether the job's next task or gang fits once the attempts that are expected to have ended by `time` are gone.
fn fits_at(state: &State, job: &Job, pool: &str, time: Timestamp) -> bool {
    let staying = |node: &Node| {
        Vec::from_iter(node.attempts.keys().filter_map(|id| {
            let running = state.jobs().get(id.task.job).unwrap();
            let spec = &running.spec.groups[id.task.group as usize];
            (expected_end(running.attempt(*id).unwrap(), spec).unwrap_or(FOR_EVER) > time).then_some(spec)
        }))
    };
    let groups = job.spec.groups.iter().zip(0..);
    let members = groups.flat_map(|(group, at)| std::iter::repeat_n(group, job.spec.members_of(at) as usize));
    let members = Vec::from_iter(members);
    let nodes =
        || state.nodes().all().values().filter(|node| node.is_schedulable() && *node.spec.pool == *pool);
    let racks: &[_] = if job.spec.within.is_some() { &[Some("x"), Some("y")] } else { &[None] };
    racks.iter().any(|rack| {
        let in_rack = nodes()
            .filter(|node| rack.is_none() || node.spec.labels.get("rack").map(String::as_str) == *rack);
        let rooms = in_rack.map(|node| Room { node, others: staying(node), members: Vec::new() });
        fits(&members, &mut Vec::from_iter(rooms))
    })
}

fn fits<'a>(members: &[&'a GroupSpec], rooms: &mut [Room<'a>]) -> bool {
    let Some((member, rest)) = members.split_first() else { return true };
    (0..rooms.len()).any(|at| {
        rooms[at].takes(member) && {
            rooms[at].members.push(member);
            let rest_fits = fits(rest, rooms);
            rooms[at].members.pop();
            rest_fits
        }
    })
}
