//! What a TLB flush must remove, and who performs it.

use super::VirtAddr;

/// The most pages that are flushed one by one; past this, one full flush takes their place.
pub(super) const MOST_PAGES: usize = 32;

/// Which address spaces may hold a translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Scope {
    /// Those that use the changed tables. With PCIDs and shared kernel tables, that is more than one.
    AddressSpace,
    /// All of them: the page was marked global, so it outlives a switch of address space.
    Global,
}

/// The translations that a flush must remove. Treat an unknown variant as `Everything`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Stale<'a> {
    /// The pages at these addresses, of whatever size, global or not. No page table was freed.
    Pages(&'a [VirtAddr]),
    /// Every page that is not global, and the cached entries of the upper page tables.
    AddressSpace,
    /// Every page, global ones too, and the cached entries of the upper page tables.
    Everything,
    /// As `Everything`, and the instructions that the CPU has fetched ahead or cached.
    Code,
    /// As `Code`, and the data in the CPU's caches, which is written back first. Only a platform whose
    /// [`flush_cache`](super::Mmu::flush_cache) can return `false` has to do more than for `Code`.
    Caches,
}

/// Removes translations from the TLBs, on behalf of a [`Batch`](super::Batch).
///
/// # Safety
///
/// When [`flush`](Self::flush) returns, no CPU or device may still hold a translation that `stale`
/// names and that was cached before the call: the frames behind them are reused at once.
pub unsafe trait Flush {
    /// Removes at least `stale`, and waits until that is done. Runs in the batch's context, with no
    /// lock of the allocator held.
    fn flush(&mut self, stale: Stale<'_>);
}

/// A growing [`Stale`] that owns its addresses, and widens to a full flush when they do not fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StaleSet {
    pages: [VirtAddr; MOST_PAGES],
    len: usize,
    full: bool,
    global: bool,
    code: bool,
    caches: bool,
}

impl StaleSet {
    pub(crate) const EMPTY: Self = Self {
        pages: [VirtAddr::new(0); MOST_PAGES],
        len: 0,
        full: false,
        global: false,
        code: false,
        caches: false,
    };

    pub(crate) fn add_page(&mut self, page: VirtAddr, scope: Scope) {
        self.global |= scope == Scope::Global;
        match self.pages.get_mut(self.len) {
            Some(slot) => {
                *slot = page;
                self.len += 1;
            }
            None => self.full = true,
        }
    }

    pub(crate) fn add_all(&mut self, scope: Scope) {
        self.global |= scope == Scope::Global;
        self.full = true;
    }

    #[cfg(target_has_atomic = "8")]
    pub(crate) fn add(&mut self, stale: Stale<'_>) {
        match stale {
            // Any of the pages may be global, which matters if they do not fit.
            Stale::Pages(pages) => pages.iter().for_each(|&it| self.add_page(it, Scope::Global)),
            Stale::AddressSpace => self.add_all(Scope::AddressSpace),
            Stale::Everything | Stale::Code | Stale::Caches => self.add_all(Scope::Global),
        }
        self.code |= stale == Stale::Code;
        self.caches |= stale == Stale::Caches;
    }

    pub(crate) fn clear(&mut self) {
        self.len = 0;
        [self.full, self.global, self.code, self.caches] = [false; 4];
    }

    /// `None` if there is nothing to flush.
    pub(crate) fn get(&self) -> Option<Stale<'_>> {
        match (self.full, self.global) {
            (true, true) if self.caches => Some(Stale::Caches),
            (true, true) if self.code => Some(Stale::Code),
            (true, true) => Some(Stale::Everything),
            (true, false) => Some(Stale::AddressSpace),
            (false, _) => (self.len > 0).then(|| Stale::Pages(&self.pages[..self.len])),
        }
    }
}
