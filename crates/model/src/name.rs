//! Rules for the names that people choose.

use std::fmt::Display;
use std::sync::Arc;

use crate::limits;

/// A user, node, pool or group name. It is reference-counted because the state is copied often.
pub type Name = Arc<str>;

/// The pool of a node that names none.
pub const DEFAULT_POOL: &str = "default";

/// Why some input is refused, in words for the person who wrote it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns early with an [`Invalid`] unless the condition is true.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Refuses a count above its limit, as in "more than 64 groups".
pub(crate) fn at_most<N: Ord + Display>(count: N, limit: N, noun: &str) -> Result<(), Invalid> {
    require!(count <= limit, "more than {limit} {noun}");
    Ok(())
}

/// Checks free text, such as a job's name. It must be short, and have no characters that control a terminal.
pub fn check_text(what: &str, text: &str) -> Result<(), Invalid> {
    require!(!text.trim().is_empty(), "{what} is empty");
    require!(text.len() <= limits::NAME_BYTES, "{what} is longer than {} bytes", limits::NAME_BYTES);
    require!(!text.contains(char::is_control), "{what} {text:?} has a control character");
    Ok(())
}

/// Checks that a name is safe in paths, labels and lists.
pub fn check_identifier(what: &str, name: &str) -> Result<(), Invalid> {
    check_text(what, name)?;
    require!(
        name.chars().all(|c| c.is_alphanumeric() || "-_.@".contains(c)) && !name.starts_with(['-', '.', '@']),
        "{what} {name:?} must start with a letter or digit, and hold only those and - _ . @"
    );
    Ok(())
}

/// Checks the name of a user or group. Other systems have names such as `system:serviceaccount:etl:spark`.
pub fn check_principal(what: &str, name: &str) -> Result<(), Invalid> {
    check_text(what, name)?;
    require!(
        name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_alphanumeric() || "-_.@:/+#|".contains(c)),
        "{what} {name:?} must start with a letter or digit, and hold only those and - _ . @ : / + # |"
    );
    Ok(())
}

/// Checks a host name or IP address, which must be safe in a comma-separated list.
pub fn check_address(address: &str) -> Result<(), Invalid> {
    if address.parse::<std::net::IpAddr>().is_ok() { Ok(()) } else { check_identifier("address", address) }
}

/// Reads a node's label, written `KEY=VALUE`.
pub fn parse_label(text: &str) -> Result<(String, String), Invalid> {
    let (key, value) =
        text.split_once('=').ok_or_else(|| Invalid(format!("label {text:?} is not written KEY=VALUE")))?;
    check_text("a label's key", key)?;
    check_text("a label's value", value)?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

/// The known word that is most similar to a mistyped one.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(limits::NAME_BYTES).flat_map(char::to_lowercase).collect();
    let likeness = |other: &str| strsim::jaro_winkler(&word, &other.to_lowercase());
    known
        .into_iter()
        .map(|other| (likeness(other), other))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|best| best.1)
}
