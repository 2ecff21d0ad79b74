//! A state machine that records every proposal.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use allot_raft::StateMachine;
use bytes::Bytes;

pub const FAIL: &str = "fail";
pub const PANIC: &str = "panic";

/// What a journal has published.
#[derive(Clone, Default)]
pub struct View {
    pub index: u64,
    pub proposals: Vec<Bytes>,
    pub restores: usize,
}

#[derive(Default)]
pub struct Journal {
    proposals: Vec<Bytes>,
    restores: usize,
    pub view: Arc<Mutex<View>>,
}

/// The position in the journal that a reply names.
pub fn position(reply: &Bytes) -> usize {
    std::str::from_utf8(reply).unwrap().parse().unwrap()
}

impl StateMachine for Journal {
    fn apply(&mut self, _: u64, time_ms: u64, proposals: &[Bytes]) -> io::Result<Vec<Bytes>> {
        assert!(time_ms > 1_600_000_000_000, "entries carry the time");
        let record = |proposal: &Bytes| {
            assert!(proposal != PANIC, "told to");
            if proposal == FAIL {
                return Err(io::Error::other("unknown command"));
            }
            self.proposals.push(proposal.clone());
            Ok((self.proposals.len() - 1).to_string().into())
        };
        proposals.iter().map(record).collect()
    }

    fn publish(&mut self, index: u64) {
        let mut view = self.view.lock().unwrap();
        assert!(index >= view.index);
        *view = View { index, proposals: self.proposals.clone(), restores: self.restores };
    }

    fn snapshot(&self) -> Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send> {
        let proposals = self.proposals.clone();
        Box::new(move |out| {
            proposals.iter().try_for_each(|proposal| {
                out.write_all(&(proposal.len() as u32).to_le_bytes())?;
                out.write_all(proposal)
            })
        })
    }

    fn restore(&mut self, _: u64, from: &mut dyn Read) -> io::Result<()> {
        let mut bytes = Vec::new();
        from.read_to_end(&mut bytes)?;
        let mut rest = Bytes::from(bytes);
        self.proposals.clear();
        while !rest.is_empty() {
            let length = bytes::Buf::get_u32_le(&mut rest);
            self.proposals.push(rest.split_to(length as usize));
        }
        self.restores += 1;
        Ok(())
    }
}
