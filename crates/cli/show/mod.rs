//! How commands show their results: text, JSON, tables and progress bars.

mod bar;
mod list;
mod output;
mod table;
mod values;

pub use bar::{bytes_bar, count_bar};
pub use list::{Listing, Row};
pub use output::*;
pub use table::{Cell, Table, left, right};
pub use values::*;
