//! Compares what the servers want with what the keeper holds. It does no I/O.
//!
//! Orders and reports are drawn from it when there is room to send them, so a slow keeper or server
//! makes no queue grow. Each change costs in proportion to the attempts that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use allot_api::proto;
use allot_model::{AttemptId, End, Spent, limits};

use super::launch::Launcher;
use super::view::{Stop, View, Wish};
use crate::protocol::{Holding, Inputs, Order, ViewId};
use crate::transfer::{Chore, Prepared, Progress};
use crate::uptime::Uptime;

pub struct Reconciler {
    launcher: Launcher,
    /// The newest view that any agent of this directory has acted on.
    seen: ViewId,
    seen_by_keeper: ViewId,
    /// `None` until the first view: knowing nothing is no reason to stop anything.
    wished: Option<BTreeMap<AttemptId, Wish>>,
    lost: bool,
    /// When the newest heartbeat that a leader has answered was sent.
    renewed: Option<Uptime>,
    renewed_for_keeper: Option<Uptime>,
    /// What the keeper holds, or will once it has read its orders.
    held: BTreeMap<AttemptId, Held>,
    spent: BTreeMap<AttemptId, Spent>,
    /// The attempts that may need an order.
    to_review: BTreeSet<AttemptId>,
    /// Live, and not in the view.
    superseded: BTreeSet<AttemptId>,
    /// Ended, in the view, and not in a heartbeat since.
    unreported: BTreeSet<AttemptId>,
    /// The attempts that have inputs, outputs, or an account to be looked up.
    stages: BTreeMap<AttemptId, Stage>,
    chores: Vec<(AttemptId, Chore)>,
}

/// How far an attempt's files have come. It starts only when `Ready`, and is reported only when `Finished`.
enum Stage {
    Preparing,
    Ready(Prepared),
    Finishing,
    Cancelling,
    Finished(End),
    Dropping,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Held {
    /// With the time limit that this agent has given it, in milliseconds.
    Running(Option<u64>),
    Stopping(Stop),
    Abandoned,
    Ended(End),
}

impl Held {
    fn is_live(self) -> bool {
        !matches!(self, Self::Ended(_))
    }
}

/// The view is older than one already seen, and has changed nothing.
#[derive(Debug)]
pub struct Stale;

impl Reconciler {
    /// `transfers` are those of the last agent, with whether they go on.
    pub fn new(launcher: Launcher, transfers: Vec<(AttemptId, bool)>) -> Self {
        let stage = |goes_on| {
            if goes_on { Stage::Ready(Inputs::Staged { mounts: Vec::new() }.into()) } else { Stage::Dropping }
        };
        Self {
            launcher,
            seen: ViewId::default(),
            seen_by_keeper: ViewId::default(),
            wished: None,
            lost: false,
            renewed: None,
            renewed_for_keeper: None,
            held: BTreeMap::new(),
            spent: BTreeMap::new(),
            to_review: BTreeSet::new(),
            superseded: BTreeSet::new(),
            unreported: BTreeSet::new(),
            stages: transfers.into_iter().map(|(id, goes_on)| (id, stage(goes_on))).collect(),
            chores: Vec::new(),
        }
    }

    /// Starts afresh from a keeper's own account. Any order that it never read is given again.
    pub fn keeper_holds(&mut self, holding: Holding) {
        self.seen = self.seen.max(holding.seen);
        self.seen_by_keeper = holding.seen;
        self.renewed_for_keeper = None;
        let held =
            holding.attempts.into_iter().map(|(id, end)| (id, end.map_or(Held::Running(None), Held::Ended)));
        self.held = held.collect();
        self.spent = holding.spent;
        self.review_all();
    }

    /// The caller has checked that a delta follows the view before it.
    pub fn apply(&mut self, view: View) -> Result<(), Stale> {
        if view.id < self.seen {
            return Err(Stale);
        }
        self.seen = view.id;
        self.lost = view.lost;
        if view.base.is_none() {
            self.wished = Some(view.assigned.into_iter().collect());
            self.review_all();
            return Ok(());
        }
        let changes = view.assigned.into_iter().map(|(id, wish)| (id, Some(wish)));
        for (id, wish) in changes.chain(view.removed.into_iter().map(|id| (id, None))) {
            let wished = self.wished.get_or_insert_default();
            match wish {
                Some(wish) => wished.insert(id, wish),
                None => wished.remove(&id),
            };
            self.review(id);
        }
        Ok(())
    }

    pub fn renew(&mut self, sent_at: Uptime) {
        self.renewed = self.renewed.max(Some(sent_at));
        let unstarted = self.wished.iter().flat_map(BTreeMap::keys).filter(|id| !self.held.contains_key(id));
        self.to_review.extend(unstarted);
    }

    /// An attempt that started on the last of a lease would be stopped before the next could come.
    fn has_lease_for(&self, group: &proto::Group) -> bool {
        let half = group.lease_ms.map(|length| Duration::from_millis(length / 2));
        half.is_none_or(|half| self.renewed.is_some_and(|renewed| Uptime::now() < renewed + half))
    }

    /// Of an attempt that is to run.
    pub fn group_of(&self, id: AttemptId) -> Option<&proto::Group> {
        match self.wished.as_ref()?.get(&id)? {
            Wish::Run(terms) => Some(&terms.group),
            Wish::Keep | Wish::Stop(_) => None,
        }
    }

    pub fn measured(&mut self, id: AttemptId, spent: Spent) {
        self.spent.insert(id, spent);
    }

    pub fn ended(&mut self, id: AttemptId, end: End) {
        self.held.insert(id, Held::Ended(end));
        self.review(id);
        // A later attempt of the task may have been waiting for this.
        let successors = self.wished.iter().flat_map(|wished| wished.range(same_task(id)));
        self.to_review.extend(successors.map(|(id, _)| *id));
    }

    pub fn progressed(&mut self, id: AttemptId, progress: Progress) {
        match (progress, self.stages.get_mut(&id)) {
            (Progress::Prepared(prepared), Some(stage @ Stage::Preparing)) => *stage = Stage::Ready(prepared),
            (Progress::Finished(end), Some(stage @ (Stage::Finishing | Stage::Cancelling))) => {
                *stage = Stage::Finished(end)
            }
            (Progress::Dropped, _) => _ = self.stages.remove(&id),
            // It has been overtaken by a later chore.
            _ => return,
        }
        self.review(id);
    }

    pub fn take_chores(&mut self) -> Vec<(AttemptId, Chore)> {
        std::mem::take(&mut self.chores)
    }

    /// What an attempt's files need, and their stage after it.
    fn chore(&self, id: AttemptId) -> Option<(Chore, Stage)> {
        match (self.wished.as_ref()?.get(&id), self.held.get(&id), self.stages.get(&id)) {
            (_, _, Some(Stage::Dropping)) => None,
            (Some(Wish::Run(terms)), None, None) => {
                let group = terms.for_task(id.task.index);
                group.launch.as_ref().filter(|launch| has_files(launch) || self.launcher.runs_as_owner)?;
                Some((Chore::Prepare(group), Stage::Preparing))
            }
            (Some(_), Some(Held::Ended(end)), Some(Stage::Preparing | Stage::Ready(_))) => {
                Some((Chore::Finish(*end), Stage::Finishing))
            }
            (Some(Wish::Stop(Stop { end: End::Cancelled, .. })), _, Some(Stage::Finishing)) => {
                Some((Chore::Cancel, Stage::Cancelling))
            }
            (None, None | Some(Held::Ended(_)), Some(_)) => Some((Chore::Drop, Stage::Dropping)),
            _ => None,
        }
    }

    /// The end to report, once there is nothing left to do before that.
    fn result(&self, id: AttemptId) -> Option<End> {
        match (self.held.get(&id)?, self.stages.get(&id)) {
            (Held::Ended(end), None) | (Held::Ended(_), Some(Stage::Finished(end))) => Some(*end),
            _ => None,
        }
    }

    pub fn next_order(&mut self) -> Option<Order> {
        if self.renewed_for_keeper < self.renewed {
            self.renewed_for_keeper = self.renewed;
            return self.renewed.map(Order::Renew);
        }
        while let Some(id) = self.to_review.first().copied() {
            // First, so that no later agent can undo the order on the word of an older view.
            if self.seen_by_keeper < self.seen {
                self.seen_by_keeper = self.seen;
                return Some(Order::Saw(self.seen));
            }
            self.to_review.remove(&id);
            while let Some((chore, stage)) = self.chore(id) {
                self.chores.push((id, chore));
                self.stages.insert(id, stage);
            }
            if let Some((order, held)) = self.decide(id) {
                match held {
                    Some(held) => _ = self.held.insert(id, held),
                    None => _ = (self.held.remove(&id), self.spent.remove(&id)),
                }
                return Some(order);
            }
        }
        None
    }

    /// The order that an attempt needs, and what the keeper holds after it.
    fn decide(&self, id: AttemptId) -> Option<(Order, Option<Held>)> {
        match (self.wished.as_ref()?.get(&id), self.held.get(&id).copied()) {
            (Some(Wish::Run(terms)), None) => {
                let group = &terms.for_task(id.task.index);
                // An attempt with no command is only a grant of room.
                let launch = group.launch.as_ref()?;
                let prepared = match self.stages.get(&id) {
                    None => Inputs::None.into(),
                    Some(Stage::Ready(prepared)) => prepared.clone(),
                    Some(_) => return None,
                };
                let clear = !self.held.range(same_task(id)).any(|(_, other)| other.is_live());
                (clear && self.has_lease_for(group)).then(|| {
                    (
                        Order::Start(
                            id,
                            self.launcher.spec(id, terms.devices, group, launch, prepared).into(),
                        ),
                        Some(Held::Running(group.time_limit_ms)),
                    )
                })
            }
            (Some(Wish::Run(terms)), Some(Held::Running(given))) => {
                let limit = terms.group.time_limit_ms.filter(|limit| Some(*limit) != given)?;
                Some((Order::Limit(id, Duration::from_millis(limit)), Some(Held::Running(Some(limit)))))
            }
            (Some(Wish::Keep), None) => {
                let end = End::NodeLost;
                let grace = Duration::ZERO;
                Some((Order::Stop { id, end, grace }, Some(Held::Stopping(Stop { end, grace }))))
            }
            (Some(Wish::Run(..) | Wish::Keep), Some(_)) | (Some(Wish::Stop(_)), Some(Held::Ended(_))) => None,
            (Some(&Wish::Stop(stop)), held) => (held != Some(Held::Stopping(stop))).then_some((
                Order::Stop { id, end: stop.end, grace: stop.grace },
                Some(Held::Stopping(stop)),
            )),
            (None, Some(Held::Running(_) | Held::Stopping(_))) => {
                Some((Order::Abandon(id), Some(Held::Abandoned)))
            }
            (None, Some(Held::Ended(_))) => Some((Order::Forget(id), None)),
            (None, Some(Held::Abandoned) | None) => None,
        }
    }

    /// The index of the present view, once nothing runs outside it.
    pub fn settled(&self) -> Option<u64> {
        (self.wished.is_some() && self.superseded.is_empty()).then_some(self.seen.index)
    }

    /// Whether the servers give this node no work until it has settled.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    pub fn has_exits(&self) -> bool {
        !self.unreported.is_empty()
    }

    pub fn take_exits(&mut self) -> Vec<proto::Exit> {
        let ids: Vec<_> =
            std::iter::from_fn(|| self.unreported.pop_first()).take(limits::TASKS_PER_NODE).collect();
        let exit = |id: AttemptId| {
            Some(proto::Exit {
                attempt: Some(id.into()),
                end: Some(self.result(id)?.into()),
                spent: self.spent.get(&id).copied().map(Into::into),
            })
        };
        ids.into_iter().filter_map(exit).collect()
    }

    /// Makes news again of every exit that the view does not show yet.
    pub fn repeat_exits(&mut self) {
        let Some(wished) = &self.wished else { return };
        let ended = self.held.iter().filter(|(id, held)| !held.is_live() && wished.contains_key(id));
        let ended: Vec<_> = ended.map(|(id, _)| *id).filter(|id| self.result(*id).is_some()).collect();
        self.unreported.extend(ended);
    }

    fn review_all(&mut self) {
        self.to_review.clear();
        self.superseded.clear();
        self.unreported.clear();
        let wished = self.wished.iter().flat_map(BTreeMap::keys);
        for id in wished.chain(self.held.keys()).chain(self.stages.keys()).copied().collect::<Vec<_>>() {
            self.review(id);
        }
    }

    fn review(&mut self, id: AttemptId) {
        let Some(wished) = self.wished.as_ref().map(|wished| wished.contains_key(&id)) else { return };
        let live = self.held.get(&id).map(|held| held.is_live());
        include(&mut self.to_review, id, wished || live.is_some() || self.stages.contains_key(&id));
        include(&mut self.superseded, id, !wished && live == Some(true));
        let has_result = self.result(id).is_some();
        include(&mut self.unreported, id, wished && has_result);
    }
}

fn has_files(launch: &proto::Launch) -> bool {
    !launch.inputs.is_empty() || !launch.outputs.is_empty()
}

fn include(set: &mut BTreeSet<AttemptId>, id: AttemptId, member: bool) {
    if member {
        set.insert(id);
    } else {
        set.remove(&id);
    }
}

fn same_task(id: AttemptId) -> RangeInclusive<AttemptId> {
    AttemptId { number: 0, ..id }..=AttemptId { number: u32::MAX, ..id }
}
