//! One CPU's free frames: a stack for each lifetime, and a window on the stretch they come from.
//!
//! A cached frame is out of the pool and its state is `NONE`, so a second free of it is seen.

use core::{ptr, slice};

use super::descriptor::{BLOCK, Client, Kind, Lifetime, State};
use super::table::Stretch;
use crate::extent::{Extent, Grain};
use crate::platform::Platform;
use crate::sync::{self, AtomicU8, Lock, Ordering, Padded};
use crate::{NodeId, PhysAddr};

pub(super) type CacheSlot = Padded<Lock<CpuCache>>;

/// A cached frame.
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

    /// Hands out the newest frame, unless it lies at or above `ceiling`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pop(&mut self, state: State, ceiling: Option<PhysAddr>) -> Option<Entry> {
        if self.top == self.bottom {
            return None;
        }
        // SAFETY: the stack is not empty, and an entry's state lives as long as the allocator.
        unsafe {
            let top = self.top.sub(1);
            let entry = *top;
            if ceiling.is_some_and(|ceiling| entry.address() >= ceiling) {
                return None;
            }
            self.top = top;
            (*entry.state).store(state.0, Ordering::Relaxed);
            Some(entry)
        }
    }

    /// Adds frames that have left the pool.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn fill(&mut self, grain: Grain, stretch: &Stretch, frames: Extent, clean: bool) {
        let count = frames.len() as usize;
        assert!(count * size_of::<Entry>() <= self.limit.addr() - self.top.addr());
        let bits = grain.address(frames.start).get() | u64::from(clean);
        let state =
            stretch.states.start().wrapping_add((frames.start - stretch.extent.start) as usize);
        // SAFETY: there is room.
        unsafe {
            for i in 0..count {
                let bits = bits + i as u64 * grain.bytes();
                self.top.add(i).write(Entry { bits, state: state.wrapping_add(i) });
            }
            self.top = self.top.add(count);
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
}

pub(super) struct CpuCache {
    /// The home node of the CPU that filled it.
    pub(super) node: NodeId,
    window: Window,
    pub(super) stacks: [Stack; 3],
}

// SAFETY: its pointers lead into the metadata, which belongs to no thread.
unsafe impl Send for CpuCache {}

impl CpuCache {
    pub(super) const fn entries(depth: usize) -> usize {
        depth * Lifetime::ALL.len()
    }

    /// # Safety
    ///
    /// `entries` has room for `Self::entries(depth)`, and is this cache's alone.
    pub(super) unsafe fn new(entries: *mut Entry, depth: usize) -> Self {
        let stacks = [0, 1, 2].map(|index| {
            let bottom = entries.wrapping_add(index * depth);
            Stack { top: bottom, bottom, limit: bottom.wrapping_add(depth) }
        });
        Self { node: NodeId::new(0), window: Window::CLOSED, stacks }
    }

    /// # Safety
    ///
    /// `moved` gives a pointer to the same memory. The cache is drained before any other use.
    pub(super) unsafe fn relocate(&mut self, moved: impl Fn(*mut u8) -> *mut u8) {
        for stack in &mut self.stacks {
            for pointer in [&mut stack.top, &mut stack.bottom, &mut stack.limit] {
                *pointer = moved(pointer.cast()).cast();
            }
        }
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
        // An address that is not a frame's start comes out too large.
        let index = address.get().wrapping_sub(self.window.start).rotate_right(grain.shift());
        if index >= self.window.frames {
            return false;
        }
        let block = (grain.floor(address).0 / BLOCK) as usize;
        // SAFETY: the frame is in the stretch, so its block has a kind and it has a state.
        let (kind, state) = unsafe {
            (&*self.window.kinds.wrapping_add(block), &*self.window.states.add(index as usize))
        };
        // Pairs with the release that sets `READY`.
        if !Kind(kind.load(Ordering::Acquire)).has(Kind::READY) {
            return false;
        }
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
