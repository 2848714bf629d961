//! The frames behind a block, in a list beside the page tables.
//!
//! All are taken before any is mapped, so a refusal has nothing to flush. They stay listed until the flush
//! after the unmapping, so a free needs no memory and never has to stop half-way.

use core::ops::Range;
use core::ptr::NonNull;
use core::{iter, mem};

use super::VmError;
use super::areas::table_reaches;
use super::tables::frames_in;
use crate::paging::{Adjacent, PageSizes};
use crate::platform::Platform;
use crate::{
    AllocError, Bytes, Cache, FrameCount, Frames, Object, PhysAddr, PhysRange, Purpose, Run,
};

/// An attempt found too few frames at hand. The frames' slow path comes next.
pub(super) const NOT_AT_HAND: VmError = VmError::Alloc(AllocError::NotAtHand);

/// Pages of one size that are neighbours in RAM too. Each is a run of its own.
pub(super) struct Piece {
    pages: Adjacent,
    next: Runs,
}

/// Owns the runs behind some pages, those of the highest addresses first. Dropping it leaks them.
#[derive(Default)]
#[must_use]
pub(super) struct Runs(Option<&'static mut Piece>);

impl Runs {
    fn push(&mut self, piece: &'static mut Piece) {
        piece.next = mem::take(self);
        self.0 = Some(piece);
    }

    fn pop(&mut self) -> Option<&'static mut Piece> {
        let piece = self.0.take()?;
        *self = mem::take(&mut piece.next);
        Some(piece)
    }

    fn reversed(mut self) -> Self {
        let mut reversed = Self::default();
        iter::from_fn(|| self.pop()).for_each(|piece| reversed.push(piece));
        reversed
    }

    /// Adds the runs of the pages that come next. Takes time in their number.
    pub(super) fn append(&mut self, higher: Self) {
        let mut lowest_first = higher.reversed();
        iter::from_fn(|| lowest_first.pop()).for_each(|piece| self.push(piece));
    }

    /// Passes the memory of each page to `visit`, from the lowest address up.
    pub(super) fn each_page<P: Platform>(
        &mut self,
        mut visit: impl FnMut(PhysRange) -> Result<(), VmError>,
    ) -> Result<(), VmError> {
        let lowest_first = mem::take(self).reversed();
        let result = iter::successors(lowest_first.0.as_deref(), |piece| piece.next.0.as_deref())
            .try_for_each(|Piece { pages, .. }| {
                let size = pages.frames.get() * Bytes::of(P::FRAME_SIZE);
                (0..pages.runs).try_for_each(|at| visit(PhysRange::at(pages.run::<P>(at), size)))
            });
        *self = lowest_first.reversed();
        result
    }
}

/// Where runs and their list come from. Nothing here drains, reclaims or calls a hook.
pub(super) struct Supply<P: Platform> {
    pub(super) frames: &'static Frames<P>,
    pub(super) pieces: &'static Cache<Piece, P>,
    /// The page tables reach no memory from here on.
    pub(super) end: PhysAddr,
}

impl<P: Platform> Supply<P> {
    /// A place in a list, which is given back if it is dropped.
    pub(super) fn spare_piece(&self) -> Result<Object<Piece, P>, VmError> {
        let pages = Adjacent { start: PhysAddr::new(0), frames: FrameCount::new(0), runs: 0 };
        self.pieces.alloc_at_hand(Piece { pages, next: Runs::default() }).ok_or(NOT_AT_HAND)
    }

    fn lend(piece: Object<Piece, P>, pages: Adjacent) -> &'static mut Piece {
        // SAFETY: the object is given up, and only `give_back` takes it back, out of every list.
        let piece = unsafe { Object::into_raw(piece).as_mut() };
        piece.pages = pages;
        piece
    }

    fn give_back(&self, piece: &'static mut Piece) {
        // SAFETY: `lend` made every such reference, from an object of this cache.
        drop(unsafe { self.pieces.object_from_raw(NonNull::from(piece)) });
    }

    /// Lets a stress mode refuse an area's record, as it may any other allocation.
    #[inline(never)]
    pub(super) fn pass_stress(&self) -> Result<(), AllocError> {
        if !self.frames.pages().stress_refuses() {
            return Ok(());
        }
        let (asked, largest_run) = (FrameCount::new(1), FrameCount::new(0));
        Err(AllocError::OutOfMemory { asked, free: self.frames.stats().free, largest_run })
    }

    /// Whether that many frames are free. Finding out by taking them would starve other requests.
    #[inline(never)]
    pub(super) fn has_free(&self, frames: FrameCount) -> bool {
        let [(_, mapped), (_, high)] = self.frames.pages().totals_and_free();
        frames.get() <= mapped + high || frames.get() <= self.free_now()
    }

    /// The free frames that are not purged, with those in the CPUs' caches.
    #[inline(never)]
    pub(super) fn free_now(&self) -> u64 {
        let stats = self.frames.stats();
        stats.free.get().saturating_sub(stats.purged.get())
    }

    /// Takes a run for each page of `range`: huge ones while they are at hand, then small ones. Afterwards
    /// there are also enough free frames for the page tables, whose reaches are among `levels`.
    #[inline(never)]
    pub(super) fn take(
        &self,
        range: Range<usize>,
        mut sizes: PageSizes,
        levels: PageSizes,
        purpose: Option<Purpose>,
    ) -> Result<Runs, VmError> {
        let (mut runs, mut tables) = (Runs::default(), Runs::default());
        let mut take_all = || {
            let mut address = range.start;
            while address < range.end {
                let size =
                    Bytes::new(sizes.largest_at(address as u64, (range.end - address) as u64));
                match self.page(size, purpose) {
                    Ok(run) => self.hold(&mut runs, run)?,
                    Err(error) if size == sizes.base() => return Err(error.into()),
                    Err(_) => {
                        sizes = sizes.up_to(size - Bytes::new(1));
                        continue;
                    }
                }
                for reach in table_reaches(levels).filter(|&reach| Bytes::of(reach) > size) {
                    if address == range.start || address.is_multiple_of(reach) {
                        self.hold(&mut tables, self.table()?)?;
                    }
                }
                address += size.get() as usize;
            }
            Ok(())
        };
        let result = take_all();
        // SAFETY: none of these frames has been mapped.
        unsafe {
            self.free(tables);
            if result.is_err() {
                self.free(mem::take(&mut runs));
            }
        }
        result.map(|()| runs)
    }

    #[inline(never)]
    fn page(&self, size: Bytes, purpose: Option<Purpose>) -> Result<Run<'_, P>, AllocError> {
        let request = self.frames.request_page(size).anywhere().below(self.end).at_hand();
        purpose.map_or(request, |purpose| request.purpose(purpose)).alloc()
    }

    #[inline(never)]
    fn table(&self) -> Result<Run<'_, P>, AllocError> {
        self.frames.request(1).mapped().at_hand().alloc()
    }

    fn hold(&self, runs: &mut Runs, run: Run<'_, P>) -> Result<(), VmError> {
        let (start, frames) = (run.start(), run.frames());
        if !runs.0.as_mut().is_some_and(|last| last.pages.join::<P>(start, frames)) {
            runs.push(Self::lend(self.spare_piece()?, Adjacent { start, frames, runs: 1 }));
        }
        let _ = run.into_raw();
        Ok(())
    }

    /// # Safety
    ///
    /// No page table and no TLB reaches the runs.
    #[inline(never)]
    pub(super) unsafe fn free(&self, mut runs: Runs) {
        while let Some(piece) = runs.pop() {
            // SAFETY: the list owned them, and nothing reaches them.
            unsafe { piece.pages.free(self.frames) };
            self.give_back(piece);
        }
    }

    /// Takes the last `size` bytes, which are whole pages, off `runs`.
    pub(super) fn split_off(runs: &mut Runs, size: usize, spare: Object<Piece, P>) -> Runs {
        let (mut left, mut tail) = (frames_in::<P>(Bytes::of(size)).get(), Runs::default());
        while let Some(piece) = runs.0.as_mut().filter(|_| left > 0) {
            let (pages, wanted) = (piece.pages, left / piece.pages.frames.get());
            if wanted < pages.runs {
                piece.pages.runs -= wanted;
                let start = pages.run::<P>(piece.pages.runs);
                tail.push(Self::lend(spare, Adjacent { start, runs: wanted, ..pages }));
                break;
            }
            left -= pages.runs * pages.frames.get();
            runs.pop().into_iter().for_each(|piece| tail.push(piece));
        }
        tail.reversed()
    }

    /// Makes the run of the last page into runs of `size` each.
    pub(super) fn split_last(&self, runs: &mut Runs, size: Bytes, spare: Object<Piece, P>) {
        let Some(last) = runs.0.as_mut() else { return };
        last.pages.runs -= 1;
        let (start, whole) = (last.pages.run::<P>(last.pages.runs), last.pages.frames);
        if last.pages.runs == 0 {
            runs.pop().into_iter().for_each(|piece| self.give_back(piece));
        }
        let frames = frames_in::<P>(size);
        let parts = Adjacent { start, frames, runs: whole.get() / frames.get() };
        for index in 0..parts.runs - 1 {
            // SAFETY: the list owns the rest of the run, which starts with this part.
            let split =
                unsafe { self.frames.split(parts.run::<P>(index), whole - index * frames, frames) };
            debug_assert!(split.is_ok());
        }
        runs.push(Self::lend(spare, parts));
    }
}
