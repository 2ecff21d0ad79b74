//! Writes CSV in which users' text stays text when a spreadsheet opens it.

use std::borrow::Cow;
use std::fmt::Display;
use std::marker::PhantomData;

use anyhow::Result;

use super::output::write_stdout;

/// The characters that begin a formula. Spreadsheets in some locales also accept the full-width forms.
const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// Puts an apostrophe before text that a spreadsheet would evaluate as a formula.
pub fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    let is_formula = text.starts_with(char::is_control) || text.trim_start().starts_with(FORMULA_SIGNS);
    if is_formula { format!("'{text}").into() } else { text.into() }
}

/// One cell of a CSV file.
pub struct Field(String);

impl Field {
    /// Text that someone may have chosen, such as a name or a label.
    pub fn text(text: impl Display) -> Self {
        Self(spreadsheet_text(&text.to_string()).into_owned())
    }

    /// A number, a time, or one of Allot's own words.
    pub fn plain(value: impl Display) -> Self {
        Self(value.to_string())
    }
}

/// Formats rows as CSV, with quotes wherever they are needed.
pub fn csv_rows(rows: impl IntoIterator<Item = Vec<Field>>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.into_iter().map(|Field(text)| text))?;
    }
    Ok(writer.into_inner()?)
}

/// An item that is one row of a CSV file with fixed columns.
pub trait Record {
    const TITLES: &[&str];

    fn fields(&self) -> Vec<Field>;
}

/// Prints records a page at a time. The heading waits for the first page, so a refused command prints nothing.
pub struct CsvWriter<T> {
    has_heading: bool,
    records: PhantomData<T>,
}

impl<T> Default for CsvWriter<T> {
    fn default() -> Self {
        Self { has_heading: false, records: PhantomData }
    }
}

impl<T: Record> CsvWriter<T> {
    pub fn add(&mut self, records: &[T]) -> Result<()> {
        let heading = (!self.has_heading).then(|| Vec::from_iter(T::TITLES.iter().map(Field::plain)));
        self.has_heading = true;
        write_stdout(&csv_rows(heading.into_iter().chain(records.iter().map(T::fields)))?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.add(&[])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_back_as_it_was_written_and_never_as_a_formula() {
        let formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "\n=1", "  =1", "＝1"];
        let harmless = ["a=b", "say \"hi\", twice", "two\nlines", "a\r=1", ""];
        let row = formulas.iter().chain(&harmless).map(Field::text).collect();
        let file = csv_rows([row]).unwrap();
        let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(&file[..]);
        let rows: Vec<Vec<String>> = reader.deserialize().map(Result::unwrap).collect();
        let expected = formulas.map(|text| format!("'{text}")).into_iter().chain(harmless.map(String::from));
        assert_eq!(rows, [Vec::from_iter(expected)]);
    }
}
