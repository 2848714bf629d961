//! With the `debug` feature: who allocated and who freed each frame.
//!
//! A frame's word has the site of its allocation in the low half. The high half has the number of marks before that while
//! the frame is held, and afterwards the site of its free.

use core::sync::atomic::Ordering::Relaxed;

use super::allocator::Allocator;
use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::base::hint::MAY_BE_BOARD;
use crate::debug::{Block, Calls, Origin, Reach, Since, SiteId, Stamp};
use crate::frames::meta::Client;
use crate::platform::{Cpus, Platform};
use crate::sync::AtomicU32;
use crate::{Bytes, Misuse, PhysAddr};

/// The word of a frame that the library holds, or that a heap accounts for. No count of marks is this high.
const EXEMPT: u32 = u32::MAX;

fn origin(site: u32) -> Origin {
    Stamp { site: SiteId(site as u16), task: 0 }.origin()
}

impl<P: Platform> Reach for Zones<P> {
    #[inline(always)]
    fn stack_end(&self, _: usize) -> Option<usize> {
        P::Cpus::stack_end().map(|end| end.0)
    }

    #[inline(never)]
    fn is_mapped(&self, address: usize) -> bool {
        P::is_mapped(address, &|entry| {
            let is_reached = Self::SHIFT.floor(PhysAddr::new(entry))
                < self.ceiling().min(self.table.extent().end);
            // SAFETY: the feature asks that the running page tables lie in the direct map.
            is_reached.then(|| unsafe {
                self.origin().wrapping_add(entry as usize).cast::<u64>().read_volatile()
            })
        })
    }
}

impl<P: Platform> Zones<P> {
    /// The words of a run. A whole block inside a long run may have none.
    fn origins(&self, run: Extent) -> impl Iterator<Item = &'static AtomicU32> {
        run.by_block().flat_map(|part| {
            let records = self.table.records(part.start);
            records.flat_map(move |it| {
                it.origins.iter().skip(part.start.offset() as usize).take(part.len())
            })
        })
    }

    #[inline(always)]
    fn caller(&self) -> u32 {
        if MAY_BE_BOARD {
            0
        } else {
            Stamp::new(&Calls::here(self), P::Cpus::task(), false).site.0.into()
        }
    }

    #[inline(always)]
    pub(super) fn note_freer(&self, run: Extent) {
        let site = self.caller();
        self.origins(run)
            .for_each(|word| word.store(word.load(Relaxed) & 0xffff | site << 16, Relaxed));
    }

    /// Leaves a run out of the walks.
    pub(crate) fn exempt(&self, run: Extent) {
        self.origins(run).for_each(|word| word.store(EXEMPT, Relaxed));
    }

    fn describe(run: Extent, allocated: Origin, freed: Option<Origin>) -> Block {
        let size = run.len() as u64 * Bytes::of(P::FRAME_SIZE);
        Block {
            address: Self::SHIFT.address(run.start).get(),
            size,
            owner: "frames",
            allocated,
            freed,
        }
    }

    /// Adds what is known of the frame to a misuse of a free one.
    pub(crate) fn explain(&self, misuse: Misuse) -> Misuse {
        let frame = Extent::at(Self::SHIFT.floor(PhysAddr::new(misuse.address)), 1);
        let word = self.origins(frame).next().map(|word| word.load(Relaxed));
        let block = word.map(|word| Self::describe(frame, origin(word), Some(origin(word >> 16))));
        Misuse { block, found: block.map(|_| origin(self.caller())), ..misuse }
    }

    /// For a frame that compaction moves.
    pub(crate) fn copy_origin(&self, from: Frame, to: Frame) {
        self.origins(Extent::at(to, 1)).for_each(|word| word.store(self.word_of(from), Relaxed));
    }

    fn word_of(&self, frame: Frame) -> u32 {
        self.origins(Extent::at(frame, 1)).next().map_or(0, |word| word.load(Relaxed))
    }
}

impl<P: Platform> Allocator<P> {
    /// Called where a request enters, so that a site does not depend on the path that served it.
    #[inline(always)]
    pub(crate) fn note_holder(&self, start: PhysAddr, frames: usize) {
        let run = Extent::at(Zones::<P>::SHIFT.floor(start), frames);
        let word = self.zones().caller() | self.marks.load(Relaxed) << 16;
        self.zones().origins(run).for_each(|it| it.store(word, Relaxed));
    }

    pub(crate) fn mark(&self) {
        self.marks.store((self.marks.load(Relaxed) + 1) % (EXEMPT >> 16), Relaxed);
    }

    /// Visits the runs that the kernel holds. Those of the heap and the caches are left to them.
    pub(crate) fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) {
        let (zones, marks) = (self.zones(), self.marks.load(Relaxed));
        for held in
            zones.all_held().filter(|it| it.head.holder.owner().admits(Client::Kernel).is_ok())
        {
            let word = zones.word_of(held.start);
            if word != EXEMPT && (since == Since::Start || word >> 16 == marks) {
                visit(Zones::<P>::describe(held.extent(), origin(word), None));
            }
        }
    }
}
