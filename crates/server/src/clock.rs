//! The time by which this server acts.

use std::time::SystemTime;

use allot_model::Timestamp;

use crate::server::Server;

impl Server {
    pub fn now(&self) -> Timestamp {
        SystemTime::now().into()
    }

    /// The time up to which things may be deleted for their age.
    pub fn deletion_time(&self) -> Timestamp {
        self.now()
    }
}
