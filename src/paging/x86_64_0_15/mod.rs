//! Page tables through version 0.15 of the `x86_64` crate.
//!
//! `&Frames` is a `FrameAllocator` and a `FrameDeallocator` at all three page sizes, and a
//! [`Batch`](super::Batch) is a `FrameDeallocator` for the tables that `CleanUp` unlinks. `Regions`
//! works on whole ranges. Nothing here compacts, since the caller may hold the page-table lock that
//! a move needs. The platform's frames must be 4 KiB. `Regions` does not support that crate's
//! `memory_encryption` feature, which turns an address bit into a flag.

#[cfg(target_pointer_width = "64")]
mod backing;
#[cfg(target_arch = "x86_64")]
mod cpu;
#[cfg(target_pointer_width = "64")]
mod error;
mod frame_traits;
#[cfg(target_pointer_width = "64")]
mod regions;
#[cfg(target_pointer_width = "64")]
mod split;
#[cfg(target_pointer_width = "64")]
mod tables;
#[cfg(target_pointer_width = "64")]
mod walk;

#[cfg(target_arch = "x86_64")]
pub use cpu::{LocalTlb, page_sizes};
#[cfg(all(target_arch = "x86_64", target_pointer_width = "64"))]
pub(crate) use walk::unlink_table;
#[cfg(target_pointer_width = "64")]
pub use {
    backing::{Backing, Ownership, PageCounts},
    error::MapError,
    regions::Regions,
    tables::PageTables,
};
