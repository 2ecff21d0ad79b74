//! Stops the attempt that is filling the node's disk, if another user needs the node.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use allot_model::{End, Resource, round_amount};

use super::{Report, Supervisor};
use crate::directory::Directory;
use crate::disk::Disk;
use crate::keeper::disk_usage::{self, Largest, Places};
use crate::tag::Tag;

/// How often the free space is read while an attempt runs.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How long the agent has to delete idle inputs, saved logs and unused homes, before an attempt is stopped.
const TIME_TO_FREE_SPACE: Duration = Duration::from_secs(2);
/// An attempt with this much of the disk is stopped without that wait, since little else could be deleted.
const OVERWHELMING_PERCENT: u64 = 75;
/// How long a task that came to a nearly full disk counts as being on the node. It may have failed at once.
const ARRIVAL_COUNTS_FOR: Duration = Duration::from_secs(5);
const RESERVE_BYTES: usize = 64 << 10;

pub struct Eviction {
    pub check_at: Instant,
    /// Since when the agent has had reason to delete all that it can.
    short_since: Option<Instant>,
    /// The result of the measurement that is under way, and when that was asked for.
    measurement: Option<(Receiver<Option<Largest>>, Instant)>,
    measure_at: Instant,
    /// The last two users whose tasks came to a nearly full disk. One of two differs from any attempt's.
    arrivals: Vec<(String, Instant)>,
    /// A file with no name, which is closed to make room for the line that tells a stopped attempt why.
    reserve: Option<File>,
}

impl Eviction {
    pub fn new(directory: &Directory) -> Self {
        let now = Instant::now();
        Self {
            check_at: now,
            short_since: None,
            measurement: None,
            measure_at: now,
            arrivals: Vec::new(),
            reserve: reserve(directory).ok(),
        }
    }

    pub fn release_reserve(&mut self) {
        self.reserve = None;
    }
}

fn reserve(directory: &Directory) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(directory.keeper())?;
    file.write_all(&[1; RESERVE_BYTES])?;
    Ok(file)
}

impl Supervisor {
    /// Call this before each start.
    pub fn note_arrival(&mut self, user: &str) {
        if self.attempts.is_empty() || !Disk::of(&self.directory.tasks()).is_nearly_full() {
            return;
        }
        let arrivals = &mut self.eviction.arrivals;
        arrivals.retain(|(other, _)| other != user);
        arrivals.insert(0, (user.into(), Instant::now()));
        arrivals.truncate(2);
    }

    pub(super) fn check_disk(&mut self, now: Instant) {
        if now < self.eviction.check_at {
            return;
        }
        let disk = Disk::of(&self.directory.tasks());
        let eviction = &mut self.eviction;
        eviction.check_at = now + CHECK_INTERVAL;
        let is_short = disk.lacking_headroom() > 0 || disk.is_nearly_full();
        eviction.short_since = eviction.short_since.or(Some(now)).filter(|_| is_short);
        if !is_short && eviction.reserve.is_none() {
            eviction.reserve = reserve(&self.directory).ok();
        }
        if let Some((result, asked_at)) = eviction.measurement.take() {
            match result.try_recv() {
                Err(TryRecvError::Empty) => eviction.measurement = Some((result, asked_at)),
                measured => {
                    // This leaves the thread that measures most of its time for removing files.
                    eviction.measure_at = now + now.saturating_duration_since(asked_at) * 3;
                    if let Ok(Some(largest)) = measured {
                        self.evict(&largest, &disk, now);
                    }
                }
            }
        } else if disk.is_nearly_full()
            && now >= eviction.measure_at
            && self.attempts.values().next().is_some_and(|any| self.has_user_other_than(&any.spec.user))
        {
            self.measure(disk, now);
        }
    }

    fn has_user_other_than(&self, user: &str) -> bool {
        let arrived = self.eviction.arrivals.iter().filter(|(_, at)| at.elapsed() < ARRIVAL_COUNTS_FOR);
        let running = self.attempts.values().map(|attempt| &attempt.spec.user);
        running.chain(arrived.map(|(other, _)| other)).any(|other| other != user)
    }

    fn measure(&mut self, disk: Disk, now: Instant) {
        let live = self.attempts.iter().map(|(tag, attempt)| Places {
            tag: Some(*tag),
            own: attempt.temp_dir.iter().cloned().chain([self.directory.work(attempt.id)]).collect(),
            home: self.isolation.shared_home(*tag),
            mounted: attempt.mounted.clone(),
        });
        // No running attempt is blamed for a disk that one has filled before it ended.
        let ended = self
            .scratch
            .unreleased()
            .map(|id| Places { own: vec![self.directory.work(id)], ..Places::default() });
        let places = Vec::from_iter(live.chain(ended));
        let tasks = self.directory.tasks();
        let (sender, result) = mpsc::channel();
        self.scratch.after_removals(move || {
            let _ = sender.send(disk_usage::largest(&places, &tasks, &disk));
        });
        self.eviction.measurement = Some((result, now));
    }

    fn evict(&mut self, largest: &Largest, disk: &Disk, now: Instant) {
        let Some((tag, attempt)) = largest.tag.and_then(|tag| Some((tag, self.attempts.get(&tag)?))) else {
            return;
        };
        let has_waited = self.eviction.short_since.is_some_and(|since| now >= since + TIME_TO_FREE_SPACE);
        let is_due = disk.is_nearly_full()
            && disk.is_substantial(largest.usage)
            && (has_waited || disk.percent_used_by(largest.usage) >= OVERWHELMING_PERCENT);
        if !is_due || attempt.is_evicted || !self.has_user_other_than(&attempt.spec.user) {
            return;
        }
        let note = format!(
            "the task was killed because it was filling the node's disk, which other users' tasks need: it had {} in {} \
             files in its directory, TMPDIR and home",
            round_amount(&Resource::Memory, largest.usage.bytes),
            largest.usage.inodes,
        );
        let mut victims = vec![tag];
        // The space in a home is freed only by deleting the home, which all of its user's tasks rely on.
        if let Some(home) = self.isolation.shared_home(tag).filter(|_| largest.is_mostly_home) {
            let shares_home = |other: &Tag| self.isolation.shared_home(*other).as_ref() == Some(&home);
            victims = self.attempts.keys().copied().filter(shares_home).collect();
            self.isolation.discard_home(home, &self.scratch);
        }
        for tag in victims {
            let Some(attempt) = self.attempts.get_mut(&tag) else { continue };
            attempt.is_evicted = true;
            attempt.note = Some(note.clone());
            // The servers of every release know this reason, and count it as the task's own failure.
            let end = attempt.end.unwrap_or(End::Signalled(libc::SIGKILL as u8));
            self.reports.push(Report::Warning(format!("attempt {}: {note}", attempt.id)));
            self.stop(tag, end, Some(Duration::ZERO));
        }
    }
}
