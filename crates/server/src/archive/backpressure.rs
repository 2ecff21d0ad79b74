//! Slows the busiest submitters while jobs finish faster than the archiver stores them. Without this, finished jobs
//! would pile up in the memory of a saturated server.

use std::time::Duration;

use allot_model::Name;
use allot_state::State;
use tokio::time::Instant;

use super::backlog::{FINISHED_JOBS, JOBS_IN_A_SEGMENT};
use crate::server::Server;

const MOST_FINISHED_JOBS: usize = FINISHED_JOBS + JOBS_IN_A_SEGMENT;
/// A user with fewer live jobs than this is not the cause, and never waits.
const BUSY_USERS_JOBS: usize = 16;
/// The blob store may be down, and submissions must go on meanwhile.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

fn is_archiver_behind(state: &State) -> bool {
    state.version() >= 2 && state.jobs().finished().len() > MOST_FINISHED_JOBS
}

impl Server {
    pub async fn wait_for_archiver(&self, submitter: &Name) {
        let mut states = self.states.clone();
        if states.borrow().jobs().live_count_of(submitter) < BUSY_USERS_JOBS {
            return;
        }
        let deadline = Instant::now() + LONGEST_WAIT;
        while is_archiver_behind(&states.borrow_and_update()) && self.next_state(&mut states, deadline).await
        {
        }
    }
}
