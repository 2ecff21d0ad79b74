//! Signals that are sent to tasks, on request or ahead of a stop.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::quantity::check_duration;
use crate::text::string_enum;
use crate::{Invalid, format_duration, nearest, parse_duration};

/// The names of the signals from 1 on. Linux numbers them so on x86, Arm, POWER, RISC-V and s390.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
/// The last of the real-time signals, which have no names.
const HIGHEST: u8 = 64;

/// A signal, by its number on Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub u8);

impl Signal {
    pub const HUP: Self = Self(1);
    pub const INT: Self = Self(2);
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);
    pub const CONT: Self = Self(18);
    pub const STOP: Self = Self(19);

    pub fn new(number: u32) -> Result<Self, Invalid> {
        let valid = u8::try_from(number).ok().filter(|number| (1..=HIGHEST).contains(number));
        valid
            .map(Self)
            .ok_or_else(|| Invalid(format!("there is no signal {number}; they run from 1 to {HIGHEST}")))
    }

    /// The name without `SIG`.
    fn name(self) -> Option<&'static str> {
        NAMES.get(usize::from(self.0).checked_sub(1)?).copied()
    }
}

/// Reads `USR1`, `SIGUSR1` or `10`, in any letter case.
impl FromStr for Signal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if let Ok(number) = text.parse() {
            return Self::new(number);
        }
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let known = NAMES.iter().zip(1..).find(|(known, _)| **known == name);
        known.map(|(_, number)| Self(number)).ok_or_else(|| {
            let nearest = nearest(name, NAMES).unwrap_or("USR1");
            Invalid(format!("{text:?} is not a signal; give a number, or a name such as {nearest}"))
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

string_enum! {
    /// Which of an attempt's processes get a signal.
    #[derive(Default, Deserialize)]
    SignalTarget {
        /// The task's first process.
        #[default]
        Task = "task",
        /// The steps, and not the first process.
        Steps = "steps",
        /// Every process of the attempt.
        All = "all",
    }
}

/// A signal that tells a task to save its work: it comes before the time limit, and at a preemption or a drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EarlySignal {
    pub signal: Signal,
    /// How long before the time limit it is sent.
    pub before: Duration,
    pub to: SignalTarget,
}

impl EarlySignal {
    pub const DEFAULT_BEFORE: Duration = Duration::from_secs(60);

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        Signal::new(self.signal.0.into())?;
        require!(
            ![Signal::KILL, Signal::STOP].contains(&self.signal),
            "{} cannot be caught, so it cannot warn a task; use one such as USR1",
            self.signal
        );
        require!(
            self.before >= Duration::from_millis(1),
            "the signal must come some time before the limit, as in USR1@60s"
        );
        check_duration("the time from the signal to the limit", self.before)
    }
}

/// Reads `USR1`, `USR1@60s` or `all:USR1@60s`.
impl FromStr for EarlySignal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (target, before) =
            text.split_once('@').map_or((text, None), |(target, time)| (target, Some(time)));
        let (to, signal) = target.split_once(':').unwrap_or((SignalTarget::Task.as_str(), target));
        let early = Self {
            signal: signal.parse()?,
            before: before.map_or(Ok(Self::DEFAULT_BEFORE), parse_duration)?,
            to: to.trim().parse()?,
        };
        early.check().map(|()| early)
    }
}

impl fmt::Display for EarlySignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.to != SignalTarget::Task {
            write!(f, "{}:", self.to)?;
        }
        match self.signal.name() {
            Some(name) => f.write_str(name)?,
            None => write!(f, "{}", self.signal.0)?,
        }
        write!(f, "@{}", format_duration(self.before))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_by_name_or_number() {
        for text in ["USR1", "sigusr1", "SIGUSR1", " 10"] {
            assert_eq!(text.parse(), Ok(Signal(10)), "{text}");
        }
        let named =
            ["HUP", "INT", "KILL", "TERM", "CONT", "STOP"].map(|name| name.parse::<Signal>().unwrap());
        assert_eq!(named, [Signal::HUP, Signal::INT, Signal::KILL, Signal::TERM, Signal::CONT, Signal::STOP]);
        assert_eq!([Signal(31), Signal(40)].map(|signal| signal.to_string()), ["SIGSYS", "signal 40"]);
        for text in ["", "0", "65", "266", "-9", "SIG", "USR3"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_early_signal_prints_as_it_is_read() {
        for (text, printed) in
            [("usr1", "USR1@1m"), ("all:SIGINT@5s", "all:INT@5s"), ("steps:40@2h", "steps:40@2h")]
        {
            let early: EarlySignal = text.parse().unwrap();
            assert_eq!((early.to_string().as_str(), printed.parse()), (printed, Ok(early)));
        }
        for text in ["KILL@5s", "STOP", "USR1@0s", "USR1@", "B:USR1@5s", "@5s"] {
            assert!(text.parse::<EarlySignal>().is_err(), "{text}");
        }
    }
}
