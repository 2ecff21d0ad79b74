//! Checkpoints, which carry files from one attempt to the next.
