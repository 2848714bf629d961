//! Allocating and freeing across all zones, with their locks.
//!
//! ```text
//! Allocator ─┬─ caches     each CPU's shelves and claims
//!            ├─ Search     which zone, and where in it; walks free memory if need be
//!            ├─ holders    checked frees and reference counts, without a lock
//!            ├─ Level      the watermark and the peak
//!            └─ Zones      the table, and each zone's pool and homes; works on long ranges in bounded steps
//! ```
//!
//! Locks nest in this order: a CPU's cache, one zone's pool, one home of that zone.

mod allocator;
mod cache;
mod caches;
mod drain;
mod filing;
mod holders;
mod level;
#[cfg(feature = "debug")]
mod origins;
pub(crate) mod poison;
mod quick;
mod ranges;
mod search;
mod side_tables;
mod validate;
mod walk;
mod zone;
mod zones;

pub(crate) use self::allocator::{Allocator, Singletons};
pub(crate) use self::cache::CacheSize;
pub use self::holders::HoldError;
pub(crate) use self::holders::{Checked, Held};
pub(crate) use self::search::Search;
pub(crate) use self::validate::validate;
pub(crate) use self::walk::Walk;
pub(crate) use self::zone::Zone;
pub(crate) use self::zones::{Distances, Zones};
pub(crate) use super::zone::Context;
