//! MPI in gangs. This crate knows nothing of the servers, the agent or the keeper.
//!
//! - [`Setup`] is the variables and files that a gang's member gets.
//! - [`pmi`] serves an MPICH program that runs directly, as one rank in each member.
//! - [`launcher`] takes the place of ssh for `mpirun` and `mpiexec`, which run in the leader.

pub mod launcher;
pub mod pmi;
mod setup;
mod slots;

pub use setup::{Peer, Setup, VARIABLES_FOR_ROOT, variables_alone};
