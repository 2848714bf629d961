//! Page faults, and the kernel's copies, which take the same steps.
//!
//! ```text
//! examine   under the gate: is the access allowed, and what does the entry lack?
//! supply    with no lock held: a zeroed page, a frame for a copy, an object's page, tables
//! commit    under the gate: enter it, if neither its area nor the entry has changed. Otherwise start again
//! ```

use core::{fmt, mem};

use super::areas::Key;
use super::object::{Supplied, Viewed};
use super::record::{Record, State};
use crate::paging::{Attributes, Mmu, Rights, Stale, VirtAddr};
use crate::vm::gate::pause;
use crate::vm::ranges::editor::free_page;
use crate::vm::tables::Spares;
use crate::vm::walker::{Slot, publish};
use crate::{AllocError, Bytes, Frames, PhysAddr};

/// Why an access to a process's memory cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Fault {
    /// The address is in no area, as any of the kernel's is.
    Unmapped,
    /// The area does not allow the access. For a copy, also if it is a device's.
    Forbidden,
    /// There is no frame, or the process has as much memory as its [limit](super::Limits::memory) allows.
    OutOfMemory,
    /// The [pager](super::Pager) could not supply the page.
    Unavailable,
}

impl From<AllocError> for Fault {
    fn from(_: AllocError) -> Self {
        Self::OutOfMemory
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unmapped => "the address is not mapped",
            Self::Forbidden => "the mapping does not allow the access",
            Self::OutOfMemory => "out of memory, or at the process's limit",
            Self::Unavailable => "the pager could not supply the page",
        })
    }
}

impl core::error::Error for Fault {}

enum Need<P: Mmu> {
    Zeroes {
        may_be_huge: bool,
    },
    /// Of the page that the entry has.
    Copy,
    Split,
    /// `offset` is that of the small page. If the object's page `is_shared`, it may be written.
    Fetch {
        object: Viewed<P>,
        offset: u64,
        is_shared: bool,
        may_be_huge: bool,
    },
}

/// An entry as it was found.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub(super) slot: Slot<'static>,
    pub(super) entry: u64,
    version: u64,
    pub(super) area: Key,
    is_reachable: bool,
}

/// Memory that an entry is to map. If the entry is owned, this frees it unless it is entered.
struct Page<P: Mmu> {
    frames: &'static Frames<P>,
    memory: PhysAddr,
    owned_frames: u64,
    level: u32,
    entry: u64,
}

impl<P: Mmu> Drop for Page<P> {
    fn drop(&mut self) {
        if self.owned_frames > 0 {
            // SAFETY: it holds that reference, and was never mapped.
            unsafe { free_page(self.frames, self.memory, self.owned_frames) };
        }
    }
}

impl<P: Mmu> Record<P> {
    #[inline]
    pub(super) fn fault(&self, address: u64, access: Rights) -> Result<(), Fault> {
        loop {
            let Some(examined) =
                self.gate.brief(self.setup.space, |state| self.examine(state, address, access))
            else {
                // The holder may be a task that only a return from the handler lets run.
                pause(self.setup.space);
                return Ok(());
            };
            let (found, need) = examined?;
            let Some(need) = need else {
                self.forget_refusal(address, true);
                return Ok(());
            };
            if self.meet(need, found, address, access)? {
                if self.setup.format().caches_absence {
                    self.forget_refusal(address, found.slot.level > 0);
                }
                return Ok(());
            }
        }
    }

    /// This CPU may remember that the access was not allowed, or that a table on the way `was_absent`.
    #[inline(never)]
    fn forget_refusal(&self, address: u64, was_absent: bool) {
        let page = [VirtAddr::new(address & !(P::FRAME_SIZE as u64 - 1))];
        let is_more = was_absent && self.setup.format().caches_absence;
        P::flush_process(if is_more { Stale::AddressSpace } else { Stale::Pages(&page) });
    }

    /// Resolves any fault, and runs `work` on the page under a brief hold.
    pub(super) fn with_page<R>(
        &self,
        address: u64,
        access: Rights,
        mut work: impl FnMut(&Found) -> Result<R, Fault>,
    ) -> Result<R, Fault> {
        loop {
            let outcome = self.gate.brief(self.setup.space, |state| {
                match self.examine(state, address, access)? {
                    (found, None) => work(&found).map(Ok),
                    (found, Some(need)) => Ok(Err((found, need))),
                }
            });
            match outcome.transpose()? {
                Some(Ok(result)) => return Ok(result),
                Some(Err((found, need))) => _ = self.meet(need, found, address, access)?,
                None => pause(self.setup.space),
            }
        }
    }

    /// The byte at `address`, of the page that was `found`, if the kernel reaches it.
    pub(super) fn memory_at(&self, found: &Found, address: u64) -> Option<PhysAddr> {
        let page = self.setup.format().memory(found.entry, found.slot.level);
        Some(page + Bytes::new(address & (found.slot.size() - 1)))
            .filter(|&it| found.is_reachable && self.setup.reaches(it))
    }

    /// It needs nothing if the entry allows the access, perhaps only now.
    #[inline(always)]
    fn examine(
        &self,
        state: &mut State<P>,
        address: u64,
        access: Rights,
    ) -> Result<(Found, Option<Need<P>>), Fault> {
        let in_area = usize::try_from(address).ok().and_then(|it| state.areas.get(it));
        let ((range, area), format) = (in_area.ok_or(Fault::Unmapped)?, self.setup.format());
        if !area.rights.contains(access | Rights::READ) {
            return Err(Fault::Forbidden);
        }
        let slot = self.walker().descend(address, 0);
        let (entry, is_reachable) = (slot.get(), area.is_reachable());
        let mut found =
            Found { slot, entry, version: state.version, area: area.key(), is_reachable };
        let (huge, small) = (address & !(format.size(1) - 1), address & !(format.size(0) - 1));
        let limits = &state.limits;
        let fits_huge = || {
            slot.level > 0
                && limits.huge_pages
                && format.has_huge_pages()
                && range.start as u64 <= huge
                && huge + format.size(1) <= range.end as u64
        };
        let room = |frames| self.has_room(limits, frames).then_some(()).ok_or(Fault::OutOfMemory);
        let need = match &area.view {
            None if found.entry == 0 => {
                room(u64::from(slot.level) + 1)?;
                let may_be_huge =
                    fits_huge() && self.has_room(limits, u64::from(slot.level) + format.frames(1));
                Need::Zeroes { may_be_huge }
            }
            _ if found.entry != 0
                && (!access.contains(Rights::WRITE) || format.is_writable(found.entry)) =>
            {
                return Ok((found, None));
            }
            Some(view) if found.entry == 0 || (view.is_shared && view.object.is_paged()) => {
                let (offset, is_shared) = (small.wrapping_add(view.bias), view.is_shared);
                let given = view.object.given(offset);
                room(u64::from(slot.level) + u64::from(found.entry == 0 && given.is_none()))?;
                let may_be_huge =
                    fits_huge() && given.is_some_and(|it| (it.get() ^ small) % format.size(1) == 0);
                Need::Fetch { object: view.object.clone(), offset, is_shared, may_be_huge }
            }
            _ if area.is_shared() || self.is_alone(&found) => {
                found.entry = format.with_write(found.entry, true);
                // SAFETY: the gate is held, the area may be written, and nobody else has a private view of the page.
                unsafe { slot.set(found.entry) };
                publish();
                return Ok((found, None));
            }
            _ => {
                room(u64::from(slot.level > 0 || found.entry & format.owned == 0))?;
                if slot.level > 0 { Need::Split } else { Need::Copy }
            }
        };
        Ok((found, Some(need)))
    }

    #[inline(never)]
    fn is_alone(&self, found: &Found) -> bool {
        found.entry & self.setup.format().owned != 0
            && self.shared_frames(found.entry, found.slot.level).next().is_none()
    }

    /// Returns whether the access can be made now.
    #[inline(always)]
    fn meet(
        &self,
        need: Need<P>,
        found: Found,
        address: u64,
        access: Rights,
    ) -> Result<bool, Fault> {
        let Need::Zeroes { may_be_huge } = need else {
            return self.meet_other(need, &found, address, access);
        };
        let (memory, level) = match may_be_huge.then(|| self.setup.huge_zeroes()).flatten() {
            Some(memory) => (memory, 1),
            None => (self.setup.private_zeroes()?, 0),
        };
        let page = self.page(memory, level, Attributes::new(found.area.rights), true);
        self.enter(&found, address, page)
    }

    #[inline(never)]
    fn meet_other(
        &self,
        need: Need<P>,
        found: &Found,
        address: u64,
        access: Rights,
    ) -> Result<bool, Fault> {
        let (writes, rights) = (access.contains(Rights::WRITE), found.area.rights);
        match need {
            Need::Fetch { object, offset, is_shared, may_be_huge } => {
                let may_write = is_shared && (writes || !object.is_paged());
                let attributes =
                    Attributes::new(if may_write { rights } else { rights - Rights::WRITE });
                let page = match object.page(offset, is_shared && writes)? {
                    Supplied::Counted(run) => self.page(run.into_raw(), 0, attributes, true),
                    Supplied::Given(memory, memory_type) => {
                        let level = u32::from(may_be_huge);
                        let start =
                            PhysAddr::new(memory.get() & !(self.setup.format().size(level) - 1));
                        self.page(start, level, attributes.memory_type(memory_type), false)
                    }
                };
                let is_entered = if found.entry == 0 {
                    self.enter(found, address, page)?
                } else {
                    self.exchange(found, address, page, false)
                };
                Ok(is_entered && (may_write || !writes))
            }
            Need::Split => {
                let mut spare = Spares::new(self.setup.frames);
                spare.fill(1)?;
                // SAFETY: the table is spare, and an access to a hidden page waits for the gate. A huge page that is one
                // run has one holder.
                let split =
                    |slot, table| self.edit(|editor| unsafe { editor.split(slot, address, table) });
                self.commit(found, (address, 0), |_, slot| {
                    spare.tables.take().map(|it| split(slot, it)).is_some()
                });
                Ok(false)
            }
            _ => {
                let page = self.page(self.setup.private_frame()?, 0, Attributes::new(rights), true);
                Ok(self.exchange(found, address, page, true))
            }
        }
    }

    /// If it `is_owned`, the caller gives up a reference to the memory.
    #[inline]
    fn page(
        &self,
        memory: PhysAddr,
        level: u32,
        attributes: Attributes,
        is_owned: bool,
    ) -> Page<P> {
        let format = self.setup.format();
        let entry = format.page(memory, level, attributes.user())
            | if is_owned { format.owned } else { format.foreign };
        let owned_frames = if is_owned { format.frames(level) } else { 0 };
        Page { frames: self.setup.frames, memory, owned_frames, level, entry }
    }

    /// Runs `work` under the gate, if the page of that level at that address is as it was `found`.
    #[inline(always)]
    fn commit(
        &self,
        found: &Found,
        page: (u64, u32),
        mut work: impl FnMut(&mut State<P>, Slot<'static>) -> bool,
    ) -> bool {
        const LOOKS: u32 = 64;
        let mut work = |state: &mut State<P>| {
            let slot = if state.version == found.version {
                Some(found.slot)
            } else {
                self.find_again(state, found.area, found.slot.level, page)
            };
            slot.is_some_and(|slot| slot.get() == found.entry && work(state, slot))
        };
        // A holder that this CPU has interrupted never lets go, so the wait for one is bounded.
        (0..LOOKS).find_map(|look| {
            if look > 0 {
                pause(self.setup.space);
            }
            self.gate.brief(self.setup.space, &mut work)
        }) == Some(true)
    }

    /// The slot, if it still has its level and the page lies in an area like that. So a thread that keeps changing other
    /// areas cannot starve a fault.
    #[cold]
    fn find_again(
        &self,
        state: &mut State<P>,
        key: Key,
        slot_level: u32,
        (address, level): (u64, u32),
    ) -> Option<Slot<'static>> {
        let ((range, area), inside) =
            (state.areas.get(address as usize)?, self.setup.format().size(level) - 1);
        let is_covered =
            range.start as u64 <= address & !inside && address | inside < range.end as u64;
        Some(self.walker().descend(address, 0))
            .filter(|it| is_covered && area.key() == key && it.level == slot_level)
    }

    /// Puts `page` where there was none.
    #[inline(always)]
    fn enter(&self, found: &Found, address: u64, page: Page<P>) -> Result<bool, Fault> {
        let tables = found.slot.level - page.level;
        if found.area.rights.contains(Rights::EXECUTE) && found.is_reachable {
            self.sync_code(page.memory, self.setup.format().size(page.level));
        }
        let is_entered = if tables == 0 {
            self.commit(found, (address, page.level), |state, slot| {
                let has_room = self.has_room(&state.limits, page.owned_frames);
                if has_room {
                    publish();
                    // SAFETY: the slot is vacant, and its area may have this page.
                    unsafe { slot.set(page.entry) };
                    publish();
                    self.tally.count(self.setup.format(), page.entry, page.level, 1);
                }
                has_room
            })
        } else {
            self.enter_with_tables(found, address, &page)?
        };
        if is_entered {
            mem::forget(page);
        }
        Ok(is_entered)
    }

    #[inline(never)]
    fn enter_with_tables(
        &self,
        found: &Found,
        address: u64,
        page: &Page<P>,
    ) -> Result<bool, Fault> {
        let (tables, mut spare) = (found.slot.level - page.level, Spares::new(self.setup.frames));
        spare.fill(tables as usize)?;
        let place = (address, page.level);
        Ok(self.commit(found, place, |state, slot| {
            self.has_room(&state.limits, page.owned_frames + u64::from(tables))
                // SAFETY: the slot is vacant, and its area may have this page.
                && self.edit(|editor| unsafe { editor.enter(slot, place, page.entry, &mut spare.tables) }).is_ok()
        }))
    }

    /// Puts `page` in the place of a small one that cannot be written, and whose bytes it takes if it `is_copy`.
    fn exchange(&self, found: &Found, address: u64, page: Page<P>, is_copy: bool) -> bool {
        let (format, frames) = (self.setup.format(), self.setup.frames);
        let (old, was_owned) = (format.memory(found.entry, 0), found.entry & format.owned != 0);
        let is_exchanged = self.commit(found, (address, 0), |state, slot| {
            if !self.has_room(&state.limits, u64::from(!was_owned)) {
                return false;
            }
            // SAFETY: the gate is held, so the old page stays and an access to it waits. One that is copied is within
            // reach. It is flushed before the new one shows, so that no two threads see different pages.
            unsafe {
                if is_copy {
                    self.setup.copy_frame(old, page.memory);
                }
                if old != page.memory {
                    self.edit(|editor| editor.hide(slot, address));
                    if found.area.rights.contains(Rights::EXECUTE) {
                        self.sync_code(page.memory, format.size(0));
                    }
                }
                publish();
                slot.set(page.entry);
            }
            publish();
            self.tally.count(format, found.entry, 0, -1);
            self.tally.count(format, page.entry, 0, 1);
            true
        });
        if is_exchanged {
            mem::forget(page);
            if was_owned {
                // SAFETY: the entry held that reference, and has been flushed unless the new one has the same frame.
                unsafe { free_page(frames, old, 1) };
            }
        }
        is_exchanged
    }
}
