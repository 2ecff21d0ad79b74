//! Reads a table with a header, as spreadsheets and data frames save it.

use std::borrow::Cow;

use allot_model::{ListWriter, limits};
use anyhow::{Context, Result, bail, ensure};

use crate::show::plural;

/// Of two that split the header equally well, the later wins. A header with semicolons often has a comma too.
const DELIMITERS: [char; 4] = ['|', ',', ';', '\t'];
const LINE_ENDS: [char; 2] = ['\r', '\n'];
const INDEX: &str = "index";
/// How many rows are read to choose the delimiter.
const SAMPLE_ROWS: usize = 20;

/// A column whose header cannot be its placeholder.
pub struct Renamed {
    pub header: String,
    pub name: String,
}

/// A value such as `#ff0000` is no comment, and nor is a first column whose header is `#`.
pub fn is_comment(line: &str) -> bool {
    line.starts_with('#') && line.trim_start_matches('#').chars().next().is_none_or(|c| " \r\n".contains(c))
}

struct Row<'a> {
    values: Vec<Cow<'a, str>>,
    /// The text from the start of the row to the end of the file.
    rest: &'a str,
    has_open_quote: bool,
}

impl Row<'_> {
    /// A spreadsheet also saves empty trailing columns if they were ever edited.
    fn width(&self) -> usize {
        (0..self.values.len()).rfind(|at| !self.values[*at].is_empty()).map_or(0, |last| last + 1)
    }

    fn check_quotes(&self, text: &str) -> Result<()> {
        ensure!(!self.has_open_quote, "a quote is never closed, on line {}", self.line_in(text));
        Ok(())
    }

    fn line_in(&self, text: &str) -> usize {
        let before = &text[..text.len() - self.rest.len()];
        1 + before.matches(LINE_ENDS).count() - before.matches("\r\n").count()
    }
}

/// Returns the value at the start of `text` and what follows it, or `None` if its quote is never closed.
///
/// The crate `csv` is not used, since it lets a stray quote, even in a comment, join several rows into one.
fn read_value(text: &str, delimiter: char) -> Option<(Cow<'_, str>, &str)> {
    let is_end = |c: char| c == delimiter || LINE_ENDS.contains(&c);
    let (plain, after_plain) = text.split_at(text.find(is_end).unwrap_or(text.len()));
    if plain.trim_start().starts_with('"') {
        let inner = &text.trim_start()[1..];
        let mut end = inner.find('"')?;
        while inner[end + 1..].starts_with('"') {
            end += 2 + inner[end + 2..].find('"')?;
        }
        let after = inner[end + 1..].trim_start_matches(|c: char| c.is_whitespace() && !is_end(c));
        if after.is_empty() || after.starts_with(is_end) {
            return Some((inner[..end].replace("\"\"", "\"").into(), after));
        }
        // In `"Hello" world`, the quotes are part of the value.
        if inner[..end].contains(is_end) {
            return None;
        }
    }
    Some((plain.trim().into(), after_plain))
}

/// The rows that are not blank. A comment is a row of one value.
fn rows(mut text: &str, delimiter: char) -> impl Iterator<Item = Row<'_>> {
    let rows = std::iter::from_fn(move || {
        text = text.trim_start_matches(LINE_ENDS);
        if text.is_empty() {
            return None;
        }
        let mut row = Row { values: Vec::new(), rest: text, has_open_quote: false };
        let delimiter = if is_comment(text) { '\n' } else { delimiter };
        loop {
            let Some((value, after)) = read_value(text, delimiter) else {
                (row.has_open_quote, text) = (true, "");
                return Some(row);
            };
            row.values.push(value);
            let next = after.strip_prefix(delimiter).filter(|_| delimiter != '\n');
            text = next.unwrap_or(after);
            if next.is_none() {
                return Some(row);
            }
        }
    });
    rows.filter(|row| row.width() > 0 || row.has_open_quote)
}

/// Returns the delimiter with which the header has several columns, and the most rows have as many.
fn delimiter_of(text: &str) -> char {
    let fit = |delimiter: char| {
        let mut rows = rows(text, delimiter).map(|row| row.values.len());
        let columns = rows.next().filter(|columns| *columns > 1)?;
        Some(((rows.take(SAMPLE_ROWS).filter(|length| *length == columns).count(), columns), delimiter))
    };
    DELIMITERS.into_iter().filter_map(fit).max_by_key(|(fit, _)| *fit).map_or(',', |(_, delimiter)| delimiter)
}

/// Skips the comments above the header, and Excel's `sep=;` line.
fn from_header<'a>(mut text: &'a str, comments: &mut Vec<&'a str>) -> &'a str {
    loop {
        let (line, rest) = text.split_once(LINE_ENDS).unwrap_or((text, ""));
        if is_comment(line) {
            comments.push(line);
        } else if text.is_empty() || !(line.trim().is_empty() || line.len() == 5 && line.starts_with("sep="))
        {
            return text;
        }
        text = rest;
    }
}

/// Adds the rows to `writer`, and returns the names of their values.
pub fn read<'a>(
    text: &'a str,
    writer: &mut ListWriter,
    comments: &mut Vec<&'a str>,
) -> Result<(Vec<String>, Vec<Renamed>)> {
    let table = from_header(text, comments);
    let delimiter = delimiter_of(table);
    let Some(header) = rows(table, delimiter).next() else { return Ok(Default::default()) };
    header.check_quotes(text)?;
    let width = header.width();
    let headers = Vec::from_iter(header.values.iter().take(width).map(|value| value.trim()));
    let is_number = |text: &&str| text.parse::<f64>().is_ok_and(f64::is_finite);
    ensure!(!headers.iter().all(is_number), "it has no header; add a first line that names the columns");

    // A column that only numbers the rows says nothing that {index} does not.
    let numbers_rows = |column: usize| {
        let body = rows(table, delimiter).skip(1).filter(|row| !is_comment(row.rest));
        body.enumerate()
            .all(|(number, row)| row.values.get(column).is_some_and(|value| *value == number.to_string()))
    };
    let is_kept = |at: &usize| {
        let is_index = headers[*at].eq_ignore_ascii_case(INDEX) && width > 1 && numbers_rows(*at);
        !headers[*at].is_empty() && !is_index
    };
    let kept = Vec::from_iter((0..width).filter(is_kept));
    ensure!(kept.len() <= limits::SWEEP_NAMES, "it has more than {} columns", limits::SWEEP_NAMES);

    for row in rows(table, delimiter).skip(1) {
        if is_comment(row.rest) {
            comments.extend(row.rest.split(LINE_ENDS).next());
            continue;
        }
        row.check_quotes(text)?;
        let line = || row.line_in(text);
        ensure!(
            (row.width()..=row.values.len()).contains(&width),
            "line {} has {}, and the header on line {} has {width}",
            line(),
            plural(row.width() as u64, "value"),
            header.line_in(text)
        );
        // pandas and R leave the first column, which has their own row labels, without a name.
        if let Some(at) = (1..width).find(|at| headers[*at].is_empty() && !row.values[*at].is_empty()) {
            bail!("column {} has no name in the header, and a value on line {}", at + 1, line());
        }
        ensure!(width == 1 || row.values != header.values, "line {} repeats the header", line());
        writer.add(kept.iter().map(|at| &*row.values[*at])).with_context(|| format!("line {}", line()))?;
    }
    Ok(name_columns(&headers, &kept))
}

/// `Size (MB)` becomes `Size_MB`. A column that cannot have a name of its own is named by its position.
fn name_columns(headers: &[&str], kept: &[usize]) -> (Vec<String>, Vec<Renamed>) {
    let is_in_a_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let wanted = |at: usize| {
        let plain = headers[at].replace([' ', '-'], "_");
        let is_exact = plain.chars().all(is_in_a_name);
        let words = Vec::from_iter(headers[at].split(|c| !is_in_a_name(c)).filter(|word| !word.is_empty()));
        match if is_exact { plain } else { words.join("_") } {
            name if name.eq_ignore_ascii_case(INDEX) => (format!("{INDEX}_column"), false),
            name if name.starts_with(|c: char| c.is_ascii_digit()) => (format!("_{name}"), false),
            name => (name, is_exact),
        }
    };
    let wanted = Vec::from_iter(kept.iter().map(|&at| (at, wanted(at))));
    let mut renamed = Vec::new();
    let name_column = |(at, (name, is_exact)): &(usize, (String, bool))| {
        let is_rival = |(other, (own, exact)): &(usize, (String, bool))| {
            other != at && own.eq_ignore_ascii_case(name) && exact >= is_exact
        };
        let is_usable = (1..=limits::NAME_BYTES).contains(&name.len()) && !wanted.iter().any(is_rival);
        let name = if is_usable { name.clone() } else { format!("column_{}", at + 1) };
        if name != headers[*at] {
            renamed.push(Renamed { header: headers[*at].to_owned(), name: name.clone() });
        }
        name
    };
    let names = wanted.iter().map(name_column).collect();
    (names, renamed)
}

impl Renamed {
    /// Refuses a template that has the header in braces, which would stay as it is or mean something else.
    pub fn check(&self, template: &str) -> Result<()> {
        let Self { header, name } = self;
        let template = template.to_lowercase();
        let written = format!("{{{}}}", header.to_lowercase());
        let is_used = template.match_indices(&written).any(|(at, _)| !template[..at].ends_with(['{', '$']));
        if is_used && header.eq_ignore_ascii_case(INDEX) {
            bail!(
                "the list has a column `{header}`, whose values are not the tasks' indexes; write {{{name}}} for \
                 the column, or use the variable ALLOT_TASK_INDEX"
            );
        }
        ensure!(!is_used, "for the column `{header}`, write {{{header}}} as {{{name}}}");
        Ok(())
    }
}
