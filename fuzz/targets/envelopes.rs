//! Stored records are refused, or are read as something that is stored and read again unchanged.
//!
//! Snapshots are left out: they have no limit on their size, and are read only after their checksum has passed.
#![no_main]

use allot_state::codec;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(command) = codec::decode_command(bytes) {
        assert_eq!(codec::decode_command(&codec::encode_command(allot_model::format::LATEST, &command).unwrap()).unwrap(), command);
    }
    if let Ok(answer) = codec::decode_result(bytes) {
        assert_eq!(codec::decode_result(&codec::encode_result(allot_model::format::LATEST, &answer).unwrap()).unwrap(), answer);
    }
});
