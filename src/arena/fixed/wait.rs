//! The tasks that wait for a slot of a fixed pool, oldest first.
//!
//! The queue runs through the waiting futures themselves, so it has no limit and needs no memory. A
//! future is pinned while it is on the queue, and leaves it when dropped. Wakers are cloned, woken and
//! dropped outside the critical section (invariant 7).

use core::cell::Cell;
use core::marker::PhantomPinned;
use core::pin::Pin;
use core::ptr::NonNull;
use core::task::{Context, Poll, Waker};

use super::{FixedPool, Ledger, SlotIndex};

type Link = Cell<Option<NonNull<Waiter>>>;

#[derive(Clone, Copy)]
enum State {
    Idle,
    Queued,
    Granted(SlotIndex),
}

/// Used only in a critical section.
struct Waiter {
    state: Cell<State>,
    waker: Cell<Option<Waker>>,
    earlier: Link,
    later: Link,
}

/// Every waiter on it is alive and pinned.
pub(super) struct Queue {
    first: Link,
    last: Link,
}

// SAFETY: waiters are reached only in a critical section, and wakers may be sent.
unsafe impl Send for Queue {}

impl Queue {
    pub(super) const fn new() -> Self {
        Self { first: Cell::new(None), last: Cell::new(None) }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first.get().is_none()
    }

    /// Gives `slot` to the first waiter, and returns its waker.
    #[cold]
    pub(super) fn hand_over(&self, slot: SlotIndex) -> Option<Waker> {
        // SAFETY: a waiter is pinned, and leaves the queue before it is dropped.
        let waiter = unsafe { self.first.get()?.as_ref() };
        // SAFETY: it is on this queue.
        unsafe { self.remove(waiter) };
        waiter.state.set(State::Granted(slot));
        waiter.waker.take()
    }

    /// # Safety
    ///
    /// `waiter` is on no queue, and stays alive and in place until it has been removed.
    unsafe fn append(&self, waiter: &Waiter) {
        let new = Some(NonNull::from(waiter));
        let earlier = self.last.replace(new);
        waiter.earlier.set(earlier);
        waiter.later.set(None);
        // SAFETY: the last waiter is still on the queue, so it is alive and in place.
        earlier.map_or(&self.first, |earlier| unsafe { &earlier.as_ref().later }).set(new);
    }

    /// # Safety
    ///
    /// `waiter` is on this queue.
    #[inline]
    unsafe fn remove(&self, waiter: &Waiter) {
        let (earlier, later) = (waiter.earlier.get(), waiter.later.get());
        // SAFETY: its neighbours are on the queue too.
        unsafe {
            earlier.map_or(&self.first, |earlier| &earlier.as_ref().later).set(later);
            later.map_or(&self.last, |later| &later.as_ref().earlier).set(earlier);
        }
    }
}

/// Ends with a slot that is the caller's.
pub(super) struct Wait<'a, T, const N: usize> {
    pool: &'a FixedPool<T, N>,
    waiter: Waiter,
    _pinned: PhantomPinned,
}

// SAFETY: the waiter is reached only in a critical section.
unsafe impl<T: Send, const N: usize> Send for Wait<'_, T, N> {}

impl<'a, T, const N: usize> Wait<'a, T, N> {
    pub(super) const fn new(pool: &'a FixedPool<T, N>) -> Self {
        let waiter = Waiter {
            state: Cell::new(State::Idle),
            waker: Cell::new(None),
            earlier: Cell::new(None),
            later: Cell::new(None),
        };
        Self { pool, waiter, _pinned: PhantomPinned }
    }
}

impl<T, const N: usize> Future for Wait<'_, T, N> {
    type Output = SlotIndex;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<SlotIndex> {
        let Self { pool, waiter, .. } = self.into_ref().get_ref();
        let waker = Cell::new(Some(context.waker().clone()));
        pool.with_ledger(|ledger: &Ledger<N>| {
            match waiter.state.replace(State::Idle) {
                State::Granted(slot) => return Poll::Ready(slot),
                State::Idle => match ledger.pop() {
                    Some(slot) => return Poll::Ready(slot),
                    // SAFETY: the future is pinned, and its `drop` removes the waiter.
                    None => unsafe { ledger.waiting.append(waiter) },
                },
                State::Queued => {}
            }
            waiter.state.set(State::Queued);
            waiter.waker.swap(&waker);
            Poll::Pending
        })
    }
}

impl<T, const N: usize> Drop for Wait<'_, T, N> {
    fn drop(&mut self) {
        let waiter = &self.waiter;
        let state = self.pool.with_ledger(|ledger| {
            if let State::Queued = waiter.state.get() {
                // SAFETY: a queued waiter is on its pool's queue.
                unsafe { ledger.waiting.remove(waiter) };
            }
            waiter.state.get()
        });
        if let State::Granted(slot) = state {
            // SAFETY: the slot was granted to this future, which never passed it on.
            unsafe { self.pool.release(slot) };
        }
    }
}
