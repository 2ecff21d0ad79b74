//! Readings of clocks. A time is kept as its offset from this server's monotonic clock, in milliseconds, so
//! that readings from different moments can be compared.

use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};

pub const TOLERANCE_MS: i64 = 2000;
/// A peer's reading is cut to the end of the year 9999, so that no sum of offsets overflows.
const LATEST_MS: u64 = 253_402_300_799_999;

/// Unlike `Instant`, this clock runs on while the machine is suspended.
pub fn monotonic_ms() -> i64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

/// Monotonic times can be compared for as long as this stays the same.
pub fn boot_id() -> Option<String> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}

pub fn wall_clock_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// The range in which a clock's offset lies. A slow answer gives a wider range, and never a wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub low: i64,
    pub high: i64,
}

impl Span {
    /// A clock showed `time_ms` at some moment between two monotonic times.
    pub fn read_between(time_ms: u64, before: i64, after: i64) -> Self {
        let time = time_ms.min(LATEST_MS) as i64;
        // Both clocks are rounded down to the millisecond.
        Self { low: time - after - 1, high: time - before + 1 }
    }

    pub fn of_wall_clock() -> Self {
        let before = monotonic_ms();
        let time_ms = wall_clock_ms();
        Self::read_between(time_ms, before, monotonic_ms())
    }

    pub fn middle(self) -> i64 {
        self.low.midpoint(self.high)
    }

    pub fn nearest_to(self, offset: i64) -> i64 {
        offset.min(self.high).max(self.low)
    }

    pub fn agrees_with(self, offset: i64) -> bool {
        (self.nearest_to(offset) - offset).abs() <= TOLERANCE_MS
    }
}

/// What one survey of the members found.
#[derive(Clone, Debug)]
pub struct Readings {
    /// The number of voters, whether or not they answered.
    pub voters: usize,
    /// This server's wall clock.
    pub own: Span,
    /// The wall clock of each voter that answered, including this server. Release 0.1 sends none.
    pub wall_clocks: Vec<Option<Span>>,
    /// The cluster time at the leader, if that is another server.
    pub leader: Option<Span>,
    /// The cluster time at any other voter that knows it.
    pub peer: Option<Span>,
}

impl Readings {
    pub fn new(voters: usize, own: Span) -> Self {
        Self { voters, own, wall_clocks: Vec::new(), leader: None, peer: None }
    }

    pub fn has_quorum(&self) -> bool {
        self.wall_clocks.len() > self.voters / 2
    }

    /// The range of times that no majority rules out: a majority of the clocks is at or after its start, and
    /// a majority is at or before its end. With three readings that is the median. With two, it is everything
    /// between them. A single clock is no majority, since nothing checks it.
    pub fn majority_range(&self) -> Option<Span> {
        let last_of_majority = (self.voters / 2).max(1);
        let (mut lows, mut highs): (Vec<_>, Vec<_>) =
            self.wall_clocks.iter().flatten().map(|clock| (clock.low, clock.high)).unzip();
        lows.sort_unstable_by(|a, b| b.cmp(a));
        highs.sort_unstable();
        Some(Span { low: *lows.get(last_of_majority)?, high: *highs.get(last_of_majority)? })
    }
}
