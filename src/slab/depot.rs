//! The slabs of one size on one shelf, filed by how full they are.
//!
//! A slab in a depot is on one of its lists, or full, or claimed by one CPU's magazine. `&mut Depot`
//! stands for the lock that guards those slabs' free maps.

use super::header::{Slab, Want};
use super::{Label, SlabStats, Slot};
use crate::Corruption;
use crate::FrameCount;
use crate::frames::Frames;
use crate::platform::Platform;

/// Lists below this hold partial slabs, by the eighths of them that are free.
const EMPTY: u8 = 8;
const FULL: u8 = 9;
const CLAIMED: u8 = 10;

pub(super) struct Depot {
    lists: [Option<Slab>; EMPTY as usize + 1],
    slabs: usize,
    frames: usize,
    slots: usize,
    /// Slots out of the free maps: held, or in a magazine.
    taken: usize,
    serial: u32,
    empties: u8,
    most_empties: u8,
    /// The fewest empty slabs there were since the last tick: that many went unused.
    idle: u8,
}

/// Empty slabs that have left their depot, to be released once its lock is.
#[must_use]
#[derive(Default)]
pub(super) struct Surplus(Option<Slab>);

impl Surplus {
    #[inline]
    pub(super) fn release<P: Platform>(mut self, frames: &Frames<P>) {
        while let Some(slab) = self.0 {
            self.0 = slab.header().next.get();
            // SAFETY: `Depot::evict` passed on an empty slab that nothing else refers to.
            unsafe { slab.release(frames) };
        }
    }
}

impl Depot {
    pub(super) const fn new(most_empties: u8) -> Self {
        Self {
            lists: [None; EMPTY as usize + 1],
            slabs: 0,
            frames: 0,
            slots: 0,
            taken: 0,
            serial: 0,
            empties: 0,
            most_empties,
            idle: 0,
        }
    }

    pub(super) fn want(&self, shelf: usize) -> Want {
        Want { shelf, held_frames: self.frames, serial: self.serial }
    }

    /// Adds a new slab. If the depot has found free slots meanwhile, it goes to `surplus` instead.
    ///
    /// # Safety
    /// `slab` is fresh from [`Slab::obtain`] for this depot.
    pub(super) unsafe fn stock(&mut self, slab: Slab, surplus: &mut Surplus) {
        self.slabs += 1;
        self.frames += usize::from(slab.header().frames);
        self.slots += usize::from(slab.header().slots);
        self.serial = self.serial.wrapping_add(1);
        match self.fullest() {
            Some(_) => self.evict(slab, surplus),
            None => self.link(slab, EMPTY),
        }
    }

    /// Fullest first: nearly empty slabs get no new objects, so they drain and can be released.
    #[inline]
    fn fullest(&self) -> Option<Slab> {
        self.lists.iter().find_map(|&head| head)
    }

    #[inline]
    pub(super) fn take_one(&mut self) -> Option<Slot> {
        let (slab, mut taken) = (self.fullest()?, None);
        // SAFETY: a listed slab has a free slot, and `&mut self` is the lock.
        unsafe { slab.take(1, |slot| taken = Some(slot)) };
        self.taken += 1;
        let list = list_for(slab);
        if list != slab.header().list.get() {
            self.unlink(slab);
            self.link(slab, list);
        }
        taken
    }

    /// Takes up to `count` slots, first from `claim`, and leaves there the slab that it did not use
    /// up. No other CPU takes slots from a claimed slab, so neighbouring objects and their state
    /// bytes tend to stay with one CPU.
    ///
    /// # Safety
    /// `claim` is `None` or was set by this depot.
    #[inline]
    pub(super) unsafe fn take_batch(
        &mut self,
        claim: &mut Option<Slab>,
        mut count: usize,
        mut each: impl FnMut(Slot),
    ) {
        while count != 0 {
            let Some(slab) = claim.take().or_else(|| self.fullest()) else { return };
            self.unlink(slab);
            let free = usize::from(slab.header().free.get());
            let share = count.min(free);
            // SAFETY: the slab is this depot's, and has that many free.
            unsafe { slab.take(share, &mut each) };
            self.taken += share;
            count -= share;
            *claim = (share < free).then_some(slab);
            self.link(slab, if share < free { CLAIMED } else { FULL });
        }
    }

    /// # Safety
    /// As for [`Depot::take_batch`].
    pub(super) unsafe fn unclaim(&mut self, claim: &mut Option<Slab>, surplus: &mut Surplus) {
        if let Some(slab) = claim.take() {
            self.refile(slab, surplus);
        }
    }

    /// # Safety
    /// `slot` was taken from this depot, and the user does not hold it.
    #[inline]
    pub(super) unsafe fn put<P: Platform>(
        &mut self,
        frames: &Frames<P>,
        slot: Slot,
        surplus: &mut Surplus,
    ) {
        let Some(slab) = slab_of(frames, slot) else { return };
        // SAFETY: the slot is that slab's, and the slab this depot's.
        if unsafe { slab.put(slot) } {
            self.taken -= 1;
            let list = slab.header().list.get();
            if list != CLAIMED && list != list_for(slab) {
                self.refile(slab, surplus);
            }
        }
    }

    fn refile(&mut self, slab: Slab, surplus: &mut Surplus) {
        self.unlink(slab);
        match list_for(slab) {
            EMPTY if self.empties >= self.most_empties => self.evict(slab, surplus),
            list => self.link(slab, list),
        }
    }

    /// Gives up every empty slab.
    pub(super) fn drain(&mut self, surplus: &mut Surplus) {
        self.shed(self.empties, surplus);
    }

    /// Gives up half of the empty slabs that went unused since the last call.
    pub(super) fn decay(&mut self, surplus: &mut Surplus) {
        self.shed(self.idle.div_ceil(2), surplus);
        self.idle = self.empties;
    }

    fn shed(&mut self, count: u8, surplus: &mut Surplus) {
        for _ in 0..count {
            let Some(slab) = self.lists[usize::from(EMPTY)] else { return };
            self.unlink(slab);
            self.evict(slab, surplus);
        }
    }

    fn evict(&mut self, slab: Slab, surplus: &mut Surplus) {
        self.slabs -= 1;
        self.frames -= usize::from(slab.header().frames);
        self.slots -= usize::from(slab.header().slots);
        slab.header().next.set(surplus.0.replace(slab));
    }

    #[inline]
    fn link(&mut self, slab: Slab, list: u8) {
        let header = slab.header();
        header.list.set(list);
        let Some(head) = self.lists.get_mut(usize::from(list)) else { return };
        header.previous.set(None);
        header.next.set(*head);
        if let Some(next) = head.replace(slab) {
            next.header().previous.set(Some(slab));
        }
        self.empties += u8::from(list == EMPTY);
    }

    #[inline]
    fn unlink(&mut self, slab: Slab) {
        let header = slab.header();
        let Some(head) = self.lists.get_mut(usize::from(header.list.get())) else { return };
        let (previous, next) = (header.previous.get(), header.next.get());
        match previous {
            Some(previous) => previous.header().next.set(next),
            None => *head = next,
        }
        if let Some(next) = next {
            next.header().previous.set(previous);
        }
        if header.list.get() == EMPTY {
            self.empties -= 1;
            self.idle = self.idle.min(self.empties);
        }
    }

    /// Adds this depot's figures to `stats`, counting slots in magazines as used.
    pub(super) fn count(&self, stats: &mut SlabStats) {
        stats.slabs += self.slabs as u64;
        stats.slots += self.slots as u64;
        stats.used += self.taken as u64;
        stats.frames = stats.frames + FrameCount::new(self.frames as u64);
    }

    /// Checks every listed slab. Full ones are on no list, so only the totals cover them.
    pub(super) fn validate<P: Platform>(
        &mut self,
        frames: &Frames<P>,
        shelf: usize,
        has_claims: bool,
    ) -> Result<(), Corruption> {
        let (mut slabs, mut free, mut empties) = (0, 0, 0);
        for (list, &head) in (0..).zip(&self.lists) {
            let (mut previous, mut cursor) = (None, head);
            while let Some(slab) = cursor {
                let fault = |what| Err(Corruption::new(what, slab.header_address() as u64));
                let label = Label::at(frames, slab.header_address());
                slabs += 1;
                if slabs > self.slabs || label.is_none_or(|label| label.shelf() != shelf) {
                    return fault("a slab list leads outside its depot");
                }
                let header = slab.header();
                if header.previous.get() != previous || header.list.get() != list {
                    return fault("a slab's links are damaged");
                }
                // SAFETY: `&mut self` is the lock.
                if list_for(slab) != list || !unsafe { slab.is_consistent() } {
                    return fault("a slab's free map disagrees with its header");
                }
                free += usize::from(header.free.get());
                empties += usize::from(list == EMPTY);
                (previous, cursor) = (cursor, header.next.get());
            }
        }
        let counted = free + self.taken;
        let balanced = counted == self.slots || (has_claims && counted < self.slots);
        if !balanced || empties != usize::from(self.empties) {
            return Err(Corruption::new("a depot's totals disagree with its slabs", 0));
        }
        Ok(())
    }

    /// Whether a slot in a magazine is neither held nor in a free map, as it must be.
    pub(super) fn is_cached<P: Platform>(&mut self, frames: &Frames<P>, slot: Slot) -> bool {
        // SAFETY: the slot is that slab's, and `&mut self` is the lock.
        slab_of(frames, slot).is_some_and(|slab| !slot.is_held() && !unsafe { slab.is_free(slot) })
    }
}

#[inline]
fn slab_of<P: Platform>(frames: &Frames<P>, slot: Slot) -> Option<Slab> {
    let address = slot.block.addr().get();
    // SAFETY: a slot keeps its slab alive, so the label at its address is that slab's.
    Label::at(frames, address).map(|label| unsafe { Slab::holding(frames, label, address) })
}

#[inline]
fn list_for(slab: Slab) -> u8 {
    let header = slab.header();
    match header.free.get() {
        0 => FULL,
        free if free == header.slots => EMPTY,
        free => (free.wrapping_mul(header.per_slot) >> 13) as u8,
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::string::ToString;

    use super::super::header::Recipe;
    use super::super::{Class, Use};
    use super::*;
    use crate::frames::Effort;
    use crate::map::Region;
    use crate::platform::Hosted;
    use crate::{Config, PhysRange};

    #[test]
    fn each_kind_of_damage_to_a_slab_is_named() {
        #[repr(align(4096))]
        struct Ram([u8; 1 << 16]);
        type Damage = fn(&mut Depot, Slab, Slot);
        let damages: [(&str, Damage); 7] = [
            ("outside its depot", |_, slab, _| slab.header().next.set(Some(slab))),
            ("links", |_, slab, _| slab.header().previous.set(Some(slab))),
            ("links", |_, slab, _| slab.header().list.update(|list| list - 1)),
            ("free map", |_, slab, _| slab.header().free.update(|free| free - 1)),
            ("free map", |_, _, free| _ = free.hand_out(&Frames::<Hosted>::new(), 0)),
            ("totals", |depot, _, _| depot.taken += 1),
            ("totals", |depot, _, _| depot.empties += 1),
        ];
        for (finding, damage) in damages {
            let (mut ram, frames) = (Ram([0; 1 << 16]), Frames::<Hosted>::new());
            let map = &mut [Region::usable(PhysRange::at(0, 1 << 16))];
            // SAFETY: the RAM is unused, and outlives the allocator.
            unsafe { frames.init(map, Config::new(ram.0.as_mut_ptr())) }.unwrap();
            let (mut depot, purpose) = (Depot::new(1), Use::Class(Class::FIRST));
            let recipe = Recipe { purpose, owner: 0, size: 8, align: 8, node: None };
            let (slab, _) =
                Slab::obtain(&frames, recipe, depot.want(0), Effort::Full, |_| 0).unwrap();
            // SAFETY: the slab is fresh, and the slot is this depot's.
            let free = unsafe {
                depot.stock(slab, &mut Surplus::default());
                let [_, free] = [(); 2].map(|()| depot.take_one().unwrap());
                depot.put(&frames, free, &mut Surplus::default());
                free
            };
            depot.validate(&frames, 0, false).unwrap();
            assert!(depot.validate(&frames, 1, false).is_err());
            damage(&mut depot, slab, free);
            let found = depot.validate(&frames, 0, false).unwrap_err().to_string();
            assert!(found.contains(finding), "{found}");
        }
    }

    #[test]
    fn only_a_claimed_slab_may_hold_slots_that_no_list_counts() {
        let is_sound = |slots, taken, has_claims| {
            let mut depot = Depot { slots, taken, ..Depot::new(1) };
            depot.validate(&Frames::<Hosted>::new(), 0, has_claims).is_ok()
        };
        assert!(is_sound(5, 5, false) && is_sound(5, 4, true));
        assert!(!is_sound(5, 4, false) && !is_sound(5, 6, true));
    }
}
