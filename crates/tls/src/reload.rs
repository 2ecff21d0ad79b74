//! Reloads TLS settings when their files change.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::Error;
use crate::pem::Pem;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const NOTICE_DAYS: u64 = 30;

type Build<T> = Box<dyn Fn(&[Pem]) -> Result<T, Error> + Send + Sync>;

/// A `T` that is rebuilt when its files change. If the files are invalid, as they are halfway through a renewal, the
/// last good value stays in use.
pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    loaded: Mutex<Loaded<T>>,
}

struct Loaded<T> {
    value: Arc<T>,
    files: Vec<Pem>,
    checked_at: Instant,
    warned_at: Option<Instant>,
    /// The last error is kept so that it is logged only once.
    last_error: Option<String>,
}

impl<T> Reloading<T> {
    /// `build` gets the files in the order of `paths`.
    pub fn new(
        paths: &[&Path],
        build: impl Fn(&[Pem]) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let paths = Vec::from_iter(paths.iter().map(PathBuf::from));
        let files = read(&paths)?;
        let value = Arc::new(build(&files)?);
        let loaded = Loaded { value, files, checked_at: Instant::now(), warned_at: None, last_error: None };
        Ok(Arc::new(Self { paths, build: Box::new(build), loaded: Mutex::new(loaded) }))
    }

    pub fn current(&self) -> Arc<T> {
        let mut loaded = self.loaded.lock();
        if loaded.checked_at.elapsed() >= CHECK_INTERVAL {
            loaded.checked_at = Instant::now();
            let last_error = self.reload(&mut loaded).err().map(|Error(cause)| cause);
            if let Some(cause) = last_error.as_ref().filter(|_| last_error != loaded.last_error) {
                tracing::warn!("{cause}; the certificates from before stay in use");
            }
            loaded.last_error = last_error;
        }
        if loaded.warned_at.is_none_or(|time| time.elapsed() >= DAY) {
            loaded.warned_at = Some(Instant::now());
            loaded.files.iter().for_each(warn_of_expiry);
        }
        loaded.value.clone()
    }

    fn reload(&self, loaded: &mut Loaded<T>) -> Result<(), Error> {
        let files = read(&self.paths)?;
        if let Some((changed, _)) = files.iter().zip(&loaded.files).find(|(new, old)| new != old) {
            let is_worse = |(new, old): &(&Pem, &Pem)| new.is_out_of_date() && !old.is_out_of_date();
            if let Some((new, _)) = files.iter().zip(&loaded.files).find(is_worse) {
                return Err(Error::in_file(&new.path, "it has expired, or does not hold yet"));
            }
            loaded.value = Arc::new((self.build)(&files)?);
            tracing::info!("reloaded {}", changed.path.display());
            loaded.files = files;
            loaded.warned_at = None;
        }
        Ok(())
    }
}

impl<T> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.paths.fmt(f)
    }
}

fn read(paths: &[PathBuf]) -> Result<Vec<Pem>, Error> {
    paths.iter().map(|path| Pem::read(path)).collect()
}

fn warn_of_expiry(file: &Pem) {
    let days = |left: Duration| left.as_secs() / DAY.as_secs() + 1;
    match file.expiry().map(|end| end.duration_since(SystemTime::now()).map(days)) {
        Some(Ok(days @ ..=NOTICE_DAYS)) => tracing::warn!("{} expires within {days}d", file.path.display()),
        Some(Err(_)) => tracing::warn!("{} has expired", file.path.display()),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CertificateAuthority;

    #[test]
    fn an_expired_certificate_does_not_replace_a_good_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let authority = CertificateAuthority::create().unwrap();
        let issue = |lifetime| {
            let issued =
                CertificateAuthority::open(&authority).unwrap().issue(&["s1".into()], lifetime).unwrap();
            std::fs::write(&file, issued.cert).unwrap();
        };
        issue(DAY);
        let reloading = Reloading::new(&[file.path()], |_| Ok(())).unwrap();
        issue(Duration::ZERO);
        while !Pem::read(file.path()).unwrap().is_out_of_date() {
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(reloading.reload(&mut reloading.loaded.lock()).unwrap_err().0.contains("has expired"));
    }
}
