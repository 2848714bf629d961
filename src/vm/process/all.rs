//! [`Processes`]: what all processes have in common, and which of them each CPU has loaded.
//!
//! ```text
//! activate   count the CPU in, say `entering`, fence, load, say `current`, count it out of the last process
//! flush      change entries, fence, look at the count and then at each CPU's two words
//! ```
//!
//! So either a flush learns of a CPU, or that CPU loads the tables after the change. A load drops all that the CPU held of
//! the last process.

use core::num::NonZero;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, fence};
use core::{fmt, slice};

use spin::Once;

use super::areas::Area;
use super::counted::{Counted, Ranges, Store, WithCount};
use super::object::Body;
use super::pages::reserve_windows;
use super::record::Record;
use super::{Limits, Process};
use crate::paging::{Format, Mmu, Stale, VirtAddr};
use crate::platform::{Cpus, Native};
use crate::sync::Lock;
use crate::vm::block::size_in_usize;
use crate::vm::tables::virt;
use crate::vm::tree::Node;
use crate::vm::walker::Span;
use crate::vm::{KernelSpace, PageTables, VmError};
use crate::{AllocError, Bytes, FrameCount, Frames, Misuse, PhysRange};

pub(super) type Held<P> = Counted<Record<P>, P>;

/// Only its own CPU writes it.
#[repr(align(64))]
struct Cpu<P: Mmu> {
    entering: AtomicPtr<Record<P>>,
    current: AtomicPtr<Record<P>>,
    /// The reference that keeps `current`.
    held: AtomicPtr<WithCount<Record<P>, P>>,
}

/// What is known once the processes have their addresses.
pub(super) struct Setup<P: Mmu> {
    pub(super) space: &'static KernelSpace<P>,
    pub(super) frames: &'static Frames<P>,
    pub(super) kernel: PageTables,
    pub(super) user: Range<usize>,
    /// The kernel's own tables map something there, such as a loader's identity map, which may be global.
    /// A load may pass through those tables.
    hides_pages: bool,
    cpus: &'static [Cpu<P>],
    /// The first CPU's first window.
    pub(super) windows: Option<NonZero<usize>>,
    /// Each process that has an owner, under the address of its record.
    pub(super) all: Lock<Ranges<Held<P>, P>, P>,
}

/// The address spaces of all processes. It is made for a `static`, and the manual's page on processes has an example.
///
/// Each has the kernel's top-level entries as they were at [`init`](Self::init), but for those over the processes'
/// addresses.
pub struct Processes<P: Mmu = Native> {
    space: &'static KernelSpace<P>,
    pub(super) records: Store<WithCount<Record<P>, P>, P>,
    pub(super) listings: Store<Node<Held<P>>, P>,
    pub(super) areas: Store<Node<Area<P>>, P>,
    pub(super) objects: Store<WithCount<Body<P>, P>, P>,
    setup: Once<Setup<P>>,
}

impl<P: Mmu> Processes<P> {
    /// There are none until [`init`](Self::init). Takes constant time, in any context.
    #[must_use]
    pub const fn new(space: &'static KernelSpace<P>) -> Self {
        const { assert!(P::FRAME_SIZE == 4096, "processes need a platform with 4 KiB frames") };
        Self {
            space,
            records: Store::new("process", space.frames),
            listings: Store::new("listed process", space.frames),
            areas: Store::new("area", space.frames),
            objects: Store::new("memory object", space.frames),
            setup: Once::new(),
        }
    }

    /// Gives each process `size` bytes of addresses at `start`: in the lower half, if addresses have 64 bits. The running page tables are the kernel's.
    /// Takes time in the number of CPUs.
    ///
    /// A top-level entry is either the kernel's or the processes'. One reaches 512 GiB on x86-64, 1 GiB with Sv39 or PAE,
    /// and 4 MiB with two levels.
    ///
    /// On a 32-bit target with RAM above the direct map by now, their pages come from there first. That takes two pages of the
    /// kernel's space for each CPU.
    ///
    /// # Errors
    ///
    /// - [`VmError::Occupied`] if the kernel's code, data, stack, direct map or space lies under the processes' entries.
    /// - [`VmError::NotStarted`] before the kernel's space has started, and [`VmError::AlreadyStarted`].
    /// - [`VmError::BadRange`], [`VmError::NotSupported`] and [`VmError::Alloc`].
    ///
    /// # Safety
    ///
    /// - The kernel needs nothing under the processes' entries, and never changes its other top-level entries again.
    /// - Its tables lie in the direct map, and stay. From now on only [`Process::activate`] and
    ///   [`deactivate`](Self::deactivate) load any others.
    /// - [`Cpus::id`] gives each CPU its own number, below [`Config::cpus`](crate::Config::cpus).
    pub unsafe fn init(
        &'static self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
    ) -> Result<(), VmError> {
        let (space, frames, start) = (self.space, self.frames(), start.into());
        let mapped = space.started()?.range.clone();
        // SAFETY: the running tables are the kernel's, and stay.
        let kernel = unsafe { PageTables::running(frames, start) }?;
        let (format, size) = (kernel.format(), size.into());
        let is_low = |it: &Span| format.translates(0, it.last) && it.last < usize::MAX as u64;
        let span = Span::checked(&format, start, size)?.filter(is_low);
        let (span, reach) = (span.ok_or(VmError::BadRange)?, format.size(format.top) - 1);
        let entries = Span { first: span.first & !reach, last: span.last | reach };

        let point = |address: usize| address..address + 1;
        let ram = frames.pages().ram().filter_map(|it| {
            let start = frames.to_virt(it.start())?.addr().get();
            let mapped = PhysRange::new(it.start(), it.end().min(frames.pages().mapped_end()));
            Some(start..start.saturating_add(size_in_usize(mapped.size())))
        });
        let code = P::load as *const () as usize;
        let own = [ptr::from_ref(self).addr(), ptr::from_ref(&reach).addr(), code];
        let mut used = own.map(point).into_iter().chain([mapped]).chain(ram);
        if let Some(it) =
            used.find(|it| it.start as u64 <= entries.last && it.end as u64 > entries.first)
        {
            return Err(VmError::Occupied(virt(it.start.max(entries.first as usize))));
        }

        let count = frames.pages().cpus();
        let room = FrameCount::from_usize((count * size_of::<Cpu<P>>()).div_ceil(P::FRAME_SIZE));
        let mut table = Some(frames.request(room).zeroed().alloc()?);
        let first = table.as_ref().and_then(|it| it.as_ptr()).ok_or(AllocError::BadRequest)?;
        let mut windows = reserve_windows(space, &kernel)?;
        let setup = || {
            let _ = table.take().map(|it| it.into_raw());
            Setup {
                space,
                frames,
                kernel,
                user: span.first as usize..span.last as usize + 1,
                hides_pages: kernel.walker().root.used(entries).next().is_some(),
                // SAFETY: the run is aligned, has room, and is kept for good. Zeroes are null pointers.
                cpus: unsafe { slice::from_raw_parts(first.cast().as_ptr(), count) },
                windows: windows.take().map(|it| it.into_raw().addr()),
                all: Lock::new(Ranges::new(0..usize::MAX, &self.listings)),
            }
        };
        self.setup.call_once(setup);
        table.map_or(Ok(()), |_| Err(VmError::AlreadyStarted))
    }

    /// An address space with nothing in it, and the default [`Limits`]. Takes constant time.
    ///
    /// # Errors
    ///
    /// [`VmError::Alloc`] or [`VmError::NotStarted`].
    pub fn create(&'static self) -> Result<Process<P>, VmError> {
        Record::create(self, Limits::new()).map(Process)
    }

    /// Puts the running CPU on the kernel's own tables, as before it goes offline. Time and context are as for
    /// [`Process::activate`].
    pub fn deactivate(&self) {
        self.setup.get().inspect(|it| it.switch(None, |_| true));
    }

    /// Gives an owner back to a process from [`Process::into_raw`], in any context.
    ///
    /// # Errors
    ///
    /// If there is no process at that address. The misuse is also counted and passed to the hook.
    ///
    /// # Safety
    ///
    /// If there is one, the caller holds it as a plain address. Of all the owners that are made from it, one at most is
    /// dropped, and after the last use of the others.
    pub unsafe fn process_from_raw(
        &'static self,
        handle: NonNull<u8>,
    ) -> Result<Process<P>, Misuse> {
        // SAFETY: a process that has not ended keeps the reference that `into_raw` gave up, and only one owner drops that.
        unsafe { Counted::from_checked(&self.records, handle, |it| !it.has_ended.load(Relaxed)) }
            .map(Process)
    }

    pub(super) fn frames(&self) -> &'static Frames<P> {
        self.space.frames
    }

    pub(super) fn setup(&self) -> Result<&Setup<P>, VmError> {
        self.setup.get().ok_or(VmError::NotStarted)
    }
}

impl<P: Mmu> Setup<P> {
    #[inline]
    pub(super) const fn format(&self) -> &Format {
        &self.kernel.format
    }

    /// Interrupts are masked.
    #[inline]
    pub(super) fn cpu_index(&self) -> usize {
        let index = P::Cpus::id().get();
        assert!(
            index < self.cpus.len(),
            "processes run only on the CPUs that `Config::cpus` counts"
        );
        index
    }

    /// Interrupts are masked.
    fn here(&self) -> &Cpu<P> {
        &self.cpus[self.cpu_index()]
    }

    /// Loads `next`, or the kernel's own tables, if `leaves` accepts the process that is loaded.
    pub(super) fn switch(
        &self,
        next: Option<&Held<P>>,
        leaves: impl FnOnce(*const Record<P>) -> bool,
    ) {
        let record = next.map_or(ptr::null_mut(), |it| ptr::from_ref::<Record<P>>(it).cast_mut());
        let left = P::masked(|| {
            let cpu = self.here();
            let current = cpu.current.load(Relaxed);
            // SAFETY: the CPU has a reference to its current process.
            let last = unsafe { current.as_ref() };
            assert!(
                last.is_none_or(|it| it.root.start() == P::loaded()),
                "other page tables have been loaded, or two CPUs have the same id"
            );
            if current == record || !leaves(current) {
                return None;
            }
            next.inspect(|it| _ = it.active.fetch_add(1, Relaxed));
            cpu.entering.store(record, Release);
            fence(SeqCst);
            let kernel = self.kernel.root();
            // SAFETY: interrupts are masked, and both roots have the kernel's top-level entries, which never change.
            unsafe { P::load(next.map_or(kernel, |it| it.root.start()), kernel) };
            if self.hides_pages && next.is_some() {
                P::flush_here(Stale::Everything);
            }
            cpu.current.store(record, Release);
            last.inspect(|it| _ = it.active.fetch_sub(1, Release));
            let held = next.map_or(ptr::null_mut(), |it| it.clone().into_raw().as_ptr());
            NonNull::new(cpu.held.swap(held, Relaxed))
        });
        // SAFETY: that was this CPU's reference.
        drop(left.map(|it| unsafe { Held::from_raw(it) }));
    }

    /// Returns once no CPU holds `stale` of that process. It interrupts only those that have it loaded.
    #[inline(never)]
    pub(super) fn flush(&self, record: &Record<P>, stale: Stale<'_>) {
        let is_elsewhere = P::masked(|| {
            fence(SeqCst);
            let (active, is_here) = (record.active.load(Acquire), self.here().has(record));
            if is_here && active == 1 {
                P::flush_process(stale);
            }
            active > usize::from(is_here)
        });
        if is_elsewhere {
            // A CPU holds translations of a process only from its `entering` until it has loaded the next.
            self.space.flush_among(stale, |cpu| self.cpus[cpu.get()].has(record));
        }
    }
}

impl<P: Mmu> Cpu<P> {
    /// `entering` is overwritten only after `current` has taken its value, so it is read first.
    fn has(&self, record: &Record<P>) -> bool {
        [&self.entering, &self.current].iter().any(|it| ptr::eq(it.load(Acquire), record))
    }
}

impl<P: Mmu> fmt::Debug for Processes<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.setup.get().map(|setup| setup.all.with(|it| it.count()));
        f.debug_struct("Processes").field("count", &count).finish_non_exhaustive()
    }
}
