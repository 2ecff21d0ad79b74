//! Reads the list of a parameter sweep (a job array) from a file of lines or a CSV file. It accepts the
//! variations that editors and spreadsheets produce.

use allot_model::file::{LINE, ListFile};
use allot_model::{List, ListWriter, limits};
use anyhow::{Context, Result, bail, ensure};

use crate::files;

/// Returns the list, and its blob if the list is too long to be stored inline.
pub fn read(ListFile { path, is_csv }: &ListFile) -> Result<(List, Option<Vec<u8>>)> {
    let source = if path.as_os_str() == "-" { "/dev/stdin".as_ref() } else { path.as_path() };
    let text = files::read_text_up_to(source, limits::LIST_BYTES)?;
    let text = text.trim_start_matches('\u{feff}');
    let mut writer = ListWriter::default();
    let names = if *is_csv { read_rows(text, &mut writer) } else { read_lines(text, &mut writer) };
    let (list, blob) = writer.finish(names.with_context(|| path.display().to_string())?);
    let item = if *is_csv { "row below its header" } else { "line" };
    ensure!(list.row_count() > 0, "{} has no {item}", path.display());
    Ok((list, blob))
}

fn read_lines(text: &str, writer: &mut ListWriter) -> Result<Vec<String>> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim);
    for (line, number) in lines.zip(1..).filter(|(line, _)| !line.is_empty()) {
        writer.add([line].into_iter()).with_context(|| format!("line {number}"))?;
    }
    Ok(vec![LINE.into()])
}

fn read_rows(text: &str, writer: &mut ListWriter) -> Result<Vec<String>> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.has_headers(false).flexible(true).trim(csv::Trim::All).from_reader(text.as_bytes());
    let is_blank = |row: &csv::StringRecord| row.iter().all(str::is_empty);
    let mut rows = reader.into_records().filter(|row| !row.as_ref().is_ok_and(is_blank));
    let header = rows.next().transpose()?.unwrap_or_default();
    ensure!(
        !header.as_slice().contains([';', '\t']),
        "its header is split by semicolons or tabs; save it with commas"
    );
    // A spreadsheet also saves empty trailing columns if they were ever edited.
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
    // After an unclosed quote, the CSV reader silently takes the rest of the file as one value.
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
