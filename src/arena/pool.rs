//! An arena that several processes map, each at its own address.
//!
//! ```text
//! | header: identity, lock, root | an arena, linked by offsets ...
//! ```

use core::alloc::Layout;
use core::fmt;
use core::num::NonZeroU32;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, fence};

use super::bank::Role;
use super::control::{Geometry, MAX_SIZE, MIN_SIZE, Range};
use super::first_layout::FirstLayout;
use super::place::GRANULE;
use super::{Arena, InitError, OutOfMemory};
use crate::base::poison;
use crate::{Bytes, Capabilities, Misuse, ResizeError};

/// Every mapping is aligned to this, so a block aligned to no more is aligned in all of them.
const ALIGN: usize = 4096;
const MAGIC: u32 = u32::from_le_bytes(*b"FWpl");
/// Set in the version of a pool with poison, whose free memory differs.
const POISONED: u32 = 1 << 16;
const FIRST_VERSION: u32 = 1;
/// Goes up with any change to the header or to the arena's layout.
const VERSION: u32 = 2 | if poison::ENABLED { POISONED } else { 0 };
const UNLOCKED: u32 = 0;

fn is_first(version: u32) -> bool {
    version & !POISONED == FIRST_VERSION
}

/// The first three fields keep their place in every version.
#[repr(C)]
struct Header {
    magic: AtomicU32,
    version: u32,
    word_bits: u32,
    /// The holder's id.
    lock: AtomicU32,
    size: u64,
    /// Used only under the lock.
    root: AtomicU32,
    spare: u32,
}

const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 32);

/// Why a range was not made into a pool, or attached as one. It was not written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum PoolError {
    /// The range does not start at a multiple of 4,096.
    Misaligned,
    /// The range is too small or too large for a pool, or shorter than the pool in it.
    Size(InitError),
    /// The range holds no pool, or one that is still being created.
    NotAPool,
    /// The pool has another layout: it was made by another release, or differs in `poison`.
    /// [`SharedPool::upgrade`] converts one from an earlier release.
    #[non_exhaustive]
    Version {
        /// The pool's layout version.
        found: u32,
        /// This program's.
        expected: u32,
    },
    /// The pool was made by a program with pointers of another width.
    #[non_exhaustive]
    WordSize {
        /// That width.
        bits: u32,
    },
    /// The pool cannot be upgraded, since its records contradict each other.
    #[non_exhaustive]
    Damaged {
        /// Where that shows, in bytes from the start of the pool.
        offset: u64,
    },
}

impl fmt::Display for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misaligned => write!(f, "a pool must start at a multiple of {ALIGN}"),
            Self::Size(error) => error.fmt(f),
            Self::NotAPool => f.write_str("the range holds no pool"),
            Self::Damaged { offset } => {
                write!(f, "the pool is damaged: its records disagree near offset {offset:#x}")
            }
            Self::Version { found, expected } => {
                write!(f, "the pool has layout version {found:#x}; ")?;
                write!(f, "this program uses {expected:#x}")?;
                if is_first(*found) {
                    f.write_str(", to which `SharedPool::upgrade` converts it")?;
                }
                Ok(())
            }
            Self::WordSize { bits } => {
                write!(f, "the pool is for {bits}-bit programs; this one is {}-bit", usize::BITS)
            }
        }
    }
}

impl core::error::Error for PoolError {}

/// Who holds a pool's lock: a number that no other live user of the pool has, such as a process id.
pub type Holder = NonZeroU32;

/// A place in a pool, the same in every process. It may be stored in the pool, and an
/// `Option<PoolOffset>` is four bytes too, with zero for `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[repr(transparent)]
pub struct PoolOffset(NonZeroU32);

impl PoolOffset {
    /// Wraps a number of bytes from the start of the pool.
    #[must_use]
    pub const fn new(bytes: NonZeroU32) -> Self {
        Self(bytes)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> NonZeroU32 {
        self.0
    }
}

impl fmt::Display for PoolOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// One process's handle on a heap in shared memory. `docs/arena.md` has an example.
///
/// The whole state lies in the range, lock included. The lock spins and masks nothing, so a signal
/// or interrupt handler may use only [`try_lock`](Self::try_lock). If its holder dies, a survivor
/// calls [`take_over`](Self::take_over). Methods take constant time unless
/// they say otherwise.
#[derive(Debug)]
pub struct SharedPool {
    header: NonNull<Header>,
}

// SAFETY: everything in the pool that changes is atomic or behind its lock.
unsafe impl Send for SharedPool {}
// SAFETY: `&self` changes the pool only through atomics, or with its lock held.
unsafe impl Sync for SharedPool {}

impl SharedPool {
    /// Makes an empty pool of the `size` bytes at `start`. Clears 1/32 of them.
    ///
    /// # Errors
    ///
    /// The range is misaligned, under 160 bytes or over 4 GiB.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped for reading and writing while the handle lives. From now on every
    /// process changes them only through a `SharedPool`, or inside blocks that are its to use. No
    /// handle on an earlier pool in the range is in use.
    pub unsafe fn create(start: NonNull<u8>, size: usize) -> Result<Self, PoolError> {
        let geometry = Self::plan(start, size)?;
        let header = start.cast::<Header>().as_ptr();
        // SAFETY: the bytes are mapped, and the plan has found them aligned and long enough. Others read nothing
        // but `magic` until it is set.
        unsafe {
            (*header).magic.store(0, Relaxed);
            (*header).version = VERSION;
            (*header).word_bits = usize::BITS;
            (*header).size = size as u64;
            (*header).lock = AtomicU32::new(UNLOCKED);
            (*header).root = AtomicU32::new(0);
            (*header).spare = 0;
            Range::format(start.as_ptr().add(HEADER), geometry, Role::DEFAULT).end_change();
            // Pairs with the `Acquire` in `identify`.
            (*header).magic.store(MAGIC, Release);
        }
        Ok(Self { header: start.cast() })
    }

    /// Joins the pool that begins at `start`, where `size` bytes are mapped.
    ///
    /// # Errors
    ///
    /// The range is misaligned or shorter than the pool, holds no pool, or holds one of another
    /// layout version or word size.
    ///
    /// # Safety
    ///
    /// The bytes are initialised, and stay mapped for reading and writing while the handle lives.
    /// If they hold a pool, every process keeps the promise of [`create`](Self::create).
    pub unsafe fn attach(start: NonNull<u8>, size: usize) -> Result<Self, PoolError> {
        // SAFETY: the bytes are initialised and mapped, and are only read here.
        let (_, _, geometry) =
            unsafe { Self::identify(start, size, |version| version == VERSION) }?;
        let pool = Self { header: start.cast() };
        if geometry == *pool.range().geometry() { Ok(pool) } else { Err(PoolError::NotAPool) }
    }

    /// As [`attach`](Self::attach), but first converts a pool that has the layout of version 0.1, with or
    /// without `poison`. Blocks keep their offsets and contents, and the root, the figures and the lock's
    /// holder stay. Takes time in proportion to the pool.
    ///
    /// If the program is stopped in the middle, the range holds no pool. So convert a copy of a file that
    /// matters. Programs of the earlier release refuse the result.
    ///
    /// # Errors
    ///
    /// As for `attach`, or the pool is damaged. The range is unchanged.
    ///
    /// # Safety
    ///
    /// As for `attach`. If the pool has the earlier layout, nothing else uses the range during the call,
    /// and no handle from the earlier release is used after it.
    pub unsafe fn upgrade(start: NonNull<u8>, size: usize) -> Result<Self, PoolError> {
        // SAFETY: nothing else uses a pool of the first layout during the call. Its size is no more than is
        // mapped, and has been planned.
        unsafe {
            let found = Self::identify(start, size, is_first);
            if !matches!(found, Err(PoolError::Version { .. })) {
                let (version, size, geometry) = found?;
                let range = NonNull::slice_from_raw_parts(start.add(HEADER), size - HEADER);
                let layout = FirstLayout::of(range.len(), version & POISONED != 0);
                let damaged = |offset| PoolError::Damaged { offset: (HEADER + offset) as u64 };
                layout.check(range.as_ref()).map_err(damaged)?;

                let header = start.cast::<Header>().as_ptr();
                (*header).magic.store(0, Relaxed);
                // Keeps the stores below after that one, for a program that is killed.
                fence(SeqCst);
                layout.convert(range.cast(), geometry);
                (*header).version = VERSION;
                // Pairs with the `Acquire` in `identify`.
                (*header).magic.store(MAGIC, Release);
            }
            Self::attach(start, size)
        }
    }

    /// The version, the size and the planned geometry of a pool whose version is `wanted`.
    ///
    /// # Safety
    ///
    /// As for [`attach`](Self::attach).
    unsafe fn identify(
        start: NonNull<u8>,
        mapped: usize,
        wanted: impl FnOnce(u32) -> bool,
    ) -> Result<(u32, usize, Geometry), PoolError> {
        if !start.addr().get().is_multiple_of(ALIGN) {
            return Err(PoolError::Misaligned);
        }
        // SAFETY: the word is mapped and aligned. Pairs with the `Release` in `create`.
        if mapped < HEADER || unsafe { start.cast::<AtomicU32>().as_ref() }.load(Acquire) != MAGIC {
            return Err(PoolError::NotAPool);
        }
        // SAFETY: the header is mapped, and its plain fields no longer change.
        let &Header { version, word_bits, size, .. } = unsafe { start.cast().as_ref() };
        if !wanted(version) {
            return Err(PoolError::Version { found: version, expected: VERSION });
        }
        if word_bits != usize::BITS {
            return Err(PoolError::WordSize { bits: word_bits });
        }
        if size > mapped as u64 {
            let (needed, available) = (Bytes::new(size), Bytes::of(mapped));
            return Err(PoolError::Size(InitError::TooSmall { needed, available }));
        }
        let geometry = Self::plan(start, size as usize).or(Err(PoolError::NotAPool))?;
        Ok((version, size as usize, geometry))
    }

    fn plan(start: NonNull<u8>, size: usize) -> Result<Geometry, PoolError> {
        if !start.addr().get().is_multiple_of(ALIGN) {
            return Err(PoolError::Misaligned);
        }
        // The limits are those of the whole pool, with its header.
        if size as u64 > MAX_SIZE {
            return Err(PoolError::Size(InitError::TooLarge { limit: Bytes::new(MAX_SIZE) }));
        }
        let (needed, available) = (Bytes::of(HEADER + MIN_SIZE), Bytes::of(size));
        Geometry::plan(start.addr().get() + HEADER, size.saturating_sub(HEADER), GRANULE)
            .or(Err(PoolError::Size(InitError::TooSmall { needed, available })))
    }

    fn header(&self) -> &Header {
        // SAFETY: the header is mapped, and its plain fields no longer change.
        unsafe { self.header.as_ref() }
    }

    fn range(&self) -> Range {
        // SAFETY: the arena follows the header, which keeps it aligned.
        unsafe { Range::at(self.header.add(1).cast()) }
    }

    /// Spins until the lock is free, and takes it for `holder`. Never returns if the present holder
    /// is dead, or is the calling thread.
    pub fn lock(&self, holder: Holder) -> PoolGuard<'_> {
        loop {
            if let Ok(guard) = self.try_lock(holder) {
                return guard;
            }
            while self.header().lock.load(Relaxed) != UNLOCKED {
                core::hint::spin_loop();
            }
        }
    }

    /// Takes the lock for `holder` if it is free.
    ///
    /// # Errors
    ///
    /// The present holder.
    pub fn try_lock(&self, holder: Holder) -> Result<PoolGuard<'_>, Holder> {
        // Pairs with the `Release` in the guard's `drop`.
        let before = self.header().lock.compare_exchange(UNLOCKED, holder.get(), Acquire, Relaxed);
        match before.err().and_then(Holder::new) {
            Some(other) => Err(other),
            // SAFETY: the lock was free, and is now ours.
            None => Ok(unsafe { self.guard() }),
        }
    }

    /// Takes the lock from `dead` for `holder`, and makes the pool whole, in time proportional to it. Returns
    /// `None` if `dead` does not hold the lock, so of several survivors only one succeeds.
    ///
    /// `dead` may have stopped at any instruction of a call. That call has then happened or not, and all
    /// that it was not giving up keeps its contents. Blocks that only `dead` knew of stay allocated.
    ///
    /// # Safety
    ///
    /// `dead` will never run again.
    #[must_use = "the lock is released when the guard is dropped"]
    pub unsafe fn take_over(&self, dead: Holder, holder: Holder) -> Option<PoolGuard<'_>> {
        // There is no `Release` to pair with: whatever showed the death orders the dead one's writes.
        self.header().lock.compare_exchange(dead.get(), holder.get(), Acquire, Relaxed).ok()?;
        // SAFETY: the lock is now ours, and its last holder is gone.
        unsafe {
            let mut guard = self.guard();
            if self.range().was_resetting() {
                guard.reset();
            } else {
                self.range().take_over();
            }
            Some(guard)
        }
    }

    unsafe fn guard(&self) -> PoolGuard<'_> {
        // SAFETY: the caller holds the lock, until the guard and its arena are dropped.
        PoolGuard { header: self.header(), arena: unsafe { Arena::of_pool(self.range()) } }
    }

    /// Where `pointer` lies in the pool, or `None` if it is not among the pool's blocks.
    #[must_use]
    pub fn offset_of(&self, pointer: NonNull<u8>) -> Option<PoolOffset> {
        let offset = HEADER + self.range().place_of(pointer.addr().get())?.0;
        NonZeroU32::new(offset as u32).map(PoolOffset)
    }

    /// This process's pointer to `offset`, or `None` if that is not among the pool's blocks.
    #[must_use]
    pub fn pointer_to(&self, offset: PoolOffset) -> Option<NonNull<u8>> {
        let pointer = self.header.as_ptr().cast::<u8>().wrapping_add(offset.0.get() as usize);
        NonNull::new(pointer).filter(|&pointer| self.offset_of(pointer).is_some())
    }
}

/// A pool's lock, held over any number of calls until this is dropped.
///
/// The calls have the time bounds of [`Arena`], and the ones that only read come from it.
#[must_use = "the lock is released at once"]
pub struct PoolGuard<'a> {
    header: &'a Header,
    /// Never lent out mutably: it could be swapped out, and outlive the lock.
    arena: Arena<'a>,
}

impl PoolGuard<'_> {
    /// As [`Arena::alloc`].
    ///
    /// # Errors
    ///
    /// No free block was found, or the alignment is above 4,096, which other mappings would break.
    pub fn alloc(&mut self, layout: Layout) -> Result<NonNull<[u8]>, OutOfMemory> {
        if layout.align() > ALIGN {
            return Err(OutOfMemory::new(layout, Capabilities::empty()));
        }
        self.arena.alloc(layout)
    }

    /// As [`Arena::free`]. Any process may free a block.
    ///
    /// # Errors
    ///
    /// No live block of that size begins at `block`. Nothing is freed.
    ///
    /// # Safety
    ///
    /// If a live block does begin there, no process uses it again.
    pub unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), Misuse> {
        // SAFETY: the guard has the arena to itself, and no process uses the block again.
        unsafe { self.arena.free(block, layout) }
    }

    /// As [`Arena::resize_in_place`].
    ///
    /// # Errors
    ///
    /// Too little is free right after the block, or [`free`](Self::free) would refuse it.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, no process uses what a success cuts off.
    pub unsafe fn resize_in_place(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        // SAFETY: the guard has the arena to itself, and no process uses what is cut off.
        unsafe { self.arena.resize_in_place(block, layout, new_size) }
    }

    /// As [`Arena::resize`].
    ///
    /// # Errors
    ///
    /// No free block was found, or [`free`](Self::free) would refuse this one.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, no process uses its old place after a success.
    pub unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        // SAFETY: the guard has the arena to itself, and no process uses the old place.
        unsafe { self.arena.resize(block, layout, new_size) }
    }

    /// As [`Arena::on_misuse`], for as long as this guard lives.
    pub fn on_misuse(&mut self, hook: fn(Misuse)) {
        self.arena.on_misuse(hook);
    }

    /// As [`Arena::reset_peak`].
    pub fn reset_peak(&mut self) {
        self.arena.reset_peak();
    }

    /// The offset that was last given to [`set_root`](Self::set_root), by any process.
    #[must_use]
    pub fn root(&self) -> Option<PoolOffset> {
        NonZeroU32::new(self.header.root.load(Relaxed)).map(PoolOffset)
    }

    /// Stores one offset in the pool's header, from which others can find the shared data.
    pub fn set_root(&mut self, root: Option<PoolOffset>) {
        self.header.root.store(root.map_or(0, |root| root.0.get()), Relaxed);
    }

    /// Frees every block and clears the root, whatever state the pool is in.
    ///
    /// # Safety
    ///
    /// No process uses an earlier block again.
    pub unsafe fn reset(&mut self) {
        let range = self.arena.range();
        // SAFETY: the guard has exclusive use of the pool's range.
        unsafe {
            range.begin_reset();
            self.set_root(None);
            range.reset();
            range.end_change();
        }
    }
}

impl<'a> Deref for PoolGuard<'a> {
    type Target = Arena<'a>;

    fn deref(&self) -> &Arena<'a> {
        &self.arena
    }
}

impl Drop for PoolGuard<'_> {
    fn drop(&mut self) {
        // Pairs with the `Acquire` in `try_lock`.
        self.header.lock.store(UNLOCKED, Release);
    }
}

impl fmt::Debug for PoolGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolGuard").field("holder", &self.header.lock).finish_non_exhaustive()
    }
}
