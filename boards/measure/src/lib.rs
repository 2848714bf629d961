//! The heaps that `cargo qemu size` compares, each behind a critical section as firmware uses it.

#![no_std]

pub mod clock;
pub mod footprint;
#[cfg(feature = "timed-sections")]
pub mod masking;
mod subjects;

pub use subjects::{Framewright, Llff, Nothing, Subject, Talc, Tlsf, TwoBanks};
