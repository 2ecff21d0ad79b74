//! Progress messages.

use std::io::Write;

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn note(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
