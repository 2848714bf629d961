//! One CPU's free frames: a stack of single frames for each lifetime, a shelf of runs for each short
//! length, and a window on the stretch that they come from.
//!
//! A cached frame is out of the pool and its state is `NONE`, so a second free of it is seen.

use core::{ptr, slice};

use super::descriptor::{BLOCK, Client, Kind, Lifetime, State};
use super::table::Stretch;
use crate::extent::{Frame, Grain};
use crate::platform::Platform;
use crate::sync::{self, AtomicU8, Lock, Ordering, Padded};
use crate::{NodeId, PhysAddr};

pub(super) type CacheSlot = Padded<Lock<CpuCache>>;

/// A cached frame, or the first of a shelved run.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// Its address, with the flags below.
    bits: u64,
    state: *const AtomicU8,
}

impl Entry {
    /// It holds only zeroes.
    const CLEAN: u64 = 1;
    /// It was here at the last tick.
    const AGED: u64 = 2;

    #[inline(always)]
    pub(super) fn address(self) -> PhysAddr {
        PhysAddr::new(self.bits & !(Self::CLEAN | Self::AGED))
    }

    #[inline(always)]
    pub(super) fn is_clean(self) -> bool {
        self.bits & Self::CLEAN != 0
    }
}

/// Entries from `bottom` to `top` are written, and there is room up to `limit`.
pub(super) struct Stack {
    top: *mut Entry,
    bottom: *mut Entry,
    limit: *mut Entry,
}

impl Stack {
    /// The oldest first.
    #[inline(always)]
    pub(super) fn entries(&mut self) -> &mut [Entry] {
        // SAFETY: the invariant of the type.
        unsafe {
            slice::from_raw_parts_mut(self.bottom, self.top.offset_from_unsigned(self.bottom))
        }
    }

    #[inline(always)]
    pub(super) fn depth(&self) -> usize {
        (self.limit.addr() - self.bottom.addr()) / size_of::<Entry>()
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.top == self.limit
    }

    /// Hands out the newest entry, if it `fits`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(
        &mut self,
        state: State,
        fits: impl FnOnce(PhysAddr) -> bool,
    ) -> Option<Entry> {
        if self.top == self.bottom {
            return None;
        }
        // SAFETY: the stack is not empty, and an entry's state lives as long as the allocator.
        unsafe {
            let top = self.top.sub(1);
            let entry = *top;
            if !fits(entry.address()) {
                return None;
            }
            self.top = top;
            (*entry.state).store(state.0, Ordering::Relaxed);
            Some(entry)
        }
    }

    /// Adds `count` frames of `stretch` that have left the pool, each at its `offset` from `base`.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        grain: Grain,
        stretch: &Stretch,
        base: Frame,
        clean: bool,
        count: u32,
        mut offset: impl FnMut(u32) -> u32,
    ) {
        let top = self.top;
        assert!(count as usize * size_of::<Entry>() <= self.limit.addr() - top.addr());
        let bits = grain.address(base).get() | u64::from(clean);
        // The stretch may begin after `base`.
        let states = stretch
            .states
            .start()
            .wrapping_add(base.0.wrapping_sub(stretch.extent.start.0) as usize);
        // SAFETY: there is room.
        unsafe {
            for index in 0..count {
                let offset = offset(index);
                let (bits, state) = (
                    bits + (u64::from(offset) << grain.shift()),
                    states.wrapping_add(offset as usize),
                );
                top.add(index as usize).write(Entry { bits, state });
            }
            self.top = top.add(count as usize);
        }
    }

    /// Forgets the oldest `count` entries.
    #[inline]
    pub(super) fn discard(&mut self, count: usize) {
        self.entries().copy_within(count.., 0);
        self.top = self.top.wrapping_sub(count);
    }

    /// Counts the entries that were here at the last call, which are the oldest.
    pub(super) fn age(&mut self) -> usize {
        let aged = self.entries().iter().filter(|entry| entry.bits & Entry::AGED != 0).count();
        self.entries().iter_mut().for_each(|entry| entry.bits |= Entry::AGED);
        aged
    }

    /// Takes back a held frame, if there is room and `release` gives it up.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn push(
        &mut self,
        address: PhysAddr,
        state: &AtomicU8,
        release: impl FnOnce() -> bool,
    ) -> bool {
        let top = self.top;
        if top == self.limit || !release() {
            return false;
        }
        // SAFETY: there is room.
        unsafe {
            top.write(Entry { bits: address.get(), state });
            self.top = top.add(1);
        }
        true
    }
}

/// A copy of what a free needs from one stretch, so that it follows no pointer to find it.
struct Window {
    start: u64,
    frames: u64,
    /// Where the kind of block 0 of the address space would be.
    kinds: *const AtomicU8,
    states: *const AtomicU8,
}

impl Window {
    const CLOSED: Self = Self { start: 0, frames: 0, kinds: ptr::null(), states: ptr::null() };

    /// The state of the frame at `address`, if `frames` from there are inside and it has been written.
    #[inline(always)]
    fn state_at<'a>(&self, grain: Grain, address: PhysAddr, frames: u64) -> Option<&'a AtomicU8> {
        // An address that is not a frame's start comes out too large.
        let index = address.get().wrapping_sub(self.start).rotate_right(grain.shift());
        if index >= self.frames || frames > self.frames - index {
            return None;
        }
        let block = (grain.floor(address).0 / BLOCK) as usize;
        // SAFETY: the frame is in the stretch, so its block has a kind and it has a state. Both last as
        // long as the allocator.
        unsafe {
            // Pairs with the release that sets `READY`.
            let kind = Kind((*self.kinds.wrapping_add(block)).load(Ordering::Acquire));
            if kind.has(Kind::READY) { Some(&*self.states.add(index as usize)) } else { None }
        }
    }
}

/// How much one CPU may cache.
#[derive(Clone, Copy, Default)]
pub(super) struct Sizing {
    /// Single frames of each lifetime.
    pub(super) depth: usize,
    /// Runs of 2 frames, and of each further length, have a shelf.
    pub(super) shelves: usize,
}

impl Sizing {
    const SHELF_DEPTH: usize = 4;
    const MOST_SHELVES: usize = 63;

    /// For a CPU whose share of memory is `frames`: a thirty-second of that in single frames, or 16 of a
    /// lifetime if that is more, and a sixty-fourth in runs.
    pub(super) fn for_share(frames: u64) -> Self {
        let depth = 1 << (frames / (32 * Lifetime::ALL.len() as u64)).clamp(16, 128).ilog2();
        let fits = |&shelves: &usize| Self { depth: 0, shelves }.frames() <= frames / 64;
        Self { depth, shelves: (1..=Self::MOST_SHELVES).take_while(fits).count() }
    }

    pub(super) const fn entries(self) -> usize {
        self.depth * Lifetime::ALL.len() + self.shelves * Self::SHELF_DEPTH
    }

    /// The most that such a cache holds.
    pub(super) const fn frames(self) -> u64 {
        (self.depth * Lifetime::ALL.len()
            + Self::SHELF_DEPTH * self.shelves * (self.shelves + 3) / 2) as u64
    }
}

pub(super) struct CpuCache {
    /// The home node of the CPU that filled it.
    pub(super) node: NodeId,
    shelf_count: u16,
    shelves: *mut Stack,
    window: Window,
    pub(super) stacks: [Stack; 3],
}

// SAFETY: its pointers lead into the metadata, which belongs to no thread.
unsafe impl Send for CpuCache {}

impl CpuCache {
    /// # Safety
    ///
    /// `entries` and `shelves` have the room that `sizing` says, and are this cache's alone.
    pub(super) unsafe fn new(mut entries: *mut Entry, shelves: *mut Stack, sizing: Sizing) -> Self {
        let mut stack = |depth| {
            let bottom = entries;
            entries = bottom.wrapping_add(depth);
            Stack { top: bottom, bottom, limit: entries }
        };
        for index in 0..sizing.shelves {
            // SAFETY: the caller's promise.
            unsafe { shelves.add(index).write(stack(Sizing::SHELF_DEPTH)) };
        }
        let stacks = [stack(sizing.depth), stack(sizing.depth), stack(sizing.depth)];
        Self {
            node: NodeId::new(0),
            shelf_count: sizing.shelves as u16,
            shelves,
            window: Window::CLOSED,
            stacks,
        }
    }

    pub(super) fn sizing(&self) -> Sizing {
        Sizing { depth: self.stacks[0].depth(), shelves: self.shelf_count.into() }
    }

    #[inline(always)]
    fn shelf_table<'a>(&mut self) -> &'a mut [Stack] {
        // SAFETY: `new` wrote that many. Each caller ties the result to its own borrow of `self`.
        unsafe { slice::from_raw_parts_mut(self.shelves, self.shelf_count.into()) }
    }

    #[inline(always)]
    pub(super) fn shelf(&mut self, frames: u64) -> Option<&mut Stack> {
        self.shelf_table().get_mut(frames.wrapping_sub(2) as usize)
    }

    /// Each shelf, with the length of its runs.
    pub(super) fn shelves(&mut self) -> impl Iterator<Item = (u64, &mut Stack)> {
        (2..).zip(self.shelf_table())
    }

    /// As `shelves`, after the stacks of single frames.
    pub(super) fn all_stacks(&mut self) -> impl Iterator<Item = (u64, &mut Stack)> {
        let shelves = (2..).zip(self.shelf_table());
        self.stacks.iter_mut().map(|stack| (1, stack)).chain(shelves)
    }

    /// # Safety
    ///
    /// `moved` gives a pointer to the same memory. The cache is drained before any other use.
    pub(super) unsafe fn relocate(&mut self, moved: impl Fn(*mut u8) -> *mut u8) {
        self.shelves = moved(self.shelves.cast()).cast();
        for (_, stack) in self.all_stacks() {
            for pointer in [&mut stack.top, &mut stack.bottom, &mut stack.limit] {
                *pointer = moved(pointer.cast()).cast();
            }
        }
    }

    /// Takes back the run at `address` if it has the state `short`, and there is room on a shelf for it.
    /// `None` if only the window is in the way.
    #[inline(always)]
    pub(super) fn shelve(
        &mut self,
        grain: Grain,
        address: PhysAddr,
        frames: u64,
        short: State,
    ) -> Option<bool> {
        let state = self.window.state_at(grain, address, frames);
        let Some(shelf) = self.shelf(frames) else { return Some(false) };
        let state = state?;
        Some(
            state.load(Ordering::Relaxed) == short.0
                && shelf.push(address, state, || {
                    state.store(State::NONE.0, Ordering::Relaxed);
                    true
                }),
        )
    }

    /// From now on, frees of frames in `stretch` come here.
    #[inline]
    pub(super) fn open(&mut self, grain: Grain, stretch: &Stretch) {
        self.window = Window {
            start: grain.address(stretch.extent.start).get(),
            frames: stretch.extent.len(),
            kinds: stretch.kinds.start().wrapping_sub((stretch.extent.start.0 / BLOCK) as usize),
            states: stretch.states.start(),
        };
    }

    pub(super) fn close(&mut self) {
        self.window = Window::CLOSED;
    }

    /// Takes back the frame at `address` if it is in the window, `client` holds it as a single frame,
    /// and there is room. Otherwise it changes nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn stash<P: Platform>(
        &mut self,
        grain: Grain,
        address: PhysAddr,
        client: Client,
    ) -> bool {
        let Some(state) = self.window.state_at(grain, address, 1) else { return false };
        let found = State(state.load(Ordering::Relaxed));
        let plainly = || {
            state.store(State::NONE.0, Ordering::Relaxed);
            true
        };
        // Branches, not an index: the next allocation must not wait for a state that missed the cache.
        let plain = if client == Client::Heap {
            State::HEAP_SINGLE
        } else {
            State::pinned(Lifetime::Unmovable)
        };
        if found == plain {
            self.stacks[Lifetime::Unmovable as usize].push(address, state, plainly)
        } else if client == Client::Heap {
            false
        } else if found == State::MOVABLE {
            let unless_moving = || sync::change::<P>(state, found.0, State::NONE.0).is_ok();
            self.stacks[Lifetime::Movable as usize]
                .push(address, state, || if P::SMP { unless_moving() } else { plainly() })
        } else {
            // One test for the two rarer states, or all four would go through a table of jumps.
            let later = found.0.wrapping_sub(State::pinned(Lifetime::Reclaimable).0);
            later < 2 && self.stacks[1 + usize::from(later)].push(address, state, plainly)
        }
    }
}
