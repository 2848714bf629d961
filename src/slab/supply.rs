//! Turns frames into slabs and back. It owns what all slabs over one `Frames` share: the table from frame to
//! slab, and the cache of the records that lie outside their slabs.

use core::ptr::NonNull;
use core::slice;

use super::shape::OUTSIDE;
use super::table::{Table, grain};
use super::{Depots, Groups, Owner, PeakCounter, Shape, Slab, SlabDepot, SlabLists, Slabs};
use super::{Slot, Spec, State};
use crate::base::poison;
use crate::frames::{Annex, Effort, PageSource};
use crate::platform::Platform;
use crate::{Corruption, MisuseKind};

/// The owner of the slabs of records.
const RECORDS: Owner = Owner(0);

/// Lies in the frames' annex. All its bytes are zero at first.
#[repr(C)]
struct Shared<P> {
    table: Table<P>,
    counter: PeakCounter,
    records: SlabDepot<P>,
}

pub(crate) struct Supply<'a, P: Platform> {
    pages: PageSource<'a, P>,
    shared: &'a Shared<P>,
}

impl<'a, P: Platform> Supply<'a, P> {
    #[inline]
    pub(crate) fn of(pages: PageSource<'a, P>) -> Self {
        const { assert!(size_of::<Shared<P>>() <= size_of::<Annex>()) };
        const { assert!(align_of::<Shared<P>>() <= align_of::<Annex>()) };
        // SAFETY: it fits, zeroes are a valid one, and nothing else uses the annex.
        Self { pages, shared: unsafe { pages.annex().cast().as_ref() } }
    }

    /// The slab around `address`. Of a slab that is all one block, only the first frame is known.
    ///
    /// # Safety
    /// No other CPU releases a slab near `address` meanwhile, unless a block is live or the leaf pinned there.
    #[inline]
    pub(crate) unsafe fn slab_at(&self, address: usize) -> Option<Slab> {
        // SAFETY: a live block keeps its slab, and that keeps its leaf.
        unsafe { self.shared.table.get(address) }
    }

    /// As [`slab_at`](Self::slab_at), and says what a free would be where there is no slab.
    ///
    /// # Safety
    /// As for `slab_at`.
    pub(crate) unsafe fn find(&self, address: usize) -> Result<Slab, MisuseKind> {
        // SAFETY: nobody releases a slab near the first address, and the second is in the same run.
        unsafe {
            self.slab_at(address).map_or_else(
                || self.slab_at(self.run_start(address)?).ok_or(MisuseKind::Foreign),
                Ok,
            )
        }
    }

    /// The start of the run around an address. A freed run that the heap keeps in a bin has at most 128 KiB.
    #[cold]
    fn run_start(&self, address: usize) -> Result<usize, MisuseKind> {
        let frame = address - address % P::FRAME_SIZE;
        let before =
            (0..=(128 << 10) / P::FRAME_SIZE).map(|it| frame.wrapping_sub(it * P::FRAME_SIZE));
        let mut starts = before.map(|frame| self.pages.run_len(frame).map(|_| frame));
        starts.find(|it| *it != Err(MisuseKind::Interior)).unwrap_or(Err(MisuseKind::Interior))
    }

    /// For `validate`: whether the table knows the slab that a link leads to.
    pub(crate) fn knows(&self, slab: Slab) -> bool {
        // SAFETY: nothing else runs during `validate`, and the header is read only if it is in a slab's frames.
        // Its first word is its start, which damage may have made null.
        unsafe {
            (slab.0.is_aligned() && self.slab_at(slab.address()).is_some())
                && self.slab_at(slab.0.cast::<usize>().read()) == Some(slab)
        }
    }

    /// Keeps the leaf around `address` for good, and with it the windows. Any address under it may then be
    /// looked up at any time.
    pub(crate) fn pin(&self, address: usize) {
        self.shared.table.enter(self.pages, address, Effort::Permanent);
    }

    /// Lets these addresses be looked up at any time, though they are in no slab. The leaf of one that is near RAM is
    /// pinned now, where it splits no free range. If RAM comes there later, the first leaf that it needs stays.
    pub(crate) fn admit(&self, outsiders: [usize; 2]) {
        self.shared.table.keep_leaves_of(outsiders);
        for first in outsiders.map(|address| address - address % Table::<P>::REACH) {
            let mut frames = (0..Table::<P>::REACH).step_by(P::FRAME_SIZE).map(|it| first + it);
            if frames.any(|frame| self.pages.run_len(frame) != Err(MisuseKind::Foreign)) {
                self.pin(first);
            }
        }
    }

    /// The cache of records that all slabs share.
    pub(crate) fn records(&self) -> Slabs<'a, P> {
        let Shared { records, counter, .. } = self.shared;
        // SAFETY: the depot is used only here.
        unsafe { self.records_in(Depots::new(slice::from_ref(records), Groups::ONE, counter)) }
    }

    /// # Safety
    /// The depots are used only through this, and only with these frames.
    #[inline]
    pub(crate) unsafe fn records_in(&self, depots: Depots<'a, SlabLists, P>) -> Slabs<'a, P> {
        let spec = Spec { size: OUTSIDE, align: 8, owner: RECORDS, roomy: Some(0) };
        // SAFETY: the spec is always the same.
        unsafe { Slabs::new(self.pages, spec, depots, (spec.most_bytes::<P>(), 0, 0)) }
    }

    /// The grains that have entries in the table.
    fn listed(slab: Slab) -> (usize, usize) {
        let is_one_block = slab.slots == 1 && Self::is_outside(slab);
        let grains = slab.frames.get() as usize / (grain::<P>() / P::FRAME_SIZE);
        (slab.start.addr().get(), if is_one_block { 1 } else { grains })
    }

    fn is_outside(slab: Slab) -> bool {
        let offset = slab.address().wrapping_sub(slab.start.addr().get());
        offset / P::FRAME_SIZE >= slab.frames.get() as usize
    }

    /// Frames that a slab can be made of.
    pub(crate) fn take_frames(
        &self,
        (frames, align): (usize, usize),
        zeroed: bool,
        effort: Effort,
    ) -> Option<NonNull<u8>> {
        self.pages.alloc_run(frames, align.max(grain::<P>()), zeroed, effort)
    }

    /// Makes a slab for the depot of its node, and has `take` add it there and take a block. `shape` is told the
    /// frames of the last shape that was refused. A long one is taken only if it is at hand, and `effort` is for
    /// the one of `least` frames.
    pub(crate) fn grow<L>(
        &self,
        depots: &Depots<'_, L, P>,
        (owner, align): (Owner, usize),
        (least, effort): (usize, Effort),
        shape: impl Fn(Option<usize>) -> Shape,
        take: &dyn Fn(usize, Option<Slab>) -> Option<Slot>,
    ) -> Option<Slot> {
        let mut refused = None;
        let (start, shape) = loop {
            let shape = shape(refused);
            let effort = if shape.frames == least { effort } else { Effort::AtHand };
            match self.take_frames((shape.frames, align), false, effort) {
                Some(start) => break (start, shape),
                None if shape.frames == least => return None,
                None => refused = Some(shape.frames),
            }
        };
        let index = depots.groups.at(self.pages, start.addr().get(), depots.home);
        // SAFETY: the frames were just taken for this shape.
        unsafe {
            // If this node is full, the one that the frames came from may have room without them.
            if let Some(slot) = (index != depots.home).then(|| take(index, None)).flatten() {
                self.free_frames(start, shape.frames);
                return Some(slot);
            }
            poison::fill(start, shape.frames * P::FRAME_SIZE);
            take(index, Some(self.build(start, &shape, owner, index, effort, Self::records)?))
        }
    }

    /// Makes a wholly free slab of some frames, or frees them if there is no room for its records. One that
    /// lies outside comes from `records`.
    ///
    /// # Safety
    /// They are a run of the shape's length from `take_frames`, which the caller gives up.
    pub(crate) unsafe fn build(
        &self,
        start: NonNull<u8>,
        shape: &Shape,
        owner: Owner,
        depot: usize,
        effort: Effort,
        records: impl Fn(&Self) -> Slabs<'a, P>,
    ) -> Option<Slab> {
        let outside = || records(self).alloc(State::OBJECT, Some(effort), &|work| work(None));
        // SAFETY: the shape puts a record inside the frames, or one outside has room for it. The entries are
        // those of the same frames, and a slab that lacks some was never seen by anybody.
        unsafe {
            let place = shape.record.map(|offset| start.add(offset));
            let Some(place) = place.or_else(|| Some(outside()?.block)) else {
                self.free_frames(start, shape.frames);
                return None;
            };
            let slab = Slab::format(place, start, shape, owner, depot);
            let (address, grains) = Self::listed(slab);
            let done = self.shared.table.set(self.pages, (address, grains), Some((slab, effort)));
            if done < grains {
                self.dismantle(slab, (address, done), records);
            }
            (done == grains).then_some(slab)
        }
    }

    /// Frees a slab's frames and its record. Call it with no lock held.
    ///
    /// # Safety
    /// The slab is from [`build`](Self::build), with the same `records`, and nothing uses it any more.
    pub(crate) unsafe fn release(&self, slab: Slab, records: impl Fn(&Self) -> Slabs<'a, P>) {
        // SAFETY: those are the entries that `build` set.
        unsafe { self.dismantle(slab, Self::listed(slab), records) };
    }

    /// # Safety
    /// As for `release`, and `listed` are the slab's entries.
    unsafe fn dismantle(
        &self,
        slab: Slab,
        listed: (usize, usize),
        records: impl Fn(&Self) -> Slabs<'a, P>,
    ) {
        let (start, frames) = (slab.start, slab.frames.get() as usize);
        // SAFETY: once the entries are clear, the frames and the record are the caller's alone. A record that
        // is not in those frames is a live object of the cache of records.
        unsafe {
            self.shared.table.set(self.pages, listed, None);
            if Self::is_outside(slab)
                && let Some(home) = self.slab_at(slab.address())
            {
                records(self).free(home, home.slot_around(slab.address()).0);
            }
            self.free_frames(start, frames);
        }
    }

    /// # Safety
    /// They are a run from `alloc_run`, which nothing uses any more.
    #[inline(never)]
    pub(crate) unsafe fn free_frames(&self, start: NonNull<u8>, frames: usize) {
        // SAFETY: the run is the caller's to give up.
        let outcome = unsafe { self.pages.free_run(start.addr().get(), frames) };
        debug_assert!(outcome.is_ok());
    }

    /// Gives back what the records and the table keep at hand. Each cache calls it after giving up slabs.
    pub(crate) fn shrink(&self) {
        self.records().shrink(false);
        self.shared.table.shrink(self.pages);
    }

    /// The frames of the table and of the records that lie outside.
    pub(crate) fn frames(&self) -> usize {
        self.records().frames() + self.shared.table.frames()
    }

    pub(crate) fn validate(&self) -> Result<(), Corruption> {
        self.records().validate()
    }
}
