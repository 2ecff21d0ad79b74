//! A key, and AES-256-GCM with it.

use allot_model::Digest;
use allot_state::Ciphertext;
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::error::Unspecified;

pub const KEY_BYTES: usize = 32;
const ID_PREFIX: &[u8] = b"allot secrets key\0";

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// A hash of the key, which the state may contain.
    pub id: Digest,
    pub bytes: [u8; KEY_BYTES],
}

impl Key {
    pub fn new(bytes: [u8; KEY_BYTES]) -> Self {
        Self { id: Digest::of(&[ID_PREFIX, &bytes[..]].concat()), bytes }
    }

    pub fn generate() -> Result<Self, Unspecified> {
        let mut bytes = [0; KEY_BYTES];
        aws_lc_rs::rand::fill(&mut bytes)?;
        Ok(Self::new(bytes))
    }

    /// The ciphertext is a random nonce, the encrypted value and the tag. This is a stored format.
    pub fn encrypt(&self, user: &str, name: &str, value: &[u8]) -> Result<Ciphertext, Unspecified> {
        let mut sealed = value.to_vec();
        let nonce = self.cipher()?.seal_in_place_append_tag(associated_data(user, name), &mut sealed)?;
        let nonce: &[u8; NONCE_LEN] = nonce.as_ref();
        Ok(Ciphertext { key: self.id, bytes: [&nonce[..], &sealed[..]].concat().into() })
    }

    pub fn decrypt(&self, user: &str, name: &str, value: &Ciphertext) -> Result<Vec<u8>, Unspecified> {
        let (nonce, sealed) = value.bytes.split_first_chunk::<NONCE_LEN>().ok_or(Unspecified)?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut sealed = sealed.to_vec();
        Ok(self.cipher()?.open_in_place(nonce, associated_data(user, name), &mut sealed)?.to_vec())
    }

    fn cipher(&self) -> Result<RandomizedNonceKey, Unspecified> {
        RandomizedNonceKey::new(&AES_256_GCM, &self.bytes)
    }
}

/// Binds a ciphertext to its owner and name, so that an edited backup cannot give it to another user.
fn associated_data(user: &str, name: &str) -> Aad<String> {
    Aad::from(format!("{user}\0{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_owner_name_and_bytes_decrypt() {
        let key = Key::generate().unwrap();
        let value = key.encrypt("ana", "A", b"hunter2").unwrap();
        assert_eq!(key.decrypt("ana", "A", &value).unwrap(), b"hunter2");
        assert_ne!(key.encrypt("ana", "A", b"hunter2").unwrap(), value);
        assert!(Key::generate().unwrap().decrypt("ana", "A", &value).is_err());
        for (user, name) in [("bo", "A"), ("ana", "B"), ("an", "aA")] {
            assert!(key.decrypt(user, name, &value).is_err());
        }
        for at in 0..value.bytes.len() {
            let mut changed = value.bytes.to_vec();
            changed[at] ^= 1;
            for bytes in [&changed[..], &value.bytes[..at]] {
                assert!(key.decrypt("ana", "A", &Ciphertext { key: key.id, bytes: bytes.into() }).is_err());
            }
        }
    }
}
