//! Prints a list as a table or as a JSON array, a page at a time.

use allot_api::Pages;
use anyhow::Result;
use serde::Serialize;

use super::output::{Format, note, write_stdout};
use super::table::{Cell, Table};

pub trait Row: Serialize {
    fn cells(&self) -> Vec<Cell>;
}

pub struct Listing {
    /// This is `None` for JSON.
    table: Option<Table>,
    empty: bool,
}

impl Listing {
    /// If the table would have no rows, `if_empty` is printed on standard error instead.
    pub async fn print_pages<T: Row + Send + 'static>(
        mut pages: Pages<T>,
        format: Format,
        if_empty: &str,
    ) -> Result<()> {
        let mut listing = Self::new(format);
        while let Some(page) = pages.next().await? {
            listing.add(&page)?;
        }
        listing.finish(if_empty)
    }

    pub fn print<T: Row>(items: &[T], format: Format, if_empty: &str) -> Result<()> {
        let mut listing = Self::new(format);
        listing.add(items)?;
        listing.finish(if_empty)
    }

    pub fn new(format: Format) -> Self {
        Self { table: (!format.json).then(Table::default), empty: true }
    }

    pub fn add<T: Row>(&mut self, items: &[T]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        if let Some(table) = &mut self.table {
            self.empty = false;
            return write_stdout(table.render(items.iter().map(T::cells)).as_bytes());
        }
        let mut text = Vec::new();
        for item in items {
            text.extend(if std::mem::take(&mut self.empty) { b"[\n  " } else { b",\n  " });
            serde_json::to_writer(&mut text, item)?;
        }
        write_stdout(&text)
    }

    pub fn finish(self, if_empty: &str) -> Result<()> {
        match (self.table, self.empty) {
            (None, true) => write_stdout(b"[]\n")?,
            (None, false) => write_stdout(b"\n]\n")?,
            (Some(_), true) => note!("{if_empty}"),
            (Some(_), false) => {}
        }
        Ok(())
    }
}
