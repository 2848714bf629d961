//! [`KernelSpace`], the public face.

use core::any::Any;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use spin::Once;

use super::areas::{Owner, Records};
use super::block::size_in_usize;
use super::gate::Gate;
use super::runs::{Piece, Supply};
use super::space::Space;
use super::tables::virt;
use super::{Access, Block, Guard, Mapping, PageMapper, PageTables, SpaceStats, Stack, VmError};
use crate::frames::{PageSource, ShrinkRequest, Shrinker, ShrinkerKind};
use crate::paging::{Flush, Mmu, Patience, Shootdown, Stale, Tlb, VirtAddr};
use crate::platform::Native;
use crate::{
    AllocError, Bytes, Cache, CpuId, FrameCount, Frames, Misuse, MisuseKind, PhysAddr, PhysRange,
    Run,
};

/// A range of the kernel's virtual addresses, and everything that is mapped there.
///
/// It is made for a `static`. Every mapping has an unmapped page on each side. The manual's page on
/// virtual memory has a whole example. A reference to it is also a [`Flush`] of every CPU, for a
/// [`Batch`](crate::paging::Batch) on the kernel's other mappings.
///
/// # Time and context
///
/// Finding or releasing a range takes time logarithmic in the number of mappings; mapping and
/// unmapping take time in the pages. It masks interrupts for at most 64 pages at a time.
///
/// An interrupt handler may call every method but `init` and those that change the direct map. A [`Block`] or a [`Stack`] may be dropped in
/// any context, and that does not wait: its frames and addresses come back by themselves when the last
/// CPU has flushed its TLB.
///
/// # Calls that wait
///
/// Where a flush takes [interrupts](crate::platform::Cpus::interrupter), these wait for the other CPUs,
/// and serve them meanwhile: `init`, [`flush`](Self::flush), a [`Flush`], the end of a [`Mapping`], a
/// [`Block::resize`] that ends inside a huge page, a change of a memory type or a seal, and on RISC-V each method that maps. A CPU that spins
/// with interrupts masked, on a lock that is held across one of them, calls [`serve`](Self::serve) in that
/// loop.
#[repr(C)]
pub struct KernelSpace<P: Tlb = Native> {
    /// First, so that a pointer to it is a pointer to the whole.
    shrinker: Shrinker<P>,
    pub(super) frames: &'static Frames<P>,
    records: Records<P>,
    pieces: Cache<Piece, P>,
    tlbs: Shootdown<P>,
    /// Held to change the direct map.
    pub(super) direct_map: Gate<()>,
    space: Once<Space<P>>,
}

impl<P: Tlb> KernelSpace<P> {
    /// A space with no addresses, until [`init`](Self::init). Takes constant time, in any context.
    #[must_use]
    pub const fn new(frames: &'static Frames<P>) -> Self {
        Self {
            shrinker: Shrinker::new(ShrinkerKind::Other, Self::shrink),
            frames,
            records: Cache::new("mapping", frames).frugal(),
            pieces: Cache::new("mapped run", frames).frugal(),
            tlbs: Shootdown::new(),
            direct_map: Gate::new(()),
            space: Once::new(),
        }
    }

    /// Takes over `size` bytes of addresses at `start`, and the page tables, which are never dropped.
    ///
    /// It fills each top-level entry over the range, at one frame each, and those never change again.
    /// So an address space that copies them afterwards sees every later mapping.
    ///
    /// # Errors
    ///
    /// [`VmError::BadRange`] unless the range is at least four whole pages that the tables can
    /// express, below the very last, and the smallest page is one frame. [`VmError::NoInterrupter`] if
    /// there is no way to flush every CPU. Also [`VmError::AlreadyStarted`], [`VmError::Occupied`] and a
    /// lack of memory.
    ///
    /// # Safety
    ///
    /// - Nothing is mapped in the range, no page table lies wholly in it, and only the space will map
    ///   there. The tables under its top-level entries change only through this value.
    /// - Every CPU that uses a mapping translates the range through `tables`, and is counted as
    ///   [`Shootdown::init`] says.
    /// - `tables` can reach any frame of the direct map.
    /// - No other CPU calls this at the same time.
    pub unsafe fn init<T: PageMapper>(
        &'static self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        tables: T,
    ) -> Result<(), VmError> {
        let mut tables = ManuallyDrop::new(tables);
        // SAFETY: the range is unused, every CPU translates it through these tables, and they are taken once.
        unsafe { self.start(start.into(), size.into(), || Ok(ManuallyDrop::take(&mut tables))) }
    }

    /// As [`init`](Self::init), on the [running](super::PageTables::running) page tables.
    ///
    /// # Errors
    ///
    /// Also [`VmError::NotSupported`].
    ///
    /// # Safety
    ///
    /// As for `init`. The tables are the kernel's own, lie in the direct map, and stay.
    pub unsafe fn init_running(
        &'static self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
    ) -> Result<(), VmError>
    where
        P: Mmu,
    {
        let start = start.into();
        // SAFETY: the range is unused, and the running tables are the kernel's, which every CPU uses and which stay.
        unsafe { self.start(start, size.into(), || PageTables::running(self.frames, start)) }
    }

    /// Moves the tables to frames of their own, so that the space's type need not name theirs. Not inlined, so that their
    /// copies have left the stack when the space is prepared.
    #[inline(never)]
    fn house<T: PageMapper>(
        &self,
        tables: impl FnOnce() -> Result<T, VmError>,
    ) -> Result<(Run<'static, P>, NonNull<T>), VmError> {
        const { assert!(align_of::<T>() <= P::FRAME_SIZE) };
        let frames = FrameCount::from_usize(size_of::<T>().div_ceil(P::FRAME_SIZE).max(1));
        let home = self.frames.request(frames).mapped().alloc()?;
        let place = home.as_ptr().ok_or(AllocError::BadRequest)?.cast::<T>();
        // SAFETY: the run has room for a `T`.
        unsafe { place.write(tables()?) };
        Ok((home, place))
    }

    /// # Safety
    ///
    /// As for `init`.
    #[inline(never)]
    unsafe fn start<T: PageMapper>(
        &'static self,
        start: VirtAddr,
        size: Bytes,
        tables: impl FnOnce() -> Result<T, VmError>,
    ) -> Result<(), VmError> {
        if self.space.is_completed() {
            return Err(VmError::AlreadyStarted);
        }
        let (start, size) =
            (usize::try_from(start.get()).map_err(|_| VmError::BadRange)?, size_in_usize(size));
        let is_valid = (start | size).is_multiple_of(P::FRAME_SIZE) && size >= 4 * P::FRAME_SIZE;
        let end = start.checked_add(size).filter(|_| is_valid).ok_or(VmError::BadRange)?;
        let (home, mut place) = self.house(tables)?;
        // SAFETY: the caller has counted the CPUs, and vouches for the range. The run holds a `T`, and is freed only after
        // the space that refers to it.
        unsafe {
            let levels = place.as_ref().levels();
            if levels.base() != Bytes::of(P::FRAME_SIZE) || levels.iter().count() < 2 {
                return Err(VmError::BadRange);
            }
            self.tlbs.init(self.frames)?;
            let (frames, pieces) = (self.frames, &self.pieces);
            let supply = Supply { frames, pieces, end: place.as_ref().physical_end() };
            let space = Space::new(start..end, supply, &self.records, place.as_mut(), &self.tlbs);
            space.prepare()?;
            self.space.call_once(|| space);
        }
        let _ = home.into_raw();
        // After the caches of records, so that a drain reaches those when the space has freed some.
        // SAFETY: `self` is static, starts with its shrinker, and is what `shrink` expects.
        unsafe { self.frames.pages().register(NonNull::from(self).cast()) };
        Ok(())
    }

    /// # Safety
    ///
    /// `this` points to a `Self`.
    unsafe fn shrink(this: NonNull<Shrinker<P>>, _: PageSource<'_, P>, request: ShrinkRequest) {
        // SAFETY: the shrinker is the first field of a static space.
        unsafe { this.cast::<Self>().as_ref() }.space.get().inspect(|space| space.shrink(request));
    }

    pub(super) fn started(&self) -> Result<&Space<P>, VmError> {
        self.space.get().ok_or(VmError::NotStarted)
    }

    fn settle(&self) {
        self.space.get().inspect(|space| space.settle());
    }

    /// Flushes the running CPU's TLB if another has asked for that. The last CPU to do so frees the
    /// memory that waited, in time in its pages. It never waits.
    ///
    /// Call it from the handler of the [interrupter](crate::platform::Cpus::interrupter)'s interrupt.
    pub fn serve(&self) {
        self.tlbs.serve();
        self.settle();
    }

    /// As [`Shootdown::flush_among`]: flushes `stale`, and interrupts only the CPUs that `may_cache` it.
    pub fn flush_among(&self, stale: Stale<'_>, may_cache: impl FnMut(CpuId) -> bool) {
        self.tlbs.flush_among(stale, may_cache);
        self.settle();
    }

    /// A block of `size` bytes from whatever frames are free: huge pages while some are at hand, then
    /// small ones. It starts on a page, and all its pages are zeroed.
    ///
    /// # Errors
    ///
    /// If the size is zero or more than all RAM, or frames or addresses have run out.
    pub fn vmalloc(&'static self, size: impl Into<Bytes>) -> Result<Block, VmError> {
        let size = size_in_usize(size);
        // SAFETY: the block is new, zeroed, and has that size.
        Ok(unsafe { Block::new(self.started()?, self.alloc_zeroed(Owner::Block, size)?, size) })
    }

    #[inline]
    pub(super) fn alloc_zeroed(&self, owner: Owner, size: usize) -> Result<usize, VmError> {
        let space = self.started()?;
        let start =
            space.insist(size, true, || space.try_alloc(owner, size, 1, Patience::Spinning))?;
        // SAFETY: the block is new, and has that size.
        unsafe { Space::<P>::zero_from(start, start + size) };
        Ok(start)
    }

    /// A stack of `size` bytes, rounded up to pages, with 64 KiB of unmapped addresses below it. It is not
    /// zeroed. `name` and `id` are what [`guard_at`](Self::guard_at) will say.
    ///
    /// Each CPU keeps two dropped stacks of up to 256 KiB mapped, for the next request of the same
    /// size.
    ///
    /// # Errors
    ///
    /// As for [`vmalloc`](Self::vmalloc).
    pub fn stack(
        &'static self,
        size: impl Into<Bytes>,
        name: &'static str,
        id: u64,
    ) -> Result<Stack, VmError> {
        let space = self.started()?;
        let range = space.alloc_stack(size_in_usize(size), Owner::Stack { name, id })?;
        // SAFETY: the stack has no other owner.
        Ok(unsafe { Stack::new(space, range) })
    }

    /// The stack whose guard holds `address`, for a fault handler, in any context.
    ///
    /// It is also `None` if the fault came from the few instructions in which the space changes its
    /// own records, which are then not fit to be read, or if another CPU is stuck there.
    #[must_use]
    pub fn guard_at(&self, address: impl Into<VirtAddr>) -> Option<Guard> {
        let address = usize::try_from(address.into().get()).ok()?;
        let space = self.space.get().filter(|space| space.contains(address))?;
        let area = space.areas.find(address).filter(|it| address < it.mapped.start)?;
        let Owner::Stack { name, id } = area.owner else { return None };
        let (bottom, size) = (virt(area.mapped.start), Bytes::of(area.mapped.len()));
        Some(Guard { name, id, bottom, size })
    }

    /// Maps a device's registers, uncached. They may start and end anywhere; the pages around them
    /// are mapped whole, with huge ones where they fit.
    ///
    /// # Errors
    ///
    /// [`VmError::IsRam`] if the pages hold RAM that the allocator manages. Also if the range is empty or
    /// beyond what the tables can express, or page tables or addresses have run out.
    ///
    /// # Safety
    ///
    /// The pages hold no other RAM that is mapped with caching either, such as the kernel's image.
    pub unsafe fn map_device(
        &'static self,
        registers: PhysRange,
    ) -> Result<Mapping<'static>, VmError> {
        // SAFETY: no mapping caches these pages, so none differs in type.
        unsafe { self.map_around(registers, Access::Device) }.map(|(mapping, _)| mapping)
    }

    /// Maps the pages that hold a device's `registers`, and returns those too.
    ///
    /// # Safety
    ///
    /// No other mapping of those pages is used with another type.
    #[inline]
    pub(super) unsafe fn map_around(
        &'static self,
        registers: PhysRange,
        access: Access,
    ) -> Result<(Mapping<'static>, PhysRange), VmError> {
        let (space, page) = (self.started()?, P::FRAME_SIZE as u64);
        let offset = registers.start().get() % page;
        let end = registers.end().get().checked_next_multiple_of(page).ok_or(VmError::BadRange)?;
        let pages = PhysRange::new(registers.start().get() - offset, end);
        let given = offset as usize..size_in_usize(Bytes::new(offset) + registers.size());
        if given.is_empty() {
            return Err(VmError::BadSize);
        }

        // SAFETY: no other mapping caches these pages. The mapping has no other owner.
        unsafe {
            let given = space.map_borrowed([pages].into_iter(), access, Some(given))?;
            Ok((Mapping::new(space, given), pages))
        }
    }

    /// Maps `runs` one after the other, with huge pages where they fit. A run may appear twice, as
    /// for a ring buffer that wraps.
    ///
    /// # Errors
    ///
    /// [`VmError::BadSize`] if there are none, and [`VmError::IsRam`] for [`Access::Device`],
    /// since RAM is cached in the direct map. Also if page tables or addresses have run out.
    pub fn map_runs<'a, 'f: 'a>(
        &'static self,
        runs: impl IntoIterator<Item = &'a Run<'f, P>, IntoIter: Clone>,
        access: Access,
    ) -> Result<Mapping<'a>, VmError> {
        // SAFETY: the runs are held for `'a`, and the mapping gives only a raw pointer to them.
        unsafe { self.map_frames(runs.into_iter().map(Run::range), access) }
    }

    /// As [`map_runs`](Self::map_runs), for memory that is held in any other way.
    ///
    /// # Errors
    ///
    /// [`VmError::BadSize`] if there is none, and [`VmError::BadRange`] if a range is not whole pages.
    /// [`VmError::IsRam`] as for [`map_device`](Self::map_device). Also if page tables or addresses have run out.
    ///
    /// # Safety
    ///
    /// The caller holds the memory until the mapping is dropped, and keeps compaction off it. Any
    /// other mapping of it agrees on whether it is cached.
    pub unsafe fn map_frames(
        &'static self,
        ranges: impl IntoIterator<Item = PhysRange, IntoIter: Clone>,
        access: Access,
    ) -> Result<Mapping<'static>, VmError> {
        let (space, ranges) = (self.started()?, ranges.into_iter());

        // SAFETY: the caller holds the memory for as long as the mapping, which has no other owner.
        unsafe { Ok(Mapping::new(space, space.map_borrowed(ranges, access, None)?)) }
    }

    /// Frees a block, a stack or a mapping by the address from its `into_raw`, as its drop would.
    ///
    /// # Errors
    ///
    /// A double, foreign or interior free. Nothing changes, and the misuse is also counted and passed
    /// to the hook of [`Frames::on_misuse`].
    ///
    /// # Safety
    ///
    /// If something does start there, the caller holds it as a plain address and has finished with it.
    pub unsafe fn free(&self, start: NonNull<u8>) -> Result<(), Misuse> {
        let suits = |owner| !matches!(owner, Owner::Heap | Owner::Code);
        // SAFETY: whatever starts there is the caller's, who has finished with it.
        self.checked(start, |space, at| unsafe { space.free(at, suits) })
    }

    /// Gives an owner back to a block from [`Block::into_raw`], in any context.
    ///
    /// # Errors
    ///
    /// As for [`free`](Self::free), to which a stack or a mapping is foreign here.
    ///
    /// # Safety
    ///
    /// The caller holds the block as a plain address, and all its bytes are initialised.
    pub unsafe fn block_from_raw(&'static self, start: NonNull<u8>) -> Result<Block, Misuse> {
        self.checked(start, |space, at| {
            let size = space.areas.owned_at(at, |owner| owner == Owner::Block)?.given.len();
            // SAFETY: such a block starts there, and the caller gives it up.
            Ok(unsafe { Block::new(space, at, size) })
        })
    }

    /// Runs a call on a plain address, and reports its refusal.
    pub(super) fn checked<'a, R>(
        &'a self,
        start: NonNull<u8>,
        call: impl FnOnce(&'a Space<P>, usize) -> Result<R, Misuse>,
    ) -> Result<R, Misuse> {
        let address = start.addr().get();
        let space = self.space.get().ok_or(MisuseKind::Foreign.at(address as u64));
        space.and_then(|space| call(space, address)).inspect_err(|&it| self.frames.pages().note(it))
    }

    /// The physical address behind `address`; `None` if it is not mapped, or not in the space.
    ///
    /// Takes one walk of the tables.
    #[must_use]
    pub fn translate(&self, address: impl Into<VirtAddr>) -> Option<PhysAddr> {
        let address = usize::try_from(address.into().get()).ok()?;
        let space = self.space.get().filter(|space| space.contains(address))?;
        let memory = space.tables.translate(address);
        space.settle();
        memory.map(|page| page.start() + Bytes::new(address as u64 % page.size().get()))
    }

    /// Waits until no CPU reaches a block that has been dropped, as for a test that an access faults.
    /// Memory comes back without it. Cached stacks stay, unless [`Frames::drain`] is called first.
    pub fn flush(&self) {
        self.space.get().inspect(|space| space.flush());
    }

    /// Runs `work` on the page tables under the page-table lock, with interrupts masked; `None`
    /// before the start. This is how a kernel changes its other mappings.
    ///
    /// `work` may use the heap, which does not fall back meanwhile, and may drop blocks and stacks.
    /// It must not call this space, drop a [`Mapping`], or wait for a lock of the kernel's. So a
    /// [`Batch`](crate::paging::Batch) on this space flushes after the call.
    ///
    /// # Panics
    ///
    /// If `T` is not the type that [`init`](Self::init) was given.
    ///
    /// # Safety
    ///
    /// `work` leaves the tables in place, and the space's range as it is.
    pub unsafe fn with_tables<T: PageMapper, R>(
        &self,
        work: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        let tables = &self.space.get()?.tables;
        let result = tables.with_mapper(|it| (it as &mut dyn Any).downcast_mut().map(work));
        self.settle();
        Some(result.expect("the space was started with page tables of another type"))
    }

    /// The figures. Takes bounded time.
    #[must_use]
    pub fn stats(&self) -> SpaceStats {
        self.space.get().map(|space| space.areas.stats()).unwrap_or_default()
    }
}

// SAFETY: the shootdown's flush is one, and `init` has started that for every CPU.
unsafe impl<P: Tlb> Flush for &KernelSpace<P> {
    fn flush(&mut self, stale: Stale<'_>) {
        (&self.tlbs).flush(stale);
        self.settle();
    }
}

impl<P: Tlb> fmt::Debug for KernelSpace<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelSpace").field("started", &self.space.is_completed()).finish()
    }
}
