//! Finds and fills the placeholders in a template.
//!
//! `{name}` stands for a value, and `{{name}}` for the text `{name}`. Other braces are text, as is a shell's
//! `${name}`.

use std::ops::Range;

use crate::limits;

pub(crate) const INDEX: &str = "index";

pub(crate) struct Placeholder<'a> {
    pub name: &'a str,
    /// Where `{name}` is in the template.
    pub span: Range<usize>,
    /// Whether it is inside a second pair of braces, and so stands for no value.
    pub is_escaped: bool,
}

impl Placeholder<'_> {
    pub fn is_index(&self) -> bool {
        self.name.eq_ignore_ascii_case(INDEX)
    }
}

pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= limits::NAME_BYTES
        && text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(is_in_a_name)
}

fn is_in_a_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub(crate) fn find(template: &str) -> impl Iterator<Item = Placeholder<'_>> {
    template.match_indices('{').filter_map(move |(start, _)| {
        let (before, after) = (&template[..start], &template[start + 1..]);
        let (name, tail) = after.split_at(after.find(|c| !is_in_a_name(c))?);
        let tail = tail.strip_prefix('}').filter(|_| is_name(name) && !before.ends_with('$'))?;
        let is_escaped = before.ends_with('{') && tail.starts_with('}');
        Some(Placeholder { name, span: start..template.len() - tail.len(), is_escaped })
    })
}

/// The names whose values go into the template.
pub(crate) fn names(template: &str) -> impl Iterator<Item = &str> {
    find(template).filter(|found| !found.is_escaped).map(|found| found.name)
}

fn replace(template: &str, text_for: impl Fn(&Placeholder) -> Option<String>) -> String {
    let mut replaced = String::new();
    let mut copied = 0;
    for found in find(template) {
        if let Some(text) = text_for(&found) {
            replaced.extend([&template[copied..found.span.start], text.as_str()]);
            copied = found.span.end;
        }
    }
    replaced + &template[copied..]
}

/// Fills in the placeholders whose names are `wanted`. The others stay as they are written, escaped or not.
pub(crate) fn fill(
    template: &str,
    wanted: impl Fn(&str) -> bool,
    value_of: impl Fn(&str) -> Option<String>,
) -> String {
    replace(template, |found| match found.name {
        name if !wanted(name) => None,
        name if found.is_escaped => Some(name.to_owned()),
        name => value_of(name),
    })
}

/// The template that [`fill`] turns into `text`, for the same `wanted`.
pub(crate) fn escape(text: &str, wanted: impl Fn(&str) -> bool) -> String {
    replace(text, |found| wanted(found.name).then(|| format!("{{{}}}", &text[found.span.clone()])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_is_filled_to_itself() {
        for text in ["{a}{b}", "{{a}} {{{a}}}", "{{a}", "{a}}", "${a} ${{a}} {a b} {", "{{a}{b}}"] {
            assert_eq!(fill(&escape(text, |_| true), |_| true, |_| Some("value".into())), text);
        }
    }
}
