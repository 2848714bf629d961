//! The free memory of one zone: a plain `&mut` data structure, with no lock, platform or `unsafe`.
//!
//! ```text
//! Pool ─┬─ FreeRuns      wholly free blocks, coalesced into runs and binned by length
//!       └─ SplitBlocks   partly used blocks, each with a FreeMap, binned by their longest free extent
//! ```
//!
//! No call here takes time in the size of memory. Each one looks at a fixed number of list members, and
//! works on at most 512 blocks.
#![forbid(unsafe_code)]

mod audit;
mod bins;
mod constraints;
mod free_map;
mod free_runs;
mod pool;
mod split;

pub(crate) use self::audit::{Finding, check};
pub(crate) use self::constraints::Constraints;
pub(crate) use self::pool::{Allocated, FreeLists, Pool};
pub(crate) use self::split::Singles;
