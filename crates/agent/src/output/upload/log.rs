//! What the agent knows of one attempt's log.

use allot_api::proto;
use allot_model::AttemptId;

use super::pack::Goal;
use super::queue::{Owner, Queue};

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// More may be written.
    Open,
    /// The whole log was sent with the exit. It is in the cluster if the exit is.
    Inline,
    /// Nothing more will be written, and some is still to be uploaded.
    Ended,
    /// Nothing is left to upload.
    Done,
}

pub struct Log {
    pub id: AttemptId,
    pub owner: Owner,
    pub stage: Stage,
    /// The cluster has each stream up to this offset.
    pub saved: [u64; 2],
    /// What the next upload of an open log is for.
    pub goal: Goal,
    /// Whether the log is in a queue or in an upload.
    pub is_busy: bool,
    /// Whether the attempt has started since the running attempts were last checked.
    pub is_new: bool,
    /// Whether the keeper has been told to forget the attempt.
    pub is_forgotten: bool,
    /// Whether the attempt has a marker on disk.
    pub is_marked: bool,
    /// The exit, while it waits for the upload or for room in a heartbeat.
    pub exit: Option<proto::Exit>,
    /// An exit waits for the upload only once.
    pub has_waited: bool,
    pub read_errors: u32,
}

impl Log {
    pub fn new(id: AttemptId) -> Self {
        Self {
            id,
            owner: Owner::Job(id.task.job),
            stage: Stage::Open,
            saved: [0; 2],
            goal: Goal::IfPiledUp,
            is_busy: false,
            is_new: true,
            is_forgotten: false,
            is_marked: false,
            exit: None,
            has_waited: false,
            read_errors: 0,
        }
    }

    pub fn enqueue(&mut self, queue: &mut Queue) {
        if !std::mem::replace(&mut self.is_busy, true) {
            queue.of(&self.owner).push_back(self.id);
        }
    }

    /// Makes a goal that was not met the next upload's, unless another interval has passed meanwhile.
    pub fn keep_goal(&mut self, goal: Goal) {
        if self.goal == Goal::IfPiledUp && goal != Goal::End {
            self.goal = goal;
        }
    }
}
