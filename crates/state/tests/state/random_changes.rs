//! Random starts, exits, cancellations and retries, in jobs that depend on each other and span several pages of
//! task outcomes.

use std::time::Duration;

use allot_model::{Digest, End, JobChange, JobId, JobUpdate, NodeId, Progress, format};

use crate::changes::{FAILURE, SUCCESS};
use crate::log::Log;

const JOBS: [&str; 7] = [
    "count = 600",
    "count = 600\nafter_each = 1\nretries = 1",
    "count = 3\nafter_any = 1\ngang = true",
    "count = 3\nafter_each = 3",
    "count = 3\nafter = 4\nmax_failures = 2",
    "indexes = '0-9,250-270,599'\n[[group]]\nname = 'a'\n[[group]]\nname = 'b'\nafter_each = 'a'\n\
     [[group]]\nname = 'c'\nafter_any = 'b'\n[[group]]\nname = 'd'\nafter = 'a'",
    "count = 600\nretries = 2\nbackoff = '0s'\nmax_running = 300",
];
const CHOICES: [&str; 12] = [
    "0",
    "1-2",
    "0-2 1-2",
    "0-599",
    "0-255",
    "5-520 3-9",
    "256-511,599",
    "2,4,6,300-302",
    "a.0-9 b.5-9,255-256",
    "b.250-270",
    "c.0-9,599",
    "d.599",
];

/// The generator is written out so that no update of a library changes the histories.
struct History {
    log: Log,
    nodes: [NodeId; 2],
    random: u64,
}

impl History {
    fn new(version: u32, seed: u64) -> Self {
        let (mut log, first) = Log::with_node(version);
        let nodes = [first, log.join("n2", "cpu=1000000")];
        JOBS.iter().for_each(|file| _ = log.submit(file));
        Self { log, nodes, random: seed }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Returns the reply, if the step was a change that took effect.
    fn step(&mut self) -> Option<(u32, Vec<JobId>)> {
        self.log.now = self.log.now + Duration::from_millis(300);
        let job = JobId(1 + self.below(JOBS.len()) as u64);
        let tasks = self.pick(&CHOICES);
        let result = match self.below(40) {
            0..12 => {
                let (node, most) = (self.pick(&self.nodes.clone()), self.pick(&[3, 3, 40, 600]));
                (0..self.log.job(job).groups.len())
                    .for_each(|at| _ = self.log.start_group(job, at as u32, node, most));
                return None;
            }
            12..24 => {
                let ends = [Some(SUCCESS), Some(SUCCESS), Some(FAILURE), Some(End::NodeLost), None];
                let (usual, other) = (self.pick(&ends[..3]), self.pick(&ends));
                self.log.end_attempts(job, |id| if id.task.index % 7 == 1 { other } else { usual });
                return None;
            }
            24 => {
                self.log.cancel(job);
                return None;
            }
            25 => {
                let count = Some(self.pick(&[3, 600, 700]));
                self.log.change(job, JobChange::Update(JobUpdate { count, ..JobUpdate::default() }))
            }
            26..31 => self.log.cancel_tasks(job, tasks),
            31..36 => self.log.retry(job, tasks),
            _ => self.log.retry(job, ""),
        };
        result.ok().map(|changed| (changed.tasks, changed.revived))
    }
}

/// The checksum is from code that kept each task by itself, as release 0.1 did. Do not regenerate it.
#[test]
fn at_version_1_the_stored_tasks_and_the_replies_are_those_of_release_0_1() {
    let mut bytes = Vec::new();
    for seed in 0..12 {
        let mut history = History::new(1, seed);
        for step in 1..=200 {
            format::write(1, &history.step(), &mut bytes).unwrap();
            for job in history.log.state.jobs().all().values().filter(|_| step % 10 == 0) {
                format::write(1, &(&job.groups, &job.awaits, job.admitted, job.finished_at), &mut bytes)
                    .unwrap();
            }
            if step % 70 == 0 {
                history.log.reload();
            }
        }
    }
    assert_eq!(
        hex::encode(Digest::of(&bytes).0),
        "3c96f9920ed9bbc17c19899b49e865c20c93e6395a20a671999ca7c0cb40ce3d"
    );
}

#[test]
fn no_stale_result_stands_and_the_lists_of_tasks_agree_with_the_counts() {
    for seed in 0..12 {
        let mut history = History::new(2, seed);
        for step in 1..=300 {
            history.step();
            let log = &mut history.log;
            let stale = log.state.jobs().all().values().find(|job| log.state.has_stale_tasks(job));
            assert_eq!(stale.map(|job| job.id), None, "seed {seed}, step {step}");
            if step % 30 == 0 {
                log.reload();
                (1..=JOBS.len()).for_each(|job| check_lists(log, JobId(job as u64)));
            }
        }
    }
}

fn check_lists(log: &Log, job: JobId) {
    let all = Vec::from_iter(log.job(job).tasks(log.state.nodes(), (0, 0), None).map(|(_, task)| task));
    for (state, count) in Progress::ALL.iter().zip(log.counts(job)) {
        let expected = Vec::from_iter(all.iter().filter(|task| task.state == *state).map(|task| task.index));
        assert_eq!(expected.len(), count as usize, "{state} tasks of job {job}");
        assert_eq!(log.listed(job, *state, usize::MAX), expected, "{state} tasks of job {job}");
    }
}
