//! Caps and guarantees, as amounts in one pool.

use allot_model::{Bounds, ClusterRules, QueueSettings, Resource, Resources};

/// Binds only the resources that it names, and judges a task only on those that it asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Limit(Vec<(Resource, u64)>);

impl Limit {
    pub(crate) fn resolve(bounds: &Bounds, capacity: &Resources) -> Self {
        Self(
            bounds
                .iter()
                .map(|(resource, bound)| (resource.clone(), bound.of(capacity.get(resource))))
                .collect(),
        )
    }

    pub(crate) fn get(&self, resource: &Resource) -> Option<u64> {
        self.0.iter().find(|(named, _)| named == resource).map(|(_, amount)| *amount)
    }

    /// The resources that are named here and asked for, each with its limit and the amount asked.
    pub(crate) fn binding<'a>(
        &'a self,
        request: &'a Resources,
    ) -> impl Iterator<Item = (&'a Resource, u64, u64)> {
        self.0
            .iter()
            .map(|(resource, limit)| (resource, *limit, request.get(resource)))
            .filter(|(.., asked)| *asked > 0)
    }

    /// How many tasks of size `request` it allows on top of `usage`.
    pub(crate) fn admits(&self, usage: &Resources, request: &Resources) -> u64 {
        let counts = self
            .binding(request)
            .map(|(resource, limit, asked)| limit.saturating_sub(usage.get(resource)) / asked);
        counts.min().unwrap_or(u64::MAX)
    }

    /// Whether a task that is part of `usage` asks for something named here, and `usage` passes none of that.
    pub(crate) fn covers(&self, usage: &Resources, request: &Resources) -> bool {
        let mut binding = self.binding(request).peekable();
        binding.peek().is_some() && binding.all(|(resource, limit, _)| usage.get(resource) <= limit)
    }

    /// How much must be given back before a task of size `request` is allowed on top of `usage`.
    pub(crate) fn lack(&self, usage: &Resources, request: &Resources) -> Resources {
        let lack = |(resource, limit, asked): (&Resource, u64, u64)| {
            (resource.clone(), usage.get(resource).saturating_add(asked).saturating_sub(limit))
        };
        self.binding(request).map(lack).collect()
    }

    /// The limits on what `request` asks for.
    pub(crate) fn amounts(&self, request: &Resources) -> Resources {
        self.binding(request).map(|(resource, limit, _)| (resource.clone(), limit)).collect()
    }

    pub(crate) fn up_to(&self, most: &Resources) -> Self {
        Self(
            self.0
                .iter()
                .map(|(resource, limit)| (resource.clone(), most.get(resource).min(*limit)))
                .collect(),
        )
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn clip(&self, amounts: &mut Resources) {
        for (resource, limit) in &self.0 {
            amounts.set(resource, amounts.get(resource).min(*limit));
        }
    }
}

/// What binds one queue in one pool.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct QueueLimits {
    pub(crate) guarantee: Limit,
    pub(crate) cap: Limit,
    pub(crate) user_cap: Limit,
}

impl QueueLimits {
    pub(crate) fn new(
        settings: &QueueSettings,
        rules: &ClusterRules,
        pool: &str,
        capacity: &Resources,
    ) -> Self {
        let bounds = settings.bounds_in(pool);
        let largest = rules.largest(pool, capacity);
        Self {
            guarantee: Limit::resolve(&bounds.guaranteed, capacity),
            cap: Limit::resolve(&bounds.max, &largest),
            user_cap: Limit::resolve(&settings.user_max, &largest),
        }
    }

    /// The cap that such a task would pass on its own, and whether it is that of each user.
    pub(crate) fn forbids(&self, request: &Resources) -> Option<(bool, &Limit)> {
        [(false, &self.cap), (true, &self.user_cap)]
            .into_iter()
            .find(|(_, cap)| cap.admits(&Resources::ZERO, request) == 0)
    }
}
