//! What a node, a queue or a user has at stake in one pool.

use allot_model::Resources;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stake {
    Live,
    Leaving,
    Held,
}

/// A number of tasks that begin or cease to have a stake.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Add(Stake, u32),
    Remove(Stake),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    /// The sum of the live attempts.
    pub live: Resources,
    /// The part of `live` that has been told to stop, and will be gone as soon as a victim would.
    pub stopping: Resources,
    /// For tasks that wait on their victims.
    pub nominated: Resources,
}

impl ResourceUsage {
    /// What will be in use once those that are leaving have left and the holds have started.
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

    pub(crate) fn book(&mut self, entry: Entry, request: &Resources) {
        match entry {
            Entry::Add(stake, count) => self.part(stake).add_times(request, count.into()),
            Entry::Remove(stake) => self.part(stake).subtract(request),
        }
    }

    fn part(&mut self, stake: Stake) -> &mut Resources {
        match stake {
            Stake::Live => &mut self.live,
            Stake::Leaving => &mut self.stopping,
            Stake::Held => &mut self.nominated,
        }
    }
}

/// A group's [`Footprint`], in tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskUsage {
    pub live: u32,
    pub stopping: u32,
    pub nominated: u32,
}

impl TaskUsage {
    pub(crate) fn book(&mut self, entry: Entry) {
        let (Entry::Add(stake, _) | Entry::Remove(stake)) = entry;
        let part = match stake {
            Stake::Live => &mut self.live,
            Stake::Leaving => &mut self.stopping,
            Stake::Held => &mut self.nominated,
        };
        *part = match entry {
            Entry::Add(_, count) => part.saturating_add(count),
            Entry::Remove(_) => part.saturating_sub(1),
        };
    }
}
