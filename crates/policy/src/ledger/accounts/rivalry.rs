//! Two waiting tasks, compared where their paths part.

use allot_model::{Ahead, Order};

use super::Accounts;
use super::turns::{among_queues, among_users};
use crate::ledger::offer::Offer;

pub(crate) struct Rivalry {
    own: Offer,
    other: Offer,
    /// What their classes and their loads mean at that level.
    by_class: Ahead,
    by_load: Ahead,
    /// Their order does not shift as tasks start and end.
    is_fixed: bool,
}

impl Rivalry {
    pub(crate) fn is_ahead(&self) -> bool {
        self.own < self.other
    }

    /// Whether it is ahead for some other reason than the loads of the moment.
    pub(crate) fn outranks(&self) -> bool {
        self.own.class < self.other.class || self.is_fixed && self.is_ahead()
    }

    pub(crate) fn reason(&self) -> Ahead {
        match () {
            () if self.own.class != self.other.class => self.by_class,
            () if self.own.load != self.other.load => self.by_load,
            () if self.own.priority != self.other.priority => Ahead::Priority,
            () => Ahead::Age,
        }
    }
}

impl Accounts {
    pub(crate) fn compare(&self, own: Offer, other: Offer) -> Rivalry {
        let offers = [own, other].map(|offer| self.offer_of(offer.job, offer.group).unwrap_or(offer));
        let leaves = offers.map(|offer| &self.queues[&self.users[offer.line.user].leaf]);
        let settings = &leaves[0].queue.settings;
        let request = |offer: Offer| self.shapes.request(offer.line.shape);
        let fork = leaves[0].path.iter().zip(&leaves[1].path).position(|(a, b)| a != b);
        let ([own, other], by_class, by_load, is_fixed) = match fork {
            Some(depth) => {
                let level = &self.queues[&leaves[0].path[depth - 1]].level;
                let ranked = [0, 1].map(|at| {
                    among_queues(
                        offers[at],
                        request(offers[at]),
                        &self.queues[&leaves[at].path[depth]],
                        level,
                        &self.capacity,
                    )
                });
                (ranked, Ahead::Guarantee, Ahead::QueueLoad, false)
            }
            None if own.line.user != other.line.user => {
                let usage = |offer: Offer| &self.users[offer.line.user].stakes.usage;
                let ranked = offers
                    .map(|offer| among_users(offer, request(offer), usage(offer), settings, &self.capacity));
                (ranked, Ahead::Priority, Ahead::UserLoad, false)
            }
            None if settings.order == Order::Fair => (offers, Ahead::Priority, Ahead::JobLoad, false),
            None => (offers, Ahead::Priority, Ahead::TimeLimit, true),
        };
        Rivalry { own, other, by_class, by_load, is_fixed }
    }
}
