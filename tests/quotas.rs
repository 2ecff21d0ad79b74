//! Quotas, and the expiry of results.
