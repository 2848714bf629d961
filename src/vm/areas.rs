//! Which addresses are taken, by whom, and which are on their way back.
//!
//! ```text
//! reserved   |  . . .  | guard | mapped . . . . . . |  . . .  |
//! used                 |----------------------------|
//! ```
//!
//! An area reserves only what it uses, until it is released. If it was the last in the reach of some
//! page table, it first grows over all of that reach, so that nobody maps there between the unlinking
//! of the table and the flush. So no page table lies wholly in a gap, where a huge page may go.

use core::mem;
use core::ops::Range;
use core::ptr::NonNull;

use super::lock::TrackedLock;
use super::runs::{NOT_AT_HAND, Runs};
use super::tables::{Unlinked, frames_in};
use super::tree::{Node, RangeTree};
use super::{SpaceStats, VmError};
use crate::paging::{Generation, PageSizes};
use crate::platform::Platform;
use crate::{Bytes, Cache, Misuse, MisuseKind, Object};

/// The largest frame.
#[cfg(feature = "debug")]
const GRAIN: usize = 64 << 10;

/// Who has an area.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Owner {
    Block,
    Code,
    /// The heap, which has fallen back.
    Heap,
    Stack {
        name: &'static str,
        id: u64,
    },
    Mapping,
    /// It is being built, lies in a cache, or is on its way out.
    #[default]
    Nobody,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Area {
    pub(super) owner: Owner,
    /// The bytes that the owner was given.
    pub(super) given: Range<usize>,
    pub(super) used: Range<usize>,
    pub(super) mapped: Range<usize>,
}

impl Area {
    /// Unmapped addresses from `used.start`, with room for pages from `body`.
    const fn vacant(used: Range<usize>, body: usize) -> Self {
        Self { owner: Owner::Nobody, given: body..body, used, mapped: body..body }
    }

    /// The address by which the area is found again.
    pub(super) const fn key(&self) -> usize {
        self.used.start
    }
}

/// What is kept of an area. All but the first two fields are for its way out.
#[derive(Default)]
pub(super) struct Entry {
    area: Area,
    runs: Runs,
    tables: Unlinked,
    /// The flush that it waits for.
    generation: Generation,
    /// The key of the next area in the backlog, or among those that wait.
    next: Option<usize>,
    /// The parity of the epoch in which it was retired.
    epoch: u8,
    had_pages: bool,
}

/// A copy of the record of an area that nobody owns, for the one CPU that is taking it down.
pub(super) struct Retired {
    pub(super) area: Area,
    pub(super) reserved: Range<usize>,
}

/// Where the pages of a new area may start: `phase` above a multiple of `align`.
#[derive(Clone, Copy)]
pub(super) struct Alignment {
    pub(super) align: usize,
    pub(super) phase: usize,
}

pub(super) type Records<P> = Cache<Node<Entry>, P>;
pub(super) type Record<P> = Object<Node<Entry>, P>;

/// Counts retired areas so that a caller can wait for all that were retired before it asked, and for
/// hardly any later one. An epoch ends only when the one before it has no area left.
#[derive(Default)]
struct Transit {
    epoch: u64,
    /// By the parity of their epochs.
    areas: [usize; 2],
    /// How many that had pages have ever been released. A refused request leaves one that had none.
    released: usize,
}

struct State {
    tree: RangeTree<Entry>,
    /// The first of the retired areas that are still to be unmapped.
    backlog: Option<usize>,
    /// The first and the last of the unmapped areas that wait for a flush.
    waiting: Option<(usize, usize)>,
    transit: Transit,
    latest: Generation,

    reserved: usize,
    unflushed: usize,
    flushes: u64,
    /// Where the last gap that was used ends.
    #[cfg(feature = "debug")]
    rover: usize,
}

impl State {
    /// The start of a gap of at least `size` bytes: the lowest. The `debug` feature first tries to go round the upper half of
    /// the space, so that a stale pointer meets an unmapped page for as long as can be.
    fn gap(&mut self, size: usize) -> Option<usize> {
        #[cfg(feature = "debug")]
        for _ in 0..8 {
            let middle = self.tree.bounds().end - self.tree.bounds().len() / 2 / GRAIN * GRAIN;
            let at = self.rover.max(middle);
            if self.tree.gap_at(at).is_some_and(|gap| gap.end - at >= size) {
                self.rover = at + size;
                return Some(at);
            }
            self.rover = self.tree.first_in(at..usize::MAX).map_or(0, |(taken, _)| taken.end);
        }
        self.tree.first_gap(size)
    }

    fn insert(&mut self, node: &'static mut Node<Entry>, range: Range<usize>) {
        self.reserved += range.len();
        node.range = range;
        self.tree.insert(node);
    }

    fn remove(&mut self, key: usize) -> Option<&'static mut Node<Entry>> {
        let node = self.tree.remove(key)?;
        self.reserved -= node.range.len();
        Some(node)
    }

    fn entry(&mut self, key: usize) -> &mut Entry {
        self.tree.get(key).expect("whoever has an area's key keeps it in the tree").1
    }

    fn owned_at(&mut self, pointer: usize, suits: fn(Owner) -> bool) -> Result<&mut Area, Misuse> {
        let is_inside = self.tree.bounds().contains(&pointer);
        let kind = match self.tree.get(pointer).map(|(_, it)| &mut it.area) {
            None if !is_inside => MisuseKind::Foreign,
            None | Some(Area { owner: Owner::Nobody, .. }) => MisuseKind::Double,
            Some(area) if !suits(area.owner) => MisuseKind::Foreign,
            Some(area) if area.given.start != pointer => MisuseKind::Interior,
            Some(area) => return Ok(area),
        };
        Err(kind.at(pointer as u64))
    }

    /// Moves the end of an area's addresses.
    fn set_end(&mut self, key: usize, end: usize) {
        if let Some(node) = self.remove(key) {
            node.value.area.used.end = end;
            self.insert(node, key..end);
        }
    }
}

/// Every method takes time logarithmic in the number of areas.
///
/// Pages are unmapped and frames freed on the word of these records. So only the one who *has* an area
/// changes its record: whoever reserved it, owns it, or took it from a cache or a list.
pub(super) struct Areas<P: Platform> {
    state: TrackedLock<State, P>,
    records: &'static Records<P>,
}

impl<P: Platform> Areas<P> {
    pub(super) fn new(bounds: Range<usize>, records: &'static Records<P>) -> Self {
        let state = State {
            tree: RangeTree::new(bounds),
            backlog: None,
            waiting: None,
            transit: Transit::default(),
            latest: Generation::PAST,

            reserved: 0,
            unflushed: 0,
            flushes: 0,
            #[cfg(feature = "debug")]
            rover: 0,
        };
        Self { state: TrackedLock::new(state), records }
    }

    #[inline(never)]
    pub(super) fn new_record(&self) -> Result<Record<P>, VmError> {
        self.records.alloc_at_hand(Node::new(Entry::default())).ok_or(NOT_AT_HAND)
    }

    fn lend(record: Record<P>, area: Area) -> &'static mut Node<Entry> {
        // SAFETY: the object is given up, and only `release` takes it back, out of the tree.
        let node = unsafe { Object::into_raw(record).as_mut() };
        node.value.area = area;
        node
    }

    /// Reserves `guard` bytes and `size` above them, at the first of `choices` that has room.
    ///
    /// A search asks for a gap that is long enough wherever it starts, which keeps it logarithmic.
    pub(super) fn reserve(
        &self,
        record: Record<P>,
        guard: usize,
        size: usize,
        choices: impl Iterator<Item = Alignment>,
    ) -> Result<Area, VmError> {
        let mut record = Some(record);
        self.state.with(|state| {
            let mut places = choices.filter_map(|Alignment { align, phase }| {
                let longest = size.checked_add(align)?.checked_add(guard - P::FRAME_SIZE)?;
                let lowest = state.gap(longest)? + guard;
                Some(lowest + (phase.wrapping_sub(lowest) & (align - 1)))
            });
            let Some((body, record)) = places.next().and_then(|at| Some((at, record.take()?)))
            else {
                let asked = Bytes::of(size) + Bytes::of(guard);
                let largest = Bytes::of(state.tree.widest_gap());
                return Err(VmError::NoAddresses { asked, largest });
            };
            let area = Area::vacant(body - guard..body + size, body);
            state.insert(Self::lend(record, area.clone()), area.used.clone());
            Ok(area)
        })
    }

    /// Takes an area's runs out of its record, until [`store`](Self::store).
    ///
    /// # Safety
    ///
    /// The caller has the area.
    pub(super) unsafe fn take_runs(&self, area: &Area) -> Runs {
        self.state.with(|state| mem::take(&mut state.entry(area.key()).runs))
    }

    /// Writes back a copy of a record that the caller has changed. The record holds no runs.
    ///
    /// # Safety
    ///
    /// The caller has the area, and the copy is true of it. Nothing but its pages reaches the runs.
    #[inline(never)]
    pub(super) unsafe fn store(&self, area: &Area, runs: Runs) {
        self.state.with(|state| {
            let entry = state.entry(area.key());
            (entry.area, entry.runs) = (area.clone(), runs);
        });
    }

    /// Gives a cached area to `owner`.
    ///
    /// # Safety
    ///
    /// The caller has the area.
    pub(super) unsafe fn claim(&self, key: usize, owner: Owner) -> Area {
        self.state.with(|state| {
            let area = &mut state.entry(key).area;
            area.owner = owner;
            area.clone()
        })
    }

    /// The area that holds `address`; `None` also if some CPU stays inside one of these methods.
    pub(super) fn find(&self, address: usize) -> Option<Area> {
        self.state.try_with(|state| state.tree.get(address).map(|(_, it)| it.area.clone()))?
    }

    /// The record of the area whose owner was given `pointer`, if `suits` accepts that owner.
    #[inline(never)]
    pub(super) fn owned_at(
        &self,
        pointer: usize,
        suits: fn(Owner) -> bool,
    ) -> Result<Area, Misuse> {
        self.state.with(|state| state.owned_at(pointer, suits).cloned())
    }

    /// As `owned_at`, and takes the area from that owner.
    ///
    /// # Safety
    ///
    /// If there is such an area, the caller is its owner.
    pub(super) unsafe fn disown(
        &self,
        pointer: usize,
        suits: fn(Owner) -> bool,
    ) -> Result<Area, Misuse> {
        self.state.with(|state| {
            let area = state.owned_at(pointer, suits)?;
            Ok(Area { owner: mem::take(&mut area.owner), ..area.clone() })
        })
    }

    /// Whether the addresses from an area's end up to `end` are free just now.
    pub(super) fn has_room(&self, area: &Area, end: usize) -> bool {
        self.state.with(|state| state.tree.gap_at(area.used.end).is_some_and(|it| end <= it.end))
    }

    /// Extends an area's addresses up to `end`, if they are free.
    ///
    /// # Safety
    ///
    /// The caller has the area.
    pub(super) unsafe fn extend(&self, area: &mut Area, end: usize) -> bool {
        self.state.with(|state| {
            let has_room = state.tree.gap_at(area.used.end).is_some_and(|gap| end <= gap.end);
            if has_room {
                area.used.end = end;
                state.set_end(area.key(), end);
            }
            has_room
        })
    }

    /// Makes the addresses from `at`, where no page is cut, an area of their own.
    ///
    /// # Safety
    ///
    /// The caller has the area.
    #[inline(never)]
    pub(super) unsafe fn split(&self, area: &mut Area, at: usize, record: Record<P>) -> Area {
        debug_assert!(area.mapped.start < at && at <= area.mapped.end && at < area.used.end);
        let tail = Area { mapped: at..area.mapped.end, ..Area::vacant(at..area.used.end, at) };
        (area.used.end, area.mapped.end) = (at, at);
        self.state.with(|state| {
            state.set_end(area.key(), at);
            state.insert(Self::lend(record, tail.clone()), tail.used.clone());
        });
        tail
    }

    pub(super) fn stats(&self) -> SpaceStats {
        self.state.with(|state| SpaceStats {
            mappings: state.tree.count() as u64,
            reserved: Bytes::of(state.reserved),
            largest_free: Bytes::of(state.tree.widest_gap()),
            awaiting_flush: frames_in::<P>(Bytes::of(state.unflushed)),
            flushes: state.flushes,
        })
    }
}

/// The way out: retired, perhaps in the backlog, unmapped and waiting, flushed, released.
impl<P: Platform> Areas<P> {
    /// # Safety
    ///
    /// The caller has the area, whose record is true, and nothing uses its pages. It unmaps the result.
    pub(super) unsafe fn retire(&self, key: usize) -> Retired {
        self.state.with(|state| {
            let epoch = (state.transit.epoch % 2) as u8;
            state.transit.areas[usize::from(epoch)] += 1;
            let entry = state.entry(key);
            (entry.area.owner, entry.epoch) = (Owner::Nobody, epoch);
            entry.had_pages = !entry.area.mapped.is_empty();
            Retired { area: entry.area.clone(), reserved: entry.area.used.clone() }
        })
    }

    /// Retires an area, and leaves its unmapping to the next CPU that can take the page-table lock.
    ///
    /// # Safety
    ///
    /// The caller has the area, whose record is true, and nothing uses its pages.
    pub(super) unsafe fn put_off(&self, key: usize) {
        // SAFETY: the area is given up, and whoever takes it from the backlog unmaps it.
        unsafe { self.retire(key) };
        self.state.with(|state| state.entry(key).next = state.backlog.replace(key));
    }

    pub(super) fn pop_backlog(&self) -> Option<Retired> {
        self.state.with(|state| {
            let (reserved, entry) = state.tree.get(state.backlog?)?;
            state.backlog = entry.next;
            Some(Retired { area: entry.area.clone(), reserved })
        })
    }

    /// Lists an unmapped area until `flush` is done, which is `None` if it needed none.
    ///
    /// # Safety
    ///
    /// The flush covers the area's pages and `tables`.
    pub(super) unsafe fn await_flush(
        &self,
        Retired { area, .. }: Retired,
        tables: Unlinked,
        flush: Option<Generation>,
    ) {
        let (key, generation) = (area.key(), flush.unwrap_or(Generation::PAST));
        self.state.with(|state| {
            let (next, ends) = match state.waiting {
                None => (None, (key, key)),
                Some((first, last)) if generation == Generation::PAST => (Some(first), (key, last)),
                Some((first, last)) => {
                    state.entry(last).next = Some(key);
                    (None, (first, key))
                }
            };
            let entry = state.entry(key);
            (entry.tables, entry.generation, entry.next) = (tables, generation, next);
            (state.waiting, state.latest) = (Some(ends), state.latest.max(generation));
            state.unflushed += area.mapped.len();
            state.flushes += u64::from(flush.is_some());
        });
    }

    /// The latest flush that an area has waited for.
    pub(super) fn latest_flush(&self) -> Generation {
        self.state.with(|state| state.latest)
    }

    /// Gives the caller the first area that waits, if its flush is `done`: its key, and what it held.
    pub(super) fn pop_flushed(&self, done: Generation) -> Option<(usize, Runs, Unlinked)> {
        self.state.with(|state| {
            let (key, last) = state.waiting?;
            let (_, entry) = state.tree.get(key).filter(|(_, it)| it.generation <= done)?;
            state.waiting = entry.next.map(|next| (next, last));
            state.unflushed -= mem::take(&mut entry.area.mapped).len();
            Some((key, mem::take(&mut entry.runs), mem::take(&mut entry.tables)))
        })
    }

    /// Frees the addresses of an area. It goes to the backlog instead if that leaves page tables to
    /// unlink, whose reaches are among `levels`.
    ///
    /// # Safety
    ///
    /// The key is from [`pop_flushed`](Self::pop_flushed).
    pub(super) unsafe fn release(&self, key: usize, levels: PageSizes) {
        let node = self.state.with(|state| {
            let node = state.remove(key)?;
            let (old, gap) = (node.range.clone(), state.tree.gap_at(key)?);
            let mut new = old.clone();
            for reach in table_reaches(levels) {
                for address in [old.start, old.end - 1] {
                    let (first, last) = (address & !(reach - 1), address | (reach - 1));
                    if gap.start <= first && last < gap.end {
                        new = new.start.min(first)..new.end.max(last + 1);
                    }
                }
            }
            if new == old {
                state.transit.areas[usize::from(node.value.epoch)] -= 1;
                state.transit.released =
                    state.transit.released.wrapping_add(node.value.had_pages.into());
                return Some(node);
            }
            node.value.next = state.backlog.replace(key);
            state.insert(node, new);
            None
        });
        // SAFETY: `lend` made the reference from such an object, and the tree has given it back.
        drop(node.map(|node| unsafe { self.records.object_from_raw(NonNull::from(node)) }));
    }

    /// Changes whenever an area that had pages is released.
    #[inline(never)]
    pub(super) fn releases(&self) -> usize {
        self.state.with(|state| state.transit.released)
    }

    pub(super) fn epoch(&self) -> u64 {
        self.state.with(|state| state.transit.epoch)
    }

    /// Whether every area that was retired in `epoch` or earlier has been released.
    pub(super) fn has_released(&self, epoch: u64) -> bool {
        self.state.with(|State { transit, .. }| {
            while transit.epoch < epoch + 2 && transit.areas[(!transit.epoch % 2) as usize] == 0 {
                transit.epoch += 1;
            }
            transit.epoch >= epoch + 2
        })
    }
}

/// The bytes that one page table reaches, from the lowest level up. The tables that hang from the
/// top level are left out: kernels copy that level into every address space, so they must stay.
pub(super) fn table_reaches(levels: PageSizes) -> impl Iterator<Item = usize> {
    let top = levels.iter().next().unwrap_or_default();
    (levels.base().get().ilog2() + 1..top.get().ilog2().min(usize::BITS))
        .map(|shift| 1_usize << shift)
        .filter(move |&size| levels.contains(Bytes::of(size)))
}
