//! Divides an amount of one resource between sibling queues, by weighted max-min fairness (water-filling).

use crate::dominant_share::Ratio;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sibling {
    pub(super) weight: u64,
    pub(super) guarantee: u64,
    /// The sibling's demand, limited by its cap.
    pub(super) demand: u64,
}

/// A share that equals `weight × level`, clamped between `floor` and `ceiling`.
#[derive(Clone, Copy)]
struct Bucket {
    weight: u64,
    floor: u64,
    ceiling: u64,
}

/// Returns each sibling's share of `total`, and the level: the amount that one unit of weight gets. There is
/// no level if every sibling's demand is met.
pub(super) fn divide(total: u64, siblings: &[Sibling]) -> (Vec<u64>, Option<Ratio>) {
    let mut buckets = Vec::new();
    for &Sibling { weight, guarantee, demand } in siblings {
        buckets.push(Bucket { weight, floor: guarantee.min(demand), ceiling: demand });
    }
    if buckets.iter().map(|bucket| u128::from(bucket.floor)).sum::<u128>() > total.into() {
        // The guarantees do not all fit, so they serve as weights. They are scaled down so that their sum
        // times an amount fits in 128 bits.
        let widest = siblings.iter().map(|sibling| sibling.guarantee).max().unwrap_or(0);
        let excess = (u64::BITS - widest.leading_zeros()).saturating_sub(48);
        for (bucket, sibling) in buckets.iter_mut().zip(siblings) {
            *bucket =
                Bucket { weight: (sibling.guarantee >> excess).max(1), floor: 0, ceiling: bucket.floor };
        }
        return (shares(&buckets, level(total, &buckets)), Some(Ratio::ZERO));
    }
    let level = level(total, &buckets);
    (shares(&buckets, level), level)
}

/// With no `level`, every demand is met, except that a sibling of weight zero gets only its guarantee.
fn shares(buckets: &[Bucket], level: Option<Ratio>) -> Vec<u64> {
    let share = |bucket: &Bucket| {
        let unbounded = if bucket.weight > 0 { u64::MAX } else { 0 };
        level.map_or(unbounded, |level| level.times(bucket.weight)).clamp(bucket.floor, bucket.ceiling)
    };
    buckets.iter().map(share).collect()
}

/// The highest level at which the buckets contain no more than `total`, which must cover their floors.
///
/// The sum grows linearly between the levels at which a bucket starts or stops filling, so one pass over
/// those levels finds the exact answer.
fn level(total: u64, buckets: &[Bucket]) -> Option<Ratio> {
    let filling = buckets.iter().filter(|bucket| bucket.weight > 0 && bucket.floor < bucket.ceiling);
    let points = |&Bucket { weight, floor, ceiling }| [(floor, weight, true), (ceiling, weight, false)];
    let mut breakpoints = Vec::from_iter(filling.flat_map(points));
    breakpoints.sort_unstable_by(|a, b| {
        (u128::from(a.0) * u128::from(b.1)).cmp(&(u128::from(b.0) * u128::from(a.1)))
    });
    // `left` is the amount available to the buckets that are filling, whose weights add up to `slope`.
    let mut left = u128::from(total) - buckets.iter().map(|bucket| u128::from(bucket.floor)).sum::<u128>();
    let mut slope = 0;
    for (amount, weight, starts) in breakpoints {
        let amount = u128::from(amount);
        let weight = u128::from(weight);
        if slope * amount > left * weight {
            return Some(Ratio::new(left, slope));
        }
        (left, slope) =
            if starts { (left + amount, slope + weight) } else { (left - amount, slope - weight) };
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sibling is given as its weight, its guarantee and its demand.
    fn shares_of<const N: usize>(total: u64, siblings: [(u64, u64, u64); N]) -> Vec<u64> {
        divide(total, &siblings.map(|(weight, guarantee, demand)| Sibling { weight, guarantee, demand })).0
    }

    #[test]
    fn what_one_does_not_want_goes_to_the_others_by_weight() {
        assert_eq!(shares_of(100, [(3, 0, 500), (1, 0, 500), (4, 0, 20)]), [60, 20, 20]);
    }

    #[test]
    fn a_guarantee_is_a_floor_and_no_bonus() {
        assert_eq!(shares_of(100, [(1, 70, 500), (1, 10, 500)]), [70, 30]);
        assert_eq!(shares_of(100, [(1, 30, 500), (1, 0, 500)]), [50, 50]);
        assert_eq!(shares_of(100, [(1, 70, 5), (1, 0, 500)]), [5, 95]);
    }

    #[test]
    fn guarantees_that_do_not_fit_serve_as_weights() {
        assert_eq!(shares_of(60, [(1, 80, 500), (9, 40, 500), (9, 0, 500)]), [40, 20, 0]);
        assert_eq!(shares_of(60, [(1, u64::MAX, u64::MAX), (1, u64::MAX, u64::MAX)]), [30, 30]);
    }

    #[test]
    fn weight_zero_is_owed_only_its_guarantee() {
        assert_eq!(shares_of(100, [(1, 0, 500), (0, 10, 500)]), [90, 10]);
        assert_eq!(shares_of(100, [(1, 0, 40), (0, 0, 500), (0, 0, 500)]), [40, 0, 0]);
    }
}
