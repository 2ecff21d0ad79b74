//! Finished jobs of any age, past usage and the audit log.
