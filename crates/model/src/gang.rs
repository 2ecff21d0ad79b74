//! Which tasks form a gang, and their ranks.
//!
//! A gang is a whole job, a whole group, or in a sweep of gangs `gang_size` consecutive tasks of a group. Gang K of
//! such a sweep has the tasks from index `K * gang_size` on.

use std::borrow::Cow;
use std::ops::Range;

use crate::job_check::check_count;
use crate::name::require;
use crate::{GroupSpec, Invalid, JobSpec, TaskId, limits};

/// Whether the command's program starts the other ranks itself, and so must run only once in a gang.
pub fn is_mpi_launcher(command: &[String]) -> bool {
    let name = command.first().and_then(|path| path.rsplit('/').next()?.split('.').next());
    matches!(name, Some("mpiexec" | "mpirun" | "orterun" | "prterun"))
}

impl GroupSpec {
    /// How many of the group's tasks are in each gang, if they are in one.
    pub fn tasks_per_gang(&self) -> u32 {
        self.gang_size.unwrap_or(self.count)
    }

    /// The position in the sweep of the task with this index, which gives it its values and its `{index}`.
    pub fn sweep_index(&self, index: u32) -> u32 {
        index / self.gang_size.unwrap_or(1).max(1)
    }

    /// The group as it was written, in which the count, the indexes and `max_running` are of gangs.
    pub fn unscaled(&self) -> Cow<'_, Self> {
        let Some(size) = self.gang_size.filter(|size| *size > 0) else { return Cow::Borrowed(self) };
        Cow::Owned(Self {
            count: self.count / size,
            indexes: self.indexes.as_ref().map(|indexes| indexes.divided_by(size)),
            max_running: self.max_running.map(|most| most / size),
            ..self.clone()
        })
    }

    /// Turns each task of a sweep into a gang of `size` tasks.
    pub(crate) fn into_sweep_of_gangs(self, size: u32) -> Result<Self, Invalid> {
        check_count(u64::from(self.count) * u64::from(size))?;
        Ok(Self {
            count: self.count * size,
            indexes: self.indexes.as_ref().map(|indexes| indexes.multiplied_by(size)).transpose()?,
            max_running: self.max_running.map(|most| most.min(self.count) * size),
            gang: true,
            gang_size: Some(size),
            ..self
        })
    }

    /// Whether the count, the indexes and `max_running` all come to whole gangs.
    pub fn has_whole_gangs(&self) -> bool {
        let Some(size) = self.gang_size else { return true };
        let ranges = self.indexes.iter().flat_map(|indexes| indexes.ranges());
        let mut numbers = ranges.flat_map(|range| [range.start, range.end]).chain(self.max_running);
        self.gang && size > 0 && self.count.is_multiple_of(size) && numbers.all(|it| it.is_multiple_of(size))
    }

    /// Whether the group's program starts ranks on the other members, as `mpirun` does.
    pub fn runs_mpi_launcher(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| is_mpi_launcher(&launch.command))
    }

    pub fn is_leader_only(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| launch.leader_only)
    }
}

impl JobSpec {
    /// How many of the group's tasks start as one unit: those of a gang, or else one.
    pub fn members_of(&self, group: u32) -> u32 {
        let spec = self.groups.get(group as usize).filter(|_| self.gang_of(group).is_some());
        spec.map_or(1, GroupSpec::tasks_per_gang)
    }

    /// The number of members in each gang that the group's tasks belong to.
    pub fn gang_size_of(&self, group: u32) -> Option<u32> {
        Some(self.gang_of(group)?.map(|group| self.members_of(group)).fold(0, u32::saturating_add))
    }

    /// The indexes that the members of the task's gang have in their groups. That is every index, except in a sweep of
    /// gangs.
    pub fn gang_indexes(&self, task: TaskId) -> Range<u32> {
        let size = self.groups.get(task.group as usize).and_then(|group| group.gang_size);
        size.filter(|size| *size > 0).map_or(0..u32::MAX, |size| {
            let first = task.index / size * size;
            first..first.saturating_add(size)
        })
    }

    /// The members of the task's gang, in order of rank. There are none if it is in no gang.
    pub fn gang_members(&self, task: TaskId) -> impl Iterator<Item = TaskId> {
        let first = self.gang_indexes(task).start;
        self.gang_of(task.group).into_iter().flatten().flat_map(move |group| {
            (first..first.saturating_add(self.members_of(group))).map(move |index| TaskId {
                group,
                index,
                ..task
            })
        })
    }

    /// The member of rank 0 in the task's gang.
    pub fn leader_of(&self, task: TaskId) -> Option<TaskId> {
        Some(TaskId { group: self.gang_of(task.group)?.start, index: self.gang_indexes(task).start, ..task })
    }

    /// The task's rank, if it is in a gang.
    pub fn rank_of(&self, task: TaskId) -> Option<u32> {
        let leader = self.leader_of(task)?;
        let earlier = (leader.group..task.group).map(|group| self.members_of(group));
        Some(earlier.fold(task.index - leader.index, u32::saturating_add))
    }

    /// Whether the group's gang ends when its leader does. One group's setting binds the others.
    pub fn ends_with_leader(&self, group: u32) -> bool {
        let mut groups = self.gang_of(group).into_iter().flatten().map(|group| &self.groups[group as usize]);
        groups.any(|group| group.end_with_leader || group.is_leader_only())
    }

    /// The number of tasks in the largest gang.
    pub fn largest_gang(&self) -> u64 {
        let gangs = self.groups.iter().filter(|group| group.gang).map(|group| group.tasks_per_gang().into());
        if self.gang { self.task_count() } else { gangs.max().unwrap_or(0) }
    }

    /// Refuses the settings for gangs that would have no effect, or that contradict each other.
    pub(crate) fn check_gang(&self, at: usize) -> Result<(), Invalid> {
        let group = &self.groups[at];
        if self.gang_of(at as u32).is_none() {
            let settings = [
                ("end_with_leader", group.end_with_leader),
                ("leader_only", group.is_leader_only()),
                ("one_per_node", group.one_per_node),
            ];
            return match settings.into_iter().find(|(_, is_set)| *is_set) {
                Some((key, _)) => Err(Invalid(format!(
                    "`{key}` is only for a gang; add --nodes N or --gang, or in a file `nodes` or `gang`"
                ))),
                None => Ok(()),
            };
        }
        let first = &self.groups[self.unit_of(at as u32).start as usize];
        let [own, leaders] = [group, first].map(|group| group.launch.as_ref().map(|launch| &launch.command));
        require!(
            !(group.runs_mpi_launcher() && group.is_leader_only()) || own == leaders,
            "its MPI launcher would never run, since only rank 0 runs one; make this group the first"
        );
        let follows = group.after_each.is_some() || self.after_each.is_some();
        if group.gang_size.is_none() {
            require!(
                !follows && group.max_running.is_none() && group.indexes.is_none(),
                "a gang's tasks all start together, so it takes no `max_running`, `after_each` or `indexes`; for a \
                 sweep of gangs, give --nodes or --gang-size with the sweep"
            );
            return Ok(());
        }
        require!(!self.gang, "the job is one gang, so none of its groups can be a sweep of gangs");
        require!(!follows, "a gang's tasks all start together, so a sweep of gangs takes no `after_each`");
        require!(group.has_whole_gangs(), "the sweep's tasks do not come to whole gangs");
        Ok(())
    }
}

pub(crate) fn check_gang_size(size: u32) -> Result<(), Invalid> {
    require!((1..=limits::GANG).contains(&size.into()), "a gang has from 1 to {} tasks", limits::GANG);
    Ok(())
}
