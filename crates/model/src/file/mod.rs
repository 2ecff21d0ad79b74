//! The TOML files that people write. These types are free to change; the ones they resolve into are stored.

mod job;
mod placement;
mod pools;
mod queue_settings;
mod queues;
mod reader;
mod selectors;
mod sweep;
mod write;

pub use job::{GroupDraft, JobDraft, Shipment};
pub use queues::{DEFAULT_QUEUE_FILE, QueueFile};
pub use reader::{ParseError, Table, Value, read};
pub use sweep::{LINE, ListFile};
