//! The resources that a node, a queue, a user or a group uses in one pool.

use allot_model::Resources;

/// One of the three parts of [`ResourceUsage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UsageKind {
    Live,
    Stopping,
    Nominated,
}

/// Adds a number of tasks to one part of the usage, or removes one task from it.
#[derive(Clone, Copy)]
pub(crate) enum UsageChange {
    Add(UsageKind, u32),
    Remove(UsageKind),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    /// The sum of the live attempts.
    pub live: Resources,
    /// The part of `live` that has been told to stop, and will be gone at least as soon as a victim would.
    pub stopping: Resources,
    /// The sum of the nominations, whose tasks wait for their victims to stop.
    pub nominated: Resources,
}

impl ResourceUsage {
    /// The usage once the stopping attempts have gone and the nominated tasks have started.
    pub fn projected(&self) -> Resources {
        self.live.minus(&self.stopping).plus(&self.nominated)
    }

    pub fn add(&mut self, other: &Self) {
        self.live.add(&other.live);
        self.stopping.add(&other.stopping);
        self.nominated.add(&other.nominated);
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_zero() && self.nominated.is_zero() && self.stopping.is_zero()
    }

    pub(crate) fn update(&mut self, change: UsageChange, request: &Resources) {
        match change {
            UsageChange::Add(kind, count) => self.part(kind).add_times(request, count.into()),
            UsageChange::Remove(kind) => self.part(kind).subtract(request),
        }
    }

    fn part(&mut self, kind: UsageKind) -> &mut Resources {
        match kind {
            UsageKind::Live => &mut self.live,
            UsageKind::Stopping => &mut self.stopping,
            UsageKind::Nominated => &mut self.nominated,
        }
    }
}

/// A group's [`ResourceUsage`], counted in tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskUsage {
    pub live: u32,
    pub stopping: u32,
    pub nominated: u32,
}

impl TaskUsage {
    pub(crate) fn update(&mut self, change: UsageChange) {
        let (UsageChange::Add(kind, _) | UsageChange::Remove(kind)) = change;
        let part = match kind {
            UsageKind::Live => &mut self.live,
            UsageKind::Stopping => &mut self.stopping,
            UsageKind::Nominated => &mut self.nominated,
        };
        *part = match change {
            UsageChange::Add(_, count) => part.saturating_add(count),
            UsageChange::Remove(_) => part.saturating_sub(1),
        };
    }
}
