//! Mapping with the fewest TLB entries, and freeing only what no TLB still reaches.
//!
//! | to | use |
//! |---|---|
//! | choose the pages for a range | [`Plan`], [`PageSizes`] |
//! | free frames after unmapping them | [`Batch`], with a [`Flush`] |
//! | flush on every CPU | the kernel's `vm::KernelSpace`, or without one a `Shootdown` |
//! | teach those the TLB of a platform of your own | [`Tlb`]; for processes and memory types also [`Mmu`] |
//! | say what a page allows, on any architecture | [`Attributes`], [`Format`] |
//! | give frames to the `x86_64` crate's mapper | `&Frames` and [`Batch`], which have its allocator traits with the feature `x86_64-0_15` |

mod attributes;
mod batch;
mod flush;
mod format;
#[cfg(all(test, loom))]
mod models;
mod plan;
#[cfg(target_has_atomic = "8")]
mod shootdown;
mod sizes;
mod tlb;
mod virt;
#[cfg(feature = "x86_64-0_15")]
mod x86_64_0_15;

pub use attributes::{Attributes, MemoryType, Rights};
pub use batch::Batch;
pub use flush::{Flush, Scope, Stale};
pub use format::{Format, RiscVTypes};
pub use plan::{Page, Plan, PlanError};
#[cfg(target_has_atomic = "8")]
pub use shootdown::{NoInterrupter, Shootdown};
pub use sizes::PageSizes;
#[cfg(all(feature = "x86_64-0_15", target_arch = "x86_64"))]
pub(crate) use tlb::four_levels;
pub use tlb::{Mmu, Tlb};
pub use virt::VirtAddr;
#[cfg(target_has_atomic = "8")]
pub(crate) use {
    batch::Adjacent,
    flush::StaleSet,
    shootdown::{Generation, Patience},
};
