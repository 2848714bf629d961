//! Taking areas down, in an order that lets no TLB reach a frame or an address that is reused.

use super::{Flushing, Space};
use crate::frames::ShrinkRequest;
use crate::paging::Flush;
use crate::platform::Platform;
use crate::vm::PageMapper;
use crate::vm::areas::{Area, Owner, Retired, table_reaches};
use crate::vm::tables::Full;
use crate::{Misuse, MisuseKind};

/// When the flush that follows an unmapping takes place.
#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    /// Before the call returns.
    Now,
    /// Once enough waits for it.
    Due,
    /// In some later call.
    Later,
}

impl From<Flushing> for When {
    fn from(flushing: Flushing) -> Self {
        if flushing == Flushing::Allowed { Self::Due } else { Self::Later }
    }
}

impl<P: Platform, T: PageMapper, F: Flush + Clone> Space<P, T, F> {
    /// Frees the area whose owner was given `pointer`. With a `block_size`, it must be a block of that size.
    ///
    /// # Safety
    ///
    /// If there is such an area, the caller is its owner and has finished with it.
    pub(in crate::vm) unsafe fn free(
        &self,
        pointer: usize,
        block_size: Option<usize>,
    ) -> Result<(), Misuse> {
        let disown = |area: &mut Area| {
            if block_size.is_some() && !matches!(area.owner, Owner::Block { .. }) {
                return Err(MisuseKind::Foreign);
            }
            Ok((core::mem::replace(&mut area.owner, Owner::Nobody), area.clone()))
        };
        // SAFETY: the caller's promise. Each arm passes the area on.
        unsafe {
            match self.with_owned(pointer, block_size, disown)? {
                // The memory is the caller's to reuse as soon as this returns.
                (Owner::Mapping, area) => self.take_down(area, When::Now),
                (Owner::Stack { .. }, area) if self.stacks.push(area.key(), area.mapped.len()) => {}
                (_, area) if self.tables.may_be_locked_here() => self.areas.push_backlog(&area),
                (_, area) => self.retire(area, self.implicit_flushing()),
            }
        }
        Ok(())
    }

    /// Unmaps an area, and flushes if that is due.
    ///
    /// # Safety
    ///
    /// The area has no owner, nothing uses it, and the caller alone has its record.
    pub(super) unsafe fn retire(&self, area: Area, flushing: Flushing) {
        // SAFETY: the caller's promise.
        unsafe { self.take_down(area, flushing.into()) };
    }

    /// As [`retire`](Self::retire), for a call that fails: its frames go back at once if they can.
    ///
    /// # Safety
    ///
    /// As for `retire`.
    pub(super) unsafe fn roll_back(&self, area: Area, flushing: Flushing) {
        let when = if flushing == Flushing::Allowed { When::Now } else { When::Later };
        // SAFETY: the caller's promise.
        unsafe { self.take_down(area, when) };
    }

    /// # Safety
    ///
    /// As for [`retire`](Self::retire).
    unsafe fn take_down(&self, area: Area, when: When) {
        // SAFETY: the caller's promise.
        unsafe { self.settle(Some(Retired { reserved: area.used.clone(), area }), when) };
    }

    /// Unmaps the backlog and flushes, also for what another CPU is flushing just now.
    pub(in crate::vm) fn flush(&self) {
        // SAFETY: no area is passed.
        unsafe { self.settle(None, When::Now) };
    }

    /// Flushes only if something waits for it, and returns whether it did.
    pub(in crate::vm) fn flush_if_needed(&self) -> bool {
        let first = self.areas.pop_backlog();
        let is_needed = first.is_some() || self.tables.pending().0;
        if is_needed {
            // SAFETY: the area is from the backlog.
            unsafe { self.settle(first, When::Now) };
        }
        is_needed
    }

    /// Puts the cached stacks that `request` asks for on the backlog.
    pub(in crate::vm) fn evict_stacks(&self, request: ShrinkRequest) {
        // SAFETY: each key is of an unused stack, which the cache has given up.
        self.stacks.shrink(request, |key| unsafe {
            if let Some(area) = self.areas.claim(key, Owner::Nobody) {
                self.areas.push_backlog(&area);
            }
        });
    }

    /// Gives back all that is not in use. Returns whether there was any.
    pub(super) fn trim(&self) -> bool {
        self.evict_stacks(ShrinkRequest::Drain);
        self.flush_if_needed()
    }

    /// Unmaps `first` and the backlog, and flushes `when` it is to.
    ///
    /// # Safety
    ///
    /// The caller has `first` and gives it up. Nothing uses its pages.
    unsafe fn settle(&self, mut first: Option<Retired>, mut when: When) {
        loop {
            while let Some(mut retired) = first.take().or_else(|| self.areas.pop_backlog()) {
                // SAFETY: the area is the caller's, or from the backlog.
                unsafe {
                    if self.unmap(&mut retired, &mut when).is_err() {
                        return self.areas.push_backlog(&retired.area);
                    }
                }
            }
            let flushes = when == When::Now || when == When::Due && self.tables.pending().1;
            if !flushes || self.flush_once() {
                return;
            }
            when = When::Now;
        }
    }

    /// Returns `false` if an area came back to the backlog, holding the addresses of page tables.
    fn flush_once(&self) -> bool {
        let mut is_done = true;
        // SAFETY: each key is of an area that was given up unmapped, and has now been flushed.
        self.tables.flush(|key| is_done &= unsafe { self.areas.release(key, self.levels) });
        is_done
    }

    /// Unmaps an area's pages and unlinks its tables. Fails only if it must not flush; then the area
    /// says what is still mapped.
    ///
    /// # Safety
    ///
    /// The caller has the area, and gives it up on success. Nothing uses its pages.
    unsafe fn unmap(&self, retired: &mut Retired, when: &mut When) -> Result<(), Full> {
        let mut with_room = |step: &mut dyn FnMut() -> Result<(), Full>| {
            while step().is_err() {
                if *when == When::Later {
                    return Err(Full);
                }
                if !self.flush_once() {
                    *when = When::Now;
                }
            }
            Ok(())
        };
        let Retired { area, reserved } = retired;
        while !area.mapped.is_empty() {
            // SAFETY: a retired area is unused, and its record says which pages hold their frames.
            with_room(&mut || unsafe { self.tables.unmap_some(&mut area.mapped, area.owns_from) })?;
        }
        for reach in table_reaches(self.levels) {
            let starts = (area.used.start & !(reach - 1)..area.used.end).step_by(reach);
            for start in starts.filter(|&it| reserved.start <= it && reach <= reserved.end - it) {
                // SAFETY: the table's whole reach is reserved and unmapped, and the levels below it
                // have been unlinked.
                with_room(&mut || unsafe { self.tables.unlink(start, reach) })?;
            }
        }
        // SAFETY: the caller gives the area up, and all of it is unmapped.
        with_room(&mut || unsafe { self.tables.release_later(area.key()) })
    }
}
