//! The states that adapters have been sent, which let a server send an adapter only what has changed since.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::Name;
use allot_state::State;
use parking_lot::Mutex;

const KEPT_FOR: Duration = Duration::from_secs(60);

/// Each adapter has at most two states: the one that it last knew, and the one that it was last sent. An adapter
/// that knows any other version is sent everything.
#[derive(Default)]
pub struct AdapterVersions(Mutex<HashMap<Name, Versions>>);

type Versions = (Instant, Vec<Arc<State>>);

impl AdapterVersions {
    /// A version is a restore epoch and an index.
    pub fn find(&self, adapter: &Name, version: (u64, u64)) -> Option<Arc<State>> {
        self.0.lock().get(adapter)?.1.iter().find(|state| (state.epoch(), state.index()) == version).cloned()
    }

    pub fn replace(&self, adapter: Name, states: Vec<Arc<State>>) {
        self.0.lock().insert(adapter, (Instant::now(), states));
    }

    pub fn forget_old(&self) {
        self.0.lock().retain(|_, (since, _)| since.elapsed() < KEPT_FOR);
    }
}
