//! Applies the autoscaler's decisions to grow and shrink pools.

use allot_model::{Event, Identity, Name, NodeTemplate, Role, Scaling, TokenTerms};

use super::Applier;
use crate::constants::{
    FIRST_DELIVERY_RETRY, FIRST_POOL_BACKOFF, LONGEST_DELIVERY_RETRY, LONGEST_POOL_BACKOFF,
};
use crate::{Delivery, NodeSpec, ProvisionFailure, ProvisionStage, ProvisionedNode, Scale, Stale, State};

const AUTOSCALER: &str = "the autoscaler";

impl State {
    /// The number that a pool's `max_nodes` limits: every node that its provider may charge for, plus its
    /// other ready nodes.
    pub fn pool_size(&self, pool: &str) -> u32 {
        let others = self.nodes.all().values().filter(|node| {
            *node.spec.pool == *pool
                && node.is_ready()
                && !self.provisioning.nodes.contains_key(&node.spec.name)
        });
        (self.provisioning.of(pool).count() + others.count()) as u32
    }

    /// What the pool has learned about its machines. Returns None once its provider or its `node` has changed.
    pub fn delivery(&self, pool: &str) -> Option<&Delivery> {
        let scaling = self.queues.rules().scaling(pool)?;
        self.provisioning
            .deliveries
            .get(pool)
            .filter(|it| it.provider == scaling.provider && it.template == scaling.node)
    }

    pub(super) fn forget_outdated_deliveries(&mut self) {
        for pool in self.provisioning.deliveries.clone().keys() {
            if self.delivery(pool).is_none() {
                self.provisioning.deliveries.remove(pool);
            }
        }
    }

    /// Learns from a provisioned node that joins, or whose spec has changed.
    fn record_delivery(&mut self, spec: &NodeSpec) {
        let order = self.provisioning.nodes.get(&spec.name).filter(|_| self.version() >= 2).cloned();
        let Some(ProvisionedNode { pool, provider, template, stage, .. }) = order else { return };
        let is_current = |scaling: &Scaling| scaling.provider == provider && scaling.node == template;
        if !self.queues.rules().scaling(&pool).is_some_and(is_current) {
            return;
        }
        let is_as_ordered = |node: &NodeSpec| node.pool == pool && node.satisfies_template(&template);
        let earlier = self.delivery(&pool);
        let (trials, retry_at) =
            match (stage, earlier.filter(|it| is_as_ordered(&it.node) == is_as_ordered(spec))) {
                (ProvisionStage::Requested, Some(same)) if self.clock < same.retry_at => {
                    (same.trials, same.retry_at)
                }
                (ProvisionStage::Requested, same) => {
                    let trials = same.map_or(0, |same| same.trials.saturating_add(1));
                    let wait = FIRST_DELIVERY_RETRY.saturating_mul(4_u32.saturating_pow(trials));
                    (trials, self.clock + wait.min(LONGEST_DELIVERY_RETRY))
                }
                // An agent may find its GPUs only after it has joined.
                (ProvisionStage::Up, _) => {
                    let has_grown = |it: &&Delivery| {
                        it.node.name == spec.name
                            && it.node.usable_capacity().fits_in(&spec.usable_capacity())
                    };
                    let Some(earlier) = earlier.filter(has_grown) else { return };
                    (earlier.trials, earlier.retry_at)
                }
                _ => return,
            };
        let delivery = Delivery { provider, template, node: spec.clone().into(), trials, retry_at };
        self.provisioning.deliveries.insert(pool, delivery);
    }
}

impl NodeSpec {
    /// Whether this node can run every task that a node made from the template could.
    pub fn satisfies_template(&self, template: &NodeTemplate) -> bool {
        template.resources.fits_in(&self.usable_capacity())
            && template.labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            && self.taints.is_subset(&template.taints)
            && self.only_user.is_none()
    }
}

impl Applier<'_> {
    pub(super) fn scale(&mut self, scale: Scale) -> Result<(), Stale> {
        match scale {
            Scale::Provision { pool, count } => self.provision(pool, count)?,
            Scale::GiveUp { pool, nodes, cause } => self.give_up(pool, &nodes, cause)?,
            Scale::Retire(name) => {
                self.state.provisioning.check_stage(&name, ProvisionStage::Up)?;
                let idle = self.state.nodes.named(&name).filter(|node| node.usage.is_empty()).cloned();
                self.drain(&*idle.ok_or(Stale::StageOver)?, None, AUTOSCALER.into(), None);
                self.state.provisioning.advance(&name, ProvisionStage::Retiring, self.state.clock);
            }
            Scale::Deprovision(name) => {
                self.state.provisioning.check_stage(&name, ProvisionStage::Retiring)?;
                let node = self.state.nodes.named(&name).cloned().ok_or(Stale::StageOver)?;
                self.remove(&node, AUTOSCALER.into()).map_err(|_| Stale::StageOver)?;
            }
            Scale::Deleted(name) => {
                self.state.provisioning.check_stage(&name, ProvisionStage::Unwanted)?;
                self.state.provisioning.nodes.remove(&name);
                self.state.tokens.revoke_node(&name);
            }
            Scale::IssueNodeToken { node, token } => {
                let state = &mut *self.state;
                let pool = state.provisioning.check_stage(&node, ProvisionStage::Requested)?.pool.clone();
                let terms = TokenTerms { pools: vec![pool], ..TokenTerms::default() };
                let identity = Identity { user: node, groups: Vec::new(), role: Role::Node };
                let created = state.tokens.create(identity, token, terms, state.stamp, state.limits());
                created.map_err(|_| Stale::InsufficientResources)?;
            }
        }
        Ok(())
    }

    fn provision(&mut self, pool: Name, count: u32) -> Result<(), Stale> {
        let state = &mut *self.state;
        let scaling = state.queues.rules().scaling(&pool).cloned().ok_or(Stale::WrongPool)?;
        let headroom = scaling.max_nodes.saturating_sub(state.pool_size(&pool));
        ensure!((1..=headroom).contains(&count), Stale::InsufficientResources);
        let provisioned = ProvisionedNode {
            pool: pool.clone(),
            provider: scaling.provider,
            template: scaling.node,
            stage: ProvisionStage::Requested,
            since: state.clock,
        };
        let mut nodes = Vec::new();
        while nodes.len() < count as usize {
            state.provisioning.last_serial += 1;
            let name = Name::from(format!("{pool}-{}", state.provisioning.last_serial));
            if state.nodes.named(&name).is_none() {
                state.provisioning.nodes.insert(name.clone(), provisioned.clone());
                nodes.push(name);
            }
        }
        self.events.push(Event::NodesOrdered { pool, nodes });
        Ok(())
    }

    fn give_up(&mut self, pool: Name, nodes: &[Name], cause: Name) -> Result<(), Stale> {
        let provisioning = &mut self.state.provisioning;
        let now = self.state.clock;
        let absent: Vec<_> =
            nodes.iter().filter(|node| provisioning.is_at(node, ProvisionStage::Requested)).collect();
        ensure!(!absent.is_empty(), Stale::StageOver);
        absent.into_iter().for_each(|node| provisioning.advance(node, ProvisionStage::Unwanted, now));
        let earlier = provisioning.failures.get(&pool).map_or(0, |failure| failure.count);
        let pause = FIRST_POOL_BACKOFF.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_POOL_BACKOFF);
        let failure =
            ProvisionFailure { count: earlier.saturating_add(1), cause: cause.clone(), until: now + pause };
        provisioning.failures.insert(pool.clone(), failure);
        self.events.push(Event::PoolBacksOff { pool, cause, pause });
        Ok(())
    }

    /// Marks a requested node as up, now that it has joined.
    pub(super) fn mark_provisioned(&mut self, spec: &NodeSpec) {
        self.state.record_delivery(spec);
        let provisioning = &mut self.state.provisioning;
        let Ok(provisioned) = provisioning.check_stage(&spec.name, ProvisionStage::Requested) else { return };
        let pool = provisioned.pool.clone();
        if spec.pool != pool || !spec.satisfies_template(&provisioned.template) {
            self.events.push(Event::NodeDiffers { node: spec.name.clone(), pool: pool.clone() });
        }
        provisioning.failures.remove(&pool);
        provisioning.advance(&spec.name, ProvisionStage::Up, self.state.clock);
    }
}
