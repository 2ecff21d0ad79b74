//! What a server does when its disk fails it.

mod damaged;
mod full;
mod transfers;
