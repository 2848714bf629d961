//! A flush on every CPU that may hold a translation.
//!
//! ```text
//! sender   take the turn, write the request, Idle -> Asked, interrupt ... wait for Idle, give back
//! member                                     read the request, flush, Asked -> Idle
//! ```
//!
//! One CPU has the turn at a time. Only it writes the request or changes who is a member, and it
//! keeps the turn until no seat is `Asked`, so nobody reads the request while it changes. A CPU
//! that waits for the turn answers requests meanwhile, which is why two senders cannot deadlock
//! although both have interrupts masked.

use core::cell::UnsafeCell;
use core::fmt;
use core::hint::spin_loop;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering, fence};

use super::flush::StaleSet;
use super::{Flush, Scope, Stale};
use crate::CpuId;
use crate::platform::Platform;

/// What a [`Shootdown`] needs from the kernel. Each function is called with interrupts masked, and
/// must not itself flush through the shootdown.
///
/// # Safety
///
/// - [`cpu`](Self::cpu) is exact: no two CPUs give the same answer, and none changes its own.
/// - [`flush_local`](Self::flush_local) leaves nothing of `stale` in the running CPU's TLB.
/// - A CPU [joins](Shootdown::join) before it uses the page tables that the shootdown serves.
pub unsafe trait Machine: 'static {
    /// Masks interrupts.
    type Platform: Platform;

    /// The running CPU. Ids may be sparse.
    fn cpu() -> CpuId;

    /// Sends `cpu` the interrupt whose handler calls [`Shootdown::serve`]. Earlier stores must be
    /// visible to that handler, which takes a barrier before an x2APIC write.
    fn interrupt(cpu: CpuId);

    /// Flushes the running CPU's TLB.
    fn flush_local(stale: Stale<'_>);
}

const VACANT: u8 = 0;
const IDLE: u8 = 1;
const ASKED: u8 = 2;

struct Seat {
    state: AtomicU8,
    cpu: AtomicUsize,
}

impl Seat {
    /// Ordered by the turn, or by reading `ASKED` with acquire ordering.
    fn cpu(&self) -> CpuId {
        CpuId::new(self.cpu.load(Ordering::Relaxed))
    }

    fn is_vacant(&self) -> bool {
        self.state.load(Ordering::Relaxed) == VACANT
    }
}

/// Flushes the TLBs of up to `CPUS` CPUs by inter-processor interrupts, and waits for them all.
///
/// A reference to it is a [`Flush`]. Any number of CPUs may flush at once, from any context but an
/// NMI; they go one at a time. Each method scans the `CPUS` seats, and all but
/// [`serve`](Self::serve) wait for other CPUs.
///
/// A member that spins with interrupts masked, on a lock that a flushing CPU may hold, must call
/// `serve` in that loop. The allocator's own locks are never held across a flush.
pub struct Shootdown<M: Machine, const CPUS: usize = 64> {
    turn: AtomicBool,
    request: UnsafeCell<StaleSet>,
    seats: [Seat; CPUS],
    machine: PhantomData<fn() -> M>,
}

// SAFETY: `request` is written only with the turn while no seat is asked, and read only by the CPU
// of a seat that is asked. The rest is atomic.
unsafe impl<M: Machine, const CPUS: usize> Sync for Shootdown<M, CPUS> where M::Platform: Sync {}

/// More CPUs tried to join a [`Shootdown`] than it has seats for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct TooManyCpus {
    /// The shootdown's `CPUS` parameter.
    pub seats: usize,
}

impl<M: Machine, const CPUS: usize> Shootdown<M, CPUS> {
    /// A shootdown with no members, for a `static`.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            turn: AtomicBool::new(false),
            request: UnsafeCell::new(StaleSet::EMPTY),
            seats: [const { Seat { state: AtomicU8::new(VACANT), cpu: AtomicUsize::new(0) } };
                CPUS],
            machine: PhantomData,
        }
    }

    /// Makes the running CPU a member, and empties its TLB of whatever it missed. Joining twice is
    /// the same as joining once.
    ///
    /// # Errors
    ///
    /// [`TooManyCpus`] if every seat is taken. The CPU must then stay off the page tables.
    pub fn join(&self) -> Result<(), TooManyCpus> {
        self.with_turn(|me| {
            let vacant = || self.seats.iter().find(|seat| seat.is_vacant());
            let seat = self.seat_of(me).or_else(vacant).ok_or(TooManyCpus { seats: CPUS })?;
            seat.cpu.store(me.get(), Ordering::Relaxed);
            seat.state.store(IDLE, Ordering::Relaxed);
            M::flush_local(Stale::Everything);
            Ok(())
        })
    }

    /// Stops interrupting the running CPU and waiting for it, before it goes offline or sleeps.
    ///
    /// # Safety
    ///
    /// Until it joins again, the CPU uses no mapping or page table that another might free.
    pub unsafe fn leave(&self) {
        self.with_turn(|me| {
            if let Some(seat) = self.seat_of(me) {
                seat.state.store(VACANT, Ordering::Relaxed);
            }
        });
    }

    /// Performs the flush that the running CPU has been asked for, if any. Call it from the
    /// handler of [`Machine::interrupt`]. Never waits.
    pub fn serve(&self) {
        M::Platform::masked(|| self.serve_as(M::cpu()));
    }

    /// A flush that interrupts only the members for which `may_cache` is true, such as those that
    /// are running one address space. The running CPU always flushes.
    ///
    /// `may_cache` runs with interrupts masked, after a full fence that follows the changes to the
    /// page tables. A CPU therefore announces itself, fences, and then loads the tables.
    ///
    /// # Safety
    ///
    /// `may_cache` is true for every CPU that may hold a translation that is flushed through it.
    #[must_use]
    pub unsafe fn among(&self, may_cache: impl FnMut(CpuId) -> bool) -> impl Flush {
        Among { shootdown: self, may_cache }
    }

    fn seat_of(&self, cpu: CpuId) -> Option<&Seat> {
        self.seats.iter().find(|seat| !seat.is_vacant() && seat.cpu() == cpu)
    }

    fn serve_as(&self, me: CpuId) {
        // Acquire: pairs with the release of `ASKED` in `shoot`.
        let asked = |seat: &&Seat| seat.state.load(Ordering::Acquire) == ASKED && seat.cpu() == me;
        let Some(seat) = self.seats.iter().find(asked) else { return };
        // SAFETY: the sender keeps the turn, and leaves the request alone, while this seat is asked.
        if let Some(stale) = unsafe { &*self.request.get() }.get() {
            M::flush_local(stale);
        }
        // Release: pairs with the wait in `shoot`, so this CPU's last accesses precede the reuse.
        seat.state.store(IDLE, Ordering::Release);
    }

    /// Masked, since a handler that flushed would wait for ever for its own CPU's turn to end.
    /// If `work` panics the turn is never given back, as a seat may still be asked.
    fn with_turn<R>(&self, work: impl FnOnce(CpuId) -> R) -> R {
        M::Platform::masked(|| {
            let me = M::cpu();
            // Acquire: pairs with the release below, by the CPU that had the turn before.
            while self.turn.load(Ordering::Relaxed) || self.turn.swap(true, Ordering::Acquire) {
                self.serve_as(me);
                spin_loop();
            }
            let result = work(me);
            self.turn.store(false, Ordering::Release);
            result
        })
    }

    fn shoot(&self, stale: Stale<'_>, mut may_cache: impl FnMut(CpuId) -> bool) {
        self.with_turn(|me| {
            // SAFETY: this CPU has the turn, and the one before it left no seat asked.
            let request = unsafe { &mut *self.request.get() };
            request.clear();
            match stale {
                // Any of the pages may be global, which matters if they overflow the request.
                Stale::Pages(pages) => {
                    pages.iter().for_each(|&page| request.add_page(page, Scope::Global));
                }
                Stale::AddressSpace => request.add_all(Scope::AddressSpace),
                Stale::Everything => request.add_all(Scope::Global),
            }
            // Pairs with the fence of a CPU that enters the address space: either `may_cache` sees
            // that CPU, or that CPU sees the changed tables.
            fence(Ordering::SeqCst);
            for seat in &self.seats {
                if !seat.is_vacant() && seat.cpu() != me && may_cache(seat.cpu()) {
                    seat.state.store(ASKED, Ordering::Release);
                    M::interrupt(seat.cpu());
                }
            }
            M::flush_local(stale);
            for seat in &self.seats {
                while seat.state.load(Ordering::Acquire) == ASKED {
                    spin_loop();
                }
            }
        });
    }
}

// SAFETY: `shoot` returns once this CPU and every member has flushed, and by the contract of
// `Machine` no other CPU uses the tables.
unsafe impl<M: Machine, const CPUS: usize> Flush for &Shootdown<M, CPUS> {
    fn flush(&mut self, stale: Stale<'_>) {
        self.shoot(stale, |_| true);
    }
}

struct Among<'a, M: Machine, const CPUS: usize, C> {
    shootdown: &'a Shootdown<M, CPUS>,
    may_cache: C,
}

// SAFETY: as for the whole shootdown; the caller of `among` vouches for the members left out.
unsafe impl<M: Machine, const CPUS: usize, C: FnMut(CpuId) -> bool> Flush
    for Among<'_, M, CPUS, C>
{
    fn flush(&mut self, stale: Stale<'_>) {
        self.shootdown.shoot(stale, &mut self.may_cache);
    }
}

impl<M: Machine, const CPUS: usize> Default for Shootdown<M, CPUS> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: Machine, const CPUS: usize> fmt::Debug for Shootdown<M, CPUS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = self.seats.iter().filter(|seat| !seat.is_vacant()).count();
        f.debug_struct("Shootdown").field("members", &members).finish_non_exhaustive()
    }
}

impl fmt::Display for TooManyCpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the shootdown has room for {} CPUs; raise its CPUS parameter", self.seats)
    }
}

impl core::error::Error for TooManyCpus {}
