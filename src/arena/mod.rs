//! Heaps on plain ranges of memory: no headers, 8-byte steps, bounded time, bad frees refused.
//!
//! | type | for | excludes others by |
//! |---|---|---|
//! | [`Heap`] | the global allocator of a board, on one or several banks | `critical-section` |
//! | [`Arena`] | one range with a single owner | `&mut` |
//! | `SharedPool` | one range that several processes map | a spin lock inside the range |
//! | [`FixedPool`] | a fixed number of objects of one type, without a heap | `critical-section` |
//!
//! The first three keep their control block in the range and place blocks in the same way, on 32 and on
//! 64 bits. `docs/arena.md` gives the layout, the placement rule and the time bounds.
//!
//! ```
//! use core::alloc::{GlobalAlloc, Layout};
//! use framewright::arena::{Buffer, Heap};
//!
//! static HEAP: Heap = Heap::new(); // Firmware adds `#[global_allocator]`.
//! static RAM: Buffer<4096> = Buffer::new();
//!
//! HEAP.init(&RAM)?;
//! let block = unsafe { HEAP.alloc(Layout::new::<[u8; 100]>()) };
//! assert!(!block.is_null());
//! assert!((100..=104).contains(&HEAP.used()));
//! # Ok::<(), framewright::arena::InitError>(())
//! ```

// From the bottom up: `marks`, `bins` and `lists` are the records of a range, which `control` lays out.
// `blocks` has the steps that change them, and `range` strings those together for `owned`, `heap` and
// `pool`. Attributes that inline on 64 bits and forbid it on 32 choose speed for hosts, and flash for boards.
mod bank;
mod bins;
mod bits;
mod blocks;
mod buffer;
mod c_calls;
#[doc(hidden)]
pub mod c_exports;
mod control;
mod demand;
mod error;
#[cfg(target_has_atomic = "32")]
mod first_layout;
mod fixed;
mod heap;
mod hole;
mod inspect;
#[cfg(target_has_atomic = "32")]
mod journal;
mod lists;
mod marks;
mod owned;
mod place;
#[cfg(target_has_atomic = "32")]
mod pool;
mod range;
mod repair;
mod stats;
mod words;

pub use bank::{Bank, BankId};
pub use buffer::Buffer;
pub use c_calls::CCalls;
pub use demand::Demand;
pub use error::{InitError, OutOfMemory};
#[cfg(feature = "defmt-1")]
pub use error::{log_misuse, log_out_of_memory};
pub use fixed::{FixedPool, Pooled};
pub use heap::Heap;
pub use owned::Arena;
#[cfg(target_has_atomic = "32")]
pub use pool::{Holder, PoolError, PoolGuard, PoolOffset, SharedPool};
pub use range::usable_size_for;
pub use stats::{BankStats, Chunk, Holes, PlainFree, Stats};
