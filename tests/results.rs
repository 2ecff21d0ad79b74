//! Outputs that must be whole, or else fail their task.
