//! Keepers that hang, and nodes whose disks fill.
