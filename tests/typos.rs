//! Ordinary mistakes that must not end in a wrong result.
