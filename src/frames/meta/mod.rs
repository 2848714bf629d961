//! All raw metadata, behind a safe face.
//!
//! ```text
//! Metadata ─┬─ zones, in order of preference: each has counts, a lock, and lists of blocks
//!           └─ sections, in order of address: each has three arrays
//!
//!   for each block   Kind           1 B   written at start-up
//!                    BlockRecord  128 B   written when the block is first used: links, counts, free map
//!   for each frame   Descriptor     4 B   written when its block is first split
//! ```
//!
//! Start-up writes only the kinds, so that a terabyte starts in about a millisecond. Two flags in each
//! kind say which other entries have been written, and every accessor here checks them: no reference to
//! unwritten memory is ever made. Metadata is never freed, and the flags are never cleared.

mod block;
mod blocks;
mod descriptor;
mod index;
mod key;
mod link;
mod section;
mod tables;
mod zone;

pub(crate) use self::block::{BLOCK, Block, FreeMap, GIANT, Kind};
pub(crate) use self::blocks::{BlockRef, Blocks, LISTS};
pub(crate) use self::descriptor::{Client, Descriptor, Record, State, Tag};
pub use self::descriptor::{Lifetime, Purpose};
pub(crate) use self::key::ZoneKey;
pub(crate) use self::section::{Held, Section};
pub(crate) use self::tables::Metadata;
pub(crate) use self::zone::{Counts, Zone};
