#![doc = include_str!("../README.md")]
#![no_std]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

#[cfg(any(test, loom))]
extern crate std;

mod addr;
pub mod arena;
mod attributes;
mod extent;
pub mod map;
mod misuse;
pub mod observe;
pub mod paging;
pub mod platform;
mod sync;

pub use addr::{Bytes, FrameCount, GIB, KIB, MIB, PhysAddr, PhysRange, TIB};
pub use attributes::{Capabilities, CpuId, NodeId};
pub use misuse::{Misuse, MisuseKind};
