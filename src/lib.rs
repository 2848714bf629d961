// The README's kernel example is for x86-64, so other hosts leave its tests out.
#![cfg_attr(any(not(doctest), target_arch = "x86_64"), doc = include_str!("../README.md"))]
#![no_std]
// With its `nightly` feature, `allocator-api2` 0.2 re-exports the unstable trait from `core`.
#![cfg_attr(any(core_allocator_gated, framewright_nightly), feature(allocator_api))]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

#[cfg(test)]
extern crate std;

#[cfg(all(test, not(loom)))]
mod aged_tests;
#[cfg(any(
    core_allocator,
    feature = "allocator-api2-0_2",
    feature = "allocator-api2-0_3",
    feature = "allocator-api2-0_4"
))]
mod allocator_api;
pub mod arena;
mod base;
#[cfg(feature = "debug")]
pub mod debug;
mod frame_data;
mod frames;
mod heap;
pub mod map;
mod memory;
#[cfg(all(test, loom))]
mod models;
pub mod observe;
pub mod paging;
pub mod platform;
mod slab;
pub mod sweep;
mod sync;
#[cfg(target_has_atomic = "8")]
pub mod vm;

pub use base::addr::{Bytes, FrameCount, GIB, KIB, MIB, PhysAddr, PhysRange, TIB};
pub use base::attributes::{Capabilities, CpuId, NodeId, TaskId};
pub use base::corruption::Corruption;
pub use base::misuse::{Misuse, MisuseKind};
pub use base::refusal::{Refused, ResizeError};
pub use frame_data::{FrameData, RawFrameData};
#[cfg(feature = "stress")]
pub use frames::Stress;
pub use frames::{
    AllocError, BlockStats, ClaimError, CompactGoal, Compacted, Config, Dma, Fragmentation,
    FrameStats, Frames, HoldError, InitError, Lifetime, Move, Purge, Purpose, ReclaimerError,
    Request, Run, SharedRun, ZoneStats,
};
pub use heap::{HeapStats, TierStats};
pub use memory::{Memory, Report};
pub use slab::{Cache, CacheInUse, Object, RawCache, SlabStats, Vacant};

/// Compiles the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/kernel.md")]
#[doc = include_str!("../docs/arena.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/firmware.md")]
#[doc = include_str!("../docs/firmware-c.md")]
#[cfg_attr(target_arch = "x86_64", doc = include_str!("../docs/virtual-memory.md"))]
#[cfg_attr(target_arch = "x86_64", doc = include_str!("../docs/processes.md"))]
#[cfg_attr(target_arch = "x86_64", doc = include_str!("../docs/porting.md"))]
struct Manual;
