//! How far a new process has come on its way to `exec`, in memory that it shares with the keeper.

use std::io;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

#[derive(Default)]
pub struct Progress {
    pub stage: AtomicUsize,
    /// The error of the stage, or zero.
    pub errno: AtomicI32,
    pub program_exists: AtomicBool,
}

pub enum Shared {
    /// For a child that shares all of the keeper's memory.
    Inline(Progress),
    /// For a child that has a copy of it.
    Mapped(Mapping),
}

pub struct Mapping(*mut Progress);

impl Shared {
    #[expect(unsafe_code)]
    pub fn mapped() -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping at an address that the kernel chooses disturbs nothing.
        let page = unsafe { libc::mmap(ptr::null_mut(), size_of::<Progress>(), access, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self::Mapped(Mapping(page.cast())))
    }
}

impl Deref for Shared {
    type Target = Progress;

    #[expect(unsafe_code)]
    fn deref(&self) -> &Progress {
        match self {
            Self::Inline(progress) => progress,
            // SAFETY: the page is mapped until `self` is dropped. It starts as zeros, which are valid atomics.
            Self::Mapped(Mapping(page)) => unsafe { &**page },
        }
    }
}

impl Drop for Mapping {
    #[expect(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `Shared::mapped` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.cast(), size_of::<Progress>()) };
    }
}
