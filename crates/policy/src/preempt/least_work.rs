//! Searches some candidates for the set of victims that loses the least work, by branch and bound.
//!
//! The search adds up plain numbers. Only a set whose numbers are enough is checked against the rules.

use super::candidates::Candidate;
use super::cost::{Best, is_less};
use super::rules::VictimRules;
use super::victims::VictimSet;

const CANDIDATES_SEARCHED: usize = 256;
const MOST_EFFORT: u64 = 4096;
/// One step of this search is one unit of effort.
pub(super) const EFFORT_TO_CHECK_A_TASK: u64 = 8;

struct Item<'a> {
    candidate: Candidate<'a>,
    /// What the candidate frees of each amount that is lacking.
    gains: Vec<u64>,
    /// The work that it loses for the fraction of the lack that it frees.
    price: f64,
}

/// What the items from some position on offer of one amount that is lacking.
#[derive(Clone, Copy)]
struct Supply {
    total: u64,
    largest: u64,
    least_work: f64,
    least_work_per_unit: f64,
}

impl Supply {
    const NONE: Self =
        Self { total: 0, largest: 0, least_work: f64::INFINITY, least_work_per_unit: f64::INFINITY };

    fn with(self, gain: u64, work: f64) -> Self {
        if gain == 0 {
            return self;
        }
        Self {
            total: self.total.saturating_add(gain),
            largest: self.largest.max(gain),
            least_work: self.least_work.min(work),
            least_work_per_unit: self.least_work_per_unit.min(work / gain as f64),
        }
    }

    /// Freeing `lack` cannot lose less work than this.
    fn least_work_for(self, lack: u64) -> f64 {
        match lack {
            0 => 0.0,
            _ if lack > self.total => f64::INFINITY,
            _ => f64::max(
                lack as f64 * self.least_work_per_unit,
                lack.div_ceil(self.largest) as f64 * self.least_work,
            ),
        }
    }
}

struct LeastWork<'a, 'b> {
    start: &'b VictimSet<'a>,
    rules: &'b VictimRules<'b>,
    items: Vec<Item<'a>>,
    /// The supplies from each position in `items` on.
    supplies: Vec<Vec<Supply>>,
    chosen: Vec<Candidate<'a>>,
    best: Best<VictimSet<'a>>,
    effort: u64,
}

/// Completes `start` from `candidates` with a set that is better than `to_beat` and loses less work, if there is
/// one. Adds its effort to `effort`.
pub(super) fn least_work<'a, T>(
    start: &VictimSet<'a>,
    candidates: &[Candidate<'a>],
    to_beat: &Best<T>,
    rules: &VictimRules,
    effort: &mut u64,
) -> Option<VictimSet<'a>> {
    let cost = start.cost(rules);
    let lacks = start.lacks();
    let is_cheap = |candidate: &&Candidate| is_less(cost.work + candidate.work, to_beat.work());
    let mut items = Vec::new();
    *effort += candidates.len() as u64;
    for alike in candidates.chunk_by(Candidate::is_like) {
        let mut cheap = alike.iter().filter(is_cheap).filter(|candidate| !start.has(candidate)).peekable();
        let Some(first) = cheap.peek() else { continue };
        *effort += EFFORT_TO_CHECK_A_TASK;
        if start.would_take(first, rules).is_none() || !to_beat.is_beaten_by(&cost.clone().with(first, rules))
        {
            continue;
        }
        let gains = start.gains(first, rules);
        let part: f64 =
            gains.iter().zip(&lacks).map(|(gain, lack)| *gain.min(lack) as f64 / *lack as f64).sum();
        items.extend(cheap.take(CANDIDATES_SEARCHED).map(|&candidate| Item {
            candidate,
            gains: gains.clone(),
            price: candidate.work / part.max(f64::EPSILON),
        }));
    }
    // The first set that is tried is then the greedy one.
    items.sort_by(|a, b| a.price.total_cmp(&b.price));
    items.truncate(CANDIDATES_SEARCHED);
    let mut supply = vec![Supply::NONE; lacks.len()];
    let mut supplies = Vec::from_iter(items.iter().rev().map(|item| {
        for (supply, gain) in supply.iter_mut().zip(&item.gains) {
            *supply = supply.with(*gain, item.candidate.work);
        }
        supply.clone()
    }));
    supplies.reverse();
    let best = to_beat.to_beat();
    let mut search = LeastWork { start, rules, items, supplies, chosen: Vec::new(), best, effort: 0 };
    search.extend(0, &lacks, cost.work);
    *effort += search.effort + search.items.len() as u64;
    search.best.into_inner()
}

impl LeastWork<'_, '_> {
    /// Tries the sets that add items from position `from` on to those that are chosen.
    fn extend(&mut self, from: usize, lacks: &[u64], work: f64) {
        for at in from..self.items.len() {
            self.effort += 1;
            let least =
                self.supplies[at].iter().zip(lacks).map(|(supply, lack)| supply.least_work_for(*lack));
            if self.effort > MOST_EFFORT || !is_less(work + least.fold(0.0, f64::max), self.best.work()) {
                return;
            }
            let Item { candidate, gains, .. } = &self.items[at];
            let work = work + candidate.work;
            let rest = Vec::from_iter(lacks.iter().zip(gains).map(|(lack, gain)| lack.saturating_sub(*gain)));
            let is_useful = rest != lacks || self.start.needs_devices() && candidate.has_devices();
            // The younger of two alike candidates has been tried in this place already.
            let is_repeat = at > from && candidate.is_like(&self.items[at - 1].candidate);
            if !is_useful || is_repeat || !is_less(work, self.best.work()) {
                continue;
            }
            self.chosen.push(*candidate);
            if rest.iter().any(|lack| *lack > 0) || self.offer_chosen() == Some(false) {
                self.extend(at + 1, &rest, work);
            }
            self.chosen.pop();
        }
    }

    /// Returns whether the chosen victims are enough, which they may not be if they free the wrong GPUs. Returns
    /// `None` if the rules forbid them.
    fn offer_chosen(&mut self) -> Option<bool> {
        self.effort += self.chosen.len() as u64 * 2 * EFFORT_TO_CHECK_A_TASK;
        let mut victims = self.chosen.clone();
        // Only the last victim of a queue may take it under its guarantee, so that had better be the largest.
        victims.sort_by(|a, b| a.owner.size.total_cmp(&b.owner.size));
        let mut set = self.start.clone();
        for victim in victims {
            let rule = set.would_take(&victim, self.rules)?;
            set.take(victim, rule, self.rules);
        }
        if !set.is_met(self.rules) {
            return Some(false);
        }
        let set = set.without_needless(self.rules)?;
        let cost = set.cost(self.rules);
        self.best.offer(set, cost);
        Some(true)
    }
}
