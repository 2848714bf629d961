//! Allocating, freeing and resizing with red zones and a quarantine, once for every engine.
//!
//! Blocks are filled and checked, and the engine and the hooks are called, with no lock held (invariant 7).

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use super::header::{FRONT, Header, REAR, padded, pointer};
use super::ledger::Taken;
use super::{Block, Calls, Ledger, Reach, Stamp};
use crate::base::hint::MAY_BE_BOARD;
use crate::base::poison::PATTERN;
use crate::platform::Platform;
use crate::sync::Lock;
use crate::{Misuse, MisuseKind, ResizeError, TaskId};

/// A heap or a cache without the checks.
///
/// # Safety
///
/// Every live block of the engine's was entered in its ledger, which no other engine has. `block_at` is true.
pub(crate) unsafe trait Engine: Reach {
    type Platform: Platform;

    fn ledger(&self) -> &Lock<Ledger, Self::Platform>;

    /// As `Block::owner`.
    fn name(&self) -> &'static str {
        "heap"
    }

    fn task(&self) -> Option<TaskId>;

    /// The most bytes in quarantine.
    fn limit(&self) -> usize;

    /// The engine's live block that starts at `address`, or what a free of that address would be.
    ///
    /// # Safety
    ///
    /// If there is one, it is the caller's.
    unsafe fn block_at(&self, address: usize) -> Result<Range<usize>, MisuseKind>;

    /// As `block_at`, in constant time.
    ///
    /// # Safety
    ///
    /// Likewise.
    #[inline(always)]
    unsafe fn starts_block(&self, address: usize) -> Option<Range<usize>> {
        // SAFETY: a live block there is the caller's, so nothing releases it meanwhile.
        unsafe { self.block_at(address) }.ok()
    }

    /// Whether `address` is in RAM. Asked only on a board, whose headers have a short sum.
    fn holds(&self, address: usize) -> bool;

    /// # Safety
    ///
    /// The block is from `block_at`, and nothing uses it any more.
    unsafe fn release(&self, whole: Range<usize>);

    /// Whether a release unmaps the block. Such a one skips the quarantine, and `bury` hears of it first.
    fn is_mapped_apart(&self, _address: usize) -> bool {
        false
    }

    fn bury(&self, _block: Block) {}

    /// The block that was buried last with `address` in it.
    fn buried_at(&self, _address: usize) -> Option<Block> {
        None
    }

    /// Hears of each block that enters a queue of the quarantine, under the ledger's lock, or has left it.
    fn count(&self, _queue: usize, _whole: &Range<usize>, _enters: bool) {}

    /// Hears, under the ledger's lock, that the blocks in a queue will never leave it: a header among them is overwritten.
    fn lose(&self, _queue: usize) {}

    /// A block may be longer than its layout by less than this.
    fn step(&self) -> usize {
        1
    }

    /// Counts a misuse, and calls the hook. With no hook, it stops the program if it `must`.
    fn tell(&self, misuse: Misuse, must: bool);
}

/// A block with a sound header.
pub(super) struct Found {
    pub(super) header: Header,
    /// The engine's block around it.
    pub(super) whole: Range<usize>,
}

/// An engine with the checks.
pub(crate) struct Layer<E>(pub(crate) E);

impl<E: Engine> Layer<E> {
    #[inline(always)]
    pub(super) fn here(&self) -> Stamp {
        Stamp::new(&Calls::here(&self.0), self.0.task(), !MAY_BE_BOARD)
    }

    /// Serves `layout` from the block that `take` gives for a larger one.
    #[inline]
    pub(crate) fn alloc(
        &self,
        layout: Layout,
        zeroed: bool,
        take: impl FnOnce(Layout) -> Option<NonNull<u8>>,
    ) -> Option<NonNull<[u8]>> {
        let (whole, front) = padded(layout)?;
        let start = take(whole)?.as_ptr().expose_provenance() + front;
        // SAFETY: the block is new, and has room for the header and the red zones.
        Some(unsafe { self.enter(start..start + layout.size(), REAR, zeroed) })
    }

    /// As `alloc`, from whole pages of `page` bytes. The block lies as near to their end as its alignment allows.
    pub(crate) fn alloc_at_end(
        &self,
        (layout, page): (Layout, usize),
        zeroed: bool,
        take: impl FnOnce(usize) -> Option<NonNull<u8>>,
    ) -> Option<NonNull<[u8]>> {
        let size = layout.pad_to_align().size();
        let whole = (size.next_multiple_of(8) + FRONT).checked_next_multiple_of(page)?;
        if layout.align() > page || MAY_BE_BOARD {
            return None;
        }
        let start = take(whole)?.as_ptr().expose_provenance() + whole - size;
        let rear = REAR.min(size - layout.size());
        // SAFETY: the pages are new. The header lies in the first, and the second red zone in the padding.
        Some(unsafe { self.enter(start..start + layout.size(), rear, zeroed) })
    }

    /// # Safety
    ///
    /// As for `Header::write`.
    #[inline(always)]
    unsafe fn enter(&self, block: Range<usize>, rear: usize, zeroed: bool) -> NonNull<[u8]> {
        let bytes = NonNull::slice_from_raw_parts(pointer(block.start), block.len());
        // SAFETY: the block is the caller's.
        unsafe {
            let header = Header::write(block, rear, self.here());
            self.0.ledger().with(|ledger| ledger.enter(header));
            if zeroed {
                bytes.cast::<u8>().write_bytes(0, bytes.len());
            }
        }
        bytes
    }

    /// The size of the live block at `address`. A refusal is neither counted nor told.
    ///
    /// # Safety
    ///
    /// If there is such a block, it is the caller's.
    pub(crate) unsafe fn size_of(&self, address: usize) -> Result<usize, Misuse> {
        // SAFETY: a live block there is the caller's, so its header stays while it is read.
        unsafe { self.find_live(address, None) }.map(|found| found.header.block().len())
    }

    /// Frees a block. Damage to its red zones is told here, and does not prevent that. A refusal is left to the caller.
    ///
    /// # Safety
    ///
    /// If a live block begins at `address`, it is the caller's and is not used again.
    #[inline]
    pub(crate) unsafe fn free(&self, address: usize, size: Option<usize>) -> Result<(), Misuse> {
        // SAFETY: the block is the caller's to give up, and its header is sound.
        unsafe {
            let found = self.find_live(address, size)?;
            self.vouch(found.header);
            self.retire(found)
        }
    }

    /// # Safety
    ///
    /// The block is live, and nothing uses it any more.
    #[inline(always)]
    unsafe fn retire(&self, Found { header, whole }: Found) -> Result<(), Misuse> {
        let (block, stamp, limit) = (header.block(), self.here(), self.0.limit());
        let (queue, weight) = (Ledger::queue_of(header), Ledger::weight(header));
        let is_apart = self.0.is_mapped_apart(whole.start);
        let is_held = !is_apart && weight <= limit / 2;
        // SAFETY: the bytes are nobody's now. Only a free that came between `find_live` and the lock has changed the state.
        unsafe {
            if is_held {
                pointer(block.start).write_bytes(PATTERN, block.len());
            }
            let step = self.0.ledger().with(|ledger| {
                if header.is_freed() {
                    return None;
                }
                ledger.leave(header, stamp);
                if !is_held {
                    return Some((None, false));
                }
                ledger.hold(header);
                self.0.count(queue, &whole, true);
                let oldest = ledger.overfull(queue, limit).and_then(|it| self.take(ledger, it));
                Some((oldest, ledger.is_over(limit)))
            });
            let (mut oldest, mut is_over) =
                step.ok_or_else(|| self.misuse(MisuseKind::Double, block.start, None))?;
            if !is_held {
                if is_apart {
                    self.0.bury(self.describe(header));
                }
                header.void();
                self.0.release(whole);
            }
            // The blocks that this pushes out weigh no more than this one, but for the last.
            let mut owed = weight;
            while let Some(taken) = oldest.take() {
                owed = owed.saturating_sub(self.discharge(taken));
                if is_over && owed > 0 {
                    (oldest, is_over) = self.take_oldest(limit);
                }
            }
        }
        Ok(())
    }

    /// The oldest block of a queue.
    #[inline(always)]
    pub(super) fn take(&self, ledger: &mut Ledger, queue: usize) -> Option<Taken> {
        let taken = ledger.take(queue, |header| self.is_sound(header))?;
        Some(taken.inspect_err(|_| self.0.lose(queue)))
    }

    /// A block of the longest queue, and whether the quarantine is still over `limit` then.
    fn take_oldest(&self, limit: usize) -> (Option<Taken>, bool) {
        self.0.ledger().with(|ledger| (self.take(ledger, ledger.longest()), ledger.is_over(limit)))
    }

    /// Checks a block that has left the quarantine, gives it to the engine, and returns its weight.
    ///
    /// # Safety
    ///
    /// It is from `Ledger::take`.
    #[inline(always)]
    unsafe fn discharge(&self, taken: Taken) -> usize {
        // SAFETY: the block is the caller's alone.
        unsafe {
            self.check_freed(taken).unwrap_or_else(|misuse| self.0.tell(misuse, true));
            let Ok(header) = taken else { return usize::MAX };
            let weight = Ledger::weight(header);
            if let Some(whole) = self.whole_around(header.block().start) {
                self.0.count(Ledger::queue_of(header), &whole, false);
                header.void();
                self.0.release(whole);
            }
            weight
        }
    }

    /// Gives the engine one in `share` of the blocks in quarantine, rounded up. Returns whether there were any.
    pub(crate) fn give_way(&self, share: usize) -> bool {
        let count = self.0.ledger().with(|ledger| ledger.waiting()).div_ceil(share);
        for taken in (0..count).map_while(|_| self.take_oldest(0).0) {
            // SAFETY: it is from `take`.
            unsafe { self.discharge(taken) };
        }
        count != 0
    }

    /// Moves a block, so that a pointer to its old place is a stale one. `take` is told whether the request may fail
    /// quietly, as one to shrink may: that block then stays. `Ok(None)` means that memory has run out.
    ///
    /// # Safety
    ///
    /// If a live block begins at `address`, it is the caller's, who after a success uses only the result.
    pub(crate) unsafe fn realloc(
        &self,
        (address, size): (usize, Option<usize>),
        new: Layout,
        take: impl FnOnce(bool) -> Option<NonNull<[u8]>>,
    ) -> Result<Option<NonNull<[u8]>>, Misuse> {
        // SAFETY: the block is the caller's. Two live blocks do not overlap, and each has the bytes copied.
        unsafe {
            let found = self.find_live(address, size)?;
            self.vouch(found.header);
            let old = found.header.block().len();
            let may_stay = new.size() <= old && address.is_multiple_of(new.align());
            let Some(moved) = take(may_stay) else {
                return Ok(may_stay.then(|| self.resize_found(&found, new.size())).flatten());
            };
            pointer(address).copy_to_nonoverlapping(moved.cast(), old.min(new.size()));
            self.retire(found).map(|()| Some(moved))
        }
    }

    /// Moves a block's second red zone, if the engine's block has room. A refusal is told here.
    ///
    /// # Safety
    ///
    /// As for `realloc`.
    pub(crate) unsafe fn resize_in_place(
        &self,
        address: usize,
        old: usize,
        new: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        // SAFETY: the block is the caller's, and its header is sound.
        unsafe {
            let found =
                self.find_live(address, Some(old)).inspect_err(|&it| self.0.tell(it, false))?;
            self.vouch(found.header);
            self.resize_found(&found, new).ok_or(ResizeError::NoRoom)
        }
    }

    /// # Safety
    ///
    /// The block is live and the caller's, who has finished with any bytes past `size`.
    unsafe fn resize_found(
        &self,
        Found { header, whole }: &Found,
        size: usize,
    ) -> Option<NonNull<[u8]>> {
        let old = header.block();
        // Keeps the red zone out of a cache line that the block had to itself.
        let size = size.max(size.checked_next_multiple_of(self.0.step())?.min(old.len()));
        if size > old.len() + (whole.end - header.end()) {
            return None;
        }
        self.0.ledger().with(|ledger| {
            header.set_size(size).then(|| {
                ledger.used = ledger.used - old.len() + size;
                // SAFETY: the header is sound, and the new zone lies in the engine's block.
                unsafe { header.paint() };
                NonNull::slice_from_raw_parts(pointer(old.start), size)
            })
        })
    }

    /// Makes the call with this return address the origin of the block at `address`: of its free, if it is in quarantine.
    /// For a wrapper in C, where no chain of frame pointers leads past it.
    ///
    /// # Safety
    ///
    /// The ledger's lock also keeps the engine from changing.
    pub(crate) unsafe fn blame(&self, address: usize, return_address: usize) {
        let stamp =
            Stamp::new(&Calls::at(Calls::before(return_address)), self.0.task(), !MAY_BE_BOARD);
        self.0.ledger().with(|_| {
            // SAFETY: the header's place lies in the engine's block, which stays while the lock is held.
            let found =
                unsafe { self.whole_around(address).zip(Header::at(Header::place(address))) };
            match found.map(|(whole, header)| Found { header, whole }) {
                Some(found) if !self.is_at(&found, address) => {}
                Some(Found { header, .. }) if header.is_freed() => header.set_freed(stamp),
                Some(Found { header, .. }) => header.set_allocated(stamp),
                None => {}
            }
        });
    }
}
