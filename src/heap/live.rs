//! Finds the live block at an address, whichever tier it is in, and frees or resizes it.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::KernelHeap;
use super::class::{Class, RUN, SPAN, UNCLASSED, frames_for, usable_size_for};
use super::medium_lists::bytes_of;
use super::span;
use crate::MisuseKind;
use crate::frames::PageSource;
use crate::platform::Platform;
use crate::slab::{Slab, Slot, State, Supply};

#[derive(Clone, Copy)]
enum Tier {
    /// The class of the slab. The block's own may be smaller.
    Slot(Class),
    Chunk(Class),
    Run,
}

/// A block that was found to be live, and where it lies.
#[derive(Clone, Copy)]
pub(crate) struct LiveBlock {
    slab: Slab,
    slot: Slot,
    held: State,
    tier: Tier,
}

/// Whether a block in state `held` stays in its slot of class `own` when it is `asked` for anew: it fits, and
/// does not shrink to half of the slot.
#[inline]
fn suits(own: Class, held: State, asked: Class) -> bool {
    asked <= own && (asked.state().0 >= held.0 || 2 * asked.size() > own.size())
}

impl LiveBlock {
    #[inline]
    pub(crate) fn usable_size<P: Platform>(self) -> usize {
        match self.tier {
            Tier::Slot(class) | Tier::Chunk(class) => class.size(),
            Tier::Run => bytes_of::<P>(self.slab),
        }
    }

    /// Whether `layout` lies between what the block was asked for as and its usable size.
    #[inline]
    fn takes<P: Platform>(self, layout: Layout) -> bool {
        match self.tier {
            Tier::Slot(own) => {
                // After a shrink to a larger alignment, the usable size with that alignment is of a higher class.
                layout.size() <= own.size()
                    && Class::small(layout).is_some_and(|it| self.held.0 <= it.state().0)
            }
            Tier::Chunk(class) => Class::coarse::<P>(layout) == Some(class),
            Tier::Run => [layout.size(), usable_size_for::<P>(layout)]
                .into_iter()
                .any(|size| frames_for::<P>(size) == self.slab.frames.get() as usize),
        }
    }

    /// Whether a block that shrinks to `new` would give back much more by moving than by staying. A small one
    /// that stayed would pin a span or a frame.
    #[inline]
    pub(crate) fn should_move<P: Platform>(self, new: Layout) -> bool {
        match self.tier {
            Tier::Slot(own) => Class::small(new).is_none_or(|it| !suits(own, self.held, it)),
            Tier::Chunk(class) => Class::small(new).is_some_and(|it| 2 * it.size() <= class.size()),
            Tier::Run => {
                usable_size_for::<P>(new) <= frames_for::<P>(new.size()) * P::FRAME_SIZE / 4 * 3
            }
        }
    }

    /// Whether the block can have that layout only by moving, unless there is nowhere to move to.
    pub(crate) fn is_bound_to_its_class<P: Platform>(self, new: Layout) -> bool {
        let is_above = |own| Class::small(new).is_none_or(|it| it > own);
        matches!(self.tier, Tier::Slot(own) if is_above(own) || !self.takes::<P>(new))
    }
}

impl<P: Platform> KernelHeap<'_, P> {
    /// The live block at `address`. Without a layout, the size goes unchecked. Takes no lock.
    ///
    /// # Safety
    /// If a block is live at `address`, it is the caller's.
    #[inline]
    pub(crate) unsafe fn find(
        self,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<LiveBlock, MisuseKind> {
        // SAFETY: a live block keeps its slab.
        let slab = unsafe { Supply::of(self.pages).find(address) }?;
        let (slot, tier) = if slab.owner == RUN {
            (span::find(slab, address)?, Some(Tier::Run))
        } else if slab.owner == SPAN {
            span::find(slab, address)
                .map(|slot| (slot, Class::held(slot.get()).map(Tier::Chunk)))?
        } else {
            let own = Self::class_of(slab).ok_or(MisuseKind::Foreign)?;
            (slab.find(address)?, Some(Tier::Slot(own)))
        };
        let block =
            LiveBlock { slab, slot, held: slot.get(), tier: tier.ok_or(MisuseKind::Foreign)? };
        layout.is_none_or(|it| block.takes::<P>(it)).then_some(block).ok_or(MisuseKind::WrongSize)
    }

    /// The class whose slab this is.
    #[inline]
    fn class_of(slab: Slab) -> Option<Class> {
        Class::held(State(slab.owner.0.try_into().ok()?)).filter(|class| class.is_small())
    }

    /// Frees any block, or says what is wrong and changes nothing.
    ///
    /// # Safety
    /// The user has finished with the block.
    pub(crate) unsafe fn free(
        self,
        address: usize,
        layout: Option<Layout>,
    ) -> Result<(), MisuseKind> {
        // SAFETY: the block is the caller's to give up. It is checked and made idle with interrupts masked, so
        // a handler's free of the same block is refused, or comes first and has this one refused.
        unsafe {
            let take =
                || self.find(address, layout).inspect(|block| _ = block.slot.set(State::IDLE));
            let LiveBlock { slab, slot, held, tier } = P::masked(take)?;
            match tier {
                Tier::Slot(class) => self.class(class).free(slab, slot),
                _ => self.medium().free(slab, slot, held),
            }
        }
        Ok(())
    }

    /// The fast path of `realloc`: a slot that stays. Otherwise nothing happens, and the error has the slab if the
    /// block is a live slot.
    ///
    /// # Safety
    /// The block is the caller's, who uses it only through the result if there is one. It is aligned for `new`.
    #[inline]
    pub(crate) unsafe fn resize_slot(
        pages: PageSource<'_, P>,
        address: usize,
        old: Option<Layout>,
        new: Layout,
    ) -> Result<NonNull<[u8]>, Option<Slab>> {
        // SAFETY: the block is the caller's.
        let (slab, slot) = unsafe { Self::held_slot(pages, address, old) }.ok_or(None)?;
        match (Self::class_of(slab), Class::small(new)) {
            (Some(own), Some(asked)) if suits(own, slot.get(), asked) => {
                Ok(NonNull::slice_from_raw_parts(slot.set(asked.state()).block, own.size()))
            }
            _ => Err(Some(slab)),
        }
    }

    /// Moves a slot that grows. `None` means that nothing happened.
    ///
    /// # Safety
    /// As for `resize_slot`, which has just given `slab` for the same arguments.
    #[inline(always)]
    pub(crate) unsafe fn move_slot(
        self,
        slab: Slab,
        address: usize,
        old: Option<Layout>,
        new: Layout,
    ) -> Option<NonNull<[u8]>> {
        let used = old.map(|old| old.size()).or_else(|| Self::class_of(slab).map(Class::size))?;
        let slot = slab.slot_around(address).0;
        (used..=P::FRAME_SIZE.max(Class::LARGEST_SMALL)).contains(&new.size()).then_some(())?;
        let moved = self.alloc_growing(used, new)?;
        // SAFETY: two live blocks do not overlap, and each has the bytes copied. The old one is the caller's.
        unsafe {
            slot.block.copy_to_nonoverlapping(moved.cast(), used);
            if !slab.try_free(slot) {
                _ = self.free(slot.address(), None);
            }
        }
        Some(moved)
    }

    /// Resizes a block where it is, and returns its new usable size. A slot takes any layout that fits in it.
    /// With `insist`, a chunk may empty the bins to grow.
    ///
    /// # Safety
    /// The block is from [`find`](Self::find), and the user has finished with any bytes past the new size.
    #[inline]
    pub(crate) unsafe fn resize(
        self,
        block: LiveBlock,
        new: Layout,
        insist: bool,
    ) -> Option<usize> {
        let LiveBlock { slab, slot, .. } = block;
        match block.tier {
            Tier::Slot(own) => {
                _ = slot.set(Class::small(new).filter(|&asked| asked <= own)?.state())
            }
            _ if block.takes::<P>(new) => {}
            Tier::Chunk(old) => {
                let class = Class::coarse::<P>(new)?;
                // SAFETY: `find` has checked the chunk, and its holder gives up what it loses.
                let resize = || unsafe { self.medium().resize_chunk(slab, slot, old, class) };
                return (resize() || (insist && (self.empty_bins(), resize()).1))
                    .then(|| class.size());
            }
            Tier::Run => {
                let (old, frames) = (slab.frames.get() as usize, frames_for::<P>(new.size()));
                let (count, bytes) = (u32::try_from(frames).ok()?, frames * P::FRAME_SIZE);
                // SAFETY: `find` has checked the run, and its holder gives up what it loses.
                unsafe { self.pages.resize_run(slot.address(), old, frames) }.then_some(())?;
                self.medium().depots.with(slab.depot.into(), |tally, _| {
                    tally.runs = tally.runs - bytes_of::<P>(slab) + bytes;
                    slab.frames.set(count);
                });
                let class =
                    Class::of::<P>(new).filter(|it| it.is_run::<P>() && it.bytes::<P>() == bytes);
                slot.set(class.map_or(UNCLASSED, Class::state));
            }
        }
        Some(block.usable_size::<P>())
    }
}
