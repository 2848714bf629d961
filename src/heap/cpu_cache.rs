//! What each CPU keeps at hand, and the fast paths, which touch nothing else but a block's own record.
//!
//! A block in a bin is neither held nor free in its span, so its second free is refused.
//!
//! A depot's *shelf* is one more such cache. It passes blocks from CPUs that only free to those that only
//! allocate, without their being joined and cut again.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::KernelHeap;
use super::class::{Class, RUN, SPAN};
use super::span::{block_at, prefetch_state};
use crate::base::carver::Blank;
use crate::base::hint::prefetch;
use crate::base::poison;
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::slab::{Cursor, Slab, Slot, State, Supply};
use crate::sync::Magazine;

/// Stress modes must see every request, and poison is written and checked with no lock held.
const FAST_PATHS: bool = !poison::ENABLED && !cfg!(feature = "stress");

pub(super) const BINS: usize = Class::END - Class::SMALL_END;
/// The most blocks in a bin.
pub(super) const DEPTH: usize = 32;

#[repr(C)]
pub(super) struct CpuCache {
    /// The bytes that the bins may still take. A drain leaves none, so that the next free takes the slow path.
    pub(super) room: usize,
    /// Whether `room` and the blocks in the bins add up to the limit.
    pub(super) is_open: bool,
    /// The bin that gives up blocks the next time that there is no room.
    pub(super) victim: usize,
    /// Counts the runs that found no room.
    pub(super) passed: u8,
    /// By the number of a class.
    pub(super) cursors: [Cursor; Class::SMALL_END],
    pub(super) bins: [Magazine<Slot>; BINS],
}

impl Blank for CpuCache {
    const BLANK: Self = Self {
        room: 0,
        is_open: false,
        victim: 0,
        passed: 0,
        cursors: Blank::BLANK,
        bins: [const { Magazine::NONE }; BINS],
    };
}

impl CpuCache {
    /// `None` for a small class.
    #[inline]
    pub(super) fn bin(&mut self, class: Class) -> Option<&mut Magazine<Slot>> {
        self.bins.get_mut(class.index().wrapping_sub(Class::SMALL_END))
    }

    /// An idle block from a bin.
    #[inline]
    pub(super) fn pop<P: Platform>(&mut self, class: Class) -> Option<Slot> {
        let slot = self.bin(class)?.pop()?;
        self.room += class.bytes::<P>();
        Some(slot)
    }

    /// As `pop`, if the newest block has that alignment.
    #[inline]
    pub(super) fn pop_aligned<P: Platform>(&mut self, class: Class, align: usize) -> Option<Slot> {
        let is_aligned = class.bin_aligns::<P>(align)
            || self.bin(class)?.entries().last()?.address() & (align - 1) == 0;
        if is_aligned { self.pop::<P>(class) } else { None }
    }

    /// Puts a block in the bin of its class, which the caller makes idle. `false` if there is no room.
    #[inline(always)]
    pub(super) fn push<P: Platform>(&mut self, class: Class, slot: Slot) -> bool {
        let Some(room) = self.room.checked_sub(class.bytes::<P>()) else { return false };
        let is_kept = self.bin(class).is_some_and(|bin| bin.push(slot));
        if is_kept {
            self.room = room;
        }
        is_kept
    }

    /// The bytes in the bins of some classes.
    pub(super) fn binned<P: Platform>(&mut self, classes: impl Iterator<Item = Class>) -> usize {
        classes.filter_map(|class| Some(self.bin(class)?.len() * class.bytes::<P>())).sum()
    }
}

impl<P: Platform> KernelHeap<'_, P> {
    /// Whether a layout is one for [`alloc_small`](Self::alloc_small).
    #[inline]
    pub(crate) fn is_small(layout: Layout) -> bool {
        Class::small(layout).is_some()
    }

    /// The fast path: a slot from this CPU's cursor. With `may_sweep`, also from the rest of its slab.
    #[inline]
    pub(crate) fn alloc_small(self, layout: Layout, may_sweep: bool) -> Option<NonNull<[u8]>> {
        let class = Class::small(layout)?;
        self.take_slot(class, class, may_sweep)
    }

    /// A slot of class `own` from this CPU's cursor, held for a request of class `asked`.
    #[inline(always)]
    pub(super) fn take_slot(
        self,
        own: Class,
        asked: Class,
        may_sweep: bool,
    ) -> Option<NonNull<[u8]>> {
        (FAST_PATHS && P::CPU_CACHES).then_some(())?;
        let slot = self.with_own_cpu(
            #[inline(always)]
            |cpu| {
                let cursor = &mut cpu.cursors[own.index()];
                if may_sweep {
                    cursor.sweep_and_take(asked.state())
                } else {
                    cursor.take(asked.state())
                }
            },
        )?;
        Some(NonNull::slice_from_raw_parts(slot.block, own.size()))
    }

    /// The fast path for larger blocks: one from this CPU's bin.
    #[inline(always)]
    pub(crate) fn alloc_binned(self, layout: Layout) -> Option<NonNull<[u8]>> {
        let class = Class::coarse::<P>(layout).filter(|_| FAST_PATHS && P::CPU_CACHES)?;
        let slot = self.with_own_cpu(
            #[inline(always)]
            |cpu| Some(cpu.pop_aligned::<P>(class, layout.align())?.set(class.state())),
        )?;
        Some(NonNull::slice_from_raw_parts(slot.block, class.bytes::<P>()))
    }

    /// The live slot at `address`, if it was asked for in the class of `layout`, or without one in any.
    ///
    /// # Safety
    /// If a block is live at `address`, it is the caller's.
    #[inline]
    pub(super) unsafe fn held_slot(
        pages: PageSource<'_, P>,
        address: usize,
        layout: Option<Layout>,
    ) -> Option<(Slab, Slot)> {
        let asked = match layout {
            _ if !FAST_PATHS => return None,
            Some(layout) => Some(Class::small(layout)?.state()),
            None => None,
        };
        // SAFETY: a live block keeps its slab, and the boot heap's leaves are pinned.
        let slab = unsafe { Supply::of(pages).slab_at(address) }?;
        let (slot, true) = slab.slot_around(address) else { return None };
        // No slot but a live one of the heap's has a class for its state.
        let is_held = asked.map_or(Class::held(slot.get()).is_some(), |asked| slot.get() == asked);
        is_held.then_some((slab, slot))
    }

    /// The fast path: frees a slot, with no lock. `false` means that nothing happened.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline]
    pub(crate) unsafe fn free_small(
        pages: PageSource<'_, P>,
        address: usize,
        layout: Option<Layout>,
    ) -> bool {
        // SAFETY: the block is the caller's to give up, and `held_slot` has found its slab.
        unsafe {
            Self::held_slot(pages, address, layout).is_some_and(|(slab, slot)| slab.try_free(slot))
        }
    }

    /// The fast path for larger blocks: puts one in this CPU's bin. `false` means that nothing happened.
    ///
    /// # Safety
    /// The user has finished with the block.
    #[inline(always)]
    pub(crate) unsafe fn free_binned(self, address: usize, layout: Option<Layout>) -> bool {
        let asked = match layout.map(Class::coarse::<P>) {
            Some(None) => return false,
            _ if !(FAST_PATHS && P::CPU_CACHES) => return false,
            asked => asked.flatten(),
        };
        // Its next holder will write to it.
        prefetch(address);
        let home = self.home_among_nodes();
        // The check is under the lock, so that a handler's free of the same block comes wholly before or after.
        let pushed = self.with_own_cpu(
            #[inline(always)]
            |cpu| {
                // SAFETY: as in `held_slot`.
                let slab = unsafe { Supply::of(self.pages).slab_at(address) }?;
                prefetch_state(slab, address);
                let slot = block_at(slab, address)?;
                let class = asked.or_else(|| Class::held(slot.get()))?;
                let is_binned = slot.get() == class.state() && self.may_bin(slab, class, home);
                (is_binned && cpu.push::<P>(class, slot)).then(|| slot.set(State::IDLE))
            },
        );
        pushed.is_some()
    }

    /// A bin takes only blocks of its class's own tier, and of its CPU's node.
    #[inline]
    pub(super) fn may_bin(self, slab: Slab, class: Class, home: Option<usize>) -> bool {
        slab.owner == if class.is_run::<P>() { RUN } else { SPAN }
            && home.is_none_or(|home| self.state.groups.are_on_one_node(slab.depot.into(), home))
    }
}
