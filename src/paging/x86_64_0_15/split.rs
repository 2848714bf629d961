//! Turning one huge page into 512 of the next size.
//!
//! The new table is filled before one store links it, so the range is never unmapped. It may hold
//! the running code, the stack or the page tables themselves.

use core::sync::atomic::Ordering;

use super::frame_traits::frames_in;
use super::tables::{
    ADDRESS, Content, HUGE, PRESENT, Slot, Table, USER, WRITABLE, canonical, scope,
};
use super::{MapError, Ownership};
use crate::frames::Frames;
use crate::paging::{Batch, Flush};
use crate::platform::Platform;
use crate::{Bytes, PhysAddr, Purpose};

/// Where a huge page keeps the PAT bit that a 4 KiB page keeps in place of `HUGE`.
const HUGE_PAT: u64 = 1 << 12;

/// Splits pages until `address` is where one starts, or is in none.
///
/// # Safety
///
/// `ownership` is true of the page at `address`.
pub(super) unsafe fn cut_at<P: Platform, F: Flush>(
    root: Table<'_>,
    batch: &mut Batch<'_, P, F>,
    address: u64,
    ownership: Ownership,
) -> Result<(), MapError> {
    loop {
        let slot = root.descend(address, 4096);
        if slot.start == address || !matches!(slot.content(), Content::Page) {
            return Ok(());
        }
        // SAFETY: an aligned address is inside this page, so it is huge; the caller knows its owner.
        unsafe { split(slot, batch, ownership) }?;
    }
}

/// # Safety
///
/// `slot` holds a huge page, of which `ownership` is true.
unsafe fn split<P: Platform, F: Flush>(
    slot: Slot<'_>,
    batch: &mut Batch<'_, P, F>,
    ownership: Ownership,
) -> Result<(), MapError> {
    let frames = batch.frames();
    let run = frames.request(1).zeroed().purpose(Purpose::PAGE_TABLES).alloc()?;
    if run.start().get() & !ADDRESS != 0 {
        return Err(MapError::BadRange);
    }
    let mut old = slot.get();
    if ownership == Ownership::Owned {
        // SAFETY: the page holds the run, and its 512 successors will hold the parts.
        unsafe { split_run(frames, slot, slot.memory(old)) }?;
    }
    let frame = run.into_raw();
    // SAFETY: the frame is zeroed, and from here on it is a table of this hierarchy.
    let table = unsafe { slot.table_at(frame) };
    loop {
        for part in table.slots(slot.start..slot.start + slot.size().get()) {
            let attributes = match (part.size().get(), old & HUGE_PAT) {
                (4096, 0) => old & !ADDRESS & !HUGE,
                (4096, _) => old & !ADDRESS,
                (_, pat) => old & !ADDRESS | pat,
            };
            let memory = slot.memory(old).get() + (part.start - slot.start);
            part.entry.store(memory | attributes, Ordering::Relaxed);
        }
        let link = frame.get() | PRESENT | WRITABLE | old & USER;
        // Release: another CPU's walk finds the table filled. The exchange fails if the CPU has
        // marked the page accessed or dirty meanwhile, which the parts must inherit.
        match slot.entry.compare_exchange(old, link, Ordering::Release, Ordering::Relaxed) {
            Ok(_) => break,
            Err(marked) => old = marked,
        }
    }
    // Flushed now: a TLB must not hold the huge page beside a part whose attributes have changed.
    batch.invalidate(canonical(slot.start), scope(old));
    batch.flush();
    Ok(())
}

/// Makes 512 runs of the one at `start`. Only the first step can fail, which changes nothing.
///
/// # Safety
///
/// The caller holds the run, and holds the parts afterwards.
unsafe fn split_run<P: Platform>(
    frames: &Frames<P>,
    slot: Slot<'_>,
    start: PhysAddr,
) -> Result<(), MapError> {
    let page = canonical(slot.start);
    if frames.holders(start).map_err(|_| MapError::NotOwned(page))? > 1 {
        return Err(MapError::Shared(page));
    }
    // Halving keeps the total work near the length of the run, whatever one split costs.
    let mut size = slot.size().get();
    while size > slot.size().get() / 512 {
        for index in 0..slot.size().get() / size {
            let part = start + Bytes::new(index * size);
            // SAFETY: the caller holds this part, alone.
            unsafe { frames.split(part, frames_in::<P>(size), frames_in::<P>(size / 2)) }
                .map_err(|_| MapError::NotOwned(page))?;
        }
        size /= 2;
    }
    Ok(())
}
