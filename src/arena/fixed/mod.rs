//! A fixed number of objects of one type, for firmware that wants no general heap.
//!
//! Free slots form a stack. Each slot has a link, which holds how many slots lie between it and the next
//! free one. A pool of zeros is therefore a new one, and lies in `.bss`.

mod wait;

use core::cell::{Cell, UnsafeCell};
use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use critical_section::Mutex;

use crate::base::unwind::Finally;
use crate::{Misuse, MisuseKind, Refused};
use wait::{Queue, Wait};

/// The link of a slot that is held by a raw pointer. It would lead back to the slot itself.
const RAW: u16 = u16::MAX;

/// Takes at least a byte, so that each slot has an address of its own.
#[repr(C)]
union Slot<T> {
    value: ManuallyDrop<T>,
    _byte: u8,
}

/// The number of a slot. `N` stands for none.
#[derive(Clone, Copy)]
struct SlotIndex(usize);

#[repr(C)]
struct Ledger<const N: usize> {
    top: Cell<usize>,
    used: Cell<usize>,
    /// Empty unless every slot is taken.
    waiting: Queue,
    links: [Cell<u16>; N],
}

impl<const N: usize> Ledger<N> {
    #[inline]
    fn pop(&self) -> Option<SlotIndex> {
        let top = self.top.get();
        let skipped = self.links.get(top)?.get();
        self.top.set((top as u16).wrapping_add(skipped).wrapping_add(1).into());
        self.used.set(self.used.get() + 1);
        Some(SlotIndex(top))
    }

    #[inline]
    fn push(&self, slot: SlotIndex) {
        if let Some(link) = self.links.get(slot.0) {
            link.set((self.top.replace(slot.0) as u16).wrapping_sub(slot.0 as u16).wrapping_sub(1));
            self.used.set(self.used.get() - 1);
        }
    }
}

/// Room for `N` values of `T`, up to 65,535, as a `static` that needs no start-up.
///
/// Every call takes constant time, and interrupt handlers may make any of them. The pool locks with
/// `critical-section`, so it needs no compare-and-swap. It takes two bytes a slot, and four words.
///
/// ```
/// use framewright::arena::FixedPool;
///
/// static PACKETS: FixedPool<[u8; 64], 2> = FixedPool::new();
///
/// let mut packet = PACKETS.alloc([0; 64]).unwrap();
/// packet[0] = 7;
/// let second = PACKETS.alloc([1; 64]).unwrap();
/// assert!(PACKETS.alloc([2; 64]).is_err());
/// drop(second);
/// assert_eq!((packet[0], PACKETS.used(), PACKETS.free()), (7, 1, 1));
/// ```
#[repr(C)]
pub struct FixedPool<T, const N: usize> {
    /// It comes first, within reach of the short loads of a Cortex-M0.
    ledger: Mutex<Ledger<N>>,
    slots: UnsafeCell<MaybeUninit<[Slot<T>; N]>>,
}

// SAFETY: the ledger is used only in a critical section, and a slot only by its one owner. A raw
// pointer can take a value to another thread.
unsafe impl<T: Send, const N: usize> Sync for FixedPool<T, N> {}

impl<T, const N: usize> FixedPool<T, N> {
    /// A pool whose slots are all free.
    #[must_use]
    pub const fn new() -> Self {
        const { assert!(N <= u16::MAX as usize, "a fixed pool has at most 65,535 slots") };
        Self {
            ledger: Mutex::new(Ledger {
                top: Cell::new(0),
                used: Cell::new(0),
                waiting: Queue::new(),
                links: [const { Cell::new(0) }; N],
            }),
            slots: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    #[inline]
    fn with_ledger<R>(&self, work: impl FnOnce(&Ledger<N>) -> R) -> R {
        critical_section::with(|section| work(self.ledger.borrow(section)))
    }

    /// Moves `value` into a free slot.
    ///
    /// # Errors
    ///
    /// Every slot is taken. The value is given back.
    #[inline]
    pub fn alloc(&self, value: T) -> Result<Pooled<'_, T, N>, Refused<T>> {
        match self.with_ledger(Ledger::pop) {
            // SAFETY: the slot was just taken.
            Some(slot) => Ok(unsafe { self.fill(slot, value) }),
            None => Err(Refused(value)),
        }
    }

    /// Moves `value` into a free slot, and waits for one if need be. It works on any executor.
    ///
    /// Any number of tasks may wait. A freed slot goes straight to the one that has waited longest, so
    /// none starves. Dropping the future drops the value and passes its turn on.
    pub async fn alloc_async(&self, value: T) -> Pooled<'_, T, N> {
        let slot = Wait::new(self).await;
        // SAFETY: the wait ended with a slot that is ours.
        unsafe { self.fill(slot, value) }
    }

    /// Takes back the owner of a pointer from [`Pooled::into_raw`].
    ///
    /// # Errors
    ///
    /// The pointer is outside this pool (`Foreign`), not at the start of a slot (`Interior`), or to a slot
    /// that no raw pointer holds (`Double`). Nothing has changed.
    ///
    /// # Safety
    ///
    /// If a raw pointer holds that slot, it is the caller's and is not used again.
    pub unsafe fn pooled_from_raw(&self, value: NonNull<T>) -> Result<Pooled<'_, T, N>, Misuse> {
        let address = value.addr().get();
        let offset = address.wrapping_sub(self.slots.get().addr());
        let slot = SlotIndex(divide_exactly(offset, const { Divisor::of(size_of::<Slot<T>>()) }));
        let kind = if offset >= size_of::<[Slot<T>; N]>() {
            MisuseKind::Foreign
        } else if slot.0 >= N {
            MisuseKind::Interior
        } else if self.with_ledger(|ledger| {
            ledger.links.get(slot.0).filter(|link| link.get() == RAW).map(Cell::take).is_some()
        }) {
            return Ok(Pooled { pool: self, slot, value: PhantomData });
        } else {
            MisuseKind::Double
        };
        Err(kind.at(address as u64))
    }

    /// Drops the value behind a pointer from [`Pooled::into_raw`], and frees its slot.
    ///
    /// # Errors
    ///
    /// As for [`pooled_from_raw`](Self::pooled_from_raw).
    ///
    /// # Safety
    ///
    /// As for [`pooled_from_raw`](Self::pooled_from_raw).
    pub unsafe fn free_raw(&self, value: NonNull<T>) -> Result<(), Misuse> {
        // SAFETY: a raw pointer that holds the slot is the caller's, and is not used again.
        unsafe { self.pooled_from_raw(value) }.map(drop)
    }

    /// How many slots are taken.
    #[must_use]
    pub fn used(&self) -> usize {
        self.with_ledger(|ledger| ledger.used.get())
    }

    /// How many slots are free.
    #[must_use]
    pub fn free(&self) -> usize {
        N - self.used()
    }

    /// # Safety
    ///
    /// The slot is the caller's, and is empty.
    #[inline]
    unsafe fn fill(&self, slot: SlotIndex, value: T) -> Pooled<'_, T, N> {
        let owner = Pooled { pool: self, slot, value: PhantomData };
        // SAFETY: the slot is empty and nothing else has it, so no value is overwritten.
        unsafe { owner.pointer().write(value) };
        owner
    }

    /// # Safety
    ///
    /// The slot is the caller's, and is empty.
    #[inline]
    unsafe fn release(&self, slot: SlotIndex) {
        let waker = self.with_ledger(|ledger| {
            if ledger.waiting.is_empty() {
                ledger.push(slot);
                return None;
            }
            ledger.waiting.hand_over(slot)
        });
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// A divisor, prepared for [`divide_exactly`]: a Cortex-M0 has no instruction that divides.
struct Divisor {
    /// Times the divisor's odd part, this wraps to 1.
    inverse: usize,
    twos: u32,
}

impl Divisor {
    const fn of(divisor: usize) -> Self {
        let twos = divisor.trailing_zeros();
        let (odd, mut inverse) = (divisor >> twos, 1usize);
        // Newton's method: each round doubles the number of low bits that are right.
        while odd.wrapping_mul(inverse) != 1 {
            inverse = inverse.wrapping_mul(2usize.wrapping_sub(odd.wrapping_mul(inverse)));
        }
        Self { inverse, twos }
    }
}

/// The quotient if there is no remainder, and else a number larger than any quotient.
#[inline]
const fn divide_exactly(dividend: usize, divisor: Divisor) -> usize {
    dividend.wrapping_mul(divisor.inverse).rotate_right(divisor.twos)
}

impl<T, const N: usize> Default for FixedPool<T, N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, const N: usize> fmt::Debug for FixedPool<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FixedPool").field("slots", &N).field("used", &self.used()).finish()
    }
}

/// Owns a value in a [`FixedPool`], as a `Box` does. Dropping it drops the value and frees the slot.
#[must_use = "the slot is freed at once"]
pub struct Pooled<'a, T, const N: usize> {
    pool: &'a FixedPool<T, N>,
    slot: SlotIndex,
    /// Makes the owner `Sync` only if the value is.
    value: PhantomData<T>,
}

impl<T, const N: usize> Pooled<'_, T, N> {
    #[inline]
    fn pointer(&self) -> NonNull<T> {
        debug_assert!(self.slot.0 < N);
        let slots = self.pool.slots.get().cast::<Slot<T>>();
        // SAFETY: an owner's slot is in the pool.
        unsafe { NonNull::new_unchecked(slots).add(self.slot.0).cast() }
    }

    /// Moves the value out, and frees the slot.
    pub fn into_inner(this: Self) -> T {
        let this = ManuallyDrop::new(this);
        // SAFETY: the slot is ours, and its value is read once.
        unsafe {
            let value = this.pointer().read();
            this.pool.release(this.slot);
            value
        }
    }

    /// Gives the value up to a pointer, such as for a DMA descriptor or a C callback. It stays in its
    /// slot until [`FixedPool::pooled_from_raw`] or [`FixedPool::free_raw`] is given the pointer.
    #[must_use = "only the pointer can free the slot"]
    pub fn into_raw(this: Self) -> NonNull<T> {
        let this = ManuallyDrop::new(this);
        this.pool.with_ledger(|ledger| ledger.links.get(this.slot.0).map(|link| link.set(RAW)));
        this.pointer()
    }
}

impl<T, const N: usize> Drop for Pooled<'_, T, N> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the slot is ours, and is empty once its value's drop has returned or unwound.
        let _release = Finally(|| unsafe { self.pool.release(self.slot) });
        // SAFETY: the value is dropped once.
        unsafe { self.pointer().drop_in_place() };
    }
}

impl<T, const N: usize> Deref for Pooled<'_, T, N> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the slot is ours, and holds a value.
        unsafe { self.pointer().as_ref() }
    }
}

impl<T, const N: usize> DerefMut for Pooled<'_, T, N> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the slot is ours alone, and holds a value.
        unsafe { self.pointer().as_mut() }
    }
}

impl<T: fmt::Debug, const N: usize> fmt::Debug for Pooled<'_, T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

#[cfg(feature = "defmt-1")]
impl<T: defmt::Format, const N: usize> defmt::Format for Pooled<'_, T, N> {
    fn format(&self, f: defmt::Formatter<'_>) {
        T::format(self, f);
    }
}
