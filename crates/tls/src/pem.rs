//! Reads certificates and keys from PEM files.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_parser::prelude::{GeneralName, X509Certificate};

use crate::Error;

/// This is several times the size of a system's whole CA bundle.
const FILE_BYTES: u64 = 2 << 20;

#[derive(PartialEq)]
pub struct Pem {
    pub path: PathBuf,
    bytes: Vec<u8>,
}

impl Pem {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Error(format!("cannot read {}: {error}", path.display())))?;
        if bytes.len() as u64 > FILE_BYTES {
            return Err(Error::in_file(path, format!("larger than the limit of {} MiB", FILE_BYTES >> 20)));
        }
        Ok(Self { path: path.into(), bytes })
    }

    fn text(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes)
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        PrivateKeyDer::from_pem_slice(self.text())
            .map_err(|_| Error::in_file(&self.path, "not a private key in PEM, or one with a passphrase"))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let all = CertificateDer::pem_slice_iter(self.text()).collect::<Result<Vec<_>, _>>().ok();
        all.filter(|all| !all.is_empty())
            .ok_or_else(|| Error::in_file(&self.path, "not a certificate in PEM"))
    }

    pub fn roots(&self) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| Error::in_file(&self.path, error))?;
        }
        Ok(roots)
    }

    pub fn with_key(&self, key: &Self) -> Result<Arc<SingleCertAndKey>, Error> {
        let secret = key.private_key()?;
        match CertifiedKey::from_der(self.certificates()?, secret, &crate::provider()) {
            Ok(certified) => Ok(Arc::new(certified.into())),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(Error::in_file(&key.path, format_args!("not the key of {}", self.path.display())))
            }
            Err(error) => Err(Error::in_file(&self.path, error)),
        }
    }

    /// Returns when the file's first certificate expires.
    pub fn expiry(&self) -> Option<SystemTime> {
        let seconds = self.read_first(|first| first.validity().not_after.timestamp())?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().ok()?))
    }

    /// Whether the file starts with a server's certificate that has expired or is not valid yet.
    pub fn is_out_of_date(&self) -> bool {
        self.read_first(|first| !first.is_ca() && !first.validity().is_valid()).unwrap_or(false)
    }

    pub fn read_first<T>(&self, read: impl FnOnce(&X509Certificate) -> T) -> Option<T> {
        let all = self.certificates().ok()?;
        Some(read(&x509_parser::parse_x509_certificate(all.first()?).ok()?.1))
    }
}

/// Returns the host names and addresses that the first certificate at `path` is valid for. The list is empty if there
/// is no such certificate.
pub fn hosts_in(path: &Path) -> Vec<String> {
    let host = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            Some(address.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    };
    let hosts = |first: &X509Certificate| {
        Some(first.subject_alternative_name().ok()??.value.general_names.iter().filter_map(host).collect())
    };
    Pem::read(path).ok().and_then(|file| file.read_first(hosts)?).unwrap_or_default()
}
