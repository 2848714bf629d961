//! Memory that is kept from ordinary requests: huge pages that small ones must not split, and the emergency
//! reserve. Both lie in the direct map, where every request can use them, unless they are too large for that.

use core::iter;

use crate::NodeId;
use crate::base::extent::{Extent, Frame};
use crate::frames::alloc::{Allocator, Context, Zone, Zones};
use crate::frames::meta::{BLOCK, GIANT, Holder, Kind, Lifetime, Owned, Owner};
use crate::frames::zone::Constraints;
use crate::platform::Platform;
use crate::sync::{AtomicU8, Lock, Ordering};

/// The pages of one size. Each zone has a list of those that lie in it.
#[derive(Clone, Copy)]
struct Reserve {
    /// The frames of one page; zero while no size has this place.
    frames: usize,
    wanted: usize,
    /// A page counts from just before it is set aside until just after it is handed out.
    held: usize,
}

type Fill<P> = fn(&Reserves<P>, &Allocator<P>);
type HandOut<P> = fn(&Reserves<P>, &Zones<P>, &Context) -> Option<Owned>;

struct Installed<P> {
    sizes: [Reserve; 3],
    fill: Option<Fill<P>>,
    alloc: Option<HandOut<P>>,
}

pub(crate) struct Reserves<P> {
    installed: Lock<Installed<P>, P>,
    /// Not zero if some reserve has fewer pages than it should. Frees read this without the lock.
    is_short: AtomicU8,
}

impl<P: Platform> Reserves<P> {
    pub(super) const fn new() -> Self {
        let sizes = [Reserve { frames: 0, wanted: 0, held: 0 }; 3];
        Self {
            installed: Lock::new(Installed { sizes, fill: None, alloc: None }),
            is_short: AtomicU8::new(0),
        }
    }

    pub(super) fn inherit<Q: Platform>(&self, early: &Reserves<Q>) {
        let sizes = early.installed.with(|it| it.sizes);
        self.change(|own| *own = sizes);
    }

    fn change<R>(&self, change: impl FnOnce(&mut [Reserve; 3]) -> R) -> R {
        self.installed.with(|installed| {
            let result = change(&mut installed.sizes);
            let is_short = installed.sizes.iter().any(|it| it.held < it.wanted);
            self.is_short.store(is_short.into(), Ordering::Relaxed);
            installed.fill = Some(Self::fill);
            installed.alloc = Some(Self::hand_out);
            result
        })
    }

    /// Changes how many pages of that many frames are wanted, and frees any surplus. Returns a function that
    /// counts the pages; `None` if three other sizes have a reserve.
    pub(crate) fn set(
        &self,
        zones: &Zones<P>,
        frames: usize,
        wanted: usize,
    ) -> Option<impl Fn() -> usize> {
        let size = self.change(|sizes| {
            let size = sizes.iter().position(|it| it.frames == frames || it.frames == 0)?;
            (sizes[size].frames, sizes[size].wanted) = (frames, wanted);
            Some(size)
        })?;
        let held = move || self.installed.with(|it| it.sizes[size].held);
        while held() > wanted
            && let Some(page) = self.hand_out(zones, &Self::context(frames, Frame::END))
        {
            zones.free(page);
        }
        Some(held)
    }

    fn context(frames: usize, ceiling: Frame) -> Context {
        let wanted = Constraints { align: frames, ceiling, ..Constraints::anywhere(frames) };
        Context::new(wanted, Holder::of(Owner::Kept), NodeId::new(0))
    }

    /// Sets pages aside if a reserve is short.
    #[inline]
    pub(crate) fn top_up(&self, allocator: &Allocator<P>) {
        if self.is_short.load(Ordering::Relaxed) != 0 {
            self.fill_if_set(allocator);
        }
    }

    #[cold]
    fn fill_if_set(&self, allocator: &Allocator<P>) {
        self.installed.with(|it| it.fill).inspect(|fill| fill(self, allocator));
    }

    /// Sets aside what pages are at hand, the largest size first.
    fn fill(&self, allocator: &Allocator<P>) {
        let (zones, sizes, mut below) =
            (allocator.zones(), self.installed.with(|it| it.sizes), usize::MAX);
        // A reserve that took all of the direct map would leave the heap nothing.
        let ceiling = zones.default_ceiling(Lifetime::Unmovable);
        let in_the_map = zones.zones().filter(|it| it.extent().start < ceiling);
        let mapped: usize = in_the_map.map(|it| it.counts().total.get()).sum();
        while let Some(size) = (0..3)
            .filter(|&it| (1..below).contains(&sizes[it].frames))
            .max_by_key(|&it| sizes[it].frames)
        {
            below = sizes[size].frames;
            let count_one =
                |it: &mut Reserve| (it.held < it.wanted).then(|| it.held += 1).map(|()| it.held);
            while let Some(held) = self.change(|sizes| count_one(&mut sizes[size])) {
                let is_mapped = held <= mapped / 2 / below;
                let context = Self::context(below, if is_mapped { ceiling } else { Frame::END });
                // Frees call this, so the search is the quick one. It finds only whole blocks of one zone.
                let page =
                    zones.usable(&context).find_map(|zone| zones.search_quickly(zone, &context));
                // A long page is taken in steps, and a block that was split meanwhile is on a list already.
                let is_split = |it: Extent| zones.table.kind(it.start) == Kind::SPLIT;
                let page = match page {
                    Some(page) if !page.extent().by_block().any(is_split) => page,
                    unfit => {
                        unfit.into_iter().for_each(|it| zones.free(it));
                        self.change(|sizes| sizes[size].held -= 1);
                        break;
                    }
                };
                let start = page.extent().start;
                let zone = zones.zone_of(zones.table.key_at(start).0);
                zones.with_pool(zone, |pool| {
                    pool.add_to_reserve(size, page.hand_out().start, below)
                });
            }
        }
    }

    /// Serves a request for exactly one page from its reserve.
    pub(crate) fn alloc(&self, allocator: &Allocator<P>, context: &Context) -> Option<Owned> {
        self.installed.with(|it| it.alloc)?(self, allocator.zones(), context)
            .inspect(|_| allocator.note_allocated())
    }

    /// Takes a page from the preferred node if it can.
    fn hand_out(&self, zones: &Zones<P>, context: &Context) -> Option<Owned> {
        let (frames, sizes) = (context.wanted.frames, self.installed.with(|it| it.sizes));
        let size =
            sizes.iter().position(|it| it.frames == frames && context.wanted.align >= frames)?;
        let mut usable = zones.usable_near_first(context);
        let start = usable.find_map(|zone| Self::unlist(zones, zone, size, &context.wanted))?;
        let page = Extent::at(start, frames);
        for (zone, step) in zones.pieces(page, GIANT) {
            zones.with_pool(zone, |pool| {
                pool.blocks.change_kinds(step, |_| Kind::held(context.lifetime))
            });
        }
        self.change(|sizes| sizes[size].held -= 1);
        // SAFETY: the page was the reserve's, and this call took it off the list.
        let page = unsafe { Owned::new(page, false) };
        zones.label(&page, context.holder, start);
        Some(page)
    }

    /// Takes a page off a zone's list. The first one nearly always suits. If it misses the ceiling or the
    /// alignment, the others are looked for by address, so that no list is walked under the lock.
    fn unlist(
        zones: &Zones<P>,
        zone: &Zone<P>,
        size: usize,
        wanted: &Constraints,
    ) -> Option<Frame> {
        let take = |&start: &Frame| {
            wanted.allow(start)
                && zones.held_at(start).is_some_and(|it| it.head.holder.owner() == Owner::Kept)
                && zones.with_pool(zone, |pool| pool.take_from_reserve(size, start, wanted.frames))
        };
        let first = zones.with_pool(zone, |pool| pool.first_reserved(size))?;
        let below = zone.extent().below(wanted.ceiling);
        let others = zones.pieces(below, wanted.align.max(BLOCK)).map(|(_, piece)| piece.start);
        iter::once(first).chain(others).find(take)
    }

    /// Shares the emergency reserve out among the zones: first the mapped ones, since a plain request can use no other;
    /// and in each group from what is free before what is in use. Returns its size.
    pub(crate) fn set_emergency(&self, zones: &Zones<P>, frames: usize) -> usize {
        // The lock keeps two calls from mixing their shares.
        self.installed.with(|_| {
            let mut left = frames;
            zones.zones().for_each(|zone| zones.with_pool(zone, |_| zone.counts().floor.set(0)));
            for (mapped_only, free_only) in
                [(true, true), (true, false), (false, true), (false, false)]
            {
                for zone in
                    zones.zones().filter(|it| !mapped_only || it.extent().end <= zones.ceiling())
                {
                    let counts = zone.counts();
                    zones.with_pool(zone, |_| {
                        let room = if free_only { counts.free() } else { counts.total.get() };
                        let share = room.saturating_sub(counts.floor.get()).min(left);
                        counts.floor.add(share);
                        left -= share;
                    });
                }
            }
            frames - left
        })
    }
}
