//! Collects the keeper's dead children.

use allot_model::{End, Spent};

pub struct ChildExit {
    pub pid: i32,
    pub end: End,
    /// This includes the children that the process waited for. The peak is that of the largest single process.
    pub spent: Spent,
}

#[expect(unsafe_code)]
pub fn next() -> Option<ChildExit> {
    let mut status = 0;
    // SAFETY: all zeros are a valid `rusage`, and both pointers are to our own variables.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    let end = if libc::WIFSIGNALED(status) {
        End::Signalled(libc::WTERMSIG(status) as u8)
    } else {
        End::Exited(libc::WEXITSTATUS(status) as u8)
    };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let cpu_time_us = micros(usage.ru_utime) + micros(usage.ru_stime);
    let spent = Spent { cpu_time_us, run_time_us: 0, peak_memory: (usage.ru_maxrss as u64) << 10 };
    (pid > 0).then_some(ChildExit { pid, end, spent })
}
