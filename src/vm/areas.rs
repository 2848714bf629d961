//! Which addresses are taken, and by whom.
//!
//! ```text
//! reserved   |  . . .  | guard | mapped . . . . . . |  . . .  |
//! used                 |----------------------------|
//! ```
//!
//! An area reserves only what it uses, until it is released. If it was the last in the reach of some
//! page table, it first grows over all of that reach, so that nobody maps there between the unlinking
//! of the table and the flush. So no page table lies wholly in a gap, where a huge page may go.

use core::ops::Range;
use core::ptr::NonNull;

use super::lock::TrackedLock;
use super::tree::{Node, RangeTree};
use super::{SpaceStats, VmError};
use crate::paging::PageSizes;
use crate::platform::Platform;
use crate::{Bytes, Cache, MisuseKind, Object};

/// Who has an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// `largest_page` is the largest that it may contain.
    Block {
        largest_page: usize,
    },
    Stack {
        name: &'static str,
        id: u64,
    },
    Mapping,
    /// It is being built, lies in a cache, or is on its way out.
    Nobody,
}

#[derive(Clone, Debug)]
pub(super) struct Area {
    pub(super) owner: Owner,
    /// The bytes that the owner was given.
    pub(super) given: Range<usize>,
    pub(super) used: Range<usize>,
    pub(super) mapped: Range<usize>,
    /// The pages from this address on hold their frames; those below borrow them.
    pub(super) owns_from: usize,
    /// The next area of the backlog.
    next: Option<usize>,
}

impl Area {
    /// Unmapped addresses from `used.start`, with room for pages from `body`.
    const fn vacant(used: Range<usize>, body: usize) -> Self {
        let (given, mapped) = (body..body, body..body);
        Self { owner: Owner::Nobody, given, used, mapped, owns_from: body, next: None }
    }

    /// The address by which the area is found again.
    pub(super) const fn key(&self) -> usize {
        self.used.start
    }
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

pub(super) type Records<P> = Cache<Node<Area>, P>;
pub(super) type Record<P> = Object<Node<Area>, P>;

struct State {
    tree: RangeTree<Area>,
    /// The first of the retired areas that are still to be unmapped.
    backlog: Option<usize>,
    count: u64,
    reserved: usize,
}

impl State {
    fn insert(&mut self, node: &'static mut Node<Area>, range: Range<usize>) {
        (self.count, self.reserved) = (self.count + 1, self.reserved + range.len());
        node.range = range;
        self.tree.insert(node);
    }

    fn remove(&mut self, key: usize) -> Option<&'static mut Node<Area>> {
        let node = self.tree.remove(key)?;
        (self.count, self.reserved) = (self.count - 1, self.reserved - node.range.len());
        Some(node)
    }

    /// Moves the end of an area's addresses.
    fn set_end(&mut self, key: usize, end: usize) {
        if let Some(node) = self.remove(key) {
            node.value.used.end = end;
            self.insert(node, key..end);
        }
    }
}

/// Every method takes time logarithmic in the number of areas.
///
/// Pages are unmapped and frames freed on the word of these records. So only the one who *has* an area
/// changes its record: whoever reserved it, owns it, or took it from a cache or the backlog.
pub(super) struct Areas<P: Platform> {
    state: TrackedLock<State, P>,
    records: &'static Records<P>,
}

impl<P: Platform> Areas<P> {
    pub(super) const fn new(bounds: Range<usize>, records: &'static Records<P>) -> Self {
        let state = State { tree: RangeTree::new(bounds), backlog: None, count: 0, reserved: 0 };
        Self { state: TrackedLock::new(state), records }
    }

    pub(super) fn new_record(&self) -> Result<Record<P>, VmError> {
        self.records.alloc(Node::new(Area::vacant(0..0, 0))).map_err(|_| VmError::NoRecord)
    }

    fn lend(record: Record<P>, area: Area) -> &'static mut Node<Area> {
        // SAFETY: the object is given up, and only `release` takes it back, out of the tree.
        let node = unsafe { Object::into_raw(record).as_mut() };
        node.value = area;
        node
    }

    /// Reserves a guard page and `size` bytes above it, at the first of `choices` that has room.
    ///
    /// A search asks for a gap that is long enough wherever it starts, which keeps it logarithmic.
    pub(super) fn reserve(
        &self,
        size: usize,
        choices: impl Iterator<Item = Alignment>,
    ) -> Result<Area, VmError> {
        let mut record = Some(self.new_record()?);
        self.state.with(|state| {
            let mut places = choices.filter_map(|Alignment { align, phase }| {
                let lowest = state.tree.first_gap(size.checked_add(align)?)? + P::FRAME_SIZE;
                Some(lowest + (phase.wrapping_sub(lowest) & (align - 1)))
            });
            let Some((body, record)) = places.next().and_then(|at| Some((at, record.take()?)))
            else {
                let asked = Bytes::of(size) + Bytes::of(P::FRAME_SIZE);
                let largest = Bytes::of(state.tree.widest_gap());
                return Err(VmError::NoAddresses { asked, largest });
            };
            let area = Area::vacant(body - P::FRAME_SIZE..body + size, body);
            state.insert(Self::lend(record, area.clone()), area.used.clone());
            Ok(area)
        })
    }

    /// Writes back a copy of a record that the caller has changed.
    ///
    /// # Safety
    ///
    /// The caller has the area, and the copy is true of it.
    pub(super) unsafe fn store(&self, area: &Area) {
        self.state.with(|state| {
            if let Some((_, record)) = state.tree.get(area.key()) {
                *record = area.clone();
            }
        });
    }

    /// Gives a cached area to `owner`.
    ///
    /// # Safety
    ///
    /// The caller has the area.
    pub(super) unsafe fn claim(&self, key: usize, owner: Owner) -> Option<Area> {
        self.state.with(|state| {
            let (_, area) = state.tree.get(key)?;
            area.owner = owner;
            Some(area.clone())
        })
    }

    /// The area that holds `address`; `None` also if some CPU stays inside one of these methods.
    pub(super) fn find(&self, address: usize) -> Option<Area> {
        self.state.try_with(|state| state.tree.get(address).map(|(_, area)| area.clone()))?
    }

    /// Runs `work` on the area whose owner was given `pointer`, and `size` bytes if that is known.
    ///
    /// # Safety
    ///
    /// `work` changes the record only if the caller has the area.
    pub(super) unsafe fn with_owned<R>(
        &self,
        pointer: usize,
        size: Option<usize>,
        work: impl FnOnce(&mut Area) -> R,
    ) -> Result<R, MisuseKind> {
        self.state.with(|state| match state.tree.get(pointer) {
            None | Some((_, Area { owner: Owner::Nobody, .. })) => Err(MisuseKind::Double),
            Some((_, area)) if area.given.start != pointer => Err(MisuseKind::Interior),
            Some((_, area)) if size.is_some_and(|size| size != area.given.len()) => {
                Err(MisuseKind::WrongSize)
            }
            Some((_, area)) => Ok(work(area)),
        })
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

    /// Leaves an area that nobody owns to the next CPU that can take it down.
    ///
    /// # Safety
    ///
    /// The caller has the area and gives it up. The copy is true of it, and nothing uses its pages.
    pub(super) unsafe fn push_backlog(&self, area: &Area) {
        self.state.with(|state| {
            if let Some((_, record)) = state.tree.get(area.key()) {
                *record = Area { next: state.backlog.replace(area.key()), ..area.clone() };
            }
        });
    }

    pub(super) fn pop_backlog(&self) -> Option<Retired> {
        self.state.with(|state| {
            let (reserved, area) = state.tree.get(state.backlog?)?;
            state.backlog = area.next;
            Some(Retired { area: area.clone(), reserved })
        })
    }

    /// Frees the addresses of an area that is unmapped and flushed. Returns `false` if it went on
    /// the backlog instead, to unlink page tables, whose reaches are among `levels`.
    ///
    /// # Safety
    ///
    /// The caller has the area and gives it up. No TLB holds any of its pages.
    pub(super) unsafe fn release(&self, key: usize, levels: PageSizes) -> bool {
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
                return Some(node);
            }
            node.value.mapped = key..key;
            node.value.next = state.backlog.replace(key);
            state.insert(node, new);
            None
        });
        let Some(node) = node else { return false };
        // SAFETY: `lend` made the reference from such an object, and the tree has given it back.
        drop(unsafe { self.records.object_from_raw(NonNull::from(node)) });
        true
    }

    pub(super) fn stats(&self) -> SpaceStats {
        self.state.with(|state| SpaceStats {
            mappings: state.count,
            reserved: Bytes::of(state.reserved),
            largest_free: Bytes::of(state.tree.widest_gap()),
            ..SpaceStats::default()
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
