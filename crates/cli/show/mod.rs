//! How commands show their results: text, JSON, CSV, tables and progress bars.

mod bar;
mod list;
mod output;
mod spreadsheet;
mod table;
mod values;

pub use bar::{bytes_bar, count_bar};
pub use list::{Listing, Row};
pub use output::*;
pub use spreadsheet::{CsvWriter, Field, Record, csv_rows, spreadsheet_text};
pub use table::{Cell, Table, left, right};
pub use values::*;
