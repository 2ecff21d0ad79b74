//! Fair shares computed the slow and obvious way: from scratch, in floats, by bisection.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{AttemptId, GroupSpec, Hardware, QueueId, Resource, Resources};
use allot_policy::may_use;
use allot_state::{Job, Node, Queue, Queues, State};

fn members(job: &Job) -> u64 {
    job.spec.members_of(0).into()
}

pub fn may_run_on(group: &GroupSpec, node: &Node) -> bool {
    let name = &*node.spec.name;
    node.spec.passes(&group.filter)
        && (group.on_nodes.is_empty() || group.on_nodes.contains(name))
        && !group.not_on_nodes.contains(name)
        && group.largest_node().is_none_or(|largest| Hardware::of(&node.spec.capacity).fits_in(largest))
}

pub struct Reference<'a> {
    pub state: &'a State,
    pub pool: &'a str,
    pub capacity: &'a Resources,
}

impl Reference<'_> {
    pub fn shares(&self, resource: &Resource) -> BTreeMap<QueueId, f64> {
        let root = self.state.queues().get(Queues::ROOT).unwrap();
        let mut shares = BTreeMap::new();
        self.divide(
            root,
            self.demand(root, resource).min(self.capacity.get(resource) as f64),
            resource,
            &mut shares,
        );
        shares
    }

    /// How many more tasks of this size the caps at and above `leaf` allow, with `usage` saying what counts against each.
    pub fn allowed(&self, leaf: QueueId, request: &Resources, usage: impl Fn(QueueId) -> Resources) -> u64 {
        self.under(leaf, request, usage, |queue, resource| {
            queue.settings.cap(self.pool, &self.largest(), resource)
        })
    }

    /// As [`Self::allowed`], for the caps on each user.
    pub fn allowed_a_user(
        &self,
        leaf: QueueId,
        request: &Resources,
        usage: impl Fn(QueueId) -> Resources,
    ) -> u64 {
        self.under(leaf, request, usage, |queue, resource| queue.settings.user_cap(&self.largest(), resource))
    }

    fn under(
        &self,
        leaf: QueueId,
        request: &Resources,
        usage: impl Fn(QueueId) -> Resources,
        cap: impl Fn(&Queue, &Resource) -> Option<u64>,
    ) -> u64 {
        let mut allowed = u64::MAX;
        for queue in self.state.queues().ancestors(leaf) {
            for (resource, asked) in request.iter() {
                if let Some(cap) = cap(queue, &resource) {
                    allowed = allowed.min(cap.saturating_sub(usage(queue.id).get(&resource)) / asked);
                }
            }
        }
        allowed
    }

    fn largest(&self) -> Resources {
        self.state.queues().rules().largest(self.pool, self.capacity).into_owned()
    }

    pub fn usage_of(&self, user: &str, queue: QueueId) -> Resources {
        let mut usage = Resources::ZERO;
        for job in
            self.state.jobs().live().filter(|job| *job.user == *user && self.is_below(job.queue, queue))
        {
            usage.add_times(&job.spec.groups[0].request, job.groups[0].task_usage(self.pool).live.into());
        }
        usage
    }

    pub fn is_below(&self, leaf: QueueId, queue: QueueId) -> bool {
        self.state.queues().ancestors(leaf).any(|above| above.id == queue)
    }

    /// The admitted jobs. Each has one group.
    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.state.jobs().live().filter(|job| job.admitted)
    }

    /// The nodes in this pool that the job may use.
    pub fn nodes_for(&self, job: &Job) -> impl Iterator<Item = &Arc<Node>> {
        let nodes = self
            .state
            .nodes()
            .all()
            .values()
            .filter(|node| node.is_schedulable() && *node.spec.pool == *self.pool);
        nodes.filter(|node| may_use(self.state, job, 0, self.pool) && may_run_on(&job.spec.groups[0], node))
    }

    /// The node's attempts that must have it to themselves.
    pub fn exclusive_on(&self, node: &Node) -> Vec<AttemptId> {
        node.attempts.keys().copied().filter(|id| self.state.jobs().spec_of(*id).unwrap().exclusive).collect()
    }

    /// The request that must be met at once, and how many such requests wait.
    pub fn waiting(&self, job: &Job) -> (Resources, u64) {
        let mut request = Resources::ZERO;
        let startable = job.groups[0].startable();
        request.add_times(&job.spec.groups[0].request, members(job));
        (request, u64::from(startable) / members(job))
    }

    pub fn caps_allow(&self, job: &Job) -> bool {
        let (request, _) = self.waiting(job);
        self.allowed(job.queue, &request, |queue| self.usage(queue)) > 0
            && self.allowed_a_user(job.queue, &request, |queue| self.usage_of(&job.user, queue)) > 0
    }

    /// Whether the job's next task or gang fits now, or would fit on `empty` nodes.
    pub fn fits(&self, job: &Job, empty: bool) -> bool {
        let group @ GroupSpec { request, .. } = &job.spec.groups[0];
        let copies = self.nodes_for(job).map(|node| {
            let gpus = node.gpus.of(&node.spec.capacity).map(|gpu| if empty { 1000 } else { gpu.free() });
            let on_gpus = match request.get(&Resource::Gpu) {
                0 => u64::MAX,
                part @ ..1000 => gpus.map(|free| free / part).sum(),
                whole => gpus.filter(|free| *free == 1000).sum::<u64>() / whole,
            };
            let is_closed =
                group.exclusive && !node.attempts.is_empty() || !self.exclusive_on(node).is_empty();
            let by_rules = match group.exclusive || group.one_per_node {
                _ if is_closed && !empty => 0,
                true => 1,
                false => u64::MAX,
            };
            on_gpus.min(by_rules).min(if empty {
                node.spec.capacity.count_fitting(request)
            } else {
                node.free().count_fitting(request)
            })
        });
        copies.sum::<u64>() >= members(job)
    }

    pub fn usage(&self, queue: QueueId) -> Resources {
        self.state.queues().usage(queue, self.pool).cloned().unwrap_or_default()
    }

    /// What `user_max` lets one user have in a leaf. `waits` is called with the waiting tasks that count.
    fn want(
        &self,
        user: &str,
        leaf: QueueId,
        resource: &Resource,
        mut waits: impl FnMut(&Resources, u64),
    ) -> u64 {
        let mut waiting = BTreeMap::<Resources, u64>::new();
        for job in self.jobs().filter(|job| job.queue == leaf && *job.user == *user && self.fits(job, true)) {
            let (request, count) = self.waiting(job);
            *waiting.entry(request).or_default() += count;
        }
        let usage = self.usage_of(user, leaf);
        let mut want = usage.get(resource);
        for (request, &count) in &waiting {
            let count = count.min(self.allowed_a_user(leaf, request, |_| usage.clone()));
            waits(request, count);
            want += count * request.get(resource);
        }
        let caps = self
            .state
            .queues()
            .ancestors(leaf)
            .filter_map(|above| above.settings.user_cap(&self.largest(), resource));
        caps.fold(want, u64::min).max(usage.get(resource))
    }

    fn demand(&self, queue: &Queue, resource: &Resource) -> f64 {
        let mut demand: f64 =
            self.state.queues().children(queue.id).map(|child| self.demand(child, resource)).sum();
        if queue.leaf {
            let users: BTreeSet<_> = self.jobs().map(|job| &*job.user).collect();
            let mut waiting = BTreeMap::<Resources, u64>::new();
            let want = |user| {
                self.want(user, queue.id, resource, |request, count| {
                    *waiting.entry(request.clone()).or_default() += count
                })
            };
            let users_want: u64 = users.into_iter().map(want).sum();
            demand = self.usage(queue.id).get(resource) as f64;
            for (request, &count) in &waiting {
                demand += (count.min(self.allowed(queue.id, request, |_| self.usage(queue.id)))
                    * request.get(resource)) as f64;
            }
            demand = demand.min(users_want as f64);
        } else if !queue.settings.user_max.is_empty() {
            let cap = queue.settings.user_cap(&self.largest(), resource).unwrap_or(u64::MAX);
            let users: BTreeSet<_> = self.jobs().map(|job| &*job.user).collect();
            let leaves = || {
                self.state
                    .queues()
                    .all()
                    .values()
                    .filter(|leaf| leaf.leaf && self.is_below(leaf.id, queue.id))
            };
            let most = |user: &str| {
                let want: u64 = leaves().map(|leaf| self.want(user, leaf.id, resource, |_, _| {})).sum();
                want.min(cap).max(self.usage_of(user, queue.id).get(resource))
            };
            demand = demand.min(users.into_iter().map(most).sum::<u64>() as f64);
        }
        queue.settings.cap(self.pool, &self.largest(), resource).map_or(demand, |cap| demand.min(cap as f64))
    }

    fn divide(&self, queue: &Queue, share: f64, resource: &Resource, shares: &mut BTreeMap<QueueId, f64>) {
        shares.insert(queue.id, share);
        let children: Vec<_> = (self.state.queues().children(queue.id))
            .map(|child| {
                let bound = child.settings.bounds_in(self.pool).guaranteed.get(resource).copied();
                let guarantee = bound.map_or(0.0, |bound| bound.of(self.capacity.get(resource)) as f64);
                (child, guarantee, self.demand(child, resource))
            })
            .collect();
        let overcommitted =
            children.iter().map(|(_, guarantee, demand)| guarantee.min(*demand)).sum::<f64>() > share;
        let at = |level: f64| -> Vec<f64> {
            let share = |(child, guarantee, demand): &(&Arc<Queue>, f64, f64)| {
                if overcommitted {
                    (guarantee * level).min(*demand)
                } else {
                    (child.settings.weight.as_f64() * level).max(*guarantee).min(*demand)
                }
            };
            children.iter().map(share).collect()
        };
        let mut low = 0.0;
        let mut high = 1e30;
        for _ in 0..200 {
            let middle = (low + high) / 2.0;
            *(if at(middle).iter().sum::<f64>() <= share { &mut low } else { &mut high }) = middle;
        }
        for ((child, ..), share) in children.iter().zip(at(low)) {
            // Shares are rounded to whole units like the real ones, so that both agree on whether the
            // guarantees below fit.
            self.divide(child, (share + 1e-4).floor(), resource, shares);
        }
    }
}
