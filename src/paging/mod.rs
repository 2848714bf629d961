//! Mapping with the fewest TLB entries, and freeing only what no TLB still reaches.

mod plan;
mod sizes;
mod virt;

pub use plan::{Page, Plan, PlanError};
pub use sizes::PageSizes;
pub use virt::VirtAddr;
