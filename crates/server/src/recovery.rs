//! Recovery from the permanent loss of a majority of the servers.

use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;

use allot_model::format;
use allot_raft::{Member, Recovery};
use allot_state::{Command, codec};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Turns the stopped server in `dir` into a cluster of one, keeping every entry of its log.
pub fn recover(dir: &Path, skip_ids: u32) -> anyhow::Result<Recovery> {
    let is_gone = |other: &Member| {
        other
            .peer_address
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .all(|address| TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_err())
    };
    // The cluster's version is not known until the log is replayed, and every release reads the first format.
    let command = codec::encode_command(format::FIRST, &Command::Recover { skip_ids })?;
    Ok(allot_raft::recover(dir, command.into(), is_gone)?)
}
