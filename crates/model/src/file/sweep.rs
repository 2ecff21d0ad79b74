//! The keys and flags that make a sweep.

use std::path::{Path, PathBuf};

use super::ranges::{self, MOST_VALUES};
use super::reader::{ParseError, Table, Value};
use crate::name::require;
use crate::{Indexes, Invalid, List, Rows};

/// The name of the one column of a list of lines.
pub const LINE: &str = "line";

#[derive(Clone, Debug, PartialEq)]
pub struct ListFile {
    pub path: PathBuf,
    /// Whether the file is CSV with a header. Otherwise each line is one value.
    pub is_csv: bool,
}

impl ListFile {
    pub(super) fn new(each_line: Option<PathBuf>, each_row: Option<PathBuf>) -> Option<Self> {
        Some(Self { is_csv: each_row.is_some(), path: each_row.or(each_line)? })
    }
}

/// A parameter's name and values.
pub type Param = (String, Vec<String>);

/// Reads `NAME=A,B`, in which a value may be a range, or `NAME:=A,B`, in which none is.
pub(super) fn parse_param(text: &str) -> Result<Param, Invalid> {
    let (name, written) = text.split_once('=').unwrap_or((text, ""));
    let values = split_values(written);
    require!(values.iter().all(|value| !value.is_empty()), "write it as NAME=A,B with no value empty");
    let name = name.trim();
    if let Some(name) = name.strip_suffix(':') {
        return Ok((name.trim().into(), values));
    }
    let is_alone = values.len() == 1;
    let numbers = ranges::with_commas(written).filter(|list| *list != values.join(","));
    if let Some(list) = numbers.or(list_in_brackets(written).filter(|_| is_alone)) {
        return Err(Invalid(format!(
            "for several values, write {name}={list}; for the text itself, write {name}:={written}"
        )));
    }
    let mut expanded = Vec::new();
    for value in values {
        let numbers = ranges::expand(&value)?;
        let range = ranges::respell(&value).or(ranges::respell_only_value(&value).filter(|_| is_alone));
        if let Some(range) = range.filter(|_| numbers.is_none()) {
            return Err(Invalid(format!(
                "for a range, write {name}={range}; for the text {value} itself, write {name}:={value}"
            )));
        }
        expanded.extend(numbers.unwrap_or_else(|| vec![value]));
    }
    Ok((name.into(), expanded))
}

/// Splits at the commas outside brackets, or at every comma if the brackets do not pair up.
fn split_values(text: &str) -> Vec<String> {
    let (mut depth, mut start, mut is_paired) = (0_i64, 0, true);
    let mut values = Vec::new();
    for (at, c) in text.char_indices() {
        depth += i64::from("([{".contains(c)) - i64::from(")]}".contains(c));
        is_paired &= depth >= 0;
        if c == ',' && depth == 0 {
            values.push(&text[start..at]);
            start = at + 1;
        }
    }
    values.push(&text[start..]);
    if !is_paired || depth != 0 {
        values = text.split(',').collect();
    }
    values.iter().map(|value| value.trim().to_owned()).collect()
}

/// Returns `a,b` for `[a,b]`. A JSON object is no list.
fn list_in_brackets(text: &str) -> Option<String> {
    let inner = text.trim().strip_prefix(['[', '(', '{'])?.strip_suffix([']', ')', '}'])?;
    (inner.contains(',') && !inner.contains(':')).then(|| inner.to_owned())
}

pub(super) fn check_params(flags: &[Param]) -> Result<(), Invalid> {
    for (at, (name, _)) in flags.iter().enumerate() {
        require!(
            flags[..at].iter().all(|(other, _)| !other.eq_ignore_ascii_case(name)),
            "--param {name} is given twice; write its values as {name}=A,B"
        );
    }
    Ok(())
}

/// A parameter that both have keeps its position in `base`, and takes its values from `own`.
pub(super) fn merge_params(own: Vec<Param>, mut base: Vec<Param>) -> Vec<Param> {
    for (name, values) in own {
        match base.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
            Some((_, known)) => *known = values,
            None => base.push((name, values)),
        }
    }
    base
}

fn strings(value: Value) -> Result<Vec<String>, ParseError> {
    value.texts("[0.1, 0.01]")
}

/// The values in a list are taken as they are. A single text may be a range.
pub(super) fn read_params(params: Value) -> Result<Vec<Param>, ParseError> {
    let mut in_ranges = 0;
    let param = |entry: Value| {
        let name = entry.key().to_owned();
        let Ok(text) = entry.text() else { return Ok((name, strings(entry)?)) };
        if let Some(numbers) = entry.locate(ranges::expand(text))? {
            in_ranges += numbers.len();
            return entry.at_most(in_ranges, MOST_VALUES, "values in ranges").map(|()| (name, numbers));
        }
        let range = ranges::respell(text).or(ranges::respell_only_value(text));
        let list = ranges::with_commas(text).map(|list| format!("several values, write {name} = [{list}]"));
        match range.map(|range| format!("a range, write {name} = {range:?}")).or(list) {
            Some(meant) => Err(entry.error(format!("for {meant}; for the text itself, write [{text:?}]"))),
            None => Ok((name, vec![text.to_owned()])),
        }
    };
    params.entries()?.into_iter().map(param).collect()
}

pub(super) fn read_indexes(value: Value) -> Result<Indexes, ParseError> {
    value.locate(strings(value)?.join(",").parse())
}

/// Reads `each_line` or `each_row`, if its value is the path of a file.
pub(super) fn read_list_file(table: &Table, folder: &Path) -> Result<Option<ListFile>, ParseError> {
    if let (Some(_), Some(second)) = (table.get("each_line"), table.get("each_row")) {
        return Err(second.error("give `each_line` or `each_row`, not both"));
    }
    let path = |key| Some(folder.join(table.get(key)?.text().ok()?));
    Ok(ListFile::new(path("each_line"), path("each_row")))
}

/// Reads `each_line` or `each_row`, if its value is the list itself.
pub(super) fn read_list(table: &Table) -> Result<Option<List>, ParseError> {
    let inline = |key| table.get(key).filter(|value| value.text().is_err());
    match inline("each_line") {
        Some(lines) => Ok(Some(List { names: vec![LINE.into()], rows: Rows::Inline(strings(lines)?) })),
        None => inline("each_row").map(read_rows).transpose(),
    }
}

/// Reads rows of values with the header first, or a reference to a list in the cache, as `status --spec` prints.
fn read_rows(value: Value) -> Result<List, ParseError> {
    if value.is_table() {
        let table = value.table(&["names", "sha256", "pieces"])?;
        let get = |key| table.get(key).ok_or_else(|| value.error(format!("`each_row` has no `{key}`")));
        let pieces =
            get("pieces")?.list("[100]")?.into_iter().map(Value::integer).collect::<Result<_, _>>()?;
        return Ok(List {
            names: strings(get("names")?)?,
            rows: Rows::Cached { digest: get("sha256")?.parse()?, pieces },
        });
    }
    let mut rows = value.list(r#"[["name", "size"], ["a", 1]]"#)?.into_iter();
    let names = rows.next().map(strings).transpose()?.unwrap_or_default();
    let mut values = Vec::new();
    for row in rows {
        let own = strings(row)?;
        if own.len() != names.len() {
            return Err(row.error(format!("a row has {} values, and the header {}", own.len(), names.len())));
        }
        values.extend(own);
    }
    Ok(List { names, rows: Rows::Inline(values) })
}
