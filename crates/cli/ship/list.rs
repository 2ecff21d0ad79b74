//! A sweep's list, from a file of lines or a CSV, as editors and spreadsheets save them.

use allot_model::file::{LINE, ListFile};
use allot_model::{List, ListWriter, limits};
use anyhow::{Context, Result, bail, ensure};

use crate::files;

/// Also returns its blob, if it is long enough to take one.
pub fn read(ListFile { path, is_csv }: &ListFile) -> Result<(List, Option<Vec<u8>>)> {
    let text = files::read_text_up_to(
        if path.as_os_str() == "-" { "/dev/stdin".as_ref() } else { path },
        limits::LIST_BYTES,
    )?;
    let text = text.trim_start_matches('\u{feff}');
    let mut writer = ListWriter::default();
    let names = if *is_csv { read_rows(text, &mut writer) } else { read_lines(text, &mut writer) };
    let (list, blob) = writer.finish(names.with_context(|| path.display().to_string())?);
    ensure!(
        list.row_count() > 0,
        "{} has no {}",
        path.display(),
        if *is_csv { "row below its header" } else { "line" }
    );
    Ok((list, blob))
}

fn read_lines(text: &str, writer: &mut ListWriter) -> Result<Vec<String>> {
    for (line, number) in text
        .lines()
        .flat_map(|line| line.split('\r'))
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty())
    {
        writer.add([line].into_iter()).with_context(|| format!("line {number}"))?;
    }
    Ok(vec![LINE.into()])
}

fn read_rows(text: &str, writer: &mut ListWriter) -> Result<Vec<String>> {
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let mut rows = reader
        .into_records()
        .filter(|row| row.as_ref().map_or(true, |row| row.iter().any(|value| !value.is_empty())));
    let header = rows.next().transpose()?.unwrap_or_default();
    ensure!(
        !header.as_slice().contains([';', '\t']),
        "its header is split by semicolons or tabs; save it with commas"
    );
    // A spreadsheet saves the empty columns that were once touched.
    let width =
        |row: &csv::StringRecord| (0..row.len()).rfind(|at| !row[*at].is_empty()).map_or(0, |last| last + 1);
    let names = Vec::from_iter(header.iter().take(width(&header)).map(|name| name.replace([' ', '-'], "_")));
    if let Some(at) = names.iter().position(String::is_empty) {
        bail!("column {} has no name in the header", at + 1);
    }
    let mut last = 0;
    for (row, number) in rows.zip(1..) {
        let row = row?;
        last = number;
        ensure!(
            (width(&row)..=row.len()).contains(&names.len()),
            "row {number} has {} values, and the header {}",
            width(&row),
            names.len()
        );
        writer.add(row.iter().take(names.len())).with_context(|| format!("row {number}"))?;
    }
    // The reader takes the rest of the file for one value.
    ensure!(
        text.matches('"').count().is_multiple_of(2),
        "a quote is never closed, in row {last} or before it"
    );
    Ok(names)
}

#[cfg(test)]
mod tests {
    use allot_model::Rows;

    use super::*;

    fn parse(text: &str, is_csv: bool) -> Result<List> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Ok(read(&ListFile { path: file.path().into(), is_csv })?.0)
    }

    #[test]
    fn a_list_is_the_same_however_it_was_saved() {
        let list = |names: &[&str], values: &[&str]| {
            let [names, values] =
                [names, values].map(|words| words.iter().map(ToString::to_string).collect());
            List { names, rows: Rows::Inline(values) }
        };
        for text in ["a b\nc", "\u{feff}a b\r\n\r\n c \r\n \r\n", "a b\rc\r"] {
            assert_eq!(parse(text, false).unwrap(), list(&["line"], &["a b", "c"]), "{text:?}");
        }
        for text in ["x_y,z\n\"1,2\",\n3,4", "\u{feff}\r\n\"x y\", z,\r\n\"1,2\",,\r\n,,\r\n\r\n3, 4,\r\n"] {
            assert_eq!(parse(text, true).unwrap(), list(&["x_y", "z"], &["1,2", "", "3", "4"]), "{text:?}");
        }
        for (text, cause) in [
            ("a;b\n1;2", "semicolons"),
            ("a,b\n1", "row 1 has 1"),
            ("a\n1\n1,2", "row 2 has 2"),
            ("a,b", "no row"),
            ("a\n\"1\n2", "never closed, in row 1"),
            (",a\n0,1", "column 1"),
        ] {
            assert!(format!("{:#}", parse(text, true).unwrap_err()).contains(cause), "{text:?}");
        }
    }
}
