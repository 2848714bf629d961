//! Huge pages that are set aside, so that small requests cannot break them.
#![forbid(unsafe_code)]

use super::descriptor::{BLOCK, BlockIndex, Holding, Kind, Lifetime, State};
use super::search::{Found, Want};
use super::shape::Shape;
use super::{AllocError, Frames};
use crate::Bytes;
use crate::extent::Extent;
use crate::platform::Platform;

/// How many page sizes can have a reserve.
pub(super) const PAGE_SIZES: usize = 3;

#[derive(Clone, Copy)]
struct Reserve {
    /// The frames of one page; zero while the slot is unused.
    frames: u64,
    wanted: u64,
    /// Counts a page from just before it is set aside until just after it is taken.
    held: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Reserves([Reserve; PAGE_SIZES]);

impl Reserves {
    pub(super) const NONE: Self = Self([Reserve { frames: 0, wanted: 0, held: 0 }; PAGE_SIZES]);

    pub(super) fn is_short(&self) -> bool {
        self.0.iter().any(|reserve| reserve.held < reserve.wanted)
    }

    pub(super) fn frames(&self) -> u64 {
        self.0.iter().map(|reserve| reserve.held * reserve.frames).sum()
    }
}

impl<P: Platform> Frames<P> {
    /// Sets aside `pages` pages of `size`, or changes their number. Returns how many are set aside now.
    ///
    /// Only a request for exactly one such page gets them, when the pool has none. While the reserve
    /// is short, frees of runs and each [`tick`](Self::tick) top it up.
    ///
    /// Drains the caches, and takes time in the number of pages. An interrupt handler may call it.
    ///
    /// # Errors
    ///
    /// [`AllocError::BadRequest`] unless `size` is a power of two of 512 frames or more, and one of
    /// the first three sizes ever reserved. [`AllocError::NotStarted`] before the start.
    pub fn set_huge_reserve(&self, size: Bytes, pages: u64) -> Result<u64, AllocError> {
        let frames = size.get() >> Self::GRAIN.shift();
        if !size.get().is_power_of_two() || frames < BLOCK {
            return Err(AllocError::BadRequest);
        } else if !self.is_started() {
            return Err(AllocError::NotStarted);
        }
        let slot = self.change_control(|control| {
            let slot =
                control.reserves.0.iter().position(|it| it.frames == frames || it.frames == 0)?;
            let reserve = &mut control.reserves.0[slot];
            (reserve.frames, reserve.wanted) = (frames, pages);
            Some(slot)
        });
        let slot = slot.ok_or(AllocError::BadRequest)?;
        let held = || self.control.with::<P, _>(|control| control.reserves.0[slot].held);
        let any = Want::anywhere(Shape { align: frames, ..Shape::anywhere(frames) }, State::NONE);
        while held() > pages
            && let Some(page) = self.take_reserved(&any)
        {
            self.give_exact(Extent::at(page.start, frames));
        }
        self.with_caches_drained(|| self.fill_reserves());
        Ok(held())
    }

    /// Sets aside what pages the pools have, the largest size first.
    #[cold]
    pub(super) fn fill_reserves(&self) {
        let reserves = self.control.with::<P, _>(|control| control.reserves.0);
        let mut slots = [0, 1, 2];
        for (a, b) in [(0, 1), (1, 2), (0, 1)] {
            if reserves[slots[a]].frames < reserves[slots[b]].frames {
                slots.swap(a, b);
            }
        }
        for slot in slots {
            while self.count_page(slot, |it| it.held < it.wanted) {
                if !self.set_aside(slot, reserves[slot].frames) {
                    self.change_control(|control| control.reserves.0[slot].held -= 1);
                    break;
                }
            }
        }
    }

    fn count_page(&self, slot: usize, wanted: impl FnOnce(&Reserve) -> bool) -> bool {
        self.change_control(|control| {
            let reserve = &mut control.reserves.0[slot];
            let wanted = wanted(reserve);
            reserve.held += u64::from(wanted);
            wanted
        })
    }

    fn set_aside(&self, slot: usize, frames: u64) -> bool {
        let shape = Shape { align: frames.max(BLOCK), ..Shape::anywhere(frames) };
        // Zero if the slot came into use after the caller looked; its user fills it.
        frames > 0
            && self.zone_list().any(|zone| {
                zone.lock::<P, _>(|pool| {
                    let has_room = zone.spare(false) >= frames;
                    let page = has_room
                        .then(|| pool.take_in_whole(&shape, Lifetime::Unmovable))
                        .flatten()?;
                    pool.record(page.stretch, page.start, Holding::sole(State::RESERVE, frames));
                    let index = page.stretch.block_of(page.start);
                    let block = &mut pool.blocks[index.get()];
                    block.stretch = page.stretch.index;
                    block.next = core::mem::replace(&mut pool.lists.reserves[slot], index);
                    Some(())
                })
                .is_some()
            })
    }

    /// Serves a request for exactly one page from its reserve, on the preferred node if it can.
    pub(super) fn take_reserved(&self, want: &Want) -> Option<Found> {
        let frames = want.shape.frames;
        let reserves = self.control.with::<P, _>(|control| control.reserves.0);
        let slot =
            reserves.iter().position(|it| it.frames == frames && want.shape.align >= frames)?;
        let zones = self.zone_list().filter(|zone| want.admits(zone));
        let mut zones = zones.clone().filter(|zone| zone.key.node == want.node).chain(zones);
        let start = zones.find_map(|zone| {
            zone.lock::<P, _>(|pool| {
                let (mut earlier, mut index) = (BlockIndex::NONE, pool.lists.reserves[slot]);
                while index != BlockIndex::NONE {
                    let (stretch, next) = (pool.stretch_of(index), pool.blocks[index.get()].next);
                    if let Some(start) =
                        want.shape.first_in(Extent::at(stretch.start_of(index), frames))
                    {
                        match earlier {
                            BlockIndex::NONE => pool.lists.reserves[slot] = next,
                            earlier => pool.blocks[earlier.get()].next = next,
                        }
                        for i in 0..(frames / BLOCK) as u32 {
                            pool.set_kind(index.plus(i), Kind::body(want.lifetime));
                        }
                        if want.state != State::NONE {
                            pool.record(stretch, start, want.holding());
                        }
                        return Some(start);
                    }
                    (earlier, index) = (index, next);
                }
                None
            })
        })?;
        self.change_control(|control| control.reserves.0[slot].held -= 1);
        Some(Found { start, clean: false })
    }
}
