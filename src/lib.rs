#![doc = include_str!("../README.md")]
#![no_std]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

#[cfg(any(test, loom))]
extern crate std;

mod addr;
pub mod arena;
mod attributes;
mod extent;
mod frames;
mod heap;
pub mod map;
mod memory;
mod misuse;
pub mod observe;
pub mod paging;
pub mod platform;
mod slab;
pub mod sweep;
mod sync;

pub use addr::{Bytes, FrameCount, GIB, KIB, MIB, PhysAddr, PhysRange, TIB};
pub use attributes::{Capabilities, CpuId, NodeId};
#[cfg(feature = "stress")]
pub use frames::Stress;
pub use frames::{
    AllocError, BlockStats, ClaimError, CompactGoal, Compacted, Config, Corruption, Dma,
    Fragmentation, FrameStats, Frames, HoldError, InitError, Lifetime, Move, Purge, Request, Run,
    SharedRun, ZoneStats,
};
pub use heap::{HeapStats, TierStats};
pub use map::Region;
pub use memory::{Memory, Report};
pub use misuse::{Misuse, MisuseKind};
pub use slab::{Cache, Object, Refused, SlabStats, Vacant};
