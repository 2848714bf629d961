//! A table with an entry for each CPU.
//!
//! Each entry has a lock of its own. The lock is nearly always free, but it must be there: a CPU's id is
//! only a hint, and any CPU may drain another's entry.

use core::ptr::{self, NonNull};
use core::slice;
use core::sync::atomic::Ordering;

use super::lock::{Lock, Padded};
use super::native::{AtomicPtr, AtomicUsize};
use crate::CpuId;
use crate::base::carver::Blank;
use crate::platform::{Cpus, Platform};

/// One CPU's entry, on cache lines of its own.
pub(crate) type CpuSlot<T, P> = Padded<Lock<T, P>>;

/// Has no entries until [`install`](Self::install) gives it some. Then there is a power of two of them,
/// and CPUs with larger ids share.
pub(crate) struct PerCpu<T, P> {
    first: AtomicPtr<CpuSlot<T, P>>,
    mask: AtomicUsize,
    /// Makes the table `Send` and `Sync` exactly where its entries are.
    entries: core::marker::PhantomData<Lock<T, P>>,
}

impl<T, P: Platform> PerCpu<T, P> {
    pub(crate) const fn new() -> Self {
        let (first, mask) = (AtomicPtr::new(ptr::null_mut()), AtomicUsize::new(0));
        Self { first, mask, entries: core::marker::PhantomData }
    }

    /// Writes a blank entry for each place in `table`, and starts to use them.
    ///
    /// # Safety
    ///
    /// As for [`attach`](Self::attach), except that the entries need not be written.
    pub(crate) unsafe fn install(&self, table: NonNull<[CpuSlot<T, P>]>)
    where
        T: Blank,
    {
        const { assert!(!core::mem::needs_drop::<CpuSlot<T, P>>()) };
        // SAFETY: the places are this table's own, and an assignment has nothing to drop. `write` would take a copy.
        unsafe {
            for index in 0..table.len() {
                *table.cast::<CpuSlot<T, P>>().as_ptr().add(index) =
                    const { Padded(Lock::new(T::BLANK)) };
            }
            self.attach(table);
        }
    }

    /// Starts to use entries that are written already.
    ///
    /// # Safety
    ///
    /// `table` has a power of two of entries, and is this table's own for as long as it is used. If
    /// there were entries before, nothing else is using them now.
    pub(crate) unsafe fn attach(&self, table: NonNull<[CpuSlot<T, P>]>) {
        debug_assert!(table.len().is_power_of_two());
        self.mask.store(table.len() - 1, Ordering::Relaxed);
        // Pairs with the acquires below: whoever sees the pointer sees the mask and the entries.
        self.first.store(table.cast().as_ptr(), Ordering::Release);
    }

    /// Where the entries are, if there are any.
    pub(crate) fn table(&self) -> Option<NonNull<[CpuSlot<T, P>]>> {
        let first = NonNull::new(self.first.load(Ordering::Acquire))?;
        Some(NonNull::slice_from_raw_parts(first, self.mask.load(Ordering::Relaxed) + 1))
    }

    pub(crate) fn slots(&self) -> &[CpuSlot<T, P>] {
        // SAFETY: `attach` was given that many written entries, which last as long as this.
        self.table()
            .map_or(&[], |it| unsafe { slice::from_raw_parts(it.cast().as_ptr(), it.len()) })
    }

    #[inline]
    pub(crate) fn of(&self, cpu: CpuId) -> Option<&Lock<T, P>> {
        Some(self.place_of(cpu)?.1)
    }

    /// A CPU's entry, and the index of that.
    #[inline]
    pub(crate) fn place_of(&self, cpu: CpuId) -> Option<(usize, &Lock<T, P>)> {
        let first = NonNull::new(self.first.load(Ordering::Acquire))?;
        // The test lets the optimiser drop the load where every caller is known to be CPU 0.
        let index = if cpu.get() == 0 { 0 } else { cpu.slot(self.mask.load(Ordering::Relaxed)) };
        // SAFETY: `attach` was given written entries, and the index is at most the mask.
        Some((index, unsafe { &first.add(index).as_ref().0 }))
    }

    /// Runs `work` on the running CPU's entry, if there are entries.
    #[cfg_attr(not(target_has_atomic = "8"), allow(dead_code, reason = "only `vm` uses it"))]
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(self.of(P::Cpus::id())?.with_own(work))
    }
}
