//! The kernel heap: three tiers over the frames, and a boot heap for the time before them.
//!
//! | request | tier | lives in |
//! |---|---|---|
//! | up to 1 KiB | `slab::Small` | a slot of a slab |
//! | whole frames, or large | `large` | a run of frames |
//! | the rest | `medium` | a chunk of a span of frames |
//!
//! A request is routed by its layout. A free or a resize is routed by its address, through the tag of
//! its frame, because a block stays in its tier when it is resized in place or was served by another
//! tier while memory was short.

mod boot;
mod large;
mod medium;
mod route;
mod spans;
mod state;
mod stats;
mod tiers;

pub(crate) use boot::BootHeap;
pub(crate) use route::usable_size_for;
pub(crate) use state::{Heap, Site};
pub use stats::{HeapStats, TierStats};

/// The usable sizes around an attempt to resize a block in place.
#[derive(Clone, Copy)]
pub(crate) struct Resized {
    pub(crate) old: usize,
    /// `None` if the block would have to move, and is unchanged.
    pub(crate) new: Option<usize>,
}
