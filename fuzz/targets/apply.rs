//! Checks that no command panics, or leaves a state that differs from its own snapshot.
//!
//! The input's first byte says how many of the golden commands to apply first. Commands follow, with
//! [`SEPARATOR`] between them.
#![no_main]

use std::sync::LazyLock;

use allot_model::{Timestamp, TokenHash, format};
use allot_state::{Command, EntryHeader, State, codec};

const SEPARATOR: u8 = 0xaa;

static STARTS: LazyLock<Vec<State>> = LazyLock::new(|| {
    let golden = include_str!("../../crates/state/golden/commands.v1.hex").lines();
    let golden = golden.map(|line| codec::decode_command(&hex::decode(line).unwrap()).unwrap());
    let bootstrap = Command::Bootstrap { admin: "admin".into(), token: TokenHash::of("admin") };
    let after = |state: &mut State, command| {
        apply(state, command);
        Some(state.clone())
    };
    [bootstrap].into_iter().chain(golden).scan(State::default(), after).collect()
});

fn apply(state: &mut State, command: Command) {
    let index = state.index() + 1;
    let _ = state.apply(EntryHeader { index, stamp: Timestamp(index * 1000) }, command, &mut Vec::new());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((start, commands)) = bytes.split_first() else { return };
    let mut state = STARTS[usize::from(*start) % STARTS.len()].clone();
    for command in commands.split(|byte| *byte == SEPARATOR).flat_map(codec::decode_command) {
        // A leader proposes only what the cluster's version can encode, and only versions that it supports.
        let is_unsupported = matches!(command, Command::RaiseVersion(version) if version > format::LATEST);
        if !is_unsupported && codec::encode_command(state.version(), &command).is_ok() {
            apply(&mut state, command);
        }
    }
    let mut snapshot = Vec::new();
    codec::write_snapshot(&state, &mut snapshot).unwrap();
    assert!(codec::read_snapshot(&mut &snapshot[..]).unwrap() == state, "the snapshot differs");
});
