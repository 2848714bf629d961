//! Address spaces for processes: the public face.

// all       what processes have in common, and which CPU has which loaded
// record    one process's tables, and the changes to ranges      areas    its areas      object    what they view
// fault     a page at a time      copy    the kernel's accesses    fork     compact
// pages     their frames, and the kernel's way to the bytes

mod all;
mod areas;
mod compact;
mod copy;
mod counted;
mod fault;
mod fork;
mod object;
mod pages;
mod record;

use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use self::all::Held;
pub use self::all::Processes;
use self::areas::{Area, Areas};
pub use self::fault::Fault;
pub use self::object::{MemoryObject, Pager};
use self::record::whole_pages;
use super::VmError;

use super::tables::virt;
use crate::paging::{Mmu, Page, Rights, VirtAddr};
use crate::platform::Native;
use crate::{Bytes, FrameCount, PhysAddr};

/// Where a new area goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// In the highest free range, and on a multiple of a huge page's size if it is that long.
    Anywhere,
    /// At this address, if the range is free.
    At(VirtAddr),
    /// At this address, in the place of whatever is there, as with `MAP_FIXED`.
    Over(VirtAddr),
}

/// Where a new area's pages come from. An offset is a multiple of the page size.
#[derive(Debug)]
#[non_exhaustive]
pub enum Source<'a, P: Mmu = Native> {
    /// Private memory that starts as zeroes.
    Anonymous,
    /// An object from this offset on. A write is seen by all that map it, and a child shares it.
    Shared(&'a MemoryObject<P>, Bytes),
    /// An object from this offset on. The first write to a page copies it.
    Private(&'a MemoryObject<P>, Bytes),
}

/// What one process may take. A child starts with its parent's. Its methods take constant time, in any context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    areas: usize,
    memory: Bytes,
    huge_pages: bool,
}

impl Limits {
    /// 65,536 areas, any amount of memory, and huge pages.
    pub const fn new() -> Self {
        Self { areas: 1 << 16, memory: Bytes::new(u64::MAX), huge_pages: true }
    }

    /// A call that would make more areas than this fails.
    pub const fn areas(self, areas: usize) -> Self {
        Self { areas, ..self }
    }

    /// A fault fails if the [resident pages and the page tables](ProcessStats) would take more than this.
    pub fn memory(self, memory: impl Into<Bytes>) -> Self {
        Self { memory: memory.into(), ..self }
    }

    /// A fault takes only a small page, as suits a process that touches little of its large areas.
    pub const fn without_huge_pages(self) -> Self {
        Self { huge_pages: false, ..self }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}

/// The figures of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct ProcessStats {
    /// Its areas. Neighbours that are alike are one.
    pub areas: u64,
    /// Their size.
    pub mapped: Bytes,
    /// The frames that its pages hold, without those of a run or a range that the kernel gave.
    pub resident: FrameCount,
    /// Those of them that are in a shared area, or that another process or a pager holds too.
    pub shared: FrameCount,
    /// How many huge pages there are among them.
    pub huge_pages: u64,
    /// Its page tables, with the top-level one.
    pub page_tables: FrameCount,
}

/// The address space of one process, from [`Processes::create`] or [`fork`](Self::fork). Its threads share it by reference.
///
/// Dropping it gives everything back. If another CPU still has it loaded, one frame and a record stay until that CPU
/// activates another.
///
/// # Time and context
///
/// A call on a range takes time in the pages and areas that are there, and logarithmic in all its areas, with interrupts
/// as they were. Calls on one process take turns, and one that waits yields if it
/// [may block](crate::platform::Cpus::may_block). So unless a method says otherwise it is not for an interrupt handler, a
/// reclaimer or a hook. If another CPU has the process loaded, a change [waits](super::KernelSpace#calls-that-wait) for
/// that CPU's flush.
///
/// A size is rounded up to pages, and an address must be on one. A call that fails changes nothing that the process can see.
#[must_use = "the address space ends when it is dropped"]
pub struct Process<P: Mmu = Native>(Held<P>);

impl<P: Mmu> Process<P> {
    /// Makes an area of `size` bytes, and returns its address. No page is taken until it is touched.
    ///
    /// # Errors
    ///
    /// - [`VmError::BadSize`] for no bytes, and [`VmError::BadRange`] outside the process's addresses or the object.
    /// - [`VmError::Occupied`] or [`VmError::NoAddresses`].
    /// - [`VmError::Forbidden`] if the object does not allow it.
    /// - [`VmError::TooManyAreas`] and [`VmError::Alloc`].
    pub fn map(
        &self,
        place: Place,
        size: impl Into<Bytes>,
        rights: Rights,
        source: Source<'_, P>,
    ) -> Result<VirtAddr, VmError> {
        let (record, size) = (&self.0, whole_pages::<P>(size.into())?);
        let view = match source {
            Source::Anonymous => None,
            Source::Shared(object, offset) => Some(object.view(record, offset, size, true)?),
            Source::Private(object, offset) => Some(object.view(record, offset, size, false)?),
        };
        let area = Area { rights: rights.granted(), view };
        area.may_have(area.rights).then_some(()).ok_or(VmError::Forbidden)?;
        let find = |areas: &Areas<P>| match place {
            Place::Over(start) => record.pages(start.get(), size),
            Place::At(start) => areas.vacant(record.pages(start.get(), size)?),
            Place::Anywhere => areas.find_place(size, record.setup.format().size(1) as usize),
        };
        record.replace(&find, Some(area)).map(virt)
    }

    /// Unmaps `size` bytes at `start`, passing over holes. When it returns, no thread reaches them.
    ///
    /// # Errors
    ///
    /// A bad range or size. [`VmError::TooManyAreas`] or [`VmError::Alloc`] only if it splits an area or a huge page.
    pub fn unmap(&self, start: impl Into<VirtAddr>, size: impl Into<Bytes>) -> Result<(), VmError> {
        let range = self.0.pages(start.into().get(), size.into())?;
        self.0.replace(&|_| Ok(range.clone()), None).map(drop)
    }

    /// Gives `size` bytes at `start` new rights. With [`Rights::EXECUTE`], every thread then fetches what has been written.
    ///
    /// # Errors
    ///
    /// As for [`unmap`](Self::unmap), [`VmError::NotMapped`] for a hole, and [`VmError::Forbidden`].
    pub fn protect(
        &self,
        start: impl Into<VirtAddr>,
        size: impl Into<Bytes>,
        rights: Rights,
    ) -> Result<(), VmError> {
        self.0.protect(self.0.pages(start.into().get(), size.into())?, rights.granted())
    }

    /// Grows or shrinks a heap of anonymous, writable memory that ends at `old`, as `brk` does. Neither end need be on a page.
    ///
    /// # Errors
    ///
    /// As for [`map`](Self::map) at a fixed address, or [`unmap`](Self::unmap).
    pub fn move_break(
        &self,
        old: impl Into<VirtAddr>,
        new: impl Into<VirtAddr>,
    ) -> Result<(), VmError> {
        let on_a_page = |it: VirtAddr| {
            it.get().checked_next_multiple_of(P::FRAME_SIZE as u64).ok_or(VmError::BadRange)
        };
        let (old, new) = (on_a_page(old.into())?, on_a_page(new.into())?);
        let (start, size) = (VirtAddr::new(old.min(new)), Bytes::new(old.abs_diff(new)));
        if new > old {
            self.map(Place::At(start), size, Rights::READ_WRITE, Source::Anonymous)?;
        } else if new < old {
            self.unmap(start, size)?;
        }
        Ok(())
    }

    /// A process with the same areas and contents. The two share each private page until either writes to it.
    ///
    /// # Errors
    ///
    /// [`VmError::Alloc`].
    pub fn fork(&self) -> Result<Self, VmError> {
        self.0.fork().map(Self)
    }

    /// For the page-fault handler: after `Ok`, return to the instruction. `access` is the right that it needed.
    ///
    /// It takes time logarithmic in the areas, and zeroes or copies one page. It works with interrupts masked, unless a
    /// [`Pager`] is to sleep. While another thread changes the areas it returns `Ok` at once, and the instruction faults again.
    /// If that thread has unmapped the last area of the object that is asked for, the fault ends the object.
    ///
    /// # Errors
    ///
    /// Why the access cannot be made.
    pub fn fault(&self, address: impl Into<VirtAddr>, access: Rights) -> Result<(), Fault> {
        self.0.fault(address.into().get(), access)
    }

    /// Loads its tables on the running CPU, until that activates another. It takes constant time and never waits, in any
    /// context; so a scheduler calls it for each thread that it switches to.
    ///
    /// # Panics
    ///
    /// If it finds that a promise to [`Processes::init`] has been broken.
    pub fn activate(&self) {
        self.0.setup.switch(Some(&self.0), |_| true);
    }

    /// Replaces its limits. What it has beyond them stays.
    pub fn set_limits(&self, limits: Limits) {
        self.0.change().limits = limits;
    }

    /// The page that holds `address` at this moment; `None` if it has not been touched. A private page may move or be copied.
    #[must_use]
    pub fn page_at(&self, address: impl Into<VirtAddr>) -> Option<Page> {
        let (address, record) = (address.into().get(), &self.0);
        let mut state = record.gate.long(record.setup.space);
        state.areas.get(usize::try_from(address).ok()?)?;
        let slot = Some(record.walker().descend(address, 0)).filter(|it| it.get() != 0)?;
        let phys = record.setup.format().memory(slot.get(), slot.level);
        let virt = VirtAddr::new(address & !(slot.size() - 1));
        Some(Page { virt, phys, size: Bytes::new(slot.size()) })
    }

    /// [`ProcessStats::resident`], in constant time and in any context: for choosing a process to kill.
    #[must_use]
    pub fn resident(&self) -> FrameCount {
        FrameCount::new(self.0.resident())
    }

    /// Its figures. Takes time in its pages.
    #[must_use]
    pub fn stats(&self) -> ProcessStats {
        self.0.stats()
    }

    /// Its top-level table, in any context.
    #[must_use]
    pub fn root(&self) -> PhysAddr {
        self.0.root.start()
    }

    /// Keeps it as a plain address, for [`Processes::process_from_raw`].
    #[must_use = "the process leaks without its handle"]
    pub fn into_raw(self) -> NonNull<u8> {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }
}

impl<P: Mmu> Drop for Process<P> {
    fn drop(&mut self) {
        self.0.destroy();
    }
}

impl<P: Mmu> fmt::Debug for Process<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process")
            .field("root", &self.root())
            .field("resident", &self.resident())
            .finish()
    }
}
