//! Sweeps (job arrays): groups whose tasks differ by values that are filled into their arguments.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::Since;
use crate::limits::{SWEEP_NAMES, TASKS_PER_JOB};
use crate::name::require;
use crate::placeholder::{self, INDEX, is_name};
use crate::{Digest, Invalid, limits, nearest};

/// A list of at most this size is stored in its job. A larger list is a blob.
const INLINE_BYTES: usize = 4 << 10;
/// The most bytes that values may add to a command.
const FILLED_BYTES: usize = 4 << 20;

/// There is a task for each row of the list with each combination of parameters. The last parameter changes
/// fastest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sweep {
    pub list: Option<List>,
    pub params: Vec<(String, Vec<String>)>,
    /// This is the default wherever that has the same effect, so that agents of every release can run the task.
    #[serde(with = "Since::<2>")]
    pub placeholders: Placeholders,
}

/// Which placeholders are filled in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placeholders {
    /// Those in the command, the outputs and the checkpoints.
    #[default]
    InCommand,
    /// Also those in the values of `env`, and in `workdir`.
    Everywhere,
    /// `{index}` everywhere, and no other. This is for a group that has only a count.
    OnlyIndex,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct List {
    /// The names of the columns.
    pub names: Vec<String>,
    pub rows: Rows,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rows {
    /// The values, row by row.
    Inline(Vec<String>),
    /// A blob in which a NUL ends each value. No row spans two pieces of the blob, and `pieces` has the
    /// number of rows in each piece.
    Cached { digest: Digest, pieces: Vec<u32> },
}

/// One task's values, by name.
pub type Values = BTreeMap<String, String>;

impl List {
    /// Every row. `blob` has the bytes of a list that is not inline.
    pub fn rows<'a>(&'a self, blob: &'a [u8]) -> Box<dyn Iterator<Item = Vec<&'a str>> + 'a> {
        match &self.rows {
            Rows::Inline(values) => {
                let rows = values.chunks(self.names.len().max(1));
                Box::new(rows.map(|row| row.iter().map(String::as_str).collect()))
            }
            Rows::Cached { pieces, .. } => {
                let pieces = blob.chunks(limits::BLOB_PIECE).zip(pieces);
                Box::new(pieces.flat_map(move |(piece, &rows)| self.rows_in(piece, rows)))
            }
        }
    }

    /// The rows in one piece of the blob. There are fewer than `count` if the piece is malformed.
    pub fn rows_in<'a>(&self, piece: &'a [u8], count: u32) -> impl Iterator<Item = Vec<&'a str>> + use<'a> {
        let width = self.names.len();
        let mut values = piece.split(|byte| *byte == 0).map_while(|value| str::from_utf8(value).ok());
        (0..count).map_while(move |_| {
            Some(Vec::from_iter(values.by_ref().take(width))).filter(|row| row.len() == width)
        })
    }

    pub fn row_count(&self) -> u64 {
        match &self.rows {
            Rows::Inline(values) => (values.len() / self.names.len().max(1)) as u64,
            Rows::Cached { pieces, .. } => pieces.iter().map(|rows| u64::from(*rows)).sum(),
        }
    }
}

/// Builds a list row by row.
#[derive(Default)]
pub struct ListWriter {
    bytes: Vec<u8>,
    pieces: Vec<u32>,
    rows: u32,
}

impl ListWriter {
    pub fn add<'a>(&mut self, row: impl Iterator<Item = &'a str> + Clone) -> Result<(), Invalid> {
        let size: usize = row.clone().map(|value| value.len() + 1).sum();
        require!(size <= limits::ROW_BYTES, "it is longer than the limit of {} KiB", limits::ROW_BYTES >> 10);
        require!(
            !row.clone().any(|value| value.contains('\0')),
            "it has a NUL character; save the file as UTF-8"
        );
        self.rows += 1;
        require!(self.rows <= TASKS_PER_JOB, "the list passes the limit of {TASKS_PER_JOB} tasks");
        if self.bytes.len() + size > self.pieces.len() * limits::BLOB_PIECE {
            self.bytes.resize(self.pieces.len() * limits::BLOB_PIECE, 0);
            self.pieces.push(0);
        }
        self.bytes.extend(row.flat_map(|value| value.bytes().chain([0])));
        if let Some(rows) = self.pieces.last_mut() {
            *rows += 1;
        }
        Ok(())
    }

    /// Also returns the bytes of the blob, if the list is too large to be inline.
    pub fn finish(self, names: Vec<String>) -> (List, Option<Vec<u8>>) {
        if self.bytes.len() > INLINE_BYTES {
            let rows = Rows::Cached { digest: Digest::of(&self.bytes), pieces: self.pieces };
            return (List { names, rows }, Some(self.bytes));
        }
        let values = String::from_utf8_lossy(&self.bytes).split_terminator('\0').map(Into::into).collect();
        (List { names, rows: Rows::Inline(values) }, None)
    }
}

impl Sweep {
    /// What an agent needs of the sweep, since it is sent each task's values separately.
    pub fn without_values(&self) -> Self {
        Self { placeholders: self.placeholders, ..Self::default() }
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case(INDEX) || self.names().any(|own| own.eq_ignore_ascii_case(name))
    }

    pub(crate) fn param(&self, name: &str) -> Option<&[String]> {
        self.params.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, values)| &values[..])
    }

    /// The number of tasks that there are values for. `None` means that the sweep only fills in indexes.
    pub fn size(&self) -> Option<u64> {
        let lengths = self.params.iter().map(|(_, values)| values.len() as u64);
        lengths.chain(self.list.iter().map(List::row_count)).reduce(u64::saturating_mul)
    }

    pub fn blob(&self) -> Option<Digest> {
        match self.list.as_ref()?.rows {
            Rows::Cached { digest, .. } => Some(digest),
            Rows::Inline(_) => None,
        }
    }

    /// The number of the task's row in the list, and the task's parameters.
    pub fn locate(&self, index: u32) -> (u64, Values) {
        let mut rest = u64::from(index);
        let choose = |(name, values): &(String, Vec<String>)| {
            let length = values.len().max(1) as u64;
            let value = values.get((rest % length) as usize).cloned().unwrap_or_default();
            rest /= length;
            (name.clone(), value)
        };
        let params = self.params.iter().rev().map(choose).collect();
        (rest, params)
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.list.iter().flat_map(|list| &list.names).chain(self.params.iter().map(|(name, _)| name))
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        let inline = self.list.iter().flat_map(|list| match &list.rows {
            Rows::Inline(values) => &values[..],
            Rows::Cached { .. } => &[],
        });
        self.names().chain(inline).chain(self.params.iter().flat_map(|(_, values)| values))
    }

    /// A `workdir` may have other names in braces, since part of it is often the submitter's current directory.
    pub(crate) fn check<'a>(
        &self,
        templates: impl Iterator<Item = &'a String>,
        workdir: Option<&String>,
    ) -> Result<(), Invalid> {
        require!(self.names().count() <= SWEEP_NAMES, "the sweep has more than {SWEEP_NAMES} names");
        require!(self.size() != Some(0), "the sweep has no values");
        if let Some(List { names, rows }) = &self.list {
            let most_pieces = 2 * limits::LIST_BYTES / limits::BLOB_PIECE;
            let fits = !matches!(rows, Rows::Cached { pieces, .. } if pieces.len() > most_pieces);
            require!(fits && !names.is_empty(), "the sweep's list is malformed");
        }
        // Maps each name to the length of its longest value.
        let mut known = BTreeMap::from([(INDEX.to_owned(), u32::MAX.to_string().len())]);
        let longest = |values: &[String]| values.iter().map(String::len).max().unwrap_or(0);
        let columns = self.list.iter().flat_map(|List { names, rows }| {
            let length = if let Rows::Inline(values) = rows { longest(values) } else { limits::ROW_BYTES };
            names.iter().map(move |name| (name, length))
        });
        for (name, length) in columns.chain(self.params.iter().map(|(name, values)| (name, longest(values))))
        {
            require!(
                is_name(name),
                "{name:?} cannot name a value; use A to Z, digits and _, and start with no digit"
            );
            require!(
                !name.eq_ignore_ascii_case(INDEX),
                "`index` is each task's own index; give the value another name"
            );
            require!(
                known.insert(name.to_ascii_lowercase(), length).is_none(),
                "the sweep has two values named `{name}`"
            );
        }
        let longest_of = |name: &str| known.get(&name.to_ascii_lowercase()).copied();
        let in_workdir = workdir.into_iter().flat_map(|path| placeholder::names(path));
        let mut growth: usize = in_workdir.filter_map(longest_of).sum();
        let mut unknown = None;
        for template in templates {
            for (written, _) in template.split('{').skip(1).filter_map(|rest| rest.split_once('}')) {
                let name = written.replace([' ', '-'], "_");
                require!(
                    name == written || !known.contains_key(&name.to_ascii_lowercase()),
                    "write {{{written}}} as {{{name}}}"
                );
            }
            for name in placeholder::names(template) {
                match longest_of(name) {
                    Some(length) => growth += length,
                    None if self.placeholders == Placeholders::OnlyIndex => {}
                    None => unknown = unknown.or(Some(name)),
                }
            }
        }
        require!(
            growth <= FILLED_BYTES,
            "filled in, the command could pass the limit of {} MiB; use the variables ALLOT_PARAM_NAME",
            FILLED_BYTES >> 20
        );
        unknown.map_or(Ok(()), |name| {
            let nearest = nearest(name, known.keys().map(String::as_str)).unwrap_or_default();
            Err(Invalid(format!("the sweep has no value {{{name}}}; the nearest is {{{nearest}}}, and {{{{{name}}}}} gives the braces themselves")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_crosses_a_piece() {
        let mut writer = ListWriter::default();
        let value = "x".repeat(30_000);
        (0..40).for_each(|_| writer.add([value.as_str(), ""].into_iter()).unwrap());
        let (list, bytes) = writer.finish(vec!["a".into(), "b".into()]);
        assert!(matches!(&list.rows, Rows::Cached { pieces, .. } if *pieces == [34, 6]));
        let rows = Vec::from_iter(list.rows(bytes.as_ref().unwrap()));
        assert!(rows == vec![vec![value.as_str(), ""]; 40]);
        assert_eq!(bytes.unwrap().len(), limits::BLOB_PIECE + 6 * 30_002);
    }
}
