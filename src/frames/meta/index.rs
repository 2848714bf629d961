//! The one address lookup: from a frame to its section, without a lock.
//!
//! A small table cuts the span of RAM into equal slots, and names the section that covers most of each.
//! That answers nearly every lookup in constant time, with no branch on which side of a hole the frame
//! lies. The rest search a skip list of all sections, in logarithmic time.
//!
//! On a machine with no large hole, every slot names the same section. The table is then left out, so that
//! the CPU can read that section while it still waits for the address.

use core::ptr::NonNull;
use core::{iter, slice};

use super::block::BLOCK;
use super::link::{Link, Moved};
use super::section::{LEVELS, Section};
use crate::base::extent::{Extent, Frame};
use crate::sync::{AtomicU32, Ordering};

const SLOTS: usize = if cfg!(target_pointer_width = "64") { 32 } else { 4 };
/// A board runs its instructions in order, and would gain nothing.
const HAS_SOLE: bool = cfg!(target_pointer_width = "64");

/// Sections are only ever added, by one CPU at a time. Others may read meanwhile.
#[repr(C)]
pub(super) struct SectionIndex {
    /// A slot is `1 << shift` frames wide.
    shift: AtomicU32,
    count: AtomicU32,
    /// The section in all the slots that have one, if there is just one.
    sole: Link<Section>,
    slots: [Link<Section>; SLOTS],
    first: [Link<Section>; LEVELS],
    /// The highest section that another one follows with no hole; and the highest for which that seam lies
    /// inside a block.
    last_seams: [Link<Section>; 2],
}

impl SectionIndex {
    pub(super) const fn new() -> Self {
        Self {
            shift: AtomicU32::new(0),
            count: AtomicU32::new(0),
            sole: Link::none(),
            slots: [const { Link::none() }; SLOTS],
            first: [const { Link::none() }; LEVELS],
            last_seams: [const { Link::none() }; 2],
        }
    }

    /// The section that `frame` is most likely to be in. The caller checks.
    #[inline(always)]
    pub(super) fn likely(&self, frame: Frame) -> Option<&Section> {
        if HAS_SOLE && let Some(sole) = self.sole.get() {
            return Some(sole);
        }
        self.slots[frame.0.wrapping_shr(self.shift.load(Ordering::Relaxed)) as usize % SLOTS].get()
    }

    /// The lowest section that ends after `frame`.
    #[inline]
    pub(super) fn from(&self, frame: Frame) -> Option<&Section> {
        self.likely(frame).filter(|it| it.contains(frame)).or_else(|| self.search(frame))
    }

    #[inline(never)]
    fn search(&self, frame: Frame) -> Option<&Section> {
        let (mut links, mut found) = (&self.first, None);
        for level in (0..LEVELS).rev() {
            found = links[level].get();
            while let Some(before) = found.filter(|it| it.extent().end <= frame) {
                (links, found) = (&before.next, before.next[level].get());
            }
        }
        found
    }

    /// The last section that ends at or before `frame`, on the list of `level`.
    fn before(&self, frame: Frame, level: usize) -> Option<NonNull<Section>> {
        // SAFETY: as in `Link::get`.
        let section = |it: NonNull<Section>| unsafe { it.as_ref() };
        let (mut links, mut last) = (&self.first, None);
        for level in (level..LEVELS).rev() {
            while let Some(next) =
                links[level].raw().filter(|&it| section(it).extent().end <= frame)
            {
                (links, last) = (&section(next).next, Some(next));
            }
        }
        last
    }

    /// The highest section that starts below `frame`.
    pub(super) fn below(&self, frame: Frame) -> Option<&Section> {
        let last = Frame(frame.0.checked_sub(1)?);
        // SAFETY: as in `Link::get`.
        let before = || Some(unsafe { self.before(frame, 0)?.as_ref() });
        self.from(last).filter(|it| it.contains(last)).or_else(before)
    }

    /// The frames at which one section ends and the next begins, in ascending order. With `mid_block`,
    /// those at a block boundary may be left out.
    pub(super) fn seams(&self, mid_block: bool) -> impl Iterator<Item = Frame> {
        let last =
            self.last_seams[usize::from(mid_block)].get().map_or(Frame(0), |it| it.extent().end);
        let sections =
            self.first[0].chain(|it| &it.next[0]).take_while(move |it| it.extent().end <= last);
        sections.filter_map(Self::seam_after)
    }

    fn seam_after(section: &Section) -> Option<Frame> {
        let end = section.extent().end;
        section.next[0].get().filter(|next| next.extent().start == end).map(|_| end)
    }

    /// # Safety
    ///
    /// The section is written, overlaps no other, and lasts as long as the index. Nothing else is adding
    /// one.
    pub(super) unsafe fn insert(&self, new: NonNull<Section>) {
        let count = self.count.load(Ordering::Relaxed) + 1;
        self.count.store(count, Ordering::Relaxed);
        // Multiples of the golden ratio are spread evenly, so each level gets a quarter of the one below,
        // in whatever order RAM is added.
        let height = (count.wrapping_mul(0x9e37_79b9).leading_zeros() as usize / 2).min(LEVELS - 1);
        // SAFETY: the caller's promise. On each level, the new section's link is set before one leads to it.
        unsafe {
            let section = new.as_ref();
            for level in 0..=height {
                let before = self.before(section.extent().start, level);
                let link = &before.map_or(&self.first, |it| &it.as_ref().next)[level];
                section.next[level].set(link.raw());
                link.set(Some(new));
            }
            for lower in self.before(section.extent().start, 0).into_iter().chain([new]) {
                let Some(seam) = Self::seam_after(lower.as_ref()) else { continue };
                for last in &self.last_seams[..if seam.0 % BLOCK == 0 { 1 } else { 2 }] {
                    if last.get().is_none_or(|it| it.extent().end < seam) {
                        last.set(Some(lower));
                    }
                }
            }
            self.fill_slots(new);
        }
    }

    /// Offers the slots to a new section, or to all sections if the slots have to get wider.
    ///
    /// # Safety
    ///
    /// `new` is in the index.
    unsafe fn fill_slots(&self, new: NonNull<Section>) {
        // SAFETY: every pointer here is to a section in the index.
        let section = |it: NonNull<Section>| unsafe { it.as_ref() };
        let ends = self.first[0].raw().zip(self.before(Frame::END, 0));
        let span =
            ends.map_or(0, |(low, high)| section(high).extent().end - section(low).extent().start);
        let shift = span.div_ceil(SLOTS as u64 / 2).next_power_of_two().trailing_zeros();
        let widened = shift != self.shift.load(Ordering::Relaxed);
        self.shift.store(shift, Ordering::Relaxed);
        if HAS_SOLE && widened {
            // SAFETY: these lead nowhere. A lookup that meets one meanwhile searches.
            self.slots.iter().for_each(|slot| unsafe { slot.set(None) });
        }
        let first = if widened { self.first[0].raw() } else { Some(new) };
        for offered in iter::successors(first, |&it| section(it).next[0].raw().filter(|_| widened))
        {
            let extent = section(offered).extent();
            for number in extent.start.0 >> shift..=(extent.end.0 - 1) >> shift {
                let (slot, frames) = (
                    &self.slots[number as usize % SLOTS],
                    Extent::at(Frame(number << shift), 1 << shift),
                );
                if extent.clip(frames).len()
                    > slot.get().map_or(0, |it| it.extent().clip(frames).len())
                {
                    // SAFETY: as above.
                    unsafe { slot.set(Some(offered)) };
                }
            }
        }
        if HAS_SOLE {
            let mut named = self.slots.iter().filter_map(Link::raw);
            // SAFETY: as above.
            unsafe { self.sole.set(named.next().filter(|&first| named.all(|it| it == first))) };
        }
    }

    fn links(&self) -> [&[Link<Section>]; 4] {
        [slice::from_ref(&self.sole), &self.slots, &self.first, &self.last_seams]
    }

    /// # Safety
    ///
    /// This index is empty, and the sections of `other` last as long as it does.
    pub(super) unsafe fn copy_from(&self, other: &Self) {
        self.shift.store(other.shift.load(Ordering::Relaxed), Ordering::Relaxed);
        self.count.store(other.count.load(Ordering::Relaxed), Ordering::Relaxed);
        for (own, other) in self.links().iter().zip(&other.links()) {
            // SAFETY: the caller's promise.
            own.iter().zip(*other).for_each(|(own, other)| unsafe { own.set(other.raw()) });
        }
    }

    /// # Safety
    ///
    /// `moved` is right, and nothing else uses the sections.
    pub(super) unsafe fn relocate(&mut self, moved: Moved<'_>) {
        // SAFETY: the caller's promise. Each pointer is relocated once, before it is followed.
        unsafe {
            self.links().into_iter().flatten().for_each(|link| _ = link.relocate(moved));
            let mut next = self.first[0].raw();
            while let Some(section) = next {
                Section::relocate(section, moved);
                next = section.as_ref().next[0].raw();
            }
        }
    }
}
