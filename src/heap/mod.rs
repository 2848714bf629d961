//! The kernel heap: three tiers over the frames, and a boot heap for the time before them.
//!
//! | request | tier | lives in |
//! |---|---|---|
//! | up to 1 KiB | `small` | a slot of a slab |
//! | whole frames, or from 128 KiB | `large` | a run of frames |
//! | the rest | `medium` | a chunk of a span of frames |
//!
//! A request is routed by its layout. A free or a resize is routed by its address, through the tag of
//! its frame, because a block stays in its tier when it is resized in place or was served by another
//! tier while memory was short.

mod boot;
mod chunk_class;
mod free_lists;
mod large;
mod mailbox;
mod medium;
mod route;
mod small;
mod span;
mod span_arena;
#[cfg(test)]
mod span_tests;
mod state;
mod stats;
mod tiers;

pub(crate) use boot::BootHeap;
pub(crate) use route::usable_size_for;
pub(crate) use state::{HeapPlacement, KernelHeap};
pub use stats::{HeapStats, TierStats};
pub(crate) use tiers::{LiveBlock, zero_if};
