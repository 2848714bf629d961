//! Readers for what users hand to the lab.
#![forbid(unsafe_code)]

pub mod capture;
pub mod dump;
pub mod events;
pub mod map;
pub mod size;
pub mod text;
mod trace;
