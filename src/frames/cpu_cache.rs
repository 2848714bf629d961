//! One CPU's free frames: a stack of single frames for each lifetime, a shelf of runs for each short
//! length, and a window on the stretch that they come from.
//!
//! A cached frame is out of the pool and its state is `NONE`, so a second free of it is seen.

use core::ptr::{self, NonNull};
use core::slice;

use super::descriptor::{BLOCK, Client, Kind, Lifetime, State};
use super::stack::{BATCH, Entry, Stack};
use super::table::Stretch;
use crate::extent::Grain;
use crate::platform::Platform;
use crate::sync::{self, AtomicU8, Lock, Ordering, Padded};
use crate::{NodeId, PhysAddr};

pub(super) type CacheSlot = Padded<Lock<CpuCache>>;

/// A copy of what a free needs from one stretch, so that it follows no pointer to find it.
struct Window {
    start: u64,
    frames: u64,
    /// Where the kind of block 0 of the address space would be.
    kinds: *const AtomicU8,
    states: NonNull<AtomicU8>,
}

impl Window {
    const CLOSED: Self =
        Self { start: 0, frames: 0, kinds: ptr::null(), states: NonNull::dangling() };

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
            if kind.has(Kind::READY) {
                Some(self.states.add(index as usize).as_ref())
            } else {
                None
            }
        }
    }
}

/// How much one CPU may cache.
#[derive(Clone, Copy, Default)]
pub(super) struct Sizing {
    /// The most single frames of each lifetime.
    pub(super) depth: usize,
    /// Runs of 2 frames, and of each further length, have a shelf.
    pub(super) shelves: usize,
}

impl Sizing {
    const MOST_DEPTH: u64 = 8192;
    const SHELF_DEPTH: usize = 4;
    const MOST_SHELVES: usize = 63;

    /// For a CPU whose share of memory is `frames`: a thirty-second of that in single frames, or 16 of a
    /// lifetime if that is more, and a sixty-fourth in runs.
    pub(super) fn for_share(frames: u64) -> Self {
        let depth =
            1 << (frames / (32 * Lifetime::ALL.len() as u64)).clamp(16, Self::MOST_DEPTH).ilog2();
        let fits = |&shelves: &usize| Self { depth: 0, shelves }.frames() <= frames / 64;
        Self { depth, shelves: (1..=Self::MOST_SHELVES).take_while(fits).count() }
    }

    /// With stacks that cannot deepen, and so take little room.
    pub(super) fn shallow(self) -> Self {
        Self { depth: self.depth.min(2 * BATCH), ..self }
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

/// Why a run did not go on a shelf.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unshelved {
    /// It might have, had the window been on its stretch.
    OutsideWindow,
    Refused,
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
            // SAFETY: the caller's promise; each stack gets a part of its own.
            unsafe { Stack::new(bottom, depth) }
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
        Sizing { depth: self.stacks[0].room(), shelves: self.shelf_count.into() }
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
            // SAFETY: the caller's promise.
            unsafe { stack.relocate(&moved) };
        }
    }

    /// Takes back the run at `address` if it has the state `short`, and there is room on a shelf for it.
    #[inline(always)]
    pub(super) fn shelve(
        &mut self,
        grain: Grain,
        address: PhysAddr,
        frames: u64,
        short: State,
    ) -> Result<(), Unshelved> {
        let state = self.window.state_at(grain, address, frames);
        let shelf = self.shelf(frames).ok_or(Unshelved::Refused)?;
        let state = state.ok_or(Unshelved::OutsideWindow)?;
        let shelved = state.load(Ordering::Relaxed) == short.0
            && shelf.push(address, state, || {
                state.store(State::NONE.0, Ordering::Relaxed);
                true
            });
        if shelved { Ok(()) } else { Err(Unshelved::Refused) }
    }

    /// From now on, frees of frames in `stretch` come here.
    #[inline]
    pub(super) fn open(&mut self, grain: Grain, stretch: &Stretch) {
        self.window = Window {
            start: grain.address(stretch.extent.start).get(),
            frames: stretch.extent.len(),
            kinds: stretch.kinds.start().wrapping_sub((stretch.extent.start.0 / BLOCK) as usize),
            states: NonNull::from(&*stretch.states).cast(),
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
