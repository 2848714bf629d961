//! Sends each request that the fast paths could not serve to its tier, and tries the others when memory is
//! short.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::KernelHeap;
use super::class::{Class, GRANULE, UNCLASSED, frames_for, usable_size_for};
use crate::frames::Effort;
use crate::platform::Platform;

impl<P: Platform> KernelHeap<'_, P> {
    /// A block from the request's own tier, if the frames that it needs are at hand. `layout` is not empty. A
    /// zeroed block is zero for its whole usable length.
    pub(crate) fn alloc_at_hand(self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        self.alloc_in_own_tier(layout, zeroed, Effort::AtHand)
    }

    fn alloc_in_own_tier(
        self,
        layout: Layout,
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<[u8]>> {
        let align = layout.align();
        let block = match Class::for_new::<P>(layout) {
            Some(class) if class.is_small() => self.alloc_slot(class, class, Some(effort))?,
            Some(class) => {
                let medium = self.medium();
                match medium.alloc_binned(class, align) {
                    Some(block) => block,
                    None if !class.is_run::<P>() => {
                        medium.alloc_chunk(class, align, false, Some(effort))?
                    }
                    None => match medium.reuse_run(class, align) {
                        Some(block) => block,
                        None => return self.alloc_run(layout, zeroed, effort),
                    },
                }
            }
            None => return self.alloc_run(layout, zeroed, effort),
        };
        // SAFETY: the block is new.
        Some(unsafe { zero_if(zeroed, block) })
    }

    /// A slot of class `own`, held for a request of class `asked`. With no `effort`, makes no new slab.
    #[inline(never)]
    fn alloc_slot(self, own: Class, asked: Class, effort: Option<Effort>) -> Option<NonNull<[u8]>> {
        if let Some(block) = self.take_slot(own, asked, true) {
            return Some(block);
        }
        let slot = self.class(own).alloc(asked.state(), effort, &|work| {
            self.with_open_cpu(|cpu| work(cpu.map(|cpu| &mut cpu.cursors[own.index()])));
        })?;
        Some(NonNull::slice_from_raw_parts(slot.block, own.size()))
    }

    fn alloc_run(self, layout: Layout, zeroed: bool, effort: Effort) -> Option<NonNull<[u8]>> {
        let frames = frames_for::<P>(usable_size_for::<P>(layout));
        let class = Class::for_new::<P>(layout).filter(|class| class.is_run::<P>());
        let held = class.map_or(UNCLASSED, Class::state);
        self.medium().alloc_run((frames, layout.align()), held, zeroed, effort)
    }

    /// For a request that [`alloc_at_hand`](Self::alloc_at_hand) could not serve. The heap looks through its
    /// own memory first, and again after each step of the frames' slow path, since a reclaimer may free
    /// objects without freeing a whole frame.
    #[cold]
    #[inline(never)]
    pub(crate) fn alloc_slow(self, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
        let mut block = self.alloc_nearby(layout, zeroed, false);
        if block.is_none() {
            self.pages.slow_path(frames_for::<P>(layout.size()), true, &mut || {
                block = self.alloc_nearby(layout, zeroed, true);
                block.is_some()
            });
        }
        block
    }

    /// A block from a gap in any span. A `search` looks everywhere: a small block may then take a slot of a
    /// larger class, and a medium one a run. Nothing is drained, and no hook runs.
    pub(crate) fn alloc_nearby(
        self,
        layout: Layout,
        zeroed: bool,
        search: bool,
    ) -> Option<NonNull<[u8]>> {
        // SAFETY: each block is new.
        let finish = |block| unsafe { zero_if(zeroed, block) };
        let in_a_span = || {
            let class = Class::coarse::<P>(layout)?;
            self.medium().alloc_chunk(class, layout.align(), false, None).map(finish)
        };
        if !search {
            return in_a_span();
        }
        let elsewhere = || match Class::small(layout) {
            Some(asked) => Class::all_small()
                .filter(|&class| class > asked && class.align() >= layout.align())
                .find_map(|class| self.alloc_slot(class, asked, None).map(finish)),
            None => self.alloc_run(layout, zeroed, Effort::Search),
        };
        self.alloc_in_own_tier(layout, zeroed, Effort::Search).or_else(in_a_span).or_else(elsewhere)
    }

    /// A place at hand for a block that has outgrown `old` bytes. One that grows by steps is likely to go on, so
    /// it gets room for that: a larger slot, or a chunk with a gap after it.
    #[inline(always)]
    pub(crate) fn alloc_growing(self, old: usize, new: Layout) -> Option<NonNull<[u8]>> {
        let Some(asked) = Class::small(new) else { return self.alloc_outgrown(old, new) };
        let size = match new.size() {
            size if size > 2 * old => size,
            size if size >= old + old / 2 => (2 * size).max(64),
            size => size + size / 2,
        };
        // SAFETY: the alignment is a layout's, and both are small.
        let own = Class::small(unsafe {
            Layout::from_size_align_unchecked(size.min(Class::LARGEST_SMALL), new.align())
        })?;
        self.take_slot(own, asked, false)
            .or_else(|| self.alloc_slot(own, asked, Some(Effort::AtHand)))
    }

    #[inline(never)]
    fn alloc_outgrown(self, old: usize, new: Layout) -> Option<NonNull<[u8]>> {
        let will_grow = new.size() <= (2 * old).min(32 << 10) && new.align() <= GRANULE;
        let chunk =
            |class| self.medium().alloc_chunk(class, new.align(), true, Some(Effort::AtHand));
        // A slot that doubles is cheap to copy once more, and a chunk in a bin may still have its gap.
        let binned = (old <= Class::LARGEST_SMALL && new.size() >= 2 * old)
            .then(|| self.alloc_binned(new))
            .flatten();
        let block =
            binned.or_else(|| Class::coarse::<P>(new).filter(|_| will_grow).and_then(chunk));
        block.or_else(|| self.alloc_binned(new)).or_else(|| self.alloc_at_hand(new, false))
    }
}

/// # Safety
/// The block is the caller's.
#[inline]
pub(crate) unsafe fn zero_if(zeroed: bool, block: NonNull<[u8]>) -> NonNull<[u8]> {
    if zeroed {
        // SAFETY: the block is that long, and nothing else uses it.
        unsafe { block.cast::<u8>().write_bytes(0, block.len()) };
    }
    block
}
