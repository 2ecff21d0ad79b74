//! The protocol between servers, which `proto/peer.proto` defines, and its client side. The server side is in
//! `service`.

mod client;
mod dialer;
mod network;
pub mod transfer;
mod wire;

use std::time::Duration;

pub use self::client::{Failure, Peer, Peers, Traffic, endpoint};
pub use self::dialer::is_own_user_or_root;
pub use self::network::Network;

#[allow(unused_qualifications, reason = "generated")]
pub mod proto {
    tonic::include_proto!("allot.peer.v1");
}

/// The metadata keys that name a call's cluster and its recipient.
pub const CLUSTER_KEY: &str = "allot-cluster";
pub const SERVER_KEY: &str = "allot-server";

/// A connection that is silent for this long is pinged, and is dropped if the ping gets no answer. That ends
/// the calls to a frozen peer. It also avoids waiting for TCP's ever slower retransmissions after a network
/// partition has healed.
pub const PING_AFTER: Duration = Duration::from_secs(1);
pub const PING_TIMEOUT: Duration = Duration::from_secs(2);
