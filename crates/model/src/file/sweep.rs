//! The keys of a job file that make a sweep.

use std::path::{Path, PathBuf};

use super::{ParseError, Table, Value};
use crate::{Indexes, List, Rows};

/// The name of the one column of a list of lines.
pub const LINE: &str = "line";

#[derive(Clone, Debug, PartialEq)]
pub struct ListFile {
    pub path: PathBuf,
    /// It has a header, and commas between its values. Otherwise each line is one value.
    pub is_csv: bool,
}

pub(super) enum Listed {
    File(ListFile),
    Here(List),
}

fn strings(value: Value) -> Result<Vec<String>, ParseError> {
    value.one_or_more("[0.1, 0.01]")?.into_iter().map(Value::string).collect()
}

pub(super) fn read_params(params: Value) -> Result<Vec<(String, Vec<String>)>, ParseError> {
    params.entries()?.into_iter().map(|entry| Ok((entry.key().to_owned(), strings(entry)?))).collect()
}

pub(super) fn read_indexes(value: Value) -> Result<Indexes, ParseError> {
    value.blame(strings(value)?.join(",").parse())
}

pub(super) fn read_list(table: &Table, folder: &Path) -> Result<Option<Listed>, ParseError> {
    let (value, is_csv) = match (table.get("each_line"), table.get("each_row")) {
        (Some(_), Some(second)) => return Err(second.error("give `each_line` or `each_row`, not both")),
        (Some(lines), None) => (lines, false),
        (None, Some(rows)) => (rows, true),
        (None, None) => return Ok(None),
    };
    Ok(Some(match value.text() {
        Ok(path) => Listed::File(ListFile { path: folder.join(path), is_csv }),
        Err(_) if is_csv => Listed::Here(read_rows(value)?),
        Err(_) => Listed::Here(List { names: vec![LINE.into()], rows: Rows::Inline(strings(value)?) }),
    }))
}

/// Lists of values with the header first, or a list in the cache as `status --spec` names it.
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
