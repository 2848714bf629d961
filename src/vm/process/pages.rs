//! The frames of processes: where they come from, and how the kernel reaches their bytes.
//!
//! A 64-bit kernel can map all RAM, so there they lie in the direct map. A 32-bit one that has RAM above its direct map gives
//! that to the processes first, and reaches it through *windows*: two pages of the kernel's space for each CPU. A window is
//! open only while its CPU has interrupts masked, and no other CPU looks through it, so closing it needs no shootdown.

use core::{iter, ptr};

use super::all::Setup;
use crate::paging::{Attributes, Mmu, Rights, Stale};
use crate::vm::block::pointer;
use crate::vm::ranges::editor::free_page;
use crate::vm::tables::virt;
use crate::vm::walker::{Span, publish};
use crate::vm::{Access, KernelSpace, Mapping, PageTables, VmError};
use crate::{AllocError, Bytes, Lifetime, PhysAddr, PhysRange, Purpose, Request, Run};

const MAY_HAVE_WINDOWS: bool = cfg!(target_pointer_width = "32");

/// One of a CPU's windows. A copy needs both.
#[derive(Clone, Copy)]
pub(super) enum Window {
    First,
    Second,
}

/// The addresses of every CPU's windows, all closed; `None` if there is no use for them.
pub(super) fn reserve_windows<P: Mmu>(
    space: &'static KernelSpace<P>,
    kernel: &PageTables,
) -> Result<Option<Mapping<'static>>, VmError> {
    let pages = space.frames.pages();
    if !MAY_HAVE_WINDOWS || pages.ram().all(|it| it.end() <= pages.mapped_end()) {
        return Ok(None);
    }
    // Mapping any frame makes their page tables, which stay as long as the addresses are taken.
    let (page, root) = (Bytes::of(P::FRAME_SIZE), kernel.root().get());
    let any = PhysRange::at(root - root % page.get(), page);
    // SAFETY: the kernel's root stays, and is ordinary memory. The entries are the mapping's, which nothing reads.
    unsafe {
        let windows = space.map_frames(iter::repeat_n(any, 2 * pages.cpus()), Access::ReadOnly)?;
        let all = Span::at(windows.as_ptr().addr().get() as u64, windows.as_ptr().len() as u64);
        kernel.walker().each_page(all, &mut |slot, _, _| slot.set(0));
        space.flush_all(Stale::Everything);
        Ok(Some(windows))
    }
}

/// A request for a page of a process's own. Being movable, it may be served above the direct map.
#[inline]
fn private<P: Mmu>(request: Request<'static, 'static, P>) -> Request<'static, 'static, P> {
    request.lifetime(Lifetime::Movable).purpose(Purpose::USER)
}

/// Reaching them.
impl<P: Mmu> Setup<P> {
    #[inline]
    pub(super) fn has_windows(&self) -> bool {
        MAY_HAVE_WINDOWS && self.windows.is_some()
    }

    /// Whether the kernel can reach that address, if it is ordinary memory.
    #[inline]
    pub(super) fn reaches(&self, memory: PhysAddr) -> bool {
        self.frames.to_virt(memory).is_some()
            || self.has_windows() && memory < self.format().physical_end()
    }

    /// Lends `work` a pointer to `memory`, which is good up to the end of that frame.
    ///
    /// # Safety
    ///
    /// The kernel [reaches](Self::reaches) it, and it stays meanwhile. `work` does not open the same `window`.
    #[inline]
    pub(super) unsafe fn with_memory<R>(
        &self,
        memory: PhysAddr,
        window: Window,
        work: impl FnOnce(*mut u8) -> R,
    ) -> R {
        let is_high = |_: &_| self.has_windows() && self.frames.to_virt(memory).is_none();
        let Some(windows) = self.windows.filter(is_high) else {
            return work(self.frames.pages().direct_map().wrapping_add(memory.to_usize()));
        };
        P::masked(|| {
            let page = windows.get() + (2 * self.cpu_index() + window as usize) * P::FRAME_SIZE;
            let (offset, format) = (memory.get() % P::FRAME_SIZE as u64, self.format());
            let frame = PhysAddr::new(memory.get() - offset);
            let entry = format.page(frame, 0, Attributes::new(Rights::READ_WRITE));
            // SAFETY: the window is this CPU's and is closed, and the frame stays until it is closed again.
            unsafe {
                self.set_window(page, entry);
                let result = work(pointer(page + offset as usize).as_ptr());
                self.set_window(page, 0);
                result
            }
        })
    }

    /// # Safety
    ///
    /// The page is a window of the running CPU, on which interrupts are masked. It may map `entry`.
    #[inline(never)]
    unsafe fn set_window(&self, page: usize, entry: u64) {
        // SAFETY: the entry and its tables are the windows', for good.
        unsafe { self.kernel.walker().descend(page as u64, 0).set(entry) };
        publish();
        if entry == 0 || self.format().caches_absence {
            P::flush_here(Stale::Pages(&[virt(page)]));
        }
    }

    /// # Safety
    ///
    /// The kernel reaches both frames, and nothing else uses `to`.
    pub(super) unsafe fn copy_frame(&self, from: PhysAddr, to: PhysAddr) {
        // SAFETY: they are mapped and differ. What a program writes meanwhile may be copied or not; any bytes will do.
        unsafe {
            self.with_memory(from, Window::First, |from| {
                self.with_memory(to, Window::Second, |to| {
                    ptr::copy_nonoverlapping(from, to, P::FRAME_SIZE)
                });
            });
        }
    }

    /// # Safety
    ///
    /// The kernel reaches the frame, and nothing else uses it.
    #[inline]
    unsafe fn zero_frame(&self, frame: PhysAddr) {
        // SAFETY: so it may be written.
        unsafe { self.with_memory(frame, Window::First, |it| it.write_bytes(0, P::FRAME_SIZE)) };
    }

    /// As [`Mmu::sync_code`], of a page of ordinary memory that stays meanwhile. One out of reach is passed over.
    pub(super) fn sync_page(&self, page: PhysRange) -> bool {
        // SAFETY: both callers give bytes that are mapped.
        let sync =
            |start: *mut u8, size| unsafe { P::sync_code(ptr::slice_from_raw_parts(start, size)) };
        if !self.has_windows() {
            let start = self.frames.to_virt(page.start());
            return start.is_none_or(|it| sync(it.as_ptr(), page.size().to_usize()));
        }
        Self::frames_of(page).filter(|&it| self.reaches(it)).fold(true, |is_done, frame| {
            // SAFETY: the kernel reaches the frame.
            is_done
                & unsafe { self.with_memory(frame, Window::First, |it| sync(it, P::FRAME_SIZE)) }
        })
    }

    fn frames_of(page: PhysRange) -> impl Iterator<Item = PhysAddr> {
        (page.start().get()..page.end().get()).step_by(P::FRAME_SIZE).map(PhysAddr::new)
    }
}

/// Taking them.
impl<P: Mmu> Setup<P> {
    #[inline]
    fn within_reach(&self, request: Request<'static, 'static, P>) -> Request<'static, 'static, P> {
        if self.has_windows() {
            request.anywhere().below(self.format().physical_end())
        } else {
            request.mapped()
        }
    }

    /// A frame for a process's own page, as its last owner left it.
    #[inline(always)]
    pub(super) fn private_frame(&self) -> Result<PhysAddr, AllocError> {
        let (frames, pages) = (self.frames, self.frames.pages());
        let reaches_all = match self.has_windows() {
            true => self.format().reaches(pages.ram_end()),
            false => pages.is_all_mapped(),
        };
        // Only a plain request takes the fast path. Its frame is checked, since RAM may have been added meanwhile.
        if reaches_all {
            let frame = private(frames.request(1)).alloc_raw()?;
            if frames.to_virt(frame).is_some() || self.has_windows() && self.reaches(frame) {
                return Ok(frame);
            }
            // SAFETY: it is new, and nobody has seen it.
            unsafe { free_page(frames, frame, 1) };
        }
        self.within_reach(private(frames.request(1))).alloc_raw()
    }

    #[inline(always)]
    pub(super) fn private_zeroes(&self) -> Result<PhysAddr, AllocError> {
        let frames = self.frames;
        if frames.pages().has_zeroed_frames() && !self.has_windows() {
            return private(frames.request(1)).zeroed().alloc_raw();
        }
        let frame = self.private_frame()?;
        // SAFETY: the frame is new, and within reach. The second arm only saves a fault some loads.
        unsafe {
            match self.has_windows() {
                true => self.zero_frame(frame),
                false => {
                    let direct_map = frames.pages().direct_map();
                    direct_map.wrapping_add(frame.to_usize()).write_bytes(0, P::FRAME_SIZE);
                }
            }
        }
        Ok(frame)
    }

    /// A page that may stay mostly unused is not taken from the last of the memory.
    #[inline(never)]
    pub(super) fn huge_zeroes(&self) -> Option<PhysAddr> {
        let [low, high] = self.frames.pages().totals_and_free();
        let (total, free) = if self.has_windows() { (low.0 + high.0, low.1 + high.1) } else { low };
        (free >= total / 8).then_some(())?;
        let request = private(self.frames.request_page(Bytes::new(self.format().size(1))));
        self.zeroed(request.at_hand()).ok().map(|it| it.into_raw())
    }

    /// Serves `request` with zeroes, within the kernel's reach.
    pub(super) fn zeroed(
        &self,
        request: Request<'static, 'static, P>,
    ) -> Result<Run<'static, P>, AllocError> {
        if !self.has_windows() {
            return request.zeroed().alloc();
        }
        let run = self.within_reach(request).alloc()?;
        // SAFETY: the run is new, and within reach.
        Self::frames_of(run.range()).for_each(|it| unsafe { self.zero_frame(it) });
        Ok(run)
    }
}
