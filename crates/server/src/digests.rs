//! The digests of this server's state at recent consistency checks.

use std::collections::VecDeque;

use allot_model::Digest;
use allot_state::{State, codec};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::watch;

const KEPT: usize = 8;

/// A digest that is computed when it is first awaited. Until then it keeps its copy of the state in memory.
type LazyDigest = Shared<BoxFuture<'static, Option<Digest>>>;

/// The latest consistency checks, newest first, each with its log index.
#[derive(Clone, Default)]
pub struct ConsistencyChecks(pub watch::Sender<VecDeque<(u64, LazyDigest)>>);

impl ConsistencyChecks {
    /// This is called on the thread that applies the log, so it only takes a cheap copy of the state.
    pub fn add(&self, state: &State) {
        let index = state.index();
        let state = state.clone();
        let digest =
            async move { tokio::task::spawn_blocking(move || codec::digest(&state).ok()).await.ok()? };
        self.0.send_modify(|kept| {
            kept.push_front((index, digest.boxed().shared()));
            kept.truncate(KEPT);
        });
    }

    /// Waits until this server has applied `index`. `None` if it has no digest for that entry.
    pub async fn digest(&self, index: u64) -> Option<Digest> {
        let mut kept = self.0.subscribe();
        let reached = |kept: &VecDeque<(u64, _)>| kept.front().is_some_and(|(newest, _)| *newest >= index);
        let digest = kept.wait_for(reached).await.ok()?.iter().find(|(at, _)| *at == index)?.1.clone();
        digest.await
    }

    pub fn newest(&self) -> Option<u64> {
        self.0.borrow().front().map(|(index, _)| *index)
    }
}
