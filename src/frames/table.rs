//! The metadata as it lies in memory, and the only ways to reach it.
//!
//! ```text
//! Segment  one for each start or addition; owns all the arrays below
//! Zone     one node, one set of capabilities, one address band; its own lock and lists
//! Stretch  neighbouring frames of one zone, with at most small holes; large holes cost nothing
//! ```
//!
//! Once published, these are never freed, and change only through their atomics and locks. Every
//! pointer in them points into the same segment, except `next`, and holds for as long as the
//! allocator lives.

use core::{iter, slice};

use super::bins::Bins;
use super::descriptor::{BLOCK, Block, BlockIndex, Kind, State, Tag};
use super::free_map::FreeMap;
use super::pool::Pool;
use super::reserve::PAGE_SIZES;
use crate::extent::{Extent, Frame};
use crate::platform::Platform;
use crate::sync::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, Lock, Ordering, Padded};
use crate::{Capabilities, NodeId};

/// An array in the metadata. Holding one proves that it is live for as long as its holder.
pub(super) struct Array<T>(*mut T, usize);

impl<T> Array<T> {
    /// # Safety
    ///
    /// `start` points to `len` valid values, from the first read until the allocator's end.
    pub(super) const unsafe fn new(start: *mut T, len: usize) -> Self {
        Self(start, len)
    }

    #[inline(always)]
    pub(super) const fn start(&self) -> *mut T {
        self.0
    }

    /// # Safety
    ///
    /// `relocate` gives a pointer to the same memory.
    pub(super) unsafe fn relocate(&mut self, relocate: impl Fn(*mut u8) -> *mut u8) -> *mut [T] {
        self.0 = relocate(self.0.cast()).cast();
        core::ptr::slice_from_raw_parts_mut(self.0, self.1)
    }
}

impl<T> core::ops::Deref for Array<T> {
    type Target = [T];
    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: promised to `new`.
        unsafe { slice::from_raw_parts(self.0, self.1) }
    }
}

/// A link to metadata that may be set while others read it.
pub(super) struct Link<T>(AtomicPtr<T>);

impl<T> Link<T> {
    pub(super) const fn none() -> Self {
        Self(AtomicPtr::new(core::ptr::null_mut()))
    }

    #[inline(always)]
    pub(super) fn raw(&self) -> *mut T {
        // Pairs with the release in `set`, after which the target is fully written.
        self.0.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Option<&T> {
        // SAFETY: promised to `set`.
        unsafe { self.raw().as_ref() }
    }

    /// # Safety
    ///
    /// `target` is null, or fully written and live for as long as the link can be read.
    #[inline(always)]
    pub(super) unsafe fn set(&self, target: *const T) {
        self.0.store(target.cast_mut(), Ordering::Release);
    }
}

pub(super) struct Segment {
    pub(super) next: Link<Segment>,
    pub(super) zones: Array<Zone>,
    /// In ascending order.
    pub(super) stretches: Array<Stretch>,
    pub(super) dormant: Array<Dormant>,
    pub(super) bytes: u64,
}

impl Segment {
    /// The stretches that end after `frame`.
    #[inline]
    pub(super) fn stretches_from(&self, frame: Frame) -> &[Stretch] {
        &self.stretches[self.stretches.partition_point(|stretch| stretch.extent.end <= frame)..]
    }

    /// The lowest stretch that ends after `frame`, here or in an older segment.
    #[inline(never)]
    pub(super) fn stretch_from(&self, frame: Frame) -> Option<&Stretch> {
        let segments = iter::successors(Some(self), |segment| segment.next.get());
        let candidates = segments.filter_map(|segment| segment.stretches_from(frame).first());
        candidates.min_by_key(|stretch| stretch.extent.start)
    }

    /// Each part of `extent` that lies in a stretch of `newest` or an older segment, in ascending order.
    #[inline]
    pub(super) fn parts(
        newest: Option<&Self>,
        mut extent: Extent,
    ) -> impl Iterator<Item = (&Stretch, Extent)> {
        iter::from_fn(move || {
            let stretch = newest.filter(|_| !extent.is_empty())?.stretch_from(extent.start)?;
            let part = extent.clip(stretch.extent);
            extent.start = stretch.extent.end;
            (!part.is_empty()).then_some((stretch, part))
        })
    }
}

/// RAM that has descriptors, but is not usable until it is reclaimed.
pub(super) struct Dormant {
    pub(super) extent: Extent,
    /// The bits of `Awaits`; changed under the growth lock.
    pub(super) awaits: AtomicU8,
}

/// What sets a zone apart. Keys sort in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ZoneKey {
    /// The bits of the capabilities, in an order that spares external, then DMA, then fast memory.
    pub(super) scarcity: u8,
    /// Bands above this one; low addresses are spared, since some devices need them.
    pub(super) depth: u8,
    pub(super) node: NodeId,
    capabilities: u8,
}

impl ZoneKey {
    pub(super) fn new(node: NodeId, capabilities: Capabilities, depth: u8) -> Self {
        let scarcity = [Capabilities::EXTERNAL, Capabilities::DMA, Capabilities::FAST]
            .into_iter()
            .fold(0, |bits, scarce| bits << 1 | u8::from(capabilities.contains(scarce)));
        Self { scarcity, depth, node, capabilities: capabilities.bits() }
    }

    #[inline(always)]
    pub(super) const fn capabilities(self) -> Capabilities {
        Capabilities::from_bits_retain(self.capabilities)
    }

    /// Whether the two differ in nothing but their band, so that one run may span both.
    pub(super) fn is_kin(self, other: Self) -> bool {
        (self.node, self.capabilities) == (other.node, other.capabilities)
    }
}

/// What a zone's lock guards, beside its blocks and free maps.
#[derive(Debug)]
pub(super) struct Lists {
    /// Runs of wholly free blocks.
    pub(super) whole: Bins,
    pub(super) whole_blocks: u32,
    /// Broken blocks with a free frame, for each lifetime.
    pub(super) broken: [Bins; 3],
    /// The pages of each huge-page reserve, linked through `Block::next`.
    pub(super) reserves: [BlockIndex; PAGE_SIZES],
}

impl Lists {
    pub(super) const EMPTY: Self = Self {
        whole: Bins::EMPTY,
        whole_blocks: 0,
        broken: [Bins::EMPTY; 3],
        reserves: [BlockIndex::NONE; PAGE_SIZES],
    };
}

/// Frame counts that change under the zone's lock, and may be read without it.
pub(super) struct Count(AtomicUsize);

impl Count {
    pub(super) const fn zero() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub(super) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed) as u64
    }

    /// Each frame has a descriptor in memory, so a count of frames fits a `usize`.
    #[inline(always)]
    pub(super) fn set(&self, frames: u64) {
        self.0.store(frames as usize, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn add(&self, frames: u64) {
        self.set(self.get() + frames);
    }

    #[inline(always)]
    pub(super) fn sub(&self, frames: u64) {
        self.set(self.get() - frames);
    }
}

pub(super) struct Zone {
    /// The next in order of preference, in any segment.
    pub(super) next: Link<Zone>,
    pub(super) key: ZoneKey,
    /// From its lowest frame to its highest.
    pub(super) extent: Extent,
    /// All the stretches of its segment.
    pub(super) stretches: Array<Stretch>,
    pub(super) kinds: Array<AtomicU8>,
    /// The free maps and the descriptors, which only `lock` may reach.
    pub(super) maps: Array<FreeMap>,
    pub(super) blocks: Array<Block>,
    /// Frames that can be handed out at all.
    pub(super) total: Count,
    /// Frames in the pool.
    pub(super) free: Count,
    /// The zone's share of the emergency reserve: only critical requests take `free` below it.
    pub(super) floor: Count,
    pub(super) purged: Count,
    pub(super) lists: Padded<Lock<Lists>>,
}

impl Zone {
    /// Runs `work` on the zone's pool, under its lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn lock<'a, P: Platform, R>(
        &'a self,
        work: impl FnOnce(&mut Pool<'a, '_>) -> R,
    ) -> R {
        self.lists.with::<P, R>(|lists| {
            // SAFETY: only this zone has these arrays, it reaches them only here, and its lock is
            // held. Any bit pattern is a valid block or map.
            let (blocks, maps) = unsafe {
                (
                    slice::from_raw_parts_mut(self.blocks.0, self.kinds.1),
                    slice::from_raw_parts_mut(self.maps.0, self.kinds.1),
                )
            };
            work(&mut Pool { zone: self, kinds: &self.kinds, lists, blocks, maps })
        })
    }

    /// Frames in the pool that a request may take.
    #[inline(always)]
    pub(super) fn spare(&self, critical: bool) -> u64 {
        self.free.get().saturating_sub(if critical { 0 } else { self.floor.get() })
    }

    pub(super) fn own_stretches(&self) -> impl DoubleEndedIterator<Item = &Stretch> {
        self.stretches.iter().filter(move |stretch| core::ptr::eq(stretch.zone(), self))
    }
}

pub(super) struct Stretch {
    pub(super) extent: Extent,
    /// Its place in its segment.
    pub(super) index: u32,
    pub(super) first_block: BlockIndex,
    /// Just the one.
    pub(super) zone: Array<Zone>,
    /// One for each block that it touches.
    pub(super) kinds: Array<AtomicU8>,
    /// One for each frame.
    pub(super) states: Array<AtomicU8>,
    pub(super) words: Array<AtomicU32>,
}

impl Stretch {
    #[inline(always)]
    pub(super) fn zone(&self) -> &Zone {
        // SAFETY: the array holds one zone.
        unsafe { &*self.zone.0 }
    }

    #[inline(always)]
    fn blocks_before(&self, frame: Frame) -> u64 {
        frame.0 / BLOCK - self.extent.start.0 / BLOCK
    }

    #[inline(always)]
    pub(super) fn block_of(&self, frame: Frame) -> BlockIndex {
        self.first_block.plus(self.blocks_before(frame) as u32)
    }

    /// The first frame of one of its blocks, which for the first block may lie before the stretch.
    #[inline(always)]
    pub(super) fn start_of(&self, block: BlockIndex) -> Frame {
        self.extent.start.block().start + u64::from(block.0 - self.first_block.0) * BLOCK
    }

    #[inline(always)]
    pub(super) fn has_block(&self, block: BlockIndex) -> bool {
        (block.0.wrapping_sub(self.first_block.0) as usize) < self.kinds.1
    }

    #[inline(always)]
    pub(super) fn kind(&self, frame: Frame) -> Kind {
        // Pairs with the release that sets `READY`, after the block's descriptors are written.
        Kind(self.kinds[self.blocks_before(frame) as usize].load(Ordering::Acquire))
    }

    #[inline(always)]
    pub(super) fn state(&self, frame: Frame) -> &AtomicU8 {
        &self.states[(frame - self.extent.start) as usize]
    }

    #[inline(always)]
    pub(super) fn word(&self, frame: Frame) -> &AtomicU32 {
        &self.words[(frame - self.extent.start) as usize]
    }

    /// Writes the descriptors of one block for the first time, under its zone's lock.
    pub(super) fn write_first(&self, block: Extent, state: State) {
        assert!(block.clip(self.extent) == block && !self.kind(block.start).has(Kind::READY));
        let (first, count) = ((block.start - self.extent.start) as usize, block.len() as usize);
        // SAFETY: they are in the arrays, and nothing reads them until the block is `READY`.
        unsafe {
            self.states.0.add(first).write_bytes(state.0, count);
            self.words.0.add(first).write_bytes(0, count);
        }
    }

    /// The state of any frame of the stretch, written or not.
    #[inline]
    pub(super) fn peek(&self, frame: Frame) -> State {
        let ready = self.kind(frame).has(Kind::READY);
        if ready { State(self.state(frame).load(Ordering::Relaxed)) } else { State::NONE }
    }

    /// The tag of any frame of the stretch, written or not.
    #[inline(always)]
    pub(super) fn tag(&self, frame: Frame) -> Option<Tag> {
        let ready = self.kind(frame).has(Kind::READY);
        // Pairs with the release in `retag`.
        if ready { Tag::from_word(self.word(frame).load(Ordering::Acquire)) } else { None }
    }
}
