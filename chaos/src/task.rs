//! The program that every job runs. It records when it is alive, so that the checker need not trust the
//! servers.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use allot_model::Digest;
use anyhow::{Context, Result};
use sha2::{Digest as _, Sha256};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, interval, sleep_until};

use crate::history::{Mark, Origin, Record, Recorder, Step, now};

pub const INPUT: &str = "input";
pub const OUTPUT: &str = "output";
const BEAT: Duration = Duration::from_millis(200);
/// A task runs on this long after SIGTERM, so that resources which are reassigned too early show as an
/// overlap.
const LINGER: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Task {
    history: PathBuf,
    job: String,
    millis: u64,
}

/// Returns the text that an attempt prints, and also writes as its output.
pub fn text(job: &str, index: u32, attempt: u32) -> String {
    (1..=3).map(|line| format!("{job}.{index}.{attempt} line {line}\n")).collect()
}

pub fn checksum(bytes: &[u8]) -> Digest {
    Digest(Sha256::digest(bytes).into())
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).with_context(|| format!("no valid {name}"))
}

impl Task {
    pub fn run(&self) -> Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.live())
    }

    async fn live(&self) -> Result<()> {
        let mut terminations = signal(SignalKind::terminate())?;
        let recorder = Recorder::open(&self.history)?;
        let process = rand::random();
        let mark = |step| recorder.record(Record::Mark(Mark { at: now(), process, step }));
        let origin = Origin {
            job: self.job.clone(),
            id: variable("ALLOT_JOB_ID")?,
            index: variable("ALLOT_TASK_INDEX")?,
            attempt: variable("ALLOT_ATTEMPT")?,
            node: variable("ALLOT_NODE")?,
            input: fs::read(INPUT).ok().map(|bytes| checksum(&bytes).to_string()),
        };
        let text = text(&self.job, origin.index, origin.attempt);
        mark(Step::Start(origin));
        std::io::stdout().write_all(text.as_bytes())?;
        fs::write(OUTPUT, text)?;

        let mut end = Instant::now() + Duration::from_millis(self.millis);
        let mut terminated = false;
        let mut beats = interval(BEAT);
        loop {
            tokio::select! {
                () = sleep_until(end) => break,
                _ = beats.tick() => mark(Step::Alive),
                _ = terminations.recv(), if !terminated => {
                    mark(Step::Terminated);
                    end = Instant::now() + LINGER;
                    terminated = true;
                }
            }
        }
        mark(if terminated { Step::Alive } else { Step::Done });
        anyhow::ensure!(!terminated, "terminated");
        Ok(())
    }
}
