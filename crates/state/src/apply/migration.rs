//! Changes the state when the cluster version rises, or when a backup of an older version is restored, so that
//! what was stored keeps its meaning.

use std::sync::Arc;

use allot_model::JobSpec;

use crate::{Job, State};

impl State {
    pub(super) fn migrate_to(&mut self, version: u32) {
        let reaches_2 = self.version() < 2 && version >= 2;
        if reaches_2 {
            self.migrate_to_2();
        }
        self.version_minus_one = version.saturating_sub(1);
        if reaches_2 {
            self.start_metering();
        }
        self.withdraw_idle_followers();
    }

    fn migrate_to_2(&mut self) {
        self.usage.stop(self.clock, &self.queues, &self.nodes);
        self.history.usage_since = self.clock;
        self.migrate_users();
        for (id, job) in self.jobs.all().clone().iter() {
            match with_optional_outputs(&job.spec) {
                Some(spec) if job.is_live() => self.jobs.replace_spec(*id, spec, |_, _| {}),
                Some(spec) => {
                    self.jobs.purge(*id);
                    self.jobs.insert(Job { spec: spec.into(), ..Job::clone(job) });
                }
                None => {}
            }
        }
        for schedule in self.schedules.clone().all() {
            if let Some(spec) = with_optional_outputs(&schedule.spec)
                && let Some(mut schedule) = self.schedules.remove(schedule.id)
            {
                schedule.spec = Arc::new(spec);
                self.schedules.insert(schedule);
            }
        }
    }
}

/// At version 1, every output is optional. Returns None if the job has no outputs.
fn with_optional_outputs(spec: &JobSpec) -> Option<JobSpec> {
    spec.groups.iter().any(|group| !group.outputs().is_empty()).then(|| {
        let mut spec = spec.clone();
        spec.groups.iter_mut().for_each(|group| group.optional_outputs = group.outputs().to_vec());
        spec
    })
}
