//! What the `debug` feature knows of a block: where it lies, and who allocated and freed it.
#![forbid(unsafe_code)]

use core::fmt;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::addr::Bytes;
use super::attributes::TaskId;
use super::hint::MAY_BE_BOARD;

/// The most calls in a site. Unoptimised code passes through more of them on its way to a heap.
pub(crate) const DEPTH: usize = if MAY_BE_BOARD || !cfg!(debug_assertions) { 8 } else { 20 };

/// A chain of calls, which never changes once anything refers to it. `cargo lab dump` reads this layout.
#[repr(C)]
pub(crate) struct Site {
    /// An address inside each call instruction, the innermost first, and then zeroes.
    pub(crate) calls: [AtomicUsize; DEPTH],
    /// As in an `Origin`, for blocks that have no room for their task.
    pub(crate) task: AtomicUsize,
}

impl Site {
    pub(crate) const fn empty() -> Self {
        Self { calls: [const { AtomicUsize::new(0) }; DEPTH], task: AtomicUsize::new(0) }
    }
}

/// Who made a call. It prints as `by task 7 at [0x1a2b, 0x3c4d]`, and `cargo lab symbols` names those addresses.
/// Its methods take constant time, in any context.
#[derive(Clone, Copy)]
pub struct Origin {
    pub(crate) site: &'static Site,
    /// One more than the task's id, or 0.
    pub(crate) task: usize,
}

impl Origin {
    pub(crate) fn unknown() -> Self {
        static NOWHERE: Site = Site::empty();
        Self { site: &NOWHERE, task: 0 }
    }

    /// The running task, if the platform names tasks.
    #[must_use]
    pub fn task(&self) -> Option<TaskId> {
        self.task.checked_sub(1).map(TaskId::new)
    }

    /// An address inside each call that led there, the innermost first. There are none without frame
    /// pointers, or if the table of sites was full.
    pub fn calls(&self) -> impl Iterator<Item = usize> + use<> {
        self.site.calls.iter().map(|call| call.load(Relaxed)).take_while(|&call| call != 0)
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.task == other.task && self.calls().eq(other.calls())
    }
}

impl Eq for Origin {}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task().map(TaskId::get) {
            Some(number @ ..0x10_0000) => write!(f, "by task {number} ")?,
            Some(pointer) => write!(f, "by task {pointer:#x} ")?,
            None => {}
        }
        if self.calls().next().is_none() {
            return f
                .write_str("at an unknown site (no frame pointers, or too few FRAMEWRIGHT_SITES)");
        }
        for (index, call) in self.calls().enumerate() {
            write!(f, "{}{call:#x}", if index == 0 { "at [" } else { ", " })?;
        }
        f.write_str("]")
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A block of a heap, an object of a typed cache, or a run of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its first byte: physical for frames, the pointer's otherwise.
    pub address: u64,
    /// As it was asked for.
    pub size: Bytes,
    /// `heap`, `frames`, or the name of the cache.
    pub owner: &'static str,
    /// Who allocated it, or last moved it by a resize.
    pub allocated: Origin,
    /// `None` while it is live.
    pub freed: Option<Origin>,
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, size, owner, allocated, freed } = self;
        write!(f, "{} bytes at {address:#x} ({owner})\n  allocated {allocated}", size.get())?;
        freed.map_or(Ok(()), |freed| write!(f, "\n  freed {freed}"))
    }
}

/// Implements `defmt::Format` by `Display`. That brings in `core::fmt`, which a debug build can afford.
macro_rules! format_by_display {
    ($($type:ty),*) => {$(
        #[cfg(feature = "defmt-1")]
        impl defmt::Format for $type {
            fn format(&self, f: defmt::Formatter<'_>) {
                defmt::Display2Format(self).format(f);
            }
        }
    )*};
}
pub(crate) use format_by_display;

format_by_display!(Origin, Block);
