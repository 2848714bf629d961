//! Mapping with the fewest TLB entries, and freeing only what no TLB still reaches.
//!
//! | to | use |
//! |---|---|
//! | choose the pages for a range | [`Plan`], [`PageSizes`] |
//! | free frames after unmapping them | [`Batch`], with a [`Flush`] |
//! | flush on several CPUs | `Shootdown`, on targets with compare-and-swap |
//! | flush on all CPUs with no interrupt | `BroadcastTlb` on AArch64, `SbiTlb` on RISC-V |
//! | allocate, map, split and unmap on x86-64 | `x86_64_0_15`, with the feature `x86_64-0_15` |
//!
//! Only the last two rows know an architecture.

mod batch;
#[cfg(target_arch = "aarch64")]
mod broadcast;
mod flush;
mod held;
mod plan;
#[cfg(target_arch = "riscv64")]
mod sbi;
#[cfg(target_has_atomic = "8")]
mod shootdown;
mod sizes;
mod virt;
#[cfg(feature = "x86_64-0_15")]
pub mod x86_64_0_15;

pub use batch::Batch;
#[cfg(target_arch = "aarch64")]
pub use broadcast::BroadcastTlb;
pub use flush::{Flush, Scope, Stale};
pub use plan::{Page, Plan, PlanError};
#[cfg(target_arch = "riscv64")]
pub use sbi::SbiTlb;
#[cfg(target_has_atomic = "8")]
pub use shootdown::{Machine, Shootdown, TooManyCpus};
pub use sizes::PageSizes;
pub use virt::VirtAddr;
#[cfg(target_has_atomic = "8")]
pub(crate) use {flush::StaleSet, held::HeldRuns};
