//! A random cluster and all that happens to it, as data that can be printed and shrunk.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use allot_model::{JobChange, JobUpdate};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const LEAVES: [&str; 4] = ["a", "b", "p.c", "p.d"];
const NODES: [&str; 7] = [
    "cpu=4,memory=8k rack=x",
    "cpu=4,memory=8k rack=y",
    "cpu=4,memory=4k rack=x",
    "cpu=8,memory=8k rack=y",
    "cpu=6,memory=8k,gpu=2 rack=x",
    "cpu=2,memory=8k",
    "cpu=4,memory=8k rack=y",
];
/// A key of the queue file, the percentage of the files that set it, and its values.
const SETTINGS: [(&str, u32, &[&str]); 22] = [
    ("a.order", 60, &["'fifo'", "'shortest_first'"]),
    ("b.order", 50, &["'fifo'", "'shortest_first'"]),
    ("a.precedence", 25, &["'priority_first'"]),
    ("root.reserve_after", 5, &["'0s'", "'5m'"]),
    ("root.usage_half_life", 25, &["'1h'", "'7d'"]),
    ("root.default_time_limit", 10, &["'10m'"]),
    ("b.max_time_limit", 10, &["'20m'"]),
    ("root.preemption.guarantee_timeout", 40, &["'0s'", "'2m'", "'never'"]),
    ("root.preemption.fair_share_timeout", 30, &["'0s'", "'1m'", "'5m'"]),
    ("root.preemption.within_queue", 25, &["true"]),
    ("root.preemption.grace", 20, &["'0s'", "'2m'"]),
    ("a.preemption.preemptable", 5, &["false"]),
    ("b.guaranteed", 30, &["{ cpu = 2 }", "{ cpu = 4, memory = '4k' }", "{ cpu = '50%' }"]),
    ("p.guaranteed", 15, &["{ cpu = 4 }"]),
    ("a.max", 15, &["{ cpu = 6 }", "{ cpu = 8 }", "{ cpu = '60%' }"]),
    ("p.max", 15, &["{ cpu = 4 }", "{ cpu = 8 }"]),
    ("a.user_max", 10, &["{ cpu = 4 }", "{ cpu = 8 }"]),
    ("p.weight", 20, &["3", "0.5"]),
    ("a.budget", 15, BUDGETS),
    ("p.budget", 10, BUDGETS),
    ("a.user_budget", 10, BUDGETS),
    ("root.user_budget", 5, BUDGETS),
];
const BUDGETS: &[&str] = &[
    "{ cpu_hours = 1, period = 'day' }",
    "{ cpu_hours = 2.5, period = 'day' }",
    "{ cpu_hours = 2, period = 'week' }",
];

/// Jobs are named by numbers of the case's own, which stay the same as it shrinks. Nodes are named by position, from 1.
#[derive(Clone, Debug)]
pub enum Action {
    Submit(usize, String),
    Change(usize, JobChange),
    Cancel(usize),
    Join(&'static str),
    Lose(usize),
    Restore(usize),
    Drain(usize, Option<Duration>),
    Resume(usize),
    Resize(usize, &'static str),
    /// Applies the queue file with a setting changed or removed.
    Set(&'static str, Option<&'static str>),
    ChangeLeader,
}

#[derive(Clone)]
pub struct Case {
    pub settings: BTreeMap<&'static str, &'static str>,
    pub nodes: Vec<&'static str>,
    /// Each action with its time in seconds. Actions at one time have no round between them.
    pub actions: Vec<(u64, Action)>,
}

pub fn queue_file(settings: &BTreeMap<&str, &str>) -> String {
    let mut file = String::new();
    LEAVES.iter().for_each(|leaf| writeln!(file, "queue.{leaf}.weight = 1").unwrap());
    settings.iter().for_each(|(key, value)| writeln!(file, "queue.{key} = {value}").unwrap());
    file
}

impl Case {
    pub fn random(seed: u64) -> Self {
        let mut random = Random { rng: SmallRng::seed_from_u64(seed), leaves: &LEAVES, nodes: 0, jobs: 0 };
        random.leaves = &LEAVES[..random.pick(&[1, 2, 2, 4])];
        let mut settings = BTreeMap::new();
        for (key, percent, values) in SETTINGS {
            settings.extend(random.rng.random_ratio(percent, 100).then(|| (key, random.pick(values))));
        }
        let mut nodes = Vec::from_iter((0..random.pick(&[1, 1, 2, 2, 3, 4])).map(|_| random.pick(&NODES)));
        nodes.extend(random.rng.random_ratio(1, 10).then_some("other:cpu=4,memory=8k rack=x"));
        random.nodes = nodes.len();
        let mut time = 0;
        let mut actions = Vec::new();
        for _ in 0..random.rng.random_range(5..10) {
            time += random.pick(&[0, 0, 1, 10, 30, 60, 60, 120, 300]);
            let action = random.action();
            let follower = random.follower(&action);
            actions.extend([action].into_iter().chain(follower).map(|action| (time, action)));
        }
        Self { settings, nodes, actions }
    }

    /// A random case in which some jobs take whole nodes, name nodes, spread over nodes, or are sweeps of gangs.
    pub fn with_gang_rules(seed: u64) -> Self {
        let mut case = Self::random(seed);
        let rng = &mut SmallRng::seed_from_u64(!seed);
        for (_, action) in &mut case.actions {
            let Action::Submit(_, job) = action else { continue };
            let gang: &[_] = match job.contains("gang") {
                true if job.contains("and=") => &["", " nodes"],
                true => &["", " nodes", " gangs=2", " nodes gangs=3"],
                false => &[""],
            };
            for choices in [gang, &["", "", " exclusive"], &["", "", "", "", " only=n1,n2", " never=n1"]] {
                *job += choices.choose(rng).unwrap();
            }
        }
        case
    }

    /// The cases that lack one thing of this one.
    pub fn smaller(&self) -> Vec<Self> {
        let mut smaller = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self)| {
            let mut case = self.clone();
            change(&mut case);
            smaller.push(case);
        };
        (0..self.actions.len()).rev().for_each(|at| add(&|case| drop(case.actions.remove(at))));
        self.settings.keys().for_each(|key| add(&|case| _ = case.settings.remove(key)));
        (0..self.nodes.len()).rev().for_each(|at| add(&|case| _ = case.nodes.remove(at)));
        for (at, (_, action)) in self.actions.iter().enumerate() {
            let Action::Submit(number, job) = action else { continue };
            let words = Vec::from_iter(job.split_whitespace());
            // The first four words give the queue, the count, the request and the run time.
            for word in 4..words.len() {
                let job = [&words[..word], &words[word + 1..]].concat().join(" ");
                add(&|case| case.actions[at].1 = Action::Submit(*number, job.clone()));
            }
        }
        smaller
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "  queues {LEAVES:?}, with {:?}\n  nodes {:?}", self.settings, self.nodes)?;
        self.actions.iter().try_for_each(|(time, action)| writeln!(f, "  {time}s: {action:?}"))
    }
}

struct Random {
    rng: SmallRng,
    leaves: &'static [&'static str],
    nodes: usize,
    jobs: usize,
}

impl Random {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    fn action(&mut self) -> Action {
        let node = self.rng.random_range(1..=self.nodes);
        // Recent jobs are the likeliest to be live.
        let job = self.jobs.saturating_sub(self.pick(&[0, 0, 1, 1, 2, 3]));
        let update = |update| Action::Change(job, JobChange::Update(update));
        match if self.jobs < 2 { 99 } else { self.rng.random_range(0..48) } {
            0..4 => {
                let minutes = self.pick(&[1, 4, 12, 20, 120]);
                update(JobUpdate {
                    time_limit: Some(Duration::from_secs(minutes * 60)),
                    ..JobUpdate::default()
                })
            }
            4..6 => update(JobUpdate { priority: Some(self.pick(&[-1, 0, 2])), ..JobUpdate::default() }),
            6..8 => update(JobUpdate { queue: self.pick(&LEAVES).parse().ok(), ..JobUpdate::default() }),
            8 => update(JobUpdate { count: Some(self.pick(&[1, 4])), ..JobUpdate::default() }),
            9 => Action::Change(job, JobChange::Hold(self.pick(&[true, true, false]))),
            10..12 => Action::Cancel(job),
            12 => Action::Join(self.pick(&NODES)),
            13..15 => Action::Lose(node),
            15 => Action::Restore(node),
            16 => Action::Drain(node, self.pick(&[None, Some(0), Some(90)]).map(Duration::from_secs)),
            17 => Action::Resume(node),
            18 => Action::Resize(node, self.pick(&["cpu=3,memory=6k", "cpu=8,memory=8k"])),
            19 => {
                // A budget that was lowered could be exceeded through no fault of the scheduler.
                let (key, _, values) = self.pick(&SETTINGS[..SETTINGS.len() - 4]);
                Action::Set(key, self.pick(&[true, true, false]).then(|| self.pick(values)))
            }
            20..23 => Action::ChangeLeader,
            _ => {
                self.jobs += 1;
                Action::Submit(self.jobs, self.job())
            }
        }
    }

    /// Sometimes a small job arrives with another, and could pass it before any round has seen it wait.
    fn follower(&mut self, action: &Action) -> Option<Action> {
        let Action::Submit(_, job) = action else { return None };
        let (queue, user) =
            job.split(' ').next().zip(job.split(' ').find(|word| word.starts_with("user=")))?;
        let times = self.pick(&["for=1m limit=1m", "for=20m limit=20m", "for=20m"]);
        self.rng.random_ratio(1, 6).then(|| {
            self.jobs += 1;
            Action::Submit(self.jobs, format!("{queue} 1x cpu=1 {times} {user}"))
        })
    }

    fn job(&mut self) -> String {
        let is_gang = self.rng.random_ratio(1, 3);
        let minutes = self.pick(&[1, 3, 5, 10, 10, 15]);
        let limit = match self.rng.random_range(0..10) {
            0 => String::new(),
            1 => format!("limit={}s", minutes * 30),
            2..6 => format!("limit={minutes}m"),
            _ => format!("limit={}m", minutes * 2),
        };
        let gang = self.pick(&[
            "gang",
            "gang",
            "gang within=rack",
            "gang and=1xcpu=3",
            "gang within=rack and=2xcpu=1",
        ]);
        format!(
            "{} {}x {}{} for={}m {limit} {} user={} {} {} {}",
            self.pick(self.leaves),
            self.pick(if is_gang { &[2, 2, 3][..] } else { &[1, 1, 1, 2, 3][..] }),
            self.pick(&["cpu=1", "cpu=2", "cpu=2,memory=5k", "cpu=3,memory=1k", "cpu=4", "cpu=4,memory=2k"]),
            if self.rng.random_ratio(1, 12) { self.pick(&[",gpu=1", ",gpu=0.5"]) } else { "" },
            if limit.is_empty() { minutes * self.pick(&[1, 10]) } else { minutes },
            if is_gang { gang } else { "" },
            self.pick(&["ana", "ana", "bo", "cy"]),
            self.pick(&["", "", "", "", "priority=1"]),
            self.pick(&["", "", "", "", "", "stubborn", "stubborn grace=3m", "grace=1m"]),
            self.pick(&[
                "",
                "",
                "",
                "",
                "",
                "",
                "",
                "",
                "on=rack=x",
                "on=rack!=x",
                "fails retries=1",
                "pool=default"
            ]),
        )
    }
}
