//! Mapping with the fewest TLB entries, and freeing only what no TLB still reaches.
//!
//! | to | use |
//! |---|---|
//! | choose the pages for a range | [`Plan`], [`PageSizes`] |
//! | free frames after unmapping them | [`Batch`], with a [`Flush`] |
//! | flush on several CPUs | `Shootdown`, on targets with compare-and-swap |
//! | allocate, map, split and unmap on x86-64 | `x86_64_0_15`, with the feature `x86_64-0_15` |
//!
//! Only the last row knows an architecture.

mod batch;
mod flush;
mod plan;
#[cfg(target_has_atomic = "8")]
mod shootdown;
mod sizes;
mod virt;
#[cfg(feature = "x86_64-0_15")]
pub mod x86_64_0_15;

pub use batch::Batch;
pub use flush::{Flush, Scope, Stale};
pub use plan::{Page, Plan, PlanError};
#[cfg(target_has_atomic = "8")]
pub use shootdown::{Machine, Shootdown, TooManyCpus};
pub use sizes::PageSizes;
pub use virt::VirtAddr;
