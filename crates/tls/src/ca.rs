//! A cluster's own certificate authority (CA).

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::ServerName;
use x509_parser::pem::Pem;

use crate::Error;

const CA_LIFETIME: Duration = Duration::from_secs(20 * 365 * 86_400);
/// Certificates are backdated, so that a machine whose clock is behind accepts a new one too.
const BACKDATING: Duration = Duration::from_secs(86_400);

/// A certificate and its key, in PEM.
pub struct CertAndKey {
    pub cert: String,
    pub key: String,
}

pub struct CertificateAuthority(Issuer<'static, KeyPair>);

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self(error.to_string())
    }
}

impl CertificateAuthority {
    pub fn create() -> Result<CertAndKey, Error> {
        let key = KeyPair::generate()?;
        // CAs with the same name are easily mistaken for each other, by people and by libraries.
        let suffix: String = key.der_bytes().iter().rev().take(4).map(|byte| format!("{byte:02x}")).collect();
        let mut params = params(&format!("Allot CA {suffix}"), Vec::new(), CA_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(CertAndKey { cert: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn open(own: &CertAndKey) -> Result<Self, Error> {
        let key = KeyPair::from_pem(&own.key).map_err(|_| Error("the key is not PKCS #8 in PEM".into()))?;
        let matches_key = |pem: &Pem| {
            pem.parse_x509().is_ok_and(|cert| cert.public_key().raw == key.subject_public_key_info())
        };
        let cert = Pem::iter_from_buffer(own.cert.as_bytes()).map_while(Result::ok).find(matches_key);
        let cert = cert.ok_or_else(|| Error("no certificate beside it is that of the key".into()))?;
        Ok(Self(Issuer::from_ca_cert_der(&cert.contents.into(), key)?))
    }

    /// Issues a certificate for a server that is reached by any of `hosts`, and that also connects to its peers.
    pub fn issue(&self, hosts: &[String], lifetime: Duration) -> Result<CertAndKey, Error> {
        let is_host = |host: &str| ServerName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok();
        if let Some(host) = hosts.iter().find(|host| !is_host(host)) {
            let message = format!("{host:?} is not a host's name or IP address; give no scheme or port");
            return Err(Error(message));
        }
        let key = KeyPair::generate()?;
        let mut params = params(hosts.first().map_or("", String::as_str), hosts.into(), lifetime)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(CertAndKey { cert: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

fn params(name: &str, hosts: Vec<String>, lifetime: Duration) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts)?;
    let now = SystemTime::now();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (now - BACKDATING).into();
    params.not_after = (now + lifetime.min(CA_LIFETIME)).into();
    Ok(params)
}
