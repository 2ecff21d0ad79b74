//! Aligned columns. Rows are rendered in batches, so that a list of any length fits in memory.

use std::borrow::Cow;
use std::fmt::Display;

use allot_model::Progress;
use console::{Alignment, Style, measure_text_width, pad_str};

use super::values::printable;

/// A value in a row, with the title and alignment of its column.
pub struct Cell {
    title: Cow<'static, str>,
    alignment: Alignment,
    text: String,
    style: Style,
}

/// Returns a left-aligned cell of the column `title`. Empty text is shown as `-`.
pub fn left(title: impl Into<Cow<'static, str>>, text: impl Display) -> Cell {
    let text = printable(&text.to_string());
    let text = if text.is_empty() { "-".into() } else { text };
    Cell { title: title.into(), alignment: Alignment::Left, text, style: Style::new() }
}

pub fn right(title: impl Into<Cow<'static, str>>, text: impl Display) -> Cell {
    Cell { alignment: Alignment::Right, ..left(title, text) }
}

impl Cell {
    pub fn coloured_by(self, state: Progress) -> Self {
        let style = match state {
            Progress::Waiting => Style::new().yellow(),
            Progress::Running => Style::new().cyan(),
            Progress::Succeeded => Style::new().green(),
            Progress::Failed => Style::new().red(),
            Progress::Cancelled => Style::new().dim(),
        };
        Self { style, ..self }
    }

    pub fn red_if(self, condition: bool) -> Self {
        if condition { Self { style: Style::new().red(), ..self } } else { self }
    }

    fn heading(&self) -> Self {
        Self { title: self.title.clone(), text: printable(&self.title), style: Style::new().bold(), ..*self }
    }
}

#[derive(Default)]
pub struct Table {
    /// The columns' widths, which only grow. This is empty until the heading has been rendered.
    widths: Vec<usize>,
}

impl Table {
    /// Renders a batch of rows. The table's first row is preceded by the heading.
    pub fn render(&mut self, rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
        let mut rows = Vec::from_iter(rows);
        if self.widths.is_empty()
            && let Some(first) = rows.first()
        {
            rows.insert(0, first.iter().map(Cell::heading).collect());
        }
        self.align(rows)
    }

    /// Renders only the heading, for a table whose rows will be like `example` but have yet to arrive.
    pub fn render_heading(&mut self, example: &[Cell]) -> String {
        self.align(vec![example.iter().map(Cell::heading).collect()])
    }

    fn align(&mut self, rows: Vec<Vec<Cell>>) -> String {
        for row in &rows {
            self.widths.resize(row.len(), 0);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = measure_text_width(&cell.text).max(*width);
            }
        }
        let mut text = String::new();
        for row in rows {
            for (cell, width) in row.into_iter().zip(&self.widths) {
                text += &pad_str(&cell.style.apply_to(cell.text).to_string(), *width, cell.alignment, None);
                text += "  ";
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_across_batches_and_control_characters_are_escaped() {
        let mut table = Table::default();
        let first = table.render([vec![left("NAME", "日本語"), right("N", 10)]]);
        let second = table.render([vec![left("NAME", "a\nb"), right("N", "")]]);
        assert_eq!(console::strip_ansi_codes(&(first + &second)), "NAME     N\n日本語  10\na\\nb     -\n");
    }
}
