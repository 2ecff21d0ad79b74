//! Divides an amount of one resource between siblings.

use crate::load::Ratio;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sibling {
    pub(super) weight: u64,
    pub(super) guarantee: u64,
    /// Its demand, within its cap.
    pub(super) want: u64,
}

/// A share that is `weight × level`, held between two amounts.
#[derive(Clone, Copy)]
struct Vessel {
    weight: u64,
    floor: u64,
    ceiling: u64,
}

/// Each sibling's share of `total`, and the amount that a unit of weight gets, unless all have what they want.
pub(super) fn divide(total: u64, siblings: &[Sibling]) -> (Vec<u64>, Option<Ratio>) {
    let vessels = |shape: &dyn Fn(&Sibling, u64) -> Vessel| -> Vec<_> {
        siblings.iter().map(|sibling| shape(sibling, sibling.guarantee.min(sibling.want))).collect()
    };
    let by_weight =
        vessels(&|sibling, floor| Vessel { weight: sibling.weight, floor, ceiling: sibling.want });
    if by_weight.iter().map(|vessel| u128::from(vessel.floor)).sum::<u128>() > total.into() {
        // Narrowed so that their sum, times an amount, stays within 128 bits.
        let widest = siblings.iter().map(|sibling| sibling.guarantee).max().unwrap_or(0);
        let excess = (u64::BITS - widest.leading_zeros()).saturating_sub(48);
        let by_guarantee = vessels(&|sibling, floor| Vessel {
            weight: (sibling.guarantee >> excess).max(1),
            floor: 0,
            ceiling: floor,
        });
        return (shares(&by_guarantee, level(total, &by_guarantee)), Some(Ratio::ZERO));
    }
    let level = level(total, &by_weight);
    (shares(&by_weight, level), level)
}

/// With no `level` all have what they want, but weight zero is owed no more than its guarantee.
fn shares(vessels: &[Vessel], level: Option<Ratio>) -> Vec<u64> {
    let share = |vessel: &Vessel| {
        let unbounded = if vessel.weight > 0 { u64::MAX } else { 0 };
        level.map_or(unbounded, |level| level.times(vessel.weight)).clamp(vessel.floor, vessel.ceiling)
    };
    vessels.iter().map(share).collect()
}

/// The highest level at which the vessels hold no more than `total`, which must cover their floors.
///
/// What they hold grows in straight lines between the levels at which one starts or stops
/// filling, so one pass over those levels finds the answer exactly.
fn level(total: u64, vessels: &[Vessel]) -> Option<Ratio> {
    let filling = vessels.iter().filter(|vessel| vessel.weight > 0 && vessel.floor < vessel.ceiling);
    let mut bends: Vec<_> = filling
        .flat_map(|vessel| [(vessel.floor, vessel.weight, true), (vessel.ceiling, vessel.weight, false)])
        .collect();
    bends.sort_unstable_by(|a, b| {
        (u128::from(a.0) * u128::from(b.1)).cmp(&(u128::from(b.0) * u128::from(a.1)))
    });
    // `left` is for the vessels that are filling, whose weights add up to `slope`.
    let mut left = u128::from(total) - vessels.iter().map(|vessel| u128::from(vessel.floor)).sum::<u128>();
    let mut slope = 0;
    for (amount, weight, starts) in bends {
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

    /// Each sibling is a weight, a guarantee and a want.
    fn shares_of<const N: usize>(total: u64, siblings: [(u64, u64, u64); N]) -> Vec<u64> {
        divide(total, &siblings.map(|(weight, guarantee, want)| Sibling { weight, guarantee, want })).0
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
