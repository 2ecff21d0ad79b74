//! System calls for a child that shares the keeper's memory while the keeper runs. The C library's wrappers would
//! overwrite the keeper's `errno`. Like rustix, which lacks these few calls, this module bypasses them.

use std::ffi::c_long;

use rustix::io::{Errno, Result};

/// Whether [`syscall`] leaves `errno` alone on this architecture. If not, the keeper must sleep while a child uses it.
pub const SPARES_ERRNO: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// # Safety
///
/// The arguments must be valid for the call.
#[expect(unsafe_code)]
pub unsafe fn syscall(number: c_long, [first, second, third, fourth]: [usize; 4]) -> Result<()> {
    let result: c_long;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these are the registers that the kernel reads and writes. The caller vouches for the arguments.
    unsafe {
        std::arch::asm!(
            "syscall", inlateout("rax") number => result,
            in("rdi") first, in("rsi") second, in("rdx") third, in("r10") fourth,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: these are the registers that the kernel reads and writes. The caller vouches for the arguments.
    unsafe {
        std::arch::asm!(
            "svc 0", in("x8") number, inlateout("x0") first => result,
            in("x1") second, in("x2") third, in("x3") fourth, options(nostack),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        result = match libc::syscall(number, first, second, third, fourth) {
            -1 => -c_long::from(nix::errno::Errno::last_raw()),
            value => value,
        };
    }
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(()),
    }
}
