//! What the space needs from a kernel's page tables.

use core::any::Any;

use crate::paging::{Attributes, MemoryType, Page, PageSizes, Rights, VirtAddr};
use crate::{Bytes, PhysAddr, PhysRange};

/// A kernel's page tables, as a [`KernelSpace`](super::KernelSpace) changes them: one entry at a time.
///
/// The space calls these methods under its page-table lock, with interrupts masked, and only for
/// addresses in its range. It does the flushing. A method must not call the space.
///
/// # Safety
///
/// Each method does what it says to the tables that every CPU uses for the space's range.
pub unsafe trait PageMapper: Any + Send {
    /// The bytes that one entry covers at each level, from a page to an entry of the top-level
    /// table: [`PageSizes::RISCV_SV39`] for three levels of 512 entries, and
    /// [`PageSizes::RISCV_SV48`] for four, on any architecture. [`PageSizes::I686`] is for two of 1,024.
    fn levels(&self) -> PageSizes;

    /// Maps `page`, which is vacant, for the kernel alone and not for execution. When this returns,
    /// the MMU of every CPU sees the entry: on Arm that takes `dsb ishst` and `isb`.
    ///
    /// # Errors
    ///
    /// [`MapFailure::NeedsTable`] if `spare` has too few page tables; the space then calls again
    /// with one more. The tables that were linked by then may stay.
    ///
    /// # Safety
    ///
    /// The mapping breaks no assumption of other code.
    unsafe fn map(
        &mut self,
        page: Page,
        access: Access,
        spare: &mut SpareTables,
    ) -> Result<(), MapFailure>;

    /// The memory behind the whole page that `address` lies in; `None` if it is not mapped.
    fn translate(&mut self, address: VirtAddr) -> Option<PhysRange>;

    /// Clears the entry of `page`, which [`map`](Self::map) made.
    ///
    /// # Safety
    ///
    /// Nothing uses the page any more.
    unsafe fn unmap(&mut self, page: Page);

    /// The largest page that [`map`](Self::map) takes; by default the smallest. Huge pages need
    /// [`unlink_table`](Self::unlink_table), and a `map` that uses `spare`. The top level is never used for a page.
    fn largest_page(&self) -> Bytes {
        self.levels().base()
    }

    /// The first physical address that an entry cannot hold, such as 4 GiB for 32-bit x86 without PAE. The space takes no
    /// frame from there on. By default there is none.
    fn physical_end(&self) -> PhysAddr {
        PhysAddr::new(u64::MAX)
    }

    /// If the entry that covers the `size` bytes at `start` leads to a page table, clears the entry
    /// and returns the table. After a flush the space frees it, if it is one of the allocator's frames in
    /// the direct map. Until then its first eight bytes hold a frame's address with no flag set, which the
    /// MMU must take for a vacant entry. By default tables stay for good.
    ///
    /// # Safety
    ///
    /// `size` is one of the [`levels`](Self::levels), neither the first nor the last, and divides
    /// `start`. Such a table is empty.
    unsafe fn unlink_table(&mut self, start: VirtAddr, size: Bytes) -> Option<PhysAddr> {
        let _ = (start, size);
        None
    }

    /// For a mapper whose methods take a lock of the kernel's own: whether the running CPU may be
    /// holding that lock. The heap then does not fall back, and a drop leaves the unmapping for later.
    /// A needless `true` is safe, so the lock's `is_locked` will do. By default `false`.
    #[must_use]
    fn is_locked_here() -> bool
    where
        Self: Sized,
    {
        false
    }
}

/// How a page may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Access {
    /// Ordinary memory.
    ReadWrite,
    /// Ordinary memory, where a write faults.
    ReadOnly,
    /// Registers: writable and uncached.
    Device,
    /// A framebuffer. Tables that have no such type treat it as a device.
    WriteCombining,
}

impl Access {
    /// Whether the page may be written to.
    #[must_use]
    pub const fn is_writable(self) -> bool {
        !matches!(self, Self::ReadOnly)
    }

    /// Whether the page must bypass the caches.
    #[must_use]
    pub const fn is_device(self) -> bool {
        matches!(self, Self::Device | Self::WriteCombining)
    }

    pub(super) const fn attributes(self) -> Attributes {
        let rights = if self.is_writable() { Rights::READ_WRITE } else { Rights::READ };
        Attributes::new(rights).global().memory_type(match self {
            Self::ReadWrite | Self::ReadOnly => MemoryType::WriteBack,
            Self::Device => MemoryType::Device,
            Self::WriteCombining => MemoryType::WriteCombining,
        })
    }
}

/// Why [`PageMapper::map`] did not map a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum MapFailure {
    /// There are too few spare page tables.
    NeedsTable,
    /// The entry is in use, or a huge page is above it.
    Occupied,
    /// The tables cannot express the virtual or the physical address.
    BadAddress,
}

/// Zeroed frames in the direct map, for [`PageMapper::map`] to link as page tables.
///
/// The space requests them with no lock held, so nothing is zeroed while interrupts are masked.
#[derive(Debug)]
pub struct SpareTables {
    /// Five levels need four new tables at most.
    tables: [PhysAddr; 4],
    len: usize,
}

impl SpareTables {
    pub(super) const fn new() -> Self {
        Self { tables: [PhysAddr::new(0); 4], len: 0 }
    }

    pub(super) const fn is_full(&self) -> bool {
        self.len == self.tables.len()
    }

    pub(super) fn push(&mut self, table: PhysAddr) {
        self.tables[self.len] = table;
        self.len += 1;
    }

    /// Takes one frame, which the caller must link.
    #[must_use]
    pub fn take(&mut self) -> Option<PhysAddr> {
        self.len = self.len.checked_sub(1)?;
        Some(self.tables[self.len])
    }

    /// How many are left.
    #[must_use]
    pub const fn count(&self) -> usize {
        self.len
    }
}
