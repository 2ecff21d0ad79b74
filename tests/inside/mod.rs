//! Working inside running jobs.

mod credentials;
mod forwarding;
mod gangs;
mod input;
mod mpi;
mod ports;
mod recipes;
mod relay;
mod signals;
mod size;
mod steps;
mod terminals;
