//! Side tables, for the blocks in which some frame has more holders than its descriptor can count.
//!
//! A block gets one with its first such frame, and gives it back when the last is freed. The metadata has one for every
//! 32 blocks; any more are taken from the free frames.

use core::ptr::{self, NonNull};

use super::Context;
use super::allocator::Allocator;
use super::holders::{Held, HoldError};
use super::search::Search;
use super::zones::Zones;
use crate::base::carver::Carver;
use crate::base::extent::Extent;
use crate::frames::meta::{BLOCK, Descriptor, Holder, Moved, Owned, Owner, SideTable};
use crate::frames::zone::Constraints;
use crate::platform::{Cpus, Platform};

/// The tables in the metadata.
#[derive(Clone, Copy)]
pub(super) struct Stock {
    first: *mut SideTable,
    len: usize,
    /// Those from here on have never been used.
    used: usize,
    /// One more than the index of the last that came back, or 0. The first word of each leads on in the same way.
    returned: usize,
}

// SAFETY: the tables belong to the allocator, not to a thread.
unsafe impl Send for Stock {}

impl Stock {
    pub(super) const EMPTY: Self = Self { first: ptr::null_mut(), len: 0, used: 0, returned: 0 };

    /// Carves the stock for so many frames of RAM.
    pub(super) fn carve(carver: &mut Carver, frames: usize) -> Self {
        let tables = carver.packed::<SideTable>((frames / BLOCK).div_ceil(32) as u64);
        Self { first: tables.cast().as_ptr(), len: tables.len(), ..Self::EMPTY }
    }

    fn take(&mut self) -> Option<*mut SideTable> {
        if let Some(index) = self.returned.checked_sub(1) {
            let table = self.first.wrapping_add(index);
            // SAFETY: `put` wrote that word, and the table has been the stock's since.
            self.returned = unsafe { table.cast::<u32>().read() } as usize;
            return Some(table);
        }
        (self.used < self.len).then(|| self.used += 1)?;
        Some(self.first.wrapping_add(self.used - 1))
    }

    /// Takes a table back if it is one of its own.
    ///
    /// # Safety
    ///
    /// Nothing uses the table any more.
    unsafe fn put(&mut self, table: *mut SideTable) -> bool {
        let index = table.addr().wrapping_sub(self.first.addr()) / size_of::<SideTable>();
        if index < self.len {
            // SAFETY: it is in the stock, and is unused.
            unsafe {
                table.cast::<u32>().write(core::mem::replace(&mut self.returned, index + 1) as u32)
            };
        }
        index < self.len
    }

    pub(super) fn relocate(&mut self, moved: Moved<'_>) {
        self.first = moved(self.first.cast()).cast();
    }
}

impl<P: Platform> Allocator<P> {
    const TABLE_FRAMES: usize = size_of::<SideTable>().div_ceil(P::FRAME_SIZE) as usize;

    /// Moves the holder of a run to its block's side table, as `new`. `false` if the descriptor has changed.
    #[cold]
    pub(crate) fn widen(&self, held: Held, new: Holder) -> Result<bool, HoldError> {
        let (block, offset, zones) = (held.block, held.start.offset(), self.zones());
        let (wide, mut spare) =
            (Descriptor::of(new, held.head.frames > 1), ptr::null_mut::<SideTable>());
        loop {
            // SAFETY: the zone's lock is held. The table comes while no descriptor is wide, and goes if none becomes so.
            let outcome = zones.with_pool(zones.zone_of(block.key), |_| unsafe {
                if block.descriptor(offset) != held.head.descriptor {
                    return Some(false);
                } else if block.wide.get() == 0 {
                    spare = block.replace_side(NonNull::new(spare)?.as_ptr());
                }
                block.word(offset, wide).inspect(|word| word.set(new));
                let is_done = block.replace::<P>(offset, held.head.descriptor, wide);
                block.wide.add(is_done.into());
                if block.wide.get() == 0 {
                    spare = block.replace_side(ptr::null_mut());
                }
                Some(is_done)
            });
            if let Some(is_done) = outcome {
                // SAFETY: no block has it.
                unsafe { self.free_table(spare) };
                return Ok(is_done);
            }
            spare = self.alloc_table().ok_or(HoldError::NoMemory)?;
        }
    }

    /// Puts a `holder` with one reference back in the descriptor, if that is wide. The caller has the run to itself.
    #[inline]
    pub(crate) fn narrow(&self, held: Held, holder: Holder) {
        if held.head.descriptor.is_wide() {
            let (block, zones) = (held.block, self.zones());
            let unused = zones.with_pool(zones.zone_of(block.key), |_| {
                block.set(held.start.offset(), Descriptor::of(holder, held.head.frames > 1));
                block.wide.add(-1);
                // SAFETY: the zone's lock is held, and the table goes only with the block's last wide descriptor.
                (block.wide.get() == 0).then(|| unsafe { block.replace_side(ptr::null_mut()) })
            });
            // SAFETY: it came from `alloc_table`, and its block has just given it up.
            unused.inspect(|&table| unsafe { self.free_table(table) });
        }
    }

    /// A table of zeroes.
    fn alloc_table(&self) -> Option<*mut SideTable> {
        let table = self.stock.with(Stock::take).or_else(|| {
            let wanted = Constraints {
                ceiling: self.zones().ceiling(),
                ..Constraints::anywhere(Self::TABLE_FRAMES)
            };
            let context = Context::new(wanted, Holder::of(Owner::Heap), P::Cpus::node());
            let alloc = || self.alloc_in_zones(&context, Search::Everywhere);
            let run = alloc().or_else(|| self.while_drained(alloc))?;
            self.check_poison(&run);
            Some(self.zones().pointer_to(run.hand_out().start).cast())
        })?;
        // SAFETY: it is the caller's alone, and is mapped.
        unsafe { table.write_bytes(0, 1) };
        Some(table)
    }

    /// # Safety
    ///
    /// The table is null, or is from `alloc_table` and no longer used.
    unsafe fn free_table(&self, table: *mut SideTable) {
        // SAFETY: it is unused. If it is not of the stock, it is a run that `alloc_table` took.
        unsafe {
            if !table.is_null() && !self.stock.with(|it| it.put(table)) {
                let start = Zones::<P>::SHIFT.floor(self.zones().to_physical(table.addr()));
                self.zones().free(Owned::new(Extent::at(start, Self::TABLE_FRAMES), false));
            }
        }
    }
}
