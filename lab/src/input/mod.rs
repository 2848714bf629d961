//! Readers for what users hand to the lab.
#![forbid(unsafe_code)]

pub mod text;
pub mod trace;
