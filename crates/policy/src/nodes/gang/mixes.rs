//! Divides items of three kinds among bins, by dynamic programming.
//!
//! A *mix* is a number of items of each kind that fit in one bin together. After each bin, a table gives, for each
//! number of the first two kinds placed so far, the most of the third kind that can have been placed too.
//!
//! Whole tables are too large for thousands of items. So the search starts from a division that has only the first
//! two kinds, and improves it using just the cells near it. It looks further whenever that gains nothing, until it
//! succeeds or has used the whole tables. To make that affordable, it first rules out the mixes that waste too much.

use std::ops::Range;

use allot_model::limits;

use super::Unfit;

/// A number of items of each kind.
pub(super) type Counts = [usize; 3];

/// Cells are small so that the processor can update many at once.
type Cell = i16;
const UNREACHABLE: Cell = Cell::MIN;
const _: () = assert!(2 * limits::GANG <= Cell::MAX as u64);

const FIRST_RADIUS: usize = 2;
/// Up to this radius every mix is used, since the way to a good division may lead through wasteful ones.
const LAST_RADIUS_WITH_ALL_MIXES: usize = 4;
const WEIGHINGS: usize = 32;
/// These costs are in steps, each of which updates one cell.
const COST_OF_A_ROW: u64 = 16;
const COST_OF_A_NEW_CELL: u64 = 4;
const COST_OF_A_TABLE: u64 = 256;
const COST_OF_WEIGHING_A_MIX: u64 = 8;

/// The steps that a search may still take.
pub(super) struct Work(pub(super) u64);

impl Work {
    pub(super) fn spend(&mut self, steps: u64) -> Result<(), Unfit> {
        let left = self.0.checked_sub(steps);
        self.0 = left.unwrap_or(0);
        left.map(drop).ok_or(Unfit::GaveUp)
    }
}

/// The mixes that fit in one bin: `self.0[first][second]` is the most of the third kind. Any smaller mix fits too.
/// A mix that is ruled out is `UNREACHABLE`.
#[derive(Clone, Default)]
pub(super) struct Mixes(Vec<Vec<Cell>>);

impl Mixes {
    /// Adds the mixes that have one more of the first kind, if there are any.
    pub(super) fn push_row(&mut self, thirds: impl IntoIterator<Item = usize>) {
        let row = Vec::from_iter(thirds.into_iter().map(|third| third as Cell));
        self.0.extend((!row.is_empty()).then_some(row));
    }

    fn iter(&self) -> impl Iterator<Item = Counts> {
        self.0.iter().enumerate().flat_map(|(first, row)| {
            row.iter()
                .enumerate()
                .filter_map(move |(second, third)| Some([first, second, (*third).try_into().ok()?]))
        })
    }

    fn len(&self) -> u64 {
        self.0.iter().map(|row| row.len() as u64).sum()
    }

    fn retain(&mut self, keeps: impl Fn(Counts) -> bool) {
        for (first, row) in self.0.iter_mut().enumerate() {
            for (second, third) in row.iter_mut().enumerate() {
                if *third >= 0 && !keeps([first, second, *third as usize]) {
                    *third = UNREACHABLE;
                }
            }
        }
    }

    /// The most of the first kind, and the most of the second.
    fn most(&self) -> [usize; 2] {
        [self.0.len(), self.0.first().map_or(0, Vec::len)].map(|length| length.saturating_sub(1))
    }

    /// The mixes of only the first two kinds, which take the places of the second and third.
    fn first_two(&self) -> Self {
        Self(vec![self.0.iter().map(|row| row.len() as Cell - 1).collect()])
    }
}

/// The numbers of the first and of the second kind that a table covers.
type Window = [Range<usize>; 2];

struct Table {
    window: Window,
    cells: Vec<Cell>,
}

impl Table {
    fn position(&self, first: usize, second: usize) -> usize {
        (first - self.window[0].start) * self.window[1].len() + second - self.window[1].start
    }

    fn get(&self, first: usize, second: usize) -> Option<usize> {
        let is_covered = self.window[0].contains(&first) && self.window[1].contains(&second);
        is_covered.then(|| self.cells[self.position(first, second)])?.try_into().ok()
    }

    /// The table after one more bin. No cell is more than `most`.
    fn next(&self, bin: &Mixes, window: Window, most: usize, work: &mut Work) -> Result<Self, Unfit> {
        let size = window[0].len() * window[1].len();
        work.spend(COST_OF_A_TABLE + COST_OF_A_NEW_CELL * size as u64 + bin.len())?;
        let mut next = Self { window: window.clone(), cells: vec![UNREACHABLE; size] };
        // These are the numbers of items that lead from this window into the next, and the cells that they lead from.
        let useful = |at: usize, limit: usize| {
            let (from, to) = (&self.window[at], &window[at]);
            (to.start + 1).saturating_sub(from.end)..to.end.saturating_sub(from.start).min(limit)
        };
        let sources = |at: usize, added: usize| {
            let (from, to) = (&self.window[at], &window[at]);
            from.start.max(to.start.saturating_sub(added))..from.end.min(to.end - added)
        };
        for first in useful(0, bin.0.len()) {
            for second in useful(1, bin.0[first].len()) {
                let third @ 0.. = bin.0[first][second] else { continue };
                let (rows, columns) = (sources(0, first), sources(1, second));
                work.spend(rows.len() as u64 * (COST_OF_A_ROW + columns.len() as u64))?;
                for row in rows {
                    let old = &self.cells[self.position(row, columns.start)..][..columns.len()];
                    let start = next.position(row + first, columns.start + second);
                    for (new, old) in next.cells[start..][..columns.len()].iter_mut().zip(old) {
                        *new = old.wrapping_add(third).max(*new);
                    }
                }
            }
        }
        for cell in &mut next.cells {
            *cell = if *cell < 0 { UNREACHABLE } else { Cell::min(*cell, most as Cell) };
        }
        Ok(next)
    }
}

/// A pass over some bins, with the table before the first and after each.
pub(super) struct Sweep<'a> {
    bins: Vec<&'a Mixes>,
    tables: Vec<Table>,
}

impl<'a> Sweep<'a> {
    /// A pass whose last table has every number of items up to `most`.
    pub(super) fn whole(bins: &'a [Mixes], most: Counts, work: &mut Work) -> Result<Self, Unfit> {
        Self::new(bins.iter().collect(), most, |_| [0..most[0] + 1, 0..most[1] + 1], work)
    }

    /// A pass that has only the cells within `radius` of the sums of `shares`, which add up to the first two numbers
    /// of `target`.
    fn near(
        bins: Vec<&'a Mixes>,
        shares: &[Counts],
        radius: usize,
        target: Counts,
        work: &mut Work,
    ) -> Result<Self, Unfit> {
        let mut placed = [0; 2];
        let mut room_after = [0, 1].map(|at| bins.iter().map(|bin| bin.most()[at]).sum::<usize>());
        let mut shares = shares.iter();
        let window = |bin: &Mixes| {
            let share = shares.next().unwrap_or(&[0; 3]);
            [0, 1].map(|at| {
                placed[at] += share[at];
                room_after[at] -= bin.most()[at];
                let least = placed[at].saturating_sub(radius).max(target[at].saturating_sub(room_after[at]));
                least..(placed[at] + radius).min(target[at]) + 1
            })
        };
        Self::new(bins, target, window, work)
    }

    fn new(
        bins: Vec<&'a Mixes>,
        most: Counts,
        mut window_after: impl FnMut(&Mixes) -> Window,
        work: &mut Work,
    ) -> Result<Self, Unfit> {
        let mut tables = vec![Table { window: [0..1, 0..1], cells: vec![0] }];
        for (at, bin) in bins.iter().enumerate() {
            let (wanted, held) = (window_after(bin), bin.most());
            let reachable =
                |of: usize| wanted[of].start..wanted[of].end.min(tables[at].window[of].end + held[of]);
            let window = [reachable(0), reachable(1)];
            if window.iter().any(Range::is_empty) {
                return Err(Unfit::Proven);
            }
            tables.push(tables[at].next(bin, window, most[2], work)?);
        }
        Ok(Self { bins, tables })
    }

    /// The most of the third kind that fits in all the bins, beside these numbers of the others.
    pub(super) fn most_of_third(&self, first: usize, second: usize) -> Option<usize> {
        self.tables.last()?.get(first, second)
    }

    /// Each bin's share of `total`, which must fit.
    pub(super) fn shares(&self, mut total: Counts) -> Vec<Counts> {
        let mut shares = vec![[0; 3]; self.bins.len()];
        for ((share, bin), before) in shares.iter_mut().zip(&self.bins).zip(&self.tables).rev() {
            let completes = |[first, second, third]: Counts| {
                let earlier = before.get(total[0].checked_sub(first)?, total[1].checked_sub(second)?)?;
                let rest = total[2].saturating_sub(earlier);
                (rest <= third).then_some([first, second, rest])
            };
            *share = bin.iter().find_map(completes).unwrap_or_default();
            total = [0, 1, 2].map(|at| total[at] - share[at]);
        }
        shares
    }
}

/// Each bin's share of `target`. `classes` has the mixes of each run of equal bins, with its length.
pub(super) fn divide(
    classes: &[(Mixes, usize)],
    target: Counts,
    work: &mut Work,
) -> Result<Vec<Counts>, Unfit> {
    let useful = useful_mixes(classes, target, work)?;
    let class_of =
        classes.iter().enumerate().flat_map(|(class, (_, bins))| std::iter::repeat_n(class, *bins));
    let class_of = Vec::from_iter(class_of);
    let bins = Vec::from_iter(class_of.iter().map(|class| &classes[*class].0));
    let mut shares = divide_first_two(&bins, target, work)?;
    let mut placed = 0;
    let mut radius = FIRST_RADIUS;
    let mut order = Vec::from_iter(0..bins.len());
    // Bins can trade many items only if they are close in the order, so each pass has a different one.
    let mut stride = 1_u64;
    while placed < target[2] {
        stride = stride.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        order.sort_unstable_by_key(|at| (*at as u64).wrapping_mul(stride));
        let near = Vec::from_iter(order.iter().map(|at| shares[*at]));
        let mut allowed = useful.clone();
        for (&class, &[first, second, _]) in class_of.iter().zip(&shares) {
            allowed[class].0[first][second] = classes[class].0.0[first][second];
        }
        let bin = |at: &usize| {
            if radius <= LAST_RADIUS_WITH_ALL_MIXES { bins[*at] } else { &allowed[class_of[*at]] }
        };
        let sweep = Sweep::near(order.iter().map(bin).collect(), &near, radius, target, work)?;
        let most = sweep.most_of_third(target[0], target[1]).ok_or(Unfit::Proven)?;
        if most < target[2] && radius >= target[0].max(target[1]) {
            return Err(Unfit::Proven);
        }
        order
            .iter()
            .zip(sweep.shares([target[0], target[1], most]))
            .for_each(|(at, share)| shares[*at] = share);
        radius *= if most == placed { 2 } else { 1 };
        placed = most;
    }
    Ok(shares)
}

/// With two kinds a table is one row, so it can be whole.
fn divide_first_two(
    bins: &[&Mixes],
    [first, second, _]: Counts,
    work: &mut Work,
) -> Result<Vec<Counts>, Unfit> {
    let target = [0, first, second];
    let reduced = Vec::from_iter(bins.iter().map(|bin| bin.first_two()));
    let sweep = Sweep::whole(&reduced, target, work)?;
    sweep.most_of_third(0, first).filter(|most| *most == second).ok_or(Unfit::Proven)?;
    Ok(sweep.shares(target).into_iter().map(|[_, first, second]| [first, second, 0]).collect())
}

/// For each class, the mixes that can be part of a division of `target`.
///
/// Give each kind any weight. If `target` is heavier than the heaviest mixes of all the bins together, it does not
/// fit. If it is a little lighter, no bin can fall short of its heaviest mix by more than that surplus.
///
/// The weights that could leave no surplus form a polygon. Each attempt tries its centre, and then cuts off all the
/// weights that the same mixes would defeat.
fn useful_mixes(classes: &[(Mixes, usize)], target: Counts, work: &mut Work) -> Result<Vec<Mixes>, Unfit> {
    /// This is far more than the rounding errors, since `target` weighs about 1.
    const MARGIN: f64 = 1e-9;
    type Point = [f64; 3];
    let dot = |a: Point, b: Point| a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
    let point = |counts: Counts| counts.map(|count| count as f64);
    let mut useful = Vec::from_iter(classes.iter().map(|(mixes, _)| mixes.clone()));
    let mixes: u64 = useful.iter().map(Mixes::len).sum();
    let corner = |kind: usize| [0, 1, 2].map(|at| if at == kind { 1.0 / target[kind] as f64 } else { 0.0 });
    let mut polygon = Vec::from_iter((0..3).filter(|kind| target[*kind] > 0).map(corner));
    for _ in 0..WEIGHINGS {
        if polygon.is_empty() {
            break;
        }
        work.spend(COST_OF_A_TABLE + COST_OF_WEIGHING_A_MIX * mixes)?;
        let weights = [0, 1, 2].map(|at| polygon.iter().map(|corner| corner[at]).sum::<f64>());
        let mut surplus = point(target).map(|count| -count);
        let heaviest = |mixes: &Mixes| {
            mixes
                .iter()
                .map(point)
                .max_by(|a, b| dot(*a, weights).total_cmp(&dot(*b, weights)))
                .unwrap_or_default()
        };
        let heaviest = Vec::from_iter(useful.iter().map(heaviest));
        for (mix, (_, bins)) in heaviest.iter().zip(classes) {
            surplus = [0, 1, 2].map(|at| surplus[at] + mix[at] * *bins as f64);
        }
        let spare = dot(surplus, weights) + MARGIN;
        if spare < 0.0 {
            return Err(Unfit::Proven);
        }
        for (mixes, heaviest) in useful.iter_mut().zip(heaviest) {
            mixes.retain(|mix| dot(point(mix), weights) + spare >= dot(heaviest, weights));
        }
        let mut rest = Vec::new();
        for (&from, &to) in polygon.iter().zip(polygon.iter().cycle().skip(1)) {
            let (here, there) = (dot(surplus, from), dot(surplus, to));
            rest.extend((here < 0.0).then_some(from));
            if (here < 0.0) != (there < 0.0) {
                rest.push([0, 1, 2].map(|at| from[at] + (to[at] - from[at]) * here / (here - there)));
            }
        }
        polygon = rest;
    }
    Ok(useful)
}
