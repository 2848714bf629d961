//! Slabs: runs of frames cut into equal slots. One engine serves the heap's size classes and the
//! typed caches.
//!
//! ```text
//! a magazine for each CPU --batches--> a depot for each node --> slabs --> the page source
//! ```
//!
//! A slab's free map says which slots are in its depot. A slot's state byte says whether the user
//! holds it. A slot in a magazine is in neither state, so its second free is seen (invariant 5).
//!
//! A CPU's lock may be held while a depot's is taken. No lock is held while frames are taken or freed.

mod budget;
mod cache;
mod class;
mod cpu_table;
mod depot;
mod engine;
mod frame_use;
mod header;
mod nodes;
mod object;
mod peak;
mod raw_cache;
mod shape;
mod slot;
mod stats;
mod typed_magazines;

pub(crate) use budget::Budget;
pub use cache::Cache;
pub(crate) use class::Class;
pub(crate) use cpu_table::{CpuSlots, CpuTable};
pub(crate) use depot::{Depot, DepotLock};
pub(crate) use engine::SlabCache;
pub(crate) use frame_use::{FrameUse, UseKind};
pub(crate) use nodes::NodeSet;
pub use object::{Object, Vacant};
pub(crate) use peak::PeakCounter;
pub use raw_cache::{CacheInUse, RawCache};
pub(crate) use shape::SlotSpec;
pub(crate) use slot::{Slot, check_poison};
pub use stats::SlabStats;
