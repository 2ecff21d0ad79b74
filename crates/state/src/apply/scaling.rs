//! Pools growing and shrinking.

use std::time::Duration;

use allot_model::{Event, Identity, Name, NodeTemplate, Role, TokenTerms};

use super::Step;
use crate::{NodeSpec, ProvisionFailure, ProvisionStage, ProvisionedNode, Scale, Stale, State};

const AUTOSCALER: &str = "the autoscaler";
/// After a failure to grow. It doubles with each, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

impl State {
    /// What counts against a pool's `max_nodes`: all that its provider may charge for, and others' ready nodes.
    pub fn pool_size(&self, pool: &str) -> u32 {
        let others = self.nodes.all().values().filter(|node| {
            *node.spec.pool == *pool
                && node.is_ready()
                && !self.provisioning.nodes.contains_key(&node.spec.name)
        });
        (self.provisioning.of(pool).count() + others.count()) as u32
    }
}

impl NodeSpec {
    /// Whether it takes every task that such a node would, as far as size and labels go.
    pub fn satisfies_template(&self, template: &NodeTemplate) -> bool {
        template.resources.fits_in(&self.capacity)
            && template.labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            && self.taints.is_subset(&template.taints)
    }
}

impl Step<'_> {
    pub(super) fn scale(&mut self, scale: Scale) -> Result<(), Stale> {
        match scale {
            Scale::Provision { pool, count } => self.order(pool, count),
            Scale::GiveUp { pool, nodes, cause } => self.give_up(pool, &nodes, cause),
            Scale::Retire(name) => {
                let node = self
                    .state
                    .nodes
                    .named(&name)
                    .filter(|_| self.state.provisioning.is_at(&name, ProvisionStage::Up));
                let node = node.filter(|node| node.usage.is_empty()).cloned().ok_or(Stale::StageOver)?;
                self.drain(&node, None, AUTOSCALER.into(), None);
                self.state.provisioning.advance(&name, ProvisionStage::Retiring, self.state.clock);
                Ok(())
            }
            Scale::Deprovision(name) => {
                let node = self
                    .state
                    .nodes
                    .named(&name)
                    .filter(|_| self.state.provisioning.is_at(&name, ProvisionStage::Retiring));
                let node = node.cloned().ok_or(Stale::StageOver)?;
                self.remove(&node, AUTOSCALER.into()).map_err(|_| Stale::StageOver)
            }
            Scale::Deleted(name) if self.state.provisioning.is_at(&name, ProvisionStage::Unwanted) => {
                self.state.provisioning.nodes.remove(&name);
                self.state.tokens.revoke_node(&name);
                Ok(())
            }
            Scale::Deleted(_) => Err(Stale::StageOver),
            Scale::IssueNodeToken { node, token } => {
                let machine = self
                    .state
                    .provisioning
                    .nodes
                    .get(&node)
                    .filter(|machine| machine.stage == ProvisionStage::Requested);
                let terms =
                    TokenTerms { lifetime: None, pools: vec![machine.ok_or(Stale::StageOver)?.pool.clone()] };
                let identity = Identity { user: node, groups: Vec::new(), role: Role::Node };
                self.state
                    .tokens
                    .create(identity, token, terms, self.state.stamp)
                    .map(drop)
                    .map_err(|_| Stale::InsufficientResources)
            }
        }
    }

    fn order(&mut self, pool: Name, count: u32) -> Result<(), Stale> {
        let state = &mut *self.state;
        let scaling = state.queues.rules().scaling(&pool).cloned().ok_or(Stale::WrongPool)?;
        if !(1..=scaling.max_nodes.saturating_sub(state.pool_size(&pool))).contains(&count) {
            return Err(Stale::InsufficientResources);
        }
        let provider = scaling.provider;
        let template = scaling.node;
        let machine = ProvisionedNode {
            pool: pool.clone(),
            provider,
            template,
            stage: ProvisionStage::Requested,
            since: state.clock,
        };
        let mut nodes = Vec::new();
        while nodes.len() < count as usize {
            state.provisioning.last_serial += 1;
            let name = Name::from(format!("{pool}-{}", state.provisioning.last_serial));
            if state.nodes.named(&name).is_none() {
                state.provisioning.nodes.insert(name.clone(), machine.clone());
                nodes.push(name);
            }
        }
        self.events.push(Event::NodesOrdered { pool, nodes });
        Ok(())
    }

    fn give_up(&mut self, pool: Name, nodes: &[Name], cause: Name) -> Result<(), Stale> {
        let fleet = &mut self.state.provisioning;
        let now = self.state.clock;
        let absent: Vec<_> =
            nodes.iter().filter(|node| fleet.is_at(node, ProvisionStage::Requested)).collect();
        if absent.is_empty() {
            return Err(Stale::StageOver);
        }
        absent.into_iter().for_each(|node| fleet.advance(node, ProvisionStage::Unwanted, now));
        let earlier = fleet.failures.get(&pool).map_or(0, |failure| failure.count);
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_PAUSE);
        let failure =
            ProvisionFailure { count: earlier.saturating_add(1), cause: cause.clone(), until: now + pause };
        fleet.failures.insert(pool.clone(), failure);
        self.events.push(Event::PoolBacksOff { pool, cause, pause });
        Ok(())
    }

    /// After a node has joined.
    pub(super) fn deliver(&mut self, spec: &NodeSpec) {
        let fleet = &mut self.state.provisioning;
        let Some(machine) =
            fleet.nodes.get(&spec.name).filter(|machine| machine.stage == ProvisionStage::Requested)
        else {
            return;
        };
        let pool = machine.pool.clone();
        if spec.pool != pool || !spec.satisfies_template(&machine.template) {
            self.events.push(Event::NodeDiffers { node: spec.name.clone(), pool: pool.clone() });
        }
        fleet.failures.remove(&pool);
        fleet.advance(&spec.name, ProvisionStage::Up, self.state.clock);
    }
}
