//! Reads labels, selectors and taints from files.

use super::{ParseError, Value};
use crate::{Labels, Requirement, Selector, Taint, Taints, limits, parse_label};

impl Value<'_> {
    pub fn labels(self) -> Result<Labels, ParseError> {
        let entries = self.entries()?;
        self.at_most(entries.len(), limits::LABELS, "labels")?;
        let label = |entry: Value| entry.locate(parse_label(&format!("{}={}", entry.key(), entry.text()?)));
        entries.into_iter().map(label).collect()
    }

    /// Reads `{ role = "worker", zone = ["a", "b"] }`, or strings in the syntax of `--selector`.
    pub fn selector(self) -> Result<Selector, ParseError> {
        let selector: Selector = if self.is_table() {
            self.entries()?.into_iter().map(|entry| entry.one_of(entry.key())).collect::<Result<_, _>>()
        } else {
            self.one_or_more(r#"["role=worker", "!spot"]"#)?.into_iter().map(Self::parse).collect()
        }?;
        self.locate(selector.check()).map(|()| selector)
    }

    /// A selector that requires `label` to have this value, or any value in this list.
    pub(super) fn one_of(self, label: &str) -> Result<Selector, ParseError> {
        self.locate(Requirement::one_of(label, self.texts(r#"["a", "b"]"#)?)).map(Into::into)
    }

    pub fn taints(self) -> Result<Taints, ParseError> {
        self.locate(Taint::parse_all(self.texts(r#"["spot", "team=ml"]"#)?))
    }

    pub fn texts(self, example: &str) -> Result<Vec<String>, ParseError> {
        self.one_or_more(example)?.into_iter().map(Self::string).collect()
    }
}
