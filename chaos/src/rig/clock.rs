//! One process's wall clock, faked by libfaketime. Its monotonic clock stays true.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rustix::process::Pid;

pub struct Clock {
    library: PathBuf,
    file: PathBuf,
}

impl Clock {
    /// Returns `None` if libfaketime is not installed.
    pub fn new(file: PathBuf) -> Result<Option<Self>> {
        let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = [&debian, "/usr/lib64", "/usr/lib", "/usr/local/lib"].into_iter();
        let mut libraries = folders.map(|folder| PathBuf::from(folder).join("faketime/libfaketimeMT.so.1"));
        let clock = libraries.find(|library| library.exists()).map(|library| Self { library, file });
        if let Some(clock) = &clock {
            clock.shift(0)?;
        }
        Ok(clock)
    }

    pub fn variables(&self) -> [(String, String); 5] {
        [
            ("LD_PRELOAD", &*self.library.to_string_lossy()),
            ("FAKETIME_TIMESTAMP_FILE", &self.file.to_string_lossy()),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("NO_FAKE_STAT", "1"),
        ]
        .map(|(name, value)| (name.into(), value.into()))
    }

    /// Sets the clock this far from the true time. The process notices within two seconds.
    pub fn shift(&self, minutes: i32) -> Result<()> {
        let staged = self.file.with_extension("staged");
        fs::write(&staged, format!("{minutes:+}m\n"))?;
        Ok(fs::rename(staged, &self.file)?)
    }

    /// Removes the shared memory that libfaketime leaves behind when its process is killed.
    pub fn clean_up_after(pid: Pid) {
        for name in ["faketime_shm", "sem.faketime_sem"] {
            let _ = fs::remove_file(format!("/dev/shm/{name}_{}", pid.as_raw_nonzero()));
        }
    }
}
