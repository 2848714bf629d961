//! The pool: allocation, marking, and the sweep that moves slabs between its lists.
//!
//! ```text
//!            start_sweep            sweep, a slab at a time
//! open, full -----------> unswept ------------------------> open, full, or back to the frames
//! ```
//!
//! Objects are allocated only in swept slabs, so a sweep never sees one that is younger than it.

use core::marker::PhantomData;
use core::{fmt, mem};

use super::directory::Directory;
use super::slab::{PoolSlab, SlabStack};
use super::{Handle, PoolStats};
use crate::frames::{Effort, Frames};
use crate::platform::{Native, Platform};
use crate::{Bytes, Refused};

/// The slabs that one allocation sweeps, in search of a free slot, before it takes a new slab.
const SWEEPS_PER_ALLOC: usize = 4;

/// Slots for objects of type `T`, which live until a sweep finds them unmarked.
///
/// `T`'s destructor is its finalizer. Objects never move, and their marks lie outside them. The
/// interface is safe, since every [`Handle`] is checked: a forgotten root loses an object, but
/// never gives access to a swept one. A destructor that panics leaves the sweep unfinished and the
/// pool usable. Dropping the pool drops every object.
///
/// A pool has one user at a time and takes no lock of its own, so an interrupt handler may use one
/// that it has exclusive access to. Looking up a handle or a word takes constant expected time.
pub struct Pool<'a, T, P: Platform = Native> {
    frames: &'a Frames<P>,
    directory: Directory<T, P>,
    open: SlabStack<T, P>,
    full: SlabStack<T, P>,
    /// What `open` and `full` were when the sweep started.
    unswept: [SlabStack<T, P>; 2],
    unswept_slabs: usize,
    /// Flips when a sweep starts, which makes every slab unswept at once.
    phase: bool,
    objects: usize,
    allocated: Bytes,
    threshold: Option<Bytes>,
    owns: PhantomData<T>,
}

// SAFETY: the slabs are the pool's own, so sending it sends the objects and a `&Frames`.
unsafe impl<T: Send, P: Platform> Send for Pool<'_, T, P> where Frames<P>: Sync {}

// SAFETY: `&self` gives out only `&T`; the cells in the slabs change only under `&mut self`.
unsafe impl<T: Sync, P: Platform> Sync for Pool<'_, T, P> where Frames<P>: Sync {}

impl<'a, T, P: Platform> Pool<'a, T, P> {
    /// An empty pool, which takes no memory until it is used. Constant time.
    #[must_use]
    pub const fn new(frames: &'a Frames<P>) -> Self {
        Self {
            frames,
            directory: Directory::new(),
            open: SlabStack::EMPTY,
            full: SlabStack::EMPTY,
            unswept: [SlabStack::EMPTY, SlabStack::EMPTY],
            unswept_slabs: 0,
            phase: false,
            objects: 0,
            allocated: Bytes::new(0),
            threshold: None,
            owns: PhantomData,
        }
    }

    /// Stores `value`, unmarked. It survives a lazy sweep that is under way.
    ///
    /// Takes amortised constant time. During a lazy sweep it may sweep up to four slabs to find a
    /// slot, and all of them before it fails.
    ///
    /// # Errors
    ///
    /// Gives the value back if every slot is taken and there are no frames for another slab. Collect,
    /// and try again.
    #[inline]
    pub fn alloc(&mut self, value: T) -> Result<Handle<T>, Refused<T>> {
        let Some(slab) = self.open.top().or_else(|| self.refill()) else {
            return Err(Refused(value));
        };
        let object = slab.insert(value);
        if slab.is_full() {
            self.open.pop();
            self.full.push(slab);
        }
        self.objects += 1;
        self.allocated = self.allocated + Bytes::from_usize(PoolSlab::<T, P>::SLOT);
        Ok(Handle::new(object.addr()))
    }

    /// The object, or `None` if it is not a live object of this pool. An unmarked object is dead
    /// from the start of a sweep, even before its finalizer has run.
    #[must_use]
    #[inline]
    pub fn get(&self, handle: Handle<T>) -> Option<&T> {
        let (slab, index) = self.locate(handle.addr())?;
        // SAFETY: a live slot holds a `T`, and only `&mut self` changes or drops it.
        Some(unsafe { slab.slot(index).as_ref() })
    }

    /// As [`get`](Self::get), for changing the object.
    #[must_use]
    #[inline]
    pub fn get_mut(&mut self, handle: Handle<T>) -> Option<&mut T> {
        let (slab, index) = self.locate(handle.addr())?;
        // SAFETY: a live slot holds a `T`, and every other reference to it borrows the pool.
        Some(unsafe { slab.slot(index).as_mut() })
    }

    /// The live object that `word` points at or into, for conservative roots. Any word will do:
    /// the pool reads only its own memory.
    #[must_use]
    #[inline]
    pub fn find(&self, word: usize) -> Option<Handle<T>> {
        self.locate(word).map(|(slab, index)| Handle::new(slab.slot(index).addr()))
    }

    /// Keeps the object through the next sweep. Returns `true` if it is live and was not marked
    /// yet, which is when the caller traces what it refers to.
    ///
    /// A lazy sweep that is under way is finished first, since it still needs the old marks.
    #[inline]
    pub fn mark(&mut self, handle: Handle<T>) -> bool {
        self.finish_sweep();
        self.locate(handle.addr()).is_some_and(|(slab, index)| slab.mark(index))
    }

    /// Whether the object is live and has been marked since the last sweep started, for clearing
    /// weak references before the next.
    #[must_use]
    pub fn is_marked(&self, handle: Handle<T>) -> bool {
        self.locate(handle.addr()).is_some_and(|(slab, index)| {
            slab.header().phase.get() == self.phase && slab.is_marked(index)
        })
    }

    /// The live objects, in no particular order. Linear in the slots.
    pub fn iter(&self) -> impl Iterator<Item = (Handle<T>, &T)> {
        let lists = [&self.open, &self.full].into_iter().chain(&self.unswept);
        lists.flat_map(SlabStack::iter).flat_map(move |slab| {
            slab.each_alive(self.phase).map(move |index| {
                let object = slab.slot(index);
                // SAFETY: as in `get`.
                (Handle::new(object.addr()), unsafe { object.as_ref() })
            })
        })
    }

    /// Drops every unmarked object, clears the marks, and returns empty slabs to the frames.
    /// Linear in the slots.
    pub fn sweep(&mut self) {
        self.start_sweep();
        self.finish_sweep();
    }

    /// Starts a lazy sweep: unmarked objects are dead from now on, and are dropped as
    /// [`alloc`](Self::alloc) and [`sweep_some`](Self::sweep_some) reach their slabs. Constant
    /// time, once an earlier sweep has been finished.
    pub fn start_sweep(&mut self) {
        self.finish_sweep();
        self.unswept =
            [&mut self.open, &mut self.full].map(|list| mem::replace(list, SlabStack::EMPTY));
        self.unswept_slabs = self.directory.len();
        self.phase = !self.phase;
        self.allocated = Bytes::new(0);
    }

    /// Takes a lazy sweep up to `slabs` slabs further, and returns whether it is finished. Linear
    /// in the slots of those slabs, amortised.
    pub fn sweep_some(&mut self, slabs: usize) -> bool {
        for _ in 0..slabs.min(self.unswept_slabs) {
            self.sweep_slab(false);
        }
        self.unswept_slabs == 0
    }

    /// Makes [`wants_collection`](Self::wants_collection) true once objects of this total size have
    /// been allocated since the last sweep started. Until it is set, that is never. Constant time.
    pub fn set_threshold(&mut self, allocated: impl Into<Bytes>) {
        self.threshold = Some(allocated.into());
    }

    /// Whether the threshold has been reached. The pool never collects by itself, since only the
    /// runtime knows when its roots are complete. Constant time.
    #[must_use]
    pub fn wants_collection(&self) -> bool {
        self.threshold.is_some_and(|threshold| self.allocated >= threshold)
    }

    /// The pool's figures. Constant time.
    #[must_use]
    pub fn stats(&self) -> PoolStats {
        let slabs = self.directory.len();
        PoolStats {
            objects: self.objects,
            slots: slabs * PoolSlab::<T, P>::SLOTS,
            slabs,
            unswept: self.unswept_slabs,
            held: Bytes::from_usize(slabs * PoolSlab::<T, P>::BYTES + self.directory.table_bytes()),
            allocated: self.allocated,
        }
    }

    #[inline]
    fn locate(&self, address: usize) -> Option<(PoolSlab<T, P>, usize)> {
        let (slab, index) = (self.directory.find(address)?, PoolSlab::<T, P>::index_of(address)?);
        slab.is_alive(index, self.phase).then_some((slab, index))
    }

    #[inline]
    fn finish_sweep(&mut self) {
        if self.unswept_slabs > 0 {
            self.sweep_some(usize::MAX);
        }
    }

    /// Finds a slab with a free slot. Garbage is used up before the frames are pressed for memory.
    #[cold]
    fn refill(&mut self) -> Option<PoolSlab<T, P>> {
        if self.unswept_slabs > 0 {
            let found = self.sweep_for_slot(SWEEPS_PER_ALLOC).or_else(|| self.grow(Effort::AtHand));
            if let Some(slab) = found.or_else(|| self.sweep_for_slot(usize::MAX)) {
                return Some(slab);
            }
        }
        self.grow(Effort::Full)
    }

    fn sweep_for_slot(&mut self, slabs: usize) -> Option<PoolSlab<T, P>> {
        (0..slabs.min(self.unswept_slabs)).find_map(|_| {
            self.sweep_slab(true);
            self.open.top()
        })
    }

    fn grow(&mut self, effort: Effort) -> Option<PoolSlab<T, P>> {
        let (count, bytes) = (PoolSlab::<T, P>::FRAMES, PoolSlab::<T, P>::BYTES);
        let memory = self.frames.pages().alloc_run(count, bytes, false, effort)?;
        // SAFETY: the memory has that length and alignment, and is the pool's until it is swept.
        let slab = unsafe { PoolSlab::create(memory, self.phase) };
        self.open.push(slab);
        self.directory.insert(slab, self.frames);
        Some(slab)
    }

    fn sweep_slab(&mut self, keep_if_empty: bool) {
        let mut lists = self.unswept.iter_mut();
        let Some((slab, list)) = lists.find_map(|list| Some((list.top()?, list))) else { return };
        // The slab stays on its list until the destructors have returned, in case one panics.
        // SAFETY: every reference to an object borrows the pool, which is borrowed mutably here.
        unsafe { slab.finalize_unmarked(&mut self.objects) };
        list.pop();
        self.unswept_slabs -= 1;
        slab.clear_marks();
        slab.header().phase.set(self.phase);
        if slab.is_full() {
            self.full.push(slab);
        } else if slab.len() > 0 || keep_if_empty {
            self.open.push(slab);
        } else {
            self.directory.remove(slab);
            // SAFETY: `grow` took these frames; the slab is empty, and in no list or chain.
            let _ = unsafe {
                self.frames.pages().free_run(slab.raw().addr().get(), PoolSlab::<T, P>::FRAMES)
            };
        }
        if self.unswept_slabs == 0 {
            self.directory.trim(self.frames);
        }
    }
}

impl<T, P: Platform> Drop for Pool<'_, T, P> {
    fn drop(&mut self) {
        // The first sweep spares what is marked, and clears the marks for the second.
        self.sweep();
        self.sweep();
    }
}

impl<T, P: Platform> fmt::Debug for Pool<'_, T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
