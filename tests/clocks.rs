//! Servers whose clocks are wrong.
