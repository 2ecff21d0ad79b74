//! MPI in gangs.
