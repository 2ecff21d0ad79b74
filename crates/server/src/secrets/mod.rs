//! The encryption of secrets, and their way to the nodes.
//!
//! The server that takes a value encrypts it, and proposes only the ciphertext. The server that has a node's stream
//! decrypts what that node's attempts need. The keys are in a file on each server, and pass between servers over the
//! peer port. They never enter the log, so no snapshot or backup has them.

mod delivery;
mod key;
mod key_file;
mod sharing;

pub use key_file::KeyFile;
pub use sharing::keep_keys;
