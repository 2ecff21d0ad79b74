//! Signatures that show that a caller has a private key, without sending the key.

use std::path::Path;
use std::sync::Arc;

use rustls::SignatureScheme;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use crate::pem::Pem;
use crate::{Error, provider};

const SCHEMES: [SignatureScheme; 5] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
    SignatureScheme::ED25519,
    SignatureScheme::RSA_PSS_SHA256,
];

#[derive(Clone)]
pub struct SigningKey(pub(crate) Arc<dyn rustls::sign::SigningKey>);

pub struct Proof {
    /// The signer's SubjectPublicKeyInfo, in DER.
    pub public_key: Vec<u8>,
    pub signature: Vec<u8>,
}

impl SigningKey {
    /// Reads a private key from a PEM file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let key = provider().key_provider.load_private_key(Pem::read(path)?.private_key()?);
        key.map(Self).map_err(|error| Error::in_file(path, error))
    }

    /// The key may have other uses, so `message` must start with a name for this one.
    pub fn sign(&self, message: &[u8]) -> Result<Proof, Error> {
        let unusable = || Error("a key of this kind cannot sign".into());
        let public_key = self.0.public_key().ok_or_else(unusable)?.to_vec();
        let signature = self.0.choose_scheme(&SCHEMES).ok_or_else(unusable)?.sign(message)?;
        Ok(Proof { public_key, signature })
    }
}

impl Proof {
    pub fn is_by(&self, key: &SigningKey, message: &[u8]) -> bool {
        key.0.public_key().is_some_and(|public_key| public_key[..] == self.public_key[..])
            && self.signs(message)
    }

    /// Whether the signer has the key of the first certificate in the file, or of the CA that issued it.
    pub fn is_by_holder_or_issuer_of(&self, cert: &Path, message: &[u8]) -> bool {
        let Ok((_, signer)) = SubjectPublicKeyInfo::from_der(&self.public_key) else { return false };
        let is_related = Pem::read(cert).ok().and_then(|file| {
            file.read_first(|cert| {
                cert.public_key().raw == signer.raw || cert.verify_signature(Some(&signer)).is_ok()
            })
        });
        is_related == Some(true) && self.signs(message)
    }

    fn signs(&self, message: &[u8]) -> bool {
        let Ok((_, signer)) = SubjectPublicKeyInfo::from_der(&self.public_key) else { return false };
        let mapping = provider().signature_verification_algorithms.mapping;
        // The first algorithm of a scheme is the one that TLS 1.3 means by it.
        let algorithms = mapping.iter().filter(|(scheme, _)| SCHEMES.contains(scheme));
        algorithms.filter_map(|(_, algorithms)| algorithms.first()).any(|algorithm| {
            algorithm.verify_signature(&signer.subject_public_key.data, message, &self.signature).is_ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::CertificateAuthority;

    #[test]
    fn a_proof_serves_for_one_message_and_one_certificate() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            std::fs::write(dir.path().join(name), text).unwrap();
            dir.path().join(name)
        };
        let sign = |key: &str| SigningKey::read(&write("key", key)).unwrap().sign(b"message").unwrap();
        let ca = CertificateAuthority::create().unwrap();
        let authority = CertificateAuthority::open(&ca).unwrap();
        let issue = || authority.issue(&["s1".into()], Duration::from_secs(60)).unwrap();
        let server = issue();
        let cert = write("s1.pem", &server.cert);
        for key in [&ca.key, &server.key] {
            assert!(sign(key).is_by_holder_or_issuer_of(&cert, b"message"));
            assert!(!sign(key).is_by_holder_or_issuer_of(&cert, b"another"));
        }
        for key in [issue().key, CertificateAuthority::create().unwrap().key] {
            assert!(!sign(&key).is_by_holder_or_issuer_of(&cert, b"message"));
            let mislabelled = Proof { signature: sign(&key).signature, ..sign(&ca.key) };
            assert!(!mislabelled.is_by_holder_or_issuer_of(&cert, b"message"));
        }
    }
}
