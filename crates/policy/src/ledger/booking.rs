//! Keeping room for a task or gang that is first in turn and does not fit, and saying who may use it meanwhile.
//!
//! Time limits say when the room will be enough. Where tasks have none, the start is unknown: room is then
//! kept only after `reserve_after`, where the fewest tasks must end, and away from those that seem never to.

use std::cmp::Reverse;
use std::time::Duration;

use allot_model::{GroupSpec, NodeId, QueueId, Resources, Timestamp};
use allot_state::{Attempt, State, TaskPlacement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::accounts::{Accounts, Stakes};
use super::offer::Offer;
use super::room::{Kept, Room, Space};
use crate::need::{Need, Part};

/// A booking looks at the nodes that it had, and at the roomiest: at least so many that might do, and at most so
/// many more than a gang has members. Since it keeps its own in view, its start never moves away.
const NODES_COMPARED: usize = 32;
const NODES_LOOKED_AT: usize = 1024;

/// When a task's room comes back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum When {
    By(Timestamp),
    Unknown,
    /// It has no limit, and has outlasted much of the wait.
    Lasting,
}

/// The log time by which it will start, if that is known.
#[derive(Clone, Copy)]
pub(crate) struct Start(pub(crate) Option<Timestamp>);

impl Start {
    /// Whether a task that starts now will be gone in time. Any limit will do while the start is unknown, since
    /// the start is known as soon as only limits are left.
    pub(crate) fn leaves_time_for(self, need: &Need, now: Timestamp) -> bool {
        need.time_limit.is_some_and(|limit| self.0.is_none_or(|start| now + limit <= start))
    }
}

pub(crate) struct Booking {
    pub(crate) start: Start,
    pub(crate) kept: Kept,
    /// It waits for a task that may never end.
    pub(crate) is_doubtful: bool,
}

impl Booking {
    pub(crate) fn nodes(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.kept.keys().copied().collect();
        nodes.sort_unstable();
        nodes
    }
}

/// The same for a task that a cap stops: what is left under the cap is kept for it.
pub(crate) struct CapBooking {
    pub(crate) head: Offer,
    pub(crate) start: Start,
    per_user: bool,
    lack: Resources,
}

impl CapBooking {
    /// Whether it stops another offer under the same cap.
    pub(crate) fn bars(&self, offer: Offer, accounts: &Accounts, now: Timestamp) -> bool {
        let need = accounts.shapes.need(offer.line.shape);
        let name = |of: Offer| &accounts.users[of.line.user].name;
        (!self.per_user || name(offer) == name(self.head))
            && self.lack.overlaps(&need.total)
            && !self.start.leaves_time_for(need, now)
            && accounts.compare(self.head, offer).is_ahead()
    }
}

/// A task that has room on a node.
struct Stay<'a> {
    ends: When,
    request: &'a Resources,
    devices: u64,
}

/// Room for one task. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Chance {
    when: When,
    /// How many tasks with no limit must end first.
    unknowns: usize,
    is_new: bool,
    node: NodeId,
    ordinal: usize,
    devices: u64,
}

/// What is known of the future, for one waiting task or gang.
pub(crate) struct Outlook<'a> {
    state: &'a State,
    accounts: &'a Accounts,
    room: &'a Room,
    /// Planned in this round, and so not yet in the state.
    planned: &'a [TaskPlacement],
    now: Timestamp,
    head: Offer,
    /// A task with no limit that started before this is lasting. `None` until `reserve_after` has passed.
    lasting_before: Option<Timestamp>,
}

impl<'a> Outlook<'a> {
    pub(crate) fn new(
        state: &'a State,
        (accounts, room): (&'a Accounts, &'a Room),
        planned: &'a [TaskPlacement],
        head: Offer,
        now: Timestamp,
    ) -> Self {
        let lasting_before = state.jobs().get(head.job).and_then(|job| {
            let since = job.groups[head.group as usize].waiting_since();
            state.queues().get(job.queue)?.settings.reserve_after.after(since).filter(|due| *due <= now)?;
            // As the wait grows it comes to pass any task's run time, so the choice of nodes settles.
            Some(since + now.since(since) / 2)
        });
        Self { state, accounts, room, planned, now, head, lasting_before }
    }

    /// `None` if no nodes will do, or it is too soon to keep room with no start in sight.
    ///
    /// A doubtful booking may keep room idle for ever. So it lets a second be made `beside` it, which must not be doubtful.
    pub(crate) fn book(&self, previous: &[NodeId], beside: Option<&Booking>) -> Option<Booking> {
        if beside.is_some_and(|first| !first.is_doubtful) {
            return None;
        }
        let need = self.accounts.shapes.need(self.head.line.shape);
        let booking = self.room.in_either_order(need, |parts| self.book_parts(parts, previous, beside))?;
        let is_allowed = match self.state.queues().rules().scaling(self.accounts.pool()) {
            // Whole nodes would be paid for and idle, so that must not last much longer than the gang has waited.
            Some(scaling) if need.one_task().is_none() => {
                let since =
                    self.state.jobs().get(self.head.job)?.groups[self.head.group as usize].waiting_since();
                let latest = self.now + self.now.since(since).max(scaling.idle_timeout);
                !booking.is_doubtful && booking.start.0.is_none_or(|start| start <= latest)
            }
            _ => !booking.is_doubtful || beside.is_none(),
        };
        is_allowed.then_some(booking)
    }

    fn book_parts(&self, parts: &[Part], previous: &[NodeId], beside: Option<&Booking>) -> Option<Booking> {
        let mut kept = Kept::default();
        let mut last = When::By(Timestamp(0));
        let mut planned = FxHashMap::<NodeId, Vec<TaskPlacement>>::default();
        self.planned.iter().for_each(|run| planned.entry(run.node).or_default().push(*run));
        for part in parts {
            let mut chances = self.chances(part, previous, beside, &kept, &planned);
            chances.sort_unstable();
            for chance in chances.get(..part.count as usize)? {
                let space = self.room.space(chance.node)?;
                kept.entry(chance.node)
                    .or_insert_with(|| space.clone())
                    .expect(&part.request, chance.devices);
                last = last.max(chance.when);
            }
        }
        for (node, space) in &mut kept {
            let gone = self
                .stays(*node, &planned)
                .into_iter()
                .filter(|stay| stay.ends <= last && stay.ends < When::Unknown);
            gone.for_each(|stay| space.expect_back(stay.request, stay.devices));
        }
        let start = Start(if let When::By(start) = last { Some(start) } else { None });
        Some(Booking { start, kept, is_doubtful: last == When::Lasting })
    }

    /// `None` unless a cap of that queue stops it, and will not once others have ended.
    pub(crate) fn book_cap(&self, queue: QueueId) -> Option<CapBooking> {
        let accounts = self.accounts;
        let user = self.head.line.user;
        let need = accounts.shapes.need(self.head.line.shape);
        let is_possible = accounts.caps(user).all(|cap| cap.limit.admits(&Resources::ZERO, &need.total) > 0);
        let cap = accounts
            .capped_by(user, &need.total, Stakes::committed)
            .filter(|cap| cap.queue == queue && is_possible && self.room.could_hold(need))?;
        let bound = accounts.users_below(cap.queue, self.state.queues());
        let bound = bound.filter(|other| !cap.per_user || other.name == accounts.users[user].name);
        let running: FxHashSet<_> = bound.flat_map(|user| &user.running).copied().collect();
        let mut stays = Vec::new();
        for job in running.iter().filter_map(|id| self.state.jobs().get(*id)) {
            let here = job.live_attempts().filter(|(_, attempt)| self.room.space(attempt.node).is_some());
            stays.extend(
                here.filter_map(|(id, attempt)| self.stay(&job.spec.groups[id.task.group as usize], attempt)),
            );
        }
        stays.extend(
            self.planned
                .iter()
                .filter(|run| running.contains(&run.job))
                .flat_map(|run| self.planned_stays(run)),
        );
        stays.sort_by_key(|stay| stay.ends);
        let mut lack = cap.limit.lack(&cap.stakes.usage, &need.total);
        let mut last = When::By(Timestamp(0));
        for stay in stays {
            if !lack.is_zero() {
                lack.subtract(stay.request);
                last = stay.ends;
            }
        }
        let start = match last {
            When::By(start) if lack.is_zero() => Some(start),
            _ => self.lasting_before.map(|_| None)?,
        };
        let lack = cap.limit.lack(&cap.stakes.committed(), &need.total);
        Some(CapBooking { head: self.head, start: Start(start), per_user: cap.per_user, lack })
    }

    fn chances(
        &self,
        part: &Part,
        previous: &[NodeId],
        beside: Option<&Booking>,
        kept: &Kept,
        planned: &FxHashMap<NodeId, Vec<TaskPlacement>>,
    ) -> Vec<Chance> {
        let on = |node: NodeId| {
            let space = kept.get(&node).or(self.room.space(node)).filter(|space| {
                space.spec.passes(&part.filter) && beside.is_none_or(|first| !first.kept.contains_key(&node))
            });
            let is_new = previous.binary_search(&node).is_err();
            space
                .map(|space| self.chances_on((node, is_new), space.clone(), part, self.stays(node, planned)))
                .unwrap_or_default()
        };
        let mut chances = Vec::new();
        let mut seen = FxHashSet::default();
        let mut hopeful_nodes = 0;
        let mut hopeful = 0;
        self.room.visit_roomiest(part, |node| {
            if seen.insert(node) {
                let found = on(node);
                let good = found.iter().filter(|chance| chance.when != When::Lasting).count();
                hopeful_nodes += usize::from(good > 0);
                hopeful += good;
                chances.extend(found);
            }
            let wanted = 2 * part.count as usize;
            // With no start in sight it will not book yet, so a long search would be wasted.
            let most = if self.lasting_before.is_some() { NODES_LOOKED_AT } else { NODES_COMPARED };
            (hopeful_nodes < NODES_COMPARED || hopeful < wanted) && seen.len() < most + wanted
        });
        chances.extend(previous.iter().filter(|node| !seen.contains(node)).flat_map(|node| on(*node)));
        chances
    }

    /// Lets the node's tasks end one by one, and seats a member whenever one fits.
    fn chances_on(
        &self,
        (node, is_new): (NodeId, bool),
        mut space: Space,
        part: &Part,
        stays: Vec<Stay>,
    ) -> Vec<Chance> {
        let mut chances = Vec::new();
        let mut stays = stays.into_iter();
        let mut when = When::By(Timestamp(0));
        let mut unknowns = 0;
        while chances.len() < part.count as usize {
            if let Some(devices) = space.coming_seat(&part.request) {
                space.expect(&part.request, devices);
                chances.push(Chance { when, unknowns, is_new, node, ordinal: chances.len(), devices });
                continue;
            }
            let Some(stay) =
                stays.next().filter(|stay| stay.ends < When::Unknown || self.lasting_before.is_some())
            else {
                break;
            };
            // One that frees nothing that is lacking need not be waited for.
            if stay.ends < When::Unknown
                || space.slots_lacking() > 0
                || stay.devices != 0 && space.coming_devices(&part.request).is_none()
                || space.lack(&part.request).overlaps(stay.request)
            {
                space.expect_back(stay.request, stay.devices);
                when = stay.ends;
                unknowns += usize::from(stay.ends >= When::Unknown);
            }
        }
        chances
    }

    /// Soonest first, and then largest.
    fn stays(&self, node: NodeId, planned: &FxHashMap<NodeId, Vec<TaskPlacement>>) -> Vec<Stay<'a>> {
        let ids = self.state.nodes().get(node).into_iter().flat_map(|node| node.attempts.keys());
        let live = ids.filter_map(|id| {
            let job = self.state.jobs().get(id.task.job)?;
            self.stay(&job.spec.groups[id.task.group as usize], job.attempt(*id)?)
        });
        let mut stays: Vec<_> = live
            .chain(planned.get(&node).into_iter().flatten().flat_map(|run| self.planned_stays(run)))
            .collect();
        stays.sort_by_key(|stay| (stay.ends, Reverse(stay.request)));
        stays
    }

    /// `None` for one that is leaving, and so already counts as gone.
    fn stay(&self, spec: &'a GroupSpec, attempt: &Attempt) -> Option<Stay<'a>> {
        let ends = match attempt.stop {
            Some(_) => When::By(Timestamp(0)),
            None => self.end_of(attempt.started_at, spec.time_limit),
        };
        attempt.stop_cause.is_none().then_some(Stay {
            ends,
            request: &spec.request,
            devices: attempt.devices,
        })
    }

    fn planned_stays(&self, run: &TaskPlacement) -> impl Iterator<Item = Stay<'a>> {
        let spec = self.state.jobs().get(run.job).map(|job| &job.spec.groups[run.group as usize]);
        (0..run.count).filter_map(move |_| {
            Some(Stay {
                ends: self.end_of(self.now, spec?.time_limit),
                request: &spec?.request,
                devices: run.devices,
            })
        })
    }

    fn end_of(&self, start: Timestamp, limit: Option<Duration>) -> When {
        match limit {
            Some(limit) => When::By(start + limit),
            None if Some(start) < self.lasting_before => When::Lasting,
            None => When::Unknown,
        }
    }
}
