//! What lies around a block. `cargo lab dump` reads a board's form of it.
//!
//! ```text
//! board     | size, site | older | newer | sum | 3 B red | the block | 8 B red |
//! kernel    | size | older | newer | task | freeing task | site, skew, rear | sum | 12 B red | the block | 16 B red |
//! ```
//!
//! A block with a large alignment has unused bytes before its header. A guarded one ends at its guard page, so its first
//! red zone is longer by a *skew* of up to 7 bytes, and its second is as long as there is room.
//!
//! A stray write can reach a header, so one is believed only if its words add up to its sum.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::{Block, SiteId, Stamp};
use crate::base::hint::MAY_BE_BOARD;
use crate::base::poison::first_other;
use crate::{Bytes, MisuseKind};

#[cfg(any(target_pointer_width = "64", target_arch = "x86"))]
type Sum = core::sync::atomic::AtomicU32;
#[cfg(not(any(target_pointer_width = "64", target_arch = "x86")))]
type Sum = core::sync::atomic::AtomicU8;

const WORDS: usize = if MAY_BE_BOARD { 3 } else { 6 };
/// The bytes of a header with its red zone: a power of two.
pub(crate) const FRONT: usize = if MAY_BE_BOARD { 16 } else { (WORDS + 2) * size_of::<usize>() };
pub(super) const REAR: usize = if MAY_BE_BOARD { 8 } else { 16 };
const RED_FROM: usize = WORDS * size_of::<usize>() + size_of::<Sum>();
/// Not the pattern of freed memory, which a program could copy past a block's end.
const RED: u8 = 0xfd;
const WHOLE_FRONT: [u8; FRONT - RED_FROM] = [RED; FRONT - RED_FROM];
/// Odd, so that a header that was filled with one byte has no aligned link if it adds up.
const SEED: u32 = 0x6b3d_91b7;
const SITE_BITS: u32 = if MAY_BE_BOARD { 8 } else { 0 };

/// How a red zone was overwritten, and the address of the first such byte.
pub(super) type Damage = (MisuseKind, usize);

/// The words of a header. A board has only the first three, and reads 0 from the others.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Size,
    /// The next older live block. Once the block is freed, twice the site of that, plus 1.
    Older,
    /// The next newer block, of the live ones or of its queue.
    Newer,
    Task,
    FreeingTask,
    Extra,
}

#[repr(C)]
struct Fields {
    words: [AtomicUsize; WORDS],
    sum: Sum,
}

/// What the engine is asked for in place of `layout`, and how far into that the block begins.
pub(crate) const fn padded(layout: Layout) -> Option<(Layout, usize)> {
    let front = if layout.align() > FRONT { layout.align() } else { FRONT };
    let align = if layout.align() > 8 { layout.align() } else { 8 };
    let Some(size) = layout.size().checked_add(front + REAR) else { return None };
    match Layout::from_size_align(size, align) {
        Ok(whole) if fits(layout.size()) => Some((whole, front)),
        _ => None,
    }
}

/// Whether a header can hold that size: under 16 MiB on a board.
const fn fits(size: usize) -> bool {
    size << SITE_BITS >> SITE_BITS == size
}

#[inline(always)]
const fn fold(word: usize) -> u32 {
    let half = (word as u64 ^ word as u64 >> 32) as u32;
    if MAY_BE_BOARD { half ^ half >> 8 ^ half >> 16 ^ half >> 24 } else { half }
}

#[inline(always)]
pub(super) fn pointer(address: usize) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(address)).unwrap_or(NonNull::dangling())
}

/// The address of a header, in a block that the engine has handed out and that stays so while this is used.
///
/// Its words change only under its ledger's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Header(NonNull<Fields>);

impl Header {
    /// Where the header of the block at `address` is.
    #[inline(always)]
    pub(super) const fn place(address: usize) -> usize {
        address.wrapping_sub(FRONT) & !7
    }

    /// # Safety
    ///
    /// `place` is 0, or is aligned to 8 and has `FRONT` bytes of such a block, whose provenance is exposed.
    #[inline(always)]
    pub(super) unsafe fn at(place: usize) -> Option<Self> {
        NonNull::new(ptr::with_exposed_provenance_mut(place)).map(Self)
    }

    /// Writes a header that is on no list, and both red zones.
    ///
    /// # Safety
    ///
    /// The caller has an exposed block of the engine's from `place(block.start)` to `rear` bytes past `block`.
    #[inline(always)]
    pub(super) unsafe fn write(
        block: Range<usize>,
        rear: usize,
        Stamp { site, task }: Stamp,
    ) -> Self {
        let site = usize::from(site.0);
        let size = if MAY_BE_BOARD { block.len() << SITE_BITS | site } else { block.len() };
        let all = [size, 0, 0, task, 0, site | (block.start % 8) << 16 | (REAR - rear) << 24];
        let sum = all[..WORDS].iter().fold(SEED, |sum, &word| sum ^ fold(word));
        let header = Self(pointer(Self::place(block.start)).cast());
        // SAFETY: the place is aligned, and is the caller's. The red zone may begin in the fields' padding.
        unsafe {
            (&raw mut (*header.0.as_ptr()).words)
                .write(core::array::from_fn(|index| AtomicUsize::new(all[index])));
            (&raw mut (*header.0.as_ptr()).sum).write(Sum::new(sum as _));
            header.paint();
        }
        header
    }

    #[inline(always)]
    fn words(&self) -> &[AtomicUsize; WORDS] {
        // SAFETY: the type's invariant, and any bytes are a word.
        unsafe { &(*self.0.as_ptr()).words }
    }

    #[inline(always)]
    fn sum(&self) -> &Sum {
        // SAFETY: as in `words`.
        unsafe { &(*self.0.as_ptr()).sum }
    }

    #[inline(always)]
    pub(super) fn get(self, word: Word) -> usize {
        self.words().get(word as usize).map_or(0, |it| it.load(Relaxed))
    }

    /// Changes a word that ought to be `old`. That mends it, and leaves damage to the others as plain as it was.
    #[inline(always)]
    pub(super) fn replace(self, word: Word, old: usize, new: usize) {
        if let Some(cell) = self.words().get(word as usize) {
            cell.store(new, Relaxed);
            self.sum().store((self.stored_sum() ^ fold(old ^ new)) as _, Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn set(self, word: Word, new: usize) {
        self.replace(word, self.get(word), new);
    }

    #[inline(always)]
    #[allow(clippy::useless_conversion, reason = "a board's is a byte")]
    fn stored_sum(self) -> u32 {
        self.sum().load(Relaxed).into()
    }

    #[inline(always)]
    fn true_sum(self) -> u32 {
        let sum = SEED ^ fold(self.words().iter().fold(0, |sum, word| sum ^ word.load(Relaxed)));
        if MAY_BE_BOARD { sum & 0xff } else { sum }
    }

    /// Without the lock it may also be false while a neighbour is being linked.
    #[inline(always)]
    pub(super) fn adds_up(self) -> bool {
        self.true_sum() == self.stored_sum()
    }

    /// Keeps the header from being taken for one once its memory is another block's.
    #[inline(always)]
    pub(super) fn void(self) {
        self.sum().store(!self.stored_sum() as _, Relaxed);
    }

    /// Makes the header add up, and returns the address of its sum.
    pub(super) fn seal(self) -> usize {
        self.sum().store(self.true_sum() as _, Relaxed);
        ptr::from_ref(self.sum()).addr()
    }

    #[inline(always)]
    pub(super) fn address(self) -> usize {
        self.0.addr().get()
    }

    /// The user's bytes.
    #[inline(always)]
    pub(super) fn block(self) -> Range<usize> {
        let start = self.address() + FRONT + (self.get(Word::Extra) >> 16 & 7);
        start..start.saturating_add(self.get(Word::Size) >> SITE_BITS)
    }

    /// The end of the second red zone.
    #[inline(always)]
    pub(super) fn end(self) -> usize {
        self.block().end.saturating_add(REAR.saturating_sub(self.get(Word::Extra) >> 24))
    }

    /// Says whether the size can be written down.
    pub(super) fn set_size(self, size: usize) -> bool {
        let (fits, site) = (fits(size), self.get(Word::Size) & ((1 << SITE_BITS) - 1));
        if fits {
            self.set(Word::Size, size << SITE_BITS | site);
        }
        fits
    }

    #[inline(always)]
    pub(super) fn site(self) -> SiteId {
        SiteId(if MAY_BE_BOARD {
            self.get(Word::Size) as u8 as u16
        } else {
            self.get(Word::Extra) as u16
        })
    }

    pub(super) fn set_allocated(self, Stamp { site, task }: Stamp) {
        let word = if MAY_BE_BOARD { Word::Size } else { Word::Extra };
        self.set(word, self.get(word) ^ usize::from(self.site().0 ^ site.0));
        self.set(Word::Task, task);
    }

    #[inline(always)]
    pub(super) fn is_freed(self) -> bool {
        self.get(Word::Older) & 1 != 0
    }

    /// The block has left the list of live ones.
    #[inline(always)]
    pub(super) fn set_freed(self, Stamp { site, task }: Stamp) {
        self.set(Word::Older, usize::from(site.0) << 1 | 1);
        self.set(Word::FreeingTask, task);
    }

    pub(super) fn describe(self, owner: &'static str) -> Block {
        let freed = Stamp {
            site: SiteId((self.get(Word::Older) >> 1) as u16),
            task: self.get(Word::FreeingTask),
        };
        Block {
            address: self.block().start as u64,
            size: Bytes::of(self.block().len()),
            owner,
            allocated: Stamp { site: self.site(), task: self.get(Word::Task) }.origin(),
            freed: self.is_freed().then(|| freed.origin()),
        }
    }

    /// The part of the first red zone that every block has.
    #[inline]
    fn front(self) -> NonNull<[u8; FRONT - RED_FROM]> {
        // SAFETY: a header has `FRONT` bytes.
        unsafe { self.0.byte_add(RED_FROM).cast() }
    }

    #[inline(always)]
    pub(super) fn is_front_whole(self) -> bool {
        // SAFETY: the type's invariant covers those bytes, whatever the words say.
        unsafe { self.front().read() == WHOLE_FRONT }
    }

    /// # Safety
    ///
    /// The header is sound.
    #[inline(always)]
    pub(super) unsafe fn paint(self) {
        // SAFETY: a sound header's zones are part of the engine's block. The usual lengths are constants, for speed.
        unsafe {
            self.front().write(WHOLE_FRONT);
            if self.is_plain() {
                pointer(self.block().end).cast::<[u8; REAR]>().write([RED; REAR]);
            } else {
                for (_, zone) in self.zones() {
                    pointer(zone.start).write_bytes(RED, zone.len());
                }
            }
        }
    }

    #[inline(always)]
    fn is_plain(self) -> bool {
        self.get(Word::Extra) >> 16 == 0
    }

    fn zones(self) -> [(MisuseKind, Range<usize>); 2] {
        let (front, block) = (self.address() + RED_FROM, self.block());
        [(MisuseKind::Overflow, block.end..self.end()), (MisuseKind::Underflow, front..block.start)]
    }

    /// The first byte of a red zone that has been overwritten.
    ///
    /// # Safety
    ///
    /// The header is sound.
    #[inline(always)]
    pub(super) unsafe fn damage(self) -> Option<Damage> {
        // SAFETY: as in `paint`, which has written them.
        unsafe {
            if self.is_plain()
                && self.is_front_whole()
                && pointer(self.block().end).cast::<[u8; REAR]>().read() == [RED; REAR]
            {
                return None;
            }
            let first = |(kind, zone): (_, Range<usize>)| {
                Some((kind, first_other::<RED>(pointer(zone.start), zone.len())?))
            };
            self.zones().into_iter().find_map(first)
        }
    }
}
