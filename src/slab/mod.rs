//! Slabs: runs of frames cut into equal slots, for the heap's size classes and for typed caches.
//!
//! ```text
//! Small     per-CPU Magazine of slots --batches--> Depot (a class on a node) --> Slab --> frames
//! Cache<T>                                         Depot (one a shard)       --> Slab --> frames
//! ```
//!
//! A slab's free map says which slots are in its depot. A slot's state byte says whether the user
//! holds it, so a slot in a magazine is in neither state and its second free is seen (invariant 5).
//!
//! A magazine's lock may be held while a depot's is taken. No lock is held across a call to the
//! frames that takes or returns memory.

mod cache;
mod carver;
mod class;
mod depot;
mod header;
mod label;
mod magazine;
mod nodes;
mod object;
mod raw_cache;
mod shape;
mod slot;
mod small;
mod stats;

pub use cache::Cache;
pub(crate) use carver::Carver;
pub(crate) use class::Class;
pub(crate) use label::{Label, Use};
pub(crate) use nodes::Nodes;
pub use object::{Object, Vacant};
pub(crate) use slot::Slot;
pub(crate) use small::{Sizing, Small};
pub use stats::SlabStats;
