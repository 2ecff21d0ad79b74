//! Keeps a copy of every blob of the shared cache on every server.
//!
//! The list of blobs is in the replicated state, and is called the index here. An upload is [replicated](replication)
//! to a majority before it enters the index. The [cache actor](cache_actor) then keeps each server's disk in step with
//! the index.

mod cache_actor;
mod own_blobs;
mod reads;
mod repair;
mod replication;
mod scrub;

pub use cache_actor::CacheActor;
