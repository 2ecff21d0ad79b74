//! Commands that name millions of tasks.
