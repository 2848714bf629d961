//! The `debug` feature: red zones, a quarantine and the origin of every block, in the kernel's heap, the typed caches and
//! the board's heap. The manual's page on debugging goes from a symptom to the line.
//!
//! With the feature on, a [`Misuse`] names its block and who allocated and freed it. [`Inspect`] finds damage and leaks on
//! demand.
//!
//! ```
//! use core::alloc::{GlobalAlloc, Layout};
//! use framewright::arena::{Buffer, Heap};
//! use framewright::debug::Inspect;
//!
//! static HEAP: Heap = Heap::new();
//! static RAM: Buffer<4096> = Buffer::new();
//! HEAP.init(&RAM)?;
//!
//! HEAP.mark();
//! let name = unsafe { HEAP.alloc(Layout::new::<[u8; 13]>()) };
//! assert_eq!(HEAP.leaks().groups()[0].bytes.get(), 13);
//!
//! # let name = core::ptr::with_exposed_provenance_mut::<u8>(name.addr());
//! unsafe { name.add(13).write(0) };
//! assert_eq!(HEAP.check_blocks().unwrap_err().offset(), Some(13));
//! # Ok::<(), framewright::arena::InitError>(())
//! ```

// stack, sites    who is calling, as a small number
// header          what lies around a block
// ledger          the live blocks and the quarantine of one heap, under its lock
// layer           allocating, freeing and resizing over any `Engine`
// checks          looking for damage, and naming it
// leaks           groups of blocks

mod checks;
mod header;
mod layer;
mod leaks;
mod ledger;
mod sites;
mod stack;

pub(crate) use header::{FRONT, padded};
pub(crate) use layer::{Engine, Layer};
pub use leaks::{Leak, Leaks};
pub(crate) use ledger::{Ledger, QUEUES};
pub(crate) use sites::{SiteId, Stamp};
pub(crate) use stack::{Calls, Reach};

use crate::Misuse;
pub use crate::base::origin::{Block, Origin};

/// Which live blocks a walk visits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// All.
    Start,
    /// Those that were allocated after the last [`mark`](Inspect::mark), or all if there was none.
    Mark,
}

/// Looks at the live blocks of an allocator. A [`Frames`](crate::Frames) answers for its runs and its typed caches, and a
/// [`Memory`](crate::Memory) for those and its heap.
///
/// The walks take time in the number of blocks, and for frames in the size of RAM. They allocate nothing, and hold a
/// lock for one block at a time, so the allocator may be in use meanwhile and an interrupt handler may call them. The allocator
/// points into the stack of a walk, so a kernel must not destroy a task that is in one.
pub trait Inspect {
    /// Takes the blocks that are live now out of [`Since::Mark`] and the reports of leaks. Takes constant time for each cache.
    fn mark(&self);

    /// Tells `visit` of each live block, with no lock held. A heap's newest comes first.
    ///
    /// # Errors
    ///
    /// A header has been overwritten, which hides the older blocks of that heap or cache.
    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse>;

    /// Checks the red zones of every live block, and all of each block in quarantine.
    ///
    /// # Errors
    ///
    /// The first damage, which is also counted and passed to the hook. Its pattern is put back, so another call finds the
    /// next. An overwritten header of a live block stays. One in quarantine is reported once, and the blocks behind it are lost.
    fn check_blocks(&self) -> Result<(), Misuse>;

    /// What was allocated since the mark and is still live, by site, the largest first. Takes two walks.
    fn leaks(&self) -> Leaks {
        Leaks::of(self, false)
    }

    /// As [`leaks`](Self::leaks), by task.
    fn leaks_by_task(&self) -> Leaks {
        Leaks::of(self, true)
    }
}
