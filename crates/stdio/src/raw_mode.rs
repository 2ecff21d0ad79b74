//! Puts the user's terminal in raw mode, and restores it however the program ends.

use std::ffi::c_int;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// The signals that end a program without unwinding, less those that [`RawMode`]'s owner catches. Every real-time
/// signal does so too.
const FATAL_SIGNALS: [c_int; 18] = [
    libc::SIGABRT,
    libc::SIGALRM,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGIO,
    libc::SIGPROF,
    libc::SIGPWR,
    libc::SIGQUIT,
    libc::SIGSEGV,
    libc::SIGSTKFLT,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGVTALRM,
    libc::SIGXCPU,
    libc::SIGXFSZ,
];

// These are static because a signal handler and the panic hook read them.
static ORIGINAL: OnceLock<Termios> = OnceLock::new();
static IS_RAW: AtomicBool = AtomicBool::new(false);

/// Keeps the terminal on standard input in raw mode until it is dropped, the program panics, or a signal
/// kills the program. Its owner must catch SIGINT, SIGTERM and SIGHUP, and drop it on them.
pub(crate) struct RawMode {
    raw: Termios,
}

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let mut raw = tcgetattr(stdin())?;
        if ORIGINAL.set(raw.clone()).is_ok() {
            restore_at_death()?;
        }
        raw.make_raw();
        let mode = Self { raw };
        mode.apply()?;
        Ok(mode)
    }

    /// Sets raw mode again, since a shell changes the mode when it stops a program.
    pub fn apply(&self) -> io::Result<()> {
        IS_RAW.store(true, SeqCst);
        Ok(tcsetattr(stdin(), OptionalActions::Now, &self.raw)?)
    }

    /// Gives the terminal back to the user's shell, and returns once the program is continued.
    pub fn suspend(&self) -> io::Result<()> {
        restore();
        signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)?;
        self.apply()
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

/// Whether the terminal is in raw mode, in which a line must end with a carriage return too.
pub fn is_raw() -> bool {
    IS_RAW.load(SeqCst)
}

fn restore() {
    if IS_RAW.swap(false, SeqCst)
        && let Some(original) = ORIGINAL.get()
    {
        // This fails only if the terminal has gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, original);
    }
}

#[allow(unsafe_code)]
fn restore_at_death() -> io::Result<()> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore();
        report(panic);
    }));
    // signal-hook takes neither the signals of a crash nor those whose default action it does not know.
    for signal in FATAL_SIGNALS.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // SAFETY: Zeroes are a valid `sigaction`. The handler is async-signal-safe, since it only reads atomics,
        // makes one ioctl and raises a signal.
        let outcome = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = restore_and_die as extern "C" fn(c_int) as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut())
        };
        if outcome != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// The signal has its default action again by now.
extern "C" fn restore_and_die(signal: c_int) {
    restore();
    let _ = signal_hook::low_level::raise(signal);
}
