//! The kernel heap: three tiers over the frames, and a boot heap for the time before them.
//!
//! | request | lives in | each CPU keeps |
//! |---|---|---|
//! | up to 1 KiB | a slot of a slab | a cursor for each class |
//! | whole frames, up to 128 KiB | a run of frames | a bin for each class |
//! | the rest, up to 32 KiB | a chunk of a span | a bin for each class |
//! | anything larger | a run of frames | nothing |
//!
//! A request is routed by its layout. A free or a resize is routed by its address, because a block stays in
//! its tier when it is resized in place or was served by another tier while memory was short. Every block has
//! a state byte, which holds its class while it is live.

mod boot;
#[cfg(feature = "debug")]
mod checked;
mod class;
mod cpu_cache;
mod live;
mod medium;
mod medium_lists;
mod route;
mod span;
mod state;
mod stats;

pub(crate) use boot::BootHeap;
pub(crate) use class::usable_size_for;
pub(crate) use live::LiveBlock;
pub(crate) use route::zero_if;
pub(crate) use state::{HeapPlacement, KernelHeap};
pub use stats::{HeapStats, TierStats};
