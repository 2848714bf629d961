//! Moves the private pages of processes. The reverse map lasts for one compaction, so a fault and a `fork` pay nothing for it.

use core::cell::Cell;

use super::Processes;
use super::all::{Held, Setup};
use crate::paging::{Mmu, Rights};
use crate::vm::walker::{Span, publish};
use crate::{CompactGoal, Compacted, FrameData, Move, PhysAddr};

/// The most pages that are read in one hold of a gate.
const PAGES_A_TURN: usize = 32;

/// For each frame, the key of a process and the address at which that had it. The mover checks both.
type Places<P> = FrameData<'static, Cell<(usize, usize)>, P>;

impl<P: Mmu> Processes<P> {
    /// As [`Frames::compact`](crate::Frames::compact), of the pages that only one process has. They may be running.
    ///
    /// It first reads every process's tables, and borrows two words for each frame of the blocks that they use. It
    /// [waits](crate::vm::KernelSpace#calls-that-wait), and is not for an interrupt handler.
    pub fn compact(&self, goal: CompactGoal) -> Compacted {
        // SAFETY: the mover moves only the pages of processes, and is given only to the frames.
        unsafe { self.with_mover(|mover| self.frames().compact(goal, mover)) }
    }

    /// Lends `work` the callback of [`compact`](Self::compact), which declines all but the pages of processes. It is for a
    /// kernel that has other movable frames too, and for [`Request::compacting`](crate::Request::compacting).
    ///
    /// # Safety
    ///
    /// It is called only by a compaction of these frames, or by a callback that passes on its arguments and the answer.
    pub unsafe fn with_mover<R>(
        &self,
        work: impl FnOnce(&dyn Fn(PhysAddr, PhysAddr) -> Move) -> R,
    ) -> R {
        let Ok(setup) = self.setup() else { return work(&|_, _| Move::Declined) };
        let (places, mut key) = (Places::new(setup.frames), 0);
        while let Some(process) =
            setup.all.with(|all| all.first_in(key..usize::MAX).map(|it| it.1.clone()))
        {
            key = process.key() + 1;
            note_pages(&process, &places);
        }
        work(&|from, to| {
            let Some(place) = places.get(from).map(Cell::get) else { return Move::Declined };
            // SAFETY: compaction has chosen `from`, and lends `to`.
            if !unsafe { setup.move_page(place, from, to) } {
                return Move::Declined;
            }
            // A later pass may empty its new block too.
            let _ = places.get_or_insert(to).map(|it| it.set(place));
            Move::Moved
        })
    }
}

/// It passes over a process that is being changed, and over a page that there is no memory to note.
#[inline(never)]
fn note_pages<P: Mmu>(process: &Held<P>, places: &Places<P>) {
    let (setup, walker) = (process.setup, process.walker());
    let mut left = super::record::span(&setup.user);
    while left.first <= left.last {
        let (mut pages, mut count) = ([(PhysAddr::new(0), 0); PAGES_A_TURN], 0);
        let next = process.gate.brief(setup.space, |_| {
            let first = walker.first_page(left)?;
            let slot = walker.descend(first, 0);
            let last =
                left.last.min(first | (slot.size().max((PAGES_A_TURN * P::FRAME_SIZE) as u64) - 1));
            walker.each_page(Span { first, last }, &mut |slot, entry, address| {
                if slot.level == 0 && entry & setup.format().owned != 0 {
                    pages[count] = (setup.format().memory(entry, 0), address as usize);
                    count += 1;
                }
            });
            Some(last + 1)
        });
        let Some(next) = next.flatten() else { return };
        for &(frame, address) in &pages[..count] {
            let _ = places.get_or_insert(frame).map(|it| it.set((process.key(), address)));
        }
        left.first = next;
    }
}

impl<P: Mmu> Setup<P> {
    /// # Safety
    ///
    /// `from` has one holder, and cannot be shared or handed out again meanwhile. `to` is for that holder to take.
    unsafe fn move_page(
        &self,
        (key, address): (usize, usize),
        from: PhysAddr,
        to: PhysAddr,
    ) -> bool {
        let process = self.all.with(|all| all.get(key).map(|it| it.1.clone()));
        let Some(process) = process.filter(|_| self.reaches(to)) else {
            return false;
        };
        let moved = process.gate.brief(self.space, |state| {
            let (format, rights) = (self.format(), state.areas.get(address)?.1.rights);
            let slot = process.walker().descend(address as u64, 0);
            let entry = Some(slot.get())
                .filter(|&it| it & format.owned != 0 && format.memory(it, 0) == from);
            let entry = entry.filter(|_| slot.level == 0)?;
            // SAFETY: this entry is that holder. The page is copied while no CPU reaches it, and an access waits for the gate.
            unsafe {
                process.edit(|editor| editor.hide(slot, address as u64));
                self.copy_frame(from, to);
                if rights.contains(Rights::EXECUTE) {
                    process.sync_code(to, format.size(0));
                }
                publish();
                slot.set(format.with_memory(entry, to));
            }
            publish();
            Some(())
        });
        moved.flatten().is_some()
    }
}
