//! What a server needs only to work beside servers of release 0.1, during a rolling upgrade.
//!
//! The next release replaces this module. Reading what 0.1 stored is permanent, and is not here.

/// 0.1 has no code for a full disk. It refuses a piece of a blob with a message that contains these words.
const DISK_FULL: &str = "too little free disk space";

pub fn refusal_means_disk_full(refusal: &str) -> bool {
    refusal.contains(DISK_FULL)
}

/// The refusal by which a 0.1 server learns that this server's disk is full.
pub fn disk_full_refusal(server: &str) -> String {
    format!("{DISK_FULL} on {server}")
}
