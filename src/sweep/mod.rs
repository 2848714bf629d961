//! A pool of objects that are freed by marking and sweeping, for a language runtime.
//!
//! The runtime knows its roots and its pointers; the [`Pool`] knows which slots are live, which are
//! marked, and whether an arbitrary word points into one. It takes slabs from
//! [`Frames`](crate::frames::Frames) and gives back those that a sweep empties.
//!
//! ```
//! use framewright::platform::Platform;
//! use framewright::sweep::{Handle, Pool};
//!
//! struct Link(Option<Handle<Link>>);
//!
//! fn collect<P: Platform>(pool: &mut Pool<'_, Link, P>, stack: &[usize]) {
//!     for &word in stack {
//!         let mut next = pool.find(word);
//!         while let Some(link) = next.filter(|&link| pool.mark(link)) {
//!             next = pool.get(link).and_then(|link| link.0);
//!         }
//!     }
//!     pool.sweep();
//! }
//! ```

mod directory;
mod handle;
mod pool;
mod slab;
mod stats;

pub use handle::Handle;
pub use pool::Pool;
pub use stats::PoolStats;
