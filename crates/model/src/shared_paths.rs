//! Checks that the tasks of a group that share a `workdir` keep different files.
//!
//! A path needs no work for each task if the task can be read back from it. Other paths are filled in for every task
//! and compared.

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};

use crate::name::require;
use crate::placeholder;
use crate::{GroupSpec, Invalid, Sweep};

/// This bounds the time and the memory that one job's comparisons take.
const COMPARED_PATHS: u64 = 2_000_000;
/// A group's filled paths may have this many bytes each on average, and `SPARE_BYTES` more in all.
const BYTES_PER_PATH: u64 = 512;
const SPARE_BYTES: u64 = 2 << 20;
const ADVICE: &str = "put {index} at the start or the end of its name, as in out-{index}.txt, and in the command; or \
                      leave the workdir out, so that each task has its own directory";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Piece<'a> {
    Text(&'a str),
    Index,
    Param(usize),
    Column(usize),
}

/// Appends the pieces of a template. A name that the sweep lacks stays text.
fn split<'a>(template: &'a str, sweep: &Sweep, pieces: &mut Vec<Piece<'a>>) {
    let text = |text: &'a str| (!text.is_empty()).then_some(Piece::Text(text));
    let mut copied = 0;
    for found in placeholder::find(template).filter(|found| !found.is_escaped) {
        let is_named = |name: &String| name.eq_ignore_ascii_case(found.name);
        let param = sweep.params.iter().position(|(name, _)| is_named(name)).map(Piece::Param);
        let column = sweep.list.iter().flat_map(|list| &list.names).position(is_named).map(Piece::Column);
        if let Some(piece) = found.is_index().then_some(Piece::Index).or(param).or(column) {
            pieces.extend(text(&template[copied..found.span.start]));
            pieces.push(piece);
            copied = found.span.end;
        }
    }
    pieces.extend(text(&template[copied..]));
}

/// What a parameter's values have in common.
struct Shape {
    bytes: BTreeSet<u8>,
    is_distinct: bool,
    has_one_length: bool,
    /// Whether each value stays as it is when a path is normalised.
    is_plain: bool,
}

impl Shape {
    fn of(values: &[String]) -> Self {
        let is_plain = |value: &String| !value.contains('/') && !["", ".", ".."].contains(&value.as_str());
        Self {
            bytes: values.iter().flat_map(|value| value.bytes()).collect(),
            is_distinct: BTreeSet::from_iter(values).len() == values.len(),
            has_one_length: values.windows(2).all(|pair| pair[0].len() == pair[1].len()),
            is_plain: values.len() == 1 || values.iter().all(is_plain),
        }
    }
}

/// The placeholders whose values can be read back from one end of a path. `pieces` starts at that end, and `edge` gives
/// the byte of a text that is nearest to it.
fn readable<'a>(
    pieces: impl Iterator<Item = Piece<'a>>,
    edge: impl Fn(&str) -> Option<u8>,
    shapes: &[Shape],
) -> BTreeSet<Piece<'a>> {
    let mut pieces = pieces.peekable();
    let mut found = BTreeSet::new();
    while let Some(piece) = pieces.next() {
        let (is_last, after) = match pieces.peek() {
            Some(Piece::Text(text)) => (false, edge(text)),
            next => (next.is_none(), None),
        };
        let is_delimited = match piece {
            Piece::Text(_) => continue,
            Piece::Index => is_last || after.is_some_and(|byte| !byte.is_ascii_digit()),
            Piece::Param(at) => {
                let Shape { bytes, has_one_length, is_plain, .. } = &shapes[at];
                *is_plain && (is_last || *has_one_length || after.is_some_and(|byte| !bytes.contains(&byte)))
            }
            Piece::Column(_) => false,
        };
        if !is_delimited {
            break;
        }
        found.insert(piece);
    }
    found
}

/// Whether no two tasks can fill the pieces in to the same path.
fn names_its_task(pieces: &[Piece], sweep: &Sweep, shapes: &[Shape]) -> bool {
    if sweep.size().is_none() {
        return pieces.contains(&Piece::Index);
    }
    let mut known = readable(pieces.iter().copied(), |text| text.bytes().next(), shapes);
    known.extend(readable(pieces.iter().rev().copied(), |text| text.bytes().next_back(), shapes));
    let mut varying = sweep.params.iter().enumerate().filter(|(_, (_, values))| values.len() > 1);
    known.contains(&Piece::Index)
        || sweep.list.as_ref().is_none_or(|list| list.row_count() == 1)
            && varying.all(|(at, _)| shapes[at].is_distinct && known.contains(&Piece::Param(at)))
}

/// Compares the paths of a group's tasks, row by row of its list.
pub(crate) struct PathCheck<'a> {
    params: &'a [(String, Vec<String>)],
    /// The outputs and checkpoints that must be compared, each with its pieces from the start of the `workdir`.
    paths: Vec<(&'a str, Vec<Piece<'a>>)>,
    /// How many paths there are, over all the tasks.
    count: u64,
    next_index: u64,
    bytes_left: u64,
    seen: HashSet<u64>,
    hasher: RandomState,
}

impl<'a> PathCheck<'a> {
    /// Returns `None` if there is nothing to compare.
    pub fn of(group: &'a GroupSpec) -> Option<Self> {
        let launch = group.launch.as_ref()?;
        // The members of a gang that have one result, or the same values, are one program that shares its files.
        let is_one_program = group.end_with_leader || launch.leader_only;
        let writers = if is_one_program && group.gang_size.is_none() { 1 } else { group.unscaled().count };
        let workdir = launch.workdir.as_deref().filter(|_| writers > 1)?;
        let no_sweep = Sweep::default();
        let sweep = launch.sweep.as_ref().unwrap_or(&no_sweep);
        let shapes = Vec::from_iter(sweep.params.iter().map(|(_, values)| Shape::of(values)));
        let mut start = Vec::new();
        split(workdir, sweep, &mut start);
        start.push(Piece::Text("/"));
        let paths = Vec::from_iter(launch.kept_paths().filter_map(|path| {
            let mut pieces = start.clone();
            split(path, sweep, &mut pieces);
            // With no sweep, nothing is filled in.
            let differs = launch.sweep.is_some() && names_its_task(&pieces, sweep, &shapes);
            (!differs).then_some((path.as_str(), pieces))
        }));
        let count = sweep.size().unwrap_or(1).saturating_mul(paths.len() as u64);
        (!paths.is_empty()).then(|| Self {
            params: launch.sweep.as_ref().map(|sweep| sweep.params.as_slice()).unwrap_or_default(),
            paths,
            count,
            next_index: 0,
            bytes_left: count.min(COMPARED_PATHS) * BYTES_PER_PATH + SPARE_BYTES,
            seen: HashSet::new(),
            hasher: RandomState::new(),
        })
    }

    /// Checks the tasks of the next row. A sweep with no list has one empty row.
    pub fn check(&mut self, row: &[&str]) -> Result<(), Invalid> {
        let combinations = self.params.iter().map(|(_, values)| values.len()).fold(1, usize::saturating_mul);
        (0..combinations).try_for_each(|combination| self.check_task(row, combination))
    }

    fn check_task(&mut self, row: &[&str], mut combination: usize) -> Result<(), Invalid> {
        let index = self.next_index.to_string();
        self.next_index += 1;
        let mut params = vec![""; self.params.len()];
        for (chosen, (_, values)) in params.iter_mut().zip(self.params).rev() {
            *chosen = values[combination % values.len()].as_str();
            combination /= values.len();
        }
        // A task may name one path twice, as an output and as a checkpoint.
        let mut own = Vec::new();
        let mut filled = String::new();
        for (path, pieces) in &self.paths {
            filled.clear();
            for piece in pieces {
                let text = match *piece {
                    Piece::Text(text) => text,
                    Piece::Index => index.as_str(),
                    Piece::Param(at) => params[at],
                    Piece::Column(at) => row.get(at).copied().unwrap_or_default(),
                };
                let left = self.bytes_left.checked_sub(text.len() as u64 + 1);
                self.bytes_left = left.ok_or_else(|| too_many(path))?;
                filled.push_str(text);
            }
            // Repeated slashes and `.` make no other path.
            let hash = self
                .hasher
                .hash_one(Vec::from_iter(filled.split('/').filter(|part| !["", "."].contains(part))));
            require!(!self.seen.contains(&hash), "{}", shared(path));
            own.push(hash);
        }
        self.seen.extend(own);
        Ok(())
    }
}

fn shared(path: &str) -> Invalid {
    Invalid(format!(
        "several tasks would write {path:?} in the same workdir, and overwrite each other's; {ADVICE}"
    ))
}

fn too_many(path: &str) -> Invalid {
    Invalid(format!(
        "there are too many paths to check that no tasks overwrite each other's {path:?} in the workdir; {ADVICE}"
    ))
}

/// Checks a group, except for the rows of a list that is a blob. `compared` counts the paths of the whole job.
pub(crate) fn check(group: &GroupSpec, compared: &mut u64) -> Result<(), Invalid> {
    let Some(mut paths) = PathCheck::of(group) else { return Ok(()) };
    let first = paths.paths[0].0;
    let Some(sweep) = group.sweep().filter(|sweep| sweep.size().is_some()) else { return Err(shared(first)) };
    *compared = compared.saturating_add(paths.count);
    require!(*compared <= COMPARED_PATHS, "{}", too_many(first));
    match &sweep.list {
        Some(list) => list.rows(&[]).try_for_each(|row| paths.check(&row)),
        None => paths.check(&[]),
    }
}
