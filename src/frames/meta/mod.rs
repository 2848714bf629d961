//! All raw metadata, behind a safe face.
//!
//! ```text
//! Metadata ─ zones, in order of preference ─ each has a lock, counts and a table of its sections
//!    └────── sections, in order of address ─ each has these arrays:
//!
//!   per block   Kind         1 B   written at start-up                  read without a lock
//!               Head        16 B   written when the block is first used  read without a lock
//!               Block       32 B   likewise                              under the zone's lock
//!               FreeMap     64 B   likewise                              under the zone's lock
//!   per frame   Descriptor   4 B   written when the block is first split read without a lock
//! ```
//!
//! Start-up writes only the kinds, so that a terabyte starts in about a millisecond. Two flags in each
//! kind say which other entries have been written, and every accessor here checks them: no reference to
//! unwritten memory is ever made. Metadata is never freed, and the flags are never cleared.

mod block;
mod descriptor;
mod index;
mod key;
mod link;
mod section;
mod tables;
mod zone;

pub(crate) use self::block::{BLOCK, Block, BlockId, FreeMap, GIANT, Kind};
pub(crate) use self::descriptor::{Client, Descriptor, Record, State, Tag};
pub use self::descriptor::{Lifetime, Purpose};
pub(crate) use self::key::ZoneKey;
pub(crate) use self::section::{Blocks, Held, Section};
pub(crate) use self::tables::Metadata;
pub(crate) use self::zone::{Blank, Counts, Zone};
