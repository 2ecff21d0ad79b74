//! One parent queue's part in a round.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{Clock, ClusterRules, Name, QueueId, Resource, Resources};
use allot_state::{ClockId, Queue};

use super::fill::{self, Sibling};
use super::{ByPool, ClockChanges, Division, Entitlement, LeafNews, News, Standing, Watch};
use crate::bounds::QueueLimits;
use crate::load::Level;
use crate::starvation::Floors;

/// A parent queue and its children. It does the work of those that are leaves, and says which of
/// the others must be woken; a subtree in which nothing changed is never asked.
///
/// In a round: [`Self::hear`], [`Self::hear_from`] each child that it names, [`Self::demand`], and
/// later [`Self::divide`] and [`Self::watch`].
pub struct Subtree {
    id: QueueId,
    children: BTreeMap<QueueId, Arc<Queue>>,
    rules: Arc<ClusterRules>,
    pools: BTreeMap<Name, Contest>,
    /// The child subtrees that have heard news in this round.
    awake: BTreeSet<QueueId>,
}

/// The children's claims on one pool.
struct Contest {
    capacity: Resources,
    limits: QueueLimits,
    /// What its `user_max` lets its users have.
    ceiling: Option<Resources>,
    own: Entitlement,
    /// The children that have demand, or had it at the last division.
    members: BTreeMap<QueueId, Member>,
    changed: bool,
}

struct Member {
    queue: Arc<Queue>,
    limits: QueueLimits,
    demand: Resources,
    /// As of the last division.
    entitlement: Entitlement,
}

impl Subtree {
    pub fn new(id: QueueId) -> Self {
        Self {
            id,
            children: BTreeMap::new(),
            rules: Arc::default(),
            pools: BTreeMap::new(),
            awake: BTreeSet::new(),
        }
    }

    /// Whether `id` is a child that is itself a parent.
    pub fn has_subtree(&self, id: QueueId) -> bool {
        self.children.get(&id).is_some_and(|child| !child.leaf)
    }

    /// Takes in the news of its own leaves, and returns that for each child subtree.
    pub fn hear(&mut self, mut news: News) -> Vec<(QueueId, News)> {
        let mut routed = BTreeMap::<QueueId, Vec<LeafNews>>::new();
        if news.afresh {
            self.start_afresh(&news);
            routed.extend(
                self.children.values().filter(|child| !child.leaf).map(|child| (child.id, Vec::new())),
            );
        }
        for leaf in std::mem::take(&mut news.leaves) {
            match news.queues.ancestors(leaf.queue).find(|queue| queue.parent == Some(self.id)) {
                Some(child) if child.leaf => self.set_demand(child.id, &leaf.pool, leaf.demand),
                Some(child) => routed.entry(child.id).or_default().push(leaf),
                None if leaf.queue == self.id => {
                    self.pools.entry(leaf.pool).and_modify(|contest| contest.ceiling = Some(leaf.demand));
                }
                None => {}
            }
        }
        self.awake.extend(routed.keys());
        routed.into_iter().map(|(child, leaves)| (child, News { leaves, ..news.clone() })).collect()
    }

    /// Takes in the demand of a child subtree.
    pub fn hear_from(&mut self, child: QueueId, demand: ByPool) {
        for (pool, demand) in demand {
            self.set_demand(child, &pool, demand);
        }
    }

    pub fn demand(&self) -> ByPool {
        self.pools.iter().map(|(pool, contest)| (pool.clone(), contest.demand())).collect()
    }

    /// Divides `share` among the children, and returns the shares of the child subtrees that must do likewise.
    pub fn divide(&mut self, share: &ByPool, divisions: &mut Vec<Division>) -> Vec<(QueueId, ByPool)> {
        for (pool, contest) in &mut self.pools {
            let demand = contest.demand();
            let offered = share.get(pool).cloned().unwrap_or_default();
            let share = demand
                .iter()
                .map(|(resource, amount)| (resource.clone(), amount.min(offered.get(&resource))))
                .collect();
            let own = Entitlement { demand, share };
            if !std::mem::take(&mut contest.changed) && own == contest.own {
                continue;
            }
            contest.own = own.clone();
            let (level, moved) = contest.divide();
            let (mut entitlements, parents): (Vec<_>, Vec<_>) = moved
                .into_iter()
                .partition(|(child, _)| self.children.get(child).is_some_and(|child| child.leaf));
            self.awake.extend(parents.into_iter().map(|(child, _)| child));
            entitlements.push((self.id, own));
            divisions.push(Division { parent: self.id, pool: pool.clone(), level, entitlements });
        }
        std::mem::take(&mut self.awake).into_iter().map(|child| (child, self.share_of(child))).collect()
    }

    /// Says which of its children's clocks must start or stop, and returns what each child subtree must see.
    pub fn watch(
        &self,
        Watch { queues, standings }: Watch,
        changes: &mut ClockChanges,
    ) -> Vec<(QueueId, Watch)> {
        let mut routed = BTreeMap::<QueueId, Vec<Standing>>::new();
        for standing in standings {
            match queues.ancestors(standing.queue).find(|queue| queue.parent == Some(self.id)) {
                Some(child) if child.id == standing.queue => {
                    let member =
                        self.pools.get(&standing.pool).and_then(|contest| contest.members.get(&child.id));
                    for &clock in Clock::ALL {
                        let runs = member.is_some_and(|member| member.is_starving(clock, &standing));
                        let id = ClockId { queue: child.id, pool: standing.pool.clone(), clock };
                        changes.extend((runs != queues.clocks().contains_key(&id)).then_some((id, runs)));
                    }
                }
                Some(child) => routed.entry(child.id).or_default().push(standing),
                None => {}
            }
        }
        routed
            .into_iter()
            .map(|(child, standings)| (child, Watch { queues: queues.clone(), standings }))
            .collect()
    }

    fn share_of(&self, child: QueueId) -> ByPool {
        let share = |(pool, contest): (&Name, &Contest)| {
            Some((pool.clone(), contest.members.get(&child)?.entitlement.share.clone()))
        };
        self.pools.iter().filter_map(share).collect()
    }

    fn start_afresh(&mut self, news: &News) {
        self.children = news.queues.children(self.id).map(|child| (child.id, child.clone())).collect();
        self.rules = news.queues.rules().clone();
        self.awake.clear();
        self.pools.clear();
        let Some(queue) = news.queues.get(self.id) else { return };
        for (pool, capacity) in &news.pools {
            let contest = Contest {
                capacity: capacity.clone(),
                limits: QueueLimits::new(&queue.settings, &self.rules, pool, capacity),
                ceiling: None,
                own: Entitlement::default(),
                members: BTreeMap::new(),
                changed: true,
            };
            self.pools.insert(pool.clone(), contest);
        }
    }

    fn set_demand(&mut self, child: QueueId, pool: &Name, demand: Resources) {
        let (Some(queue), Some(contest)) = (self.children.get(&child), self.pools.get_mut(pool)) else {
            return;
        };
        if contest.members.get(&child).map_or(&Resources::ZERO, |member| &member.demand) == &demand {
            return;
        }
        contest.changed = true;
        let member = contest.members.entry(child).or_insert_with(|| Member {
            queue: queue.clone(),
            limits: QueueLimits::new(&queue.settings, &self.rules, pool, &contest.capacity),
            demand: Resources::ZERO,
            entitlement: Entitlement::default(),
        });
        member.demand = demand;
    }
}

impl Contest {
    fn demand(&self) -> Resources {
        let mut demand = Resources::ZERO;
        self.members.values().for_each(|member| demand.add(&member.demand));
        self.limits.cap.clip(&mut demand);
        self.ceiling.iter().for_each(|ceiling| demand.lower_to(ceiling));
        demand
    }

    /// Returns the level, and the entitlements that moved.
    fn divide(&mut self) -> (Level, Vec<(QueueId, Entitlement)>) {
        let mut wanted = Resources::ZERO;
        self.members.values().for_each(|member| wanted.add(&member.demand));
        let mut level = Level::default();
        let mut shares = vec![Resources::ZERO; self.members.len()];
        for (resource, _) in wanted.iter() {
            let siblings: Vec<_> = self.members.values().map(|member| member.as_sibling(&resource)).collect();
            let (amounts, per_weight) = fill::divide(self.own.share.get(&resource), &siblings);
            shares.iter_mut().zip(amounts).for_each(|(share, amount)| share.set(&resource, amount));
            level.0.extend(
                per_weight.map(|amount| (resource.clone(), amount.divided_by(self.capacity.get(&resource)))),
            );
        }
        let mut moved = Vec::new();
        for (member, share) in self.members.values_mut().zip(shares) {
            if member.entitlement.share != share || member.entitlement.demand != member.demand {
                member.entitlement = Entitlement { demand: member.demand.clone(), share };
                moved.push((member.queue.id, member.entitlement.clone()));
            }
        }
        self.members.retain(|_, member| !member.demand.is_zero());
        (level, moved)
    }
}

impl Member {
    fn is_starving(&self, clock: Clock, standing: &Standing) -> bool {
        let floors = Floors::new(&self.queue, &self.limits, &self.entitlement);
        floors.has(clock) && standing.asks.iter().any(|ask| floors.is_under(clock, &standing.usage, ask))
    }

    fn as_sibling(&self, resource: &Resource) -> Sibling {
        Sibling {
            weight: self.queue.settings.weight.0,
            guarantee: self.limits.guarantee.get(resource).unwrap_or(0),
            want: self.demand.get(resource),
        }
    }
}
