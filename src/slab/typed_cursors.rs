//! The cursors of a typed cache. The cache is a small static, and the number of CPUs is known only at run
//! time, so they lie in frames. It takes those once it is in steady use, and gives them back when it is
//! drained or idle (invariant 2). A CPU claims a slab only once it has made many requests of its own.
//!
//! The frames can go, so the locks cannot be in them. Each cursor is guarded by the frames' CPU lock of the
//! same index.

use core::ptr::{self, NonNull};

use super::{Cursor, Ring, Slabs, Supply};
use crate::CpuId;
use crate::base::carver::Blank;
use crate::frames::{Effort, PageSource};
use crate::platform::Platform;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicPtr, AtomicUsize, Lock};

/// The requests that make a CPU busy with a cache. The cache takes cursors after as many, and four more for
/// each CPU.
pub(super) const BUSY: u8 = 32;

/// Each method must always be given the same frames.
pub(super) struct TypedCursors<P> {
    /// Null, or a cursor for each CPU lock of the frames.
    first: AtomicPtr<Cursor>,
    /// The frames that start at `first`. Whoever changes that holds this lock.
    frames: Lock<usize, P>,
    /// Requests since there last were cursors. Only a hint.
    requests: AtomicUsize,
}

impl<P: Platform> TypedCursors<P> {
    pub(super) const fn new() -> Self {
        let first = AtomicPtr::new(ptr::null_mut());
        Self { first, frames: Lock::new(0), requests: AtomicUsize::new(0) }
    }

    pub(super) fn frames(&self) -> usize {
        self.frames.with(|frames| *frames)
    }

    /// Runs `work` on a CPU's cursor, under its lock. `None` if there are no cursors.
    #[inline]
    pub(super) fn with<R>(
        &self,
        pages: PageSource<'_, P>,
        cpu: CpuId,
        work: impl FnOnce(&mut Cursor) -> Option<R>,
    ) -> Option<R> {
        // SAFETY: `withdraw` takes each lock between clearing the pointer and freeing the cursors.
        unsafe { Self::with_table(&self.first, pages, cpu, work) }
    }

    /// # Safety
    /// `first` is null or leads to this cache's cursors, which stay while the CPU's lock is held.
    #[inline]
    unsafe fn with_table<R>(
        first: &AtomicPtr<Cursor>,
        pages: PageSource<'_, P>,
        cpu: CpuId,
        work: impl FnOnce(&mut Cursor) -> Option<R>,
    ) -> Option<R> {
        let (index, lock) = P::CPU_CACHES.then(|| pages.cpu_locks().place_of(cpu))??;
        lock.with_own(
            #[inline(always)]
            // SAFETY: there is a cursor for each lock, and this one's is held. The load pairs with `warm_up`.
            |()| work(unsafe { NonNull::new(first.load(Acquire))?.add(index).as_mut() }),
        )
    }

    #[inline]
    pub(super) fn is_warm(&self) -> bool {
        P::CPU_CACHES && !self.first.load(Relaxed).is_null()
    }

    /// Every CPU that has a cursor.
    pub(super) fn cpus(&self, pages: PageSource<'_, P>) -> impl Iterator<Item = CpuId> + use<P> {
        (0..if self.is_warm() { pages.cpu_locks().slots().len() } else { 0 }).map(CpuId::new)
    }

    /// Counts a request, and takes cursors if the cache is in steady use.
    pub(super) fn warm_up(&self, pages: PageSource<'_, P>) {
        if !P::CPU_CACHES || self.is_warm() {
            return;
        }
        let (requests, cpus) = (self.requests.load(Relaxed), pages.cpu_locks().slots().len());
        let is_due = requests >= usize::from(BUSY) + 4 * cpus;
        self.requests.store(if is_due { 0 } else { requests + 1 }, Relaxed);
        if !is_due || cpus == 0 || pages.is_short() {
            return;
        }
        let frames = (cpus * size_of::<Cursor>()).div_ceil(P::FRAME_SIZE);
        let Some(start) = pages.alloc_run(frames, 1, false, Effort::AtHand) else { return };
        // SAFETY: the frames are new, and have room for that many.
        (0..cpus).for_each(|index| unsafe { start.cast().add(index).write(Cursor::BLANK) });
        let is_first = self.frames.with(|held| {
            let publish = || self.first.store(start.cast().as_ptr(), Release);
            (*held == 0).then(|| (*held = frames, publish())).is_some()
        });
        if !is_first {
            // SAFETY: another CPU was quicker, so nothing has seen these frames.
            unsafe { Supply::of(pages).free_frames(start, frames) };
        }
    }

    /// Ends every claim, and gives back the cursors' frames. `slabs` is their cache.
    pub(super) fn withdraw(&self, pages: PageSource<'_, P>, slabs: &Slabs<'_, P>) {
        if !self.is_warm() {
            return;
        }
        let (first, frames) = self.frames.with(|frames| {
            let first = self.first.load(Acquire);
            self.first.store(ptr::null_mut(), Relaxed);
            (first, core::mem::take(frames))
        });
        let Some(start) = NonNull::new(first) else { return };
        for cpu in (0..pages.cpu_locks().slots().len()).map(CpuId::new) {
            let mut spare = Ring::EMPTY;
            let retire = |cursor: &mut Cursor| {
                slabs.shrink_cursor(cursor, false, &mut spare);
                (cursor.requests() != 0).then(|| slabs.count(cursor.requests(), 0))
            };
            // SAFETY: only this call can still find the cursors, and it has not freed them yet.
            unsafe { Self::with_table(&AtomicPtr::new(first), pages, cpu, retire) };
            slabs.release(spare);
        }
        // SAFETY: each CPU's lock has been taken since the pointer was cleared, so none is using a cursor.
        unsafe { Supply::of(pages).free_frames(start.cast(), frames) };
    }
}
