//! Keeps every blob of the shared cache on every server's disk, or in S3.
//!
//! The list of blobs is in the replicated state, and is called the index here. It says where each blob is. An upload
//! is [replicated](replication) to a majority, or [written to S3](objects), before it enters the index. The
//! [cache actor](cache_actor) then keeps each server's disk in step with the index, and the [mover] does so for S3.

mod cache_actor;
mod capacity;
mod mover;
mod objects;
mod orphans;
mod own_blobs;
mod reads;
mod repair;
mod replication;
mod scrub;

pub use cache_actor::CacheActor;
pub use capacity::measure_capacity;
pub use mover::move_while_leading;
pub use objects::missing_store_setting;
