//! Starts that hang before the program runs.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use allot_model::End;

use crate::FOREVER;
use crate::node::Node;
use crate::server::task;

/// Until the result is dropped, the kernel blocks whoever opens the file, as a hung mount would.
#[expect(unsafe_code)]
fn hold_up(path: &std::path::Path) -> File {
    let file = File::open(path).unwrap();
    // Without an owner, the lease sends this process no SIGIO.
    for (command, argument) in [(libc::F_SETLEASE, libc::F_WRLCK), (libc::F_SETOWN, 0)] {
        // SAFETY: the descriptor is open, and each of these commands takes one integer.
        assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }, 0);
    }
    file
}

#[tokio::test]
async fn a_start_that_hangs_blocks_no_other_and_can_be_cancelled() {
    let (node, mut peer) = Node::connected().await;
    peer.run(&node.script(1, r"printf '#!/bin/sh\necho $ALLOT_JOB_ID >> $1\n' > slow; chmod +x slow")).await;
    let obstacle = hold_up(&node.path("slow"));
    let [program, log] = ["slow", "ran"].map(|name| node.path(name).to_str().unwrap().to_owned());
    let [cancelled, patient] = [2, 3].map(|job| task(job, &[&program, &log]));
    peer.change(&[&cancelled, &patient], &[]).await;
    peer.catch_up().await;
    assert_eq!(peer.run(&cancelled.stopped(End::Cancelled, FOREVER)).await, End::Cancelled);
    assert!(!peer.exits.contains_key(&patient.id));

    drop(obstacle);
    assert_eq!(peer.end_of(&patient).await, End::Exited(0));
    assert_eq!(fs::read_to_string(log).unwrap(), "3\n");
}
