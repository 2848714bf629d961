//! The spans of one depot, by the largest class that each has room for, and the empty spans and freed runs
//! that the depot keeps. So a request looks at one span, however many holes there are.
//!
//! Each method but `is_sound` takes time in the chunks of one span. A slab that it is given is this depot's.

use super::class::{Class, GRANULE};
use super::span::{FreeMap, block_at};
use crate::platform::Platform;
use crate::slab::{Ring, Slab, Slot, State, Tally};

/// Where empty spans are kept. Runs are kept under the number of their state.
pub(super) const EMPTY_SPANS: usize = 0;

/// What to cut from a span, in granules.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub(super) len: usize,
    /// In bytes.
    pub(super) align: usize,
    /// The shortest gap that will do. It allows for alignment, or for growth.
    pub(super) gap: usize,
}

pub(super) struct MediumLists {
    spans: [Ring; Class::END],
    /// A bit for each of `spans` that has a member.
    occupied: u128,
    kept: [Ring; Class::END + 1],
    /// The list of `kept` that gives up a member next.
    turn: usize,
    /// The fewest bytes that were kept since the last tick: that many went unused.
    pub(super) idle: usize,
    /// The bytes of all spans, and of the runs that are kept.
    pub(super) span_bytes: usize,
    pub(super) kept_run_bytes: usize,
}

pub(super) fn bytes_of<P: Platform>(slab: Slab) -> usize {
    slab.frames.get() as usize * P::FRAME_SIZE
}

fn granule_of(span: Slab, slot: Slot) -> usize {
    (slot.address() - span.start.addr().get()) / GRANULE
}

/// The list of the spans whose longest gap has so many granules.
fn list_for(longest: usize) -> usize {
    if longest == 0 { 0 } else { Class::at_least(longest + 1).index() - 1 }
}

impl MediumLists {
    pub(super) const NONE: Self = Self {
        spans: [Ring::EMPTY; Class::END],
        occupied: 0,
        kept: [Ring::EMPTY; Class::END + 1],
        turn: 0,
        idle: 0,
        span_bytes: 0,
        kept_run_bytes: 0,
    };

    /// Takes over a new span, as an empty one.
    pub(super) fn add<P: Platform>(&mut self, tally: &mut Tally, span: Slab) {
        let len = usize::from(span.slots);
        // SAFETY: `&mut self` is the lock.
        let map = unsafe { FreeMap::of(span) };
        *map = FreeMap::FULL;
        map.flip(bytes_of::<P>(span) / GRANULE - len, len);
        self.span_bytes += bytes_of::<P>(span);
        tally.room += len * GRANULE;
        self.keep::<P>(tally, EMPTY_SPANS, span);
    }

    /// Keeps an empty span or a freed run.
    pub(super) fn keep<P: Platform>(&mut self, tally: &mut Tally, list: usize, slab: Slab) {
        tally.kept += bytes_of::<P>(slab);
        self.kept_run_bytes += if list == EMPTY_SPANS { 0 } else { bytes_of::<P>(slab) };
        self.kept[list].push_front(slab);
    }

    /// The newest of one list of what is kept.
    pub(super) fn newest(&self, list: usize) -> Option<Slab> {
        self.kept[list].first()
    }

    /// Takes that one off its list.
    pub(super) fn reuse<P: Platform>(&mut self, tally: &mut Tally, list: usize) -> Option<Slab> {
        let slab = self.kept[list].pop()?;
        tally.kept -= bytes_of::<P>(slab);
        self.kept_run_bytes -= if list == EMPTY_SPANS { 0 } else { bytes_of::<P>(slab) };
        self.idle = self.idle.min(tally.kept);
        Some(slab)
    }

    /// Gives up something that is kept, of each list in turn.
    pub(super) fn evict<P: Platform>(&mut self, tally: &mut Tally) -> Option<Slab> {
        let mut lists = (self.turn + 1..self.kept.len()).chain(0..=self.turn);
        self.turn = lists.find(|&list| self.newest(list).is_some())?;
        let slab = self.reuse::<P>(tally, self.turn)?;
        if self.turn == EMPTY_SPANS {
            self.span_bytes -= bytes_of::<P>(slab);
            tally.room -= usize::from(slab.slots) * GRANULE;
        }
        Some(slab)
    }

    /// Cuts a chunk from the shortest gap that will do, in the span with least room that has one. It then cuts
    /// more after that one, for as long as they fit and `offer` takes them.
    pub(super) fn cut<P: Platform>(
        &mut self,
        tally: &mut Tally,
        Cut { len, align, gap }: Cut,
        mut offer: impl FnMut(Slot) -> bool,
    ) -> Option<Slot> {
        let least = Class::at_least(gap).index();
        let span = match self.occupied >> least {
            0 => {
                self.newest(EMPTY_SPANS).filter(|span| gap <= span.slots.into())?;
                self.reuse::<P>(tally, EMPTY_SPANS)?
            }
            larger => {
                let span = self.spans[least + larger.trailing_zeros() as usize].first()?;
                self.unlink(span);
                span
            }
        };
        // SAFETY: `&mut self` is the lock.
        let map = unsafe { FreeMap::of(span) };
        let (mut best, mut longest, mut second) = (usize::MAX, 0, 0);
        map.each_gap(|first, room| {
            best = best.min(if room >= gap { room << 16 | first } else { usize::MAX });
            (longest, second) = (longest.max(room), second.max(longest.min(room)));
        });
        let (room, address) = (best >> 16, span.start.addr().get() + best % (1 << 16) * GRANULE);
        // The chunk before this gap may be growing too, so one that is leaves it some room.
        let is_growing = gap >= 2 * len && align <= GRANULE && room != span.slots.into();
        let padding = if is_growing {
            (room - gap).min(len)
        } else {
            (address.wrapping_neg() & (align - 1)) / GRANULE
        };
        let chunk = |granules| block_at(span, address + granules * GRANULE);
        let mut end = padding + len;
        while end + len <= room && chunk(end).is_some_and(&mut offer) {
            end += len;
        }
        map.flip(best % (1 << 16) + padding, end - padding);
        tally.taken += (end - padding) * GRANULE;
        self.link(
            span,
            if room == longest { second.max(room - end).max(padding) } else { longest },
        );
        chunk(padding)
    }

    /// Frees a chunk of `len` granules. A span that this empties is kept.
    pub(super) fn free<P: Platform>(
        &mut self,
        tally: &mut Tally,
        span: Slab,
        chunk: Slot,
        len: usize,
    ) {
        self.free_granules::<P>(tally, span, granule_of(span, chunk), len);
    }

    fn free_granules<P: Platform>(
        &mut self,
        tally: &mut Tally,
        span: Slab,
        first: usize,
        len: usize,
    ) {
        // SAFETY: `&mut self` is the lock.
        let map = unsafe { FreeMap::of(span) };
        let gap = map.free_before(first) + len + map.free_from(first + len);
        map.flip(first, len);
        tally.taken -= len * GRANULE;
        if gap == span.slots.into() {
            self.unlink(span);
            self.keep::<P>(tally, EMPTY_SPANS, span);
        } else if gap > span.free.get().into() {
            self.relink(span, gap);
        }
    }

    /// Makes a chunk of `old` granules `new` long, if it shrinks or enough after it are free.
    pub(super) fn resize<P: Platform>(
        &mut self,
        tally: &mut Tally,
        (span, chunk): (Slab, Slot),
        old: usize,
        new: usize,
    ) -> bool {
        let first = granule_of(span, chunk);
        if new < old {
            self.free_granules::<P>(tally, span, first + new, old - new);
            return true;
        }
        // SAFETY: `&mut self` is the lock.
        let map = unsafe { FreeMap::of(span) };
        let gap = map.free_from(first + old);
        if gap >= new - old {
            map.flip(first + old, new - old);
            tally.taken += (new - old) * GRANULE;
            if gap == span.free.get().into() {
                self.relink(span, map.longest_gap());
            }
        }
        gap >= new - old
    }

    fn relink(&mut self, span: Slab, longest: usize) {
        if list_for(longest) == span.list.get().into() {
            return span.free.set(longest as u16);
        }
        self.unlink(span);
        self.link(span, longest);
    }

    /// The newest is the likeliest to be in the processor's cache.
    fn link(&mut self, span: Slab, longest: usize) {
        let list = list_for(longest);
        span.free.set(longest as u16);
        span.list.set(list as u8);
        self.spans[list].push_front(span);
        self.occupied |= 1 << list;
    }

    fn unlink(&mut self, span: Slab) {
        let list = usize::from(span.list.get());
        self.spans[list].remove(span);
        if self.spans[list].first().is_none() {
            self.occupied &= !(1 << list);
        }
    }

    /// Whether the lists, the spans' maps and states, and the totals agree. Only a slab that `belongs` is read.
    pub(super) fn is_sound<P: Platform>(
        &self,
        tally: &Tally,
        mut belongs: impl FnMut(Slab) -> bool,
    ) -> bool {
        let (mut bytes, mut room, mut free, mut kept) = (0, 0, 0, 0);
        let mut check_span = |span: Slab| {
            // SAFETY: the caller holds the lock.
            let (map, mut is_sound) = (unsafe { FreeMap::of(span) }, true);
            let (start, mut end) = (span.start.addr().get(), 0);
            map.each_gap(|_, len| free += len * GRANULE);
            for index in 0..span.states.into() {
                let state = block_at(span, start + index * GRANULE).map_or(State::IDLE, Slot::get);
                if let Some(class) = Class::held(state) {
                    is_sound &= index >= end;
                    end = index + class.size() / GRANULE;
                }
                is_sound &= index >= end || map.free_from(index) == 0;
            }
            (bytes, room) = (bytes + bytes_of::<P>(span), room + usize::from(span.slots) * GRANULE);
            is_sound.then(|| map.longest_gap())
        };
        let are_linked = self.spans.iter().enumerate().all(|(list, ring)| {
            (self.occupied >> list & 1 == 1) == ring.first().is_some()
                && ring.all(|span| {
                    belongs(span)
                        && check_span(span) == Some(span.free.get().into())
                        && [span.list.get().into(), list_for(span.free.get().into())] == [list; 2]
                })
        }) && self.kept.iter().enumerate().all(|(list, ring)| {
            ring.all(|slab| {
                belongs(slab) && {
                    kept += bytes_of::<P>(slab);
                    list != EMPTY_SPANS || check_span(slab) == Some(slab.slots.into())
                }
            })
        });
        are_linked
            && (bytes, room, room - free, kept)
                == (self.span_bytes, tally.room, tally.taken, tally.kept)
    }
}
