//! Checks that a stored record is either refused, or decodes to a value that survives being encoded and
//! decoded again.
//!
//! Snapshots are left out: they have no limit on their size, and are read only after their checksum has
//! passed.
#![no_main]

use allot_model::format::LATEST;
use allot_state::codec;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(command) = codec::decode_command(bytes) {
        assert_eq!(
            codec::decode_command(&codec::encode_command(LATEST, &command).unwrap()).unwrap(),
            command
        );
    }
    if let Ok(result) = codec::decode_result(bytes) {
        assert_eq!(codec::decode_result(&codec::encode_result(LATEST, &result).unwrap()).unwrap(), result);
    }
});
