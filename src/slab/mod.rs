//! Slabs: runs of frames cut into equal slots. One engine serves the heap's small classes and the typed
//! caches.
//!
//! ```text
//! allocate:  this CPU's cursor ◄─ sweep ─ a claimed slab ◄─ claim ─ a depot's lists ◄─ the page source
//! free:      address ─► table ─► header ─ multiply ─► state byte
//! ```
//!
//! A slot's state byte is the check on its free and the slab's free map at once (invariant 5). A free
//! stores to it, counts itself in the header, and takes no lock. The count only says when to file the slab
//! in another list. Frees that race can lose a step of it, so whatever is handed out or given back is
//! decided from the bytes, and ticks and drains count again.
//!
//! A CPU's lock may be held while a depot's is taken. No lock is held while frames are taken or freed.

mod budget;
mod cache;
#[cfg(feature = "debug")]
mod checked;
mod cursor;
mod depot;
mod engine;
mod header;
mod lists;
mod object;
mod peak;
mod raw_cache;
mod ring;
mod shape;
mod slot;
mod stats;
mod supply;
mod table;
mod typed_cursors;

pub(crate) use budget::{Budget, Groups};
pub use cache::Cache;
pub(crate) use cursor::Cursor;
pub(crate) use depot::{Depot, Depots, Tally};
pub(crate) use engine::{SlabDepot, Slabs};
pub(crate) use header::{HEADER, Owner, Slab};
pub(crate) use lists::SlabLists;
pub use object::{Object, Vacant};
pub(crate) use peak::PeakCounter;
pub use raw_cache::{CacheInUse, RawCache};
pub(crate) use ring::Ring;
pub(crate) use shape::{Shape, Spec};
pub(crate) use slot::{Slot, State, check_poison};
pub use stats::SlabStats;
pub(crate) use supply::Supply;
pub(crate) use table::{grain, whole_grains};

use crate::base::hint::MAY_BE_BOARD;
