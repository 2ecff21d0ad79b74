//! Logs that outlive their nodes.
