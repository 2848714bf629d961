//! Allocating and freeing across all zones, with their locks.
//!
//! ```text
//! Allocator ─┬─ CpuCaches   each CPU's magazines of frames and short runs
//!            ├─ Search      which zone, and where in it; walks free memory if need be
//!            ├─ Holders     checked frees and reference counts, without a lock
//!            ├─ Level       the watermark and the peak
//!            └─ Zones       locks a zone's pool; works on long ranges in bounded steps
//! ```
//!
//! A CPU's lock is taken before a zone's, and no two zones' locks are held together.

mod allocator;
mod batch;
mod cache_tables;
mod context;
mod cpu_cache;
mod holders;
mod level;
pub(crate) mod poison;
mod search;
mod validate;
mod walk;
mod zones;

pub(crate) use self::allocator::Allocator;
pub(crate) use self::cache_tables::{CacheSize, CacheTables};
pub(crate) use self::context::Context;
pub use self::holders::HoldError;
pub(crate) use self::search::Search;
pub(crate) use self::validate::validate;
pub(crate) use self::walk::Walk;
pub(crate) use self::zones::{Distances, Zone, Zones};
