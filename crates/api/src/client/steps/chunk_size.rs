//! How many bytes one read or write of a step carries.

use std::time::Duration;

use crate::proto::STEP_CHUNK_BYTES;

const SMALLEST: usize = 4 << 10;
const FIRST: usize = 16 << 10;
/// All the steps of one stream read at most this much at once, and write as much. A server allows more than both.
const BYTES_FOR_ALL_STEPS: usize = 8 << 20;
/// On a slow network, larger chunks would delay the pings that show that the server is alive.
const SLOW: Duration = Duration::from_millis(500);

/// It grows while chunks are full and fast. An idle step asks for little, because a server reserves what a read asks
/// for while it waits.
pub struct ChunkSize(usize);

impl ChunkSize {
    pub fn new() -> Self {
        Self(FIRST)
    }

    /// The size of the next chunk, on a stream that has this many steps.
    pub fn among(&mut self, steps: usize) -> usize {
        self.0 = self.0.min(BYTES_FOR_ALL_STEPS / steps.max(1)).max(SMALLEST);
        self.0
    }

    pub fn record(&mut self, carried: usize, took: Duration) {
        self.0 = match carried {
            0 => SMALLEST,
            _ if took > SLOW => self.0 / 2,
            _ if carried >= self.0 => (self.0 * 2).min(STEP_CHUNK_BYTES),
            _ => self.0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_grow_only_while_they_are_full_and_fast() {
        let mut size = ChunkSize::new();
        for _ in 0..10 {
            let full = size.among(1);
            size.record(full, Duration::ZERO);
        }
        assert_eq!(size.among(1), STEP_CHUNK_BYTES);
        size.record(STEP_CHUNK_BYTES, SLOW * 2);
        assert_eq!(size.among(1), STEP_CHUNK_BYTES / 2);
        assert_eq!(size.among(512), BYTES_FOR_ALL_STEPS / 512);
        size.record(0, SLOW);
        assert_eq!(size.among(1), SMALLEST);
    }
}
