//! What a server does when its disk fails it.

mod damaged;
mod eviction;
mod full;
mod transfers;
