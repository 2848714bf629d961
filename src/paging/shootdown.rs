//! A flush of every CPU, in the way that the platform has. One by interrupts does not wait.
//!
//! ```text
//! begin   flush this CPU, add to the next round, start that if none is under way, interrupt
//! serve   if the round under way asks for this CPU: flush, and leave the round
//!         the last to leave counts its generation as done, and starts the next round
//! ```
//!
//! One round is under way at a time, and whatever is asked meanwhile shares the next. The lock orders
//! everything: a changed entry comes before `begin`, and so before each CPU's flush; that CPU's last
//! access through the old entry comes before it leaves, and so before anyone sees the generation done.

use core::hint::spin_loop;
use core::sync::atomic::{Ordering, fence};
use core::{fmt, mem};

use spin::Once;

use super::flush::StaleSet;
use super::{Flush, Stale, Tlb};
use crate::platform::{Cpus, Native};
use crate::sync::Lock;
use crate::{CpuId, Frames};

/// As many as `Config::cpus` takes.
const MOST_CPUS: usize = 4096;

/// Names a round. Rounds end in the order of their generations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Generation(u64);

impl Generation {
    /// Of a flush that needed no round.
    pub(crate) const PAST: Self = Self(0);
}

/// How long to wait for other CPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Some milliseconds, for a caller that may hold a lock on which they spin with interrupts masked.
    Bounded,
    /// The caller holds no such lock.
    Spinning,
    /// The caller may block.
    Yielding,
}

impl Patience {
    /// Looks until `is_over`, and returns whether it was. Now and then `is_over` is told to remind the
    /// other CPUs, since one that was just starting may have missed its interrupt.
    pub(crate) fn wait<P: Tlb>(self, mut is_over: impl FnMut(bool) -> bool) -> bool {
        const BOUND: u64 = 1 << 14;
        (1..).take_while(|&look| self != Self::Bounded || look <= BOUND).any(|look: u64| {
            let over = is_over(look.is_multiple_of(1024));
            match self {
                _ if over => {}
                Self::Yielding => P::Cpus::yield_now(),
                _ => (0..64).for_each(|_| spin_loop()),
            }
            over
        })
    }
}

#[derive(Clone, Copy)]
enum Route {
    /// There is only the CPU with this id, and this [`Tlb::hardware_id`].
    Alone(CpuId, Option<u32>),
    Broadcast(fn(Stale<'_>)),
    Interrupts {
        cpus: usize,
        interrupt: fn(CpuId) -> bool,
    },
}

struct CpuSet {
    words: [u64; MOST_CPUS / 64],
    count: usize,
}

impl CpuSet {
    const EMPTY: Self = Self { words: [0; MOST_CPUS / 64], count: 0 };

    fn contains(&self, cpu: usize) -> bool {
        self.words[cpu / 64] >> (cpu % 64) & 1 != 0
    }

    fn set(&mut self, cpu: usize, is_member: bool) {
        if self.contains(cpu) != is_member {
            self.words[cpu / 64] ^= 1 << (cpu % 64);
            self.count = if is_member { self.count + 1 } else { self.count - 1 };
        }
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        (0..MOST_CPUS).filter(|&cpu| self.contains(cpu)).take(self.count)
    }
}

struct Round {
    stale: StaleSet,
    /// The CPUs that have yet to flush.
    behind: CpuSet,
}

/// The round of generation `done + 1` is under way if any CPU is behind in it. If none is, the one after
/// it is empty too.
struct Rounds {
    /// By the parity of their generations.
    rounds: [Round; 2],
    done: u64,
}

impl Rounds {
    fn round(&mut self, generation: u64) -> &mut Round {
        &mut self.rounds[(generation % 2) as usize]
    }

    fn under_way(&mut self) -> (Generation, &Round) {
        (Generation(self.done + 1), self.round(self.done + 1))
    }

    /// A CPU may have flushed for the round under way already, so nothing is added to that.
    fn add(&mut self, stale: Stale<'_>, cpus: &mut dyn Iterator<Item = usize>) -> Generation {
        let Some(first) = cpus.next() else { return Generation::PAST };
        let generation = self.done + 1 + u64::from(self.under_way().1.behind.count > 0);
        let round = self.round(generation);
        round.stale.add(stale);
        cpus.chain([first]).for_each(|cpu| round.behind.set(cpu, true));
        Generation(generation)
    }

    /// Returns whether this began another round, whose CPUs the caller interrupts.
    fn leave(&mut self, Generation(generation): Generation, cpu: usize) -> bool {
        if generation != self.done + 1 {
            return false;
        }
        let round = self.round(generation);
        round.behind.set(cpu, false);
        if round.behind.count > 0 {
            return false;
        }
        round.stale.clear();
        self.done = generation;
        self.under_way().1.behind.count > 0
    }
}

/// Flushes the TLBs of all CPUs, for a kernel that has no [`KernelSpace`](crate::vm::KernelSpace). That
/// has one inside, and the same methods.
///
/// A reference to it is a [`Flush`], for a [`Batch`](super::Batch). It uses the platform's
/// [broadcast](Tlb::broadcast) if there is one, and else the kernel's
/// [interrupter](Cpus::interrupter). Any number of CPUs may flush at once, from any context but an NMI.
///
/// A `Flush` returns when every CPU has flushed. So a CPU that spins with interrupts masked, on a lock
/// that is held across one, calls [`serve`](Self::serve) in that loop.
pub struct Shootdown<P: Tlb = Native> {
    route: Once<Route>,
    rounds: Lock<Rounds, P>,
}

/// There are several CPUs, and no way to flush the others' TLBs: implement
/// [`Cpus::interrupter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub struct NoInterrupter;

impl<P: Tlb> Shootdown<P> {
    /// For a `static`. Flushing before [`init`](Self::init) panics. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        const IDLE: Round = Round { stale: StaleSet::EMPTY, behind: CpuSet::EMPTY };
        Self { route: Once::new(), rounds: Lock::new(Rounds { rounds: [IDLE; 2], done: 0 }) }
    }

    /// Chooses the way to flush, for the CPUs that `frames` were started with. Takes constant time. A
    /// later call changes nothing.
    ///
    /// # Errors
    ///
    /// If there are several CPUs, and neither a broadcast nor an interrupter.
    ///
    /// # Safety
    ///
    /// Unless the platform has a broadcast: [`Config::cpus`](crate::Config::cpus) counts every CPU that
    /// uses the page tables, [`Cpus::id`] gives each its own number below that, and
    /// [`Cpus::interrupter`] does as it says. On RISC-V with no interrupter, the firmware's remote fence
    /// returns only when the harts have fenced, as OpenSBI's does.
    pub unsafe fn init(&self, frames: &Frames<P>) -> Result<(), NoInterrupter> {
        let route = match (P::broadcast(), frames.pages().cpus()) {
            (Some(flush), _) => Route::Broadcast(flush),
            (None, 1) => Route::Alone(P::Cpus::id(), P::hardware_id()),
            (None, cpus) => {
                Route::Interrupts { cpus, interrupt: P::Cpus::interrupter().ok_or(NoInterrupter)? }
            }
        };
        self.route.call_once(|| route);
        Ok(())
    }

    /// Performs the flush that the running CPU has been asked for, if any. Call it from the handler of
    /// the interrupt. It never waits.
    pub fn serve(&self) {
        self.advance(false);
    }

    /// Flushes `stale` and waits, but interrupts only the CPUs for which `may_cache` is true, such as those that are
    /// running one address space. The running CPU always flushes.
    ///
    /// `may_cache` runs with interrupts masked, after a full fence that follows the changes to the
    /// page tables. A CPU therefore announces itself, fences, and then loads the tables.
    ///
    /// A [`Flush`] that calls this must leave out no CPU that may hold the translation.
    pub fn flush_among(&self, stale: Stale<'_>, mut may_cache: impl FnMut(CpuId) -> bool) {
        self.wait(self.begin_among(stale, Some(&mut may_cache)), Patience::Spinning);
    }

    /// Whether a flush takes other CPUs' interrupts. If not, it is done when `begin` returns.
    pub(crate) fn interrupts(&self) -> bool {
        matches!(self.route.get(), Some(Route::Interrupts { .. }))
    }

    /// Whether the kernel has promised that no two CPUs share an id.
    pub(crate) fn has_exact_ids(&self) -> bool {
        !matches!(self.route.get(), Some(Route::Broadcast(_)))
    }

    /// The running CPU. Nobody would ever interrupt one that is not counted.
    fn me(route: Route) -> usize {
        let me = P::Cpus::id();
        let is_counted = match route {
            Route::Alone(id, hardware) => (me, P::hardware_id()) == (id, hardware),
            Route::Broadcast(_) => true,
            Route::Interrupts { cpus, .. } => me.get() < cpus,
        };
        assert!(is_counted, "TLB flushes do not reach this CPU: count it in `Config::cpus`");
        me.get()
    }

    /// Flushes the running CPU, and asks the others. It never waits: they have flushed once
    /// [`done`](Self::done) reaches the result.
    pub(crate) fn begin(&self, stale: Stale<'_>) -> Generation {
        self.begin_among(stale, None)
    }

    fn begin_among(
        &self,
        stale: Stale<'_>,
        may_cache: Option<&mut dyn FnMut(CpuId) -> bool>,
    ) -> Generation {
        let route = *self.route.get().expect("a shootdown flushes only after its `init`");
        if let Route::Broadcast(flush) = route {
            flush(stale);
            return Generation::PAST;
        }
        let generation = P::masked(|| {
            let me = Self::me(route);
            P::flush_here(stale);
            let Route::Interrupts { cpus, .. } = route else { return Generation::PAST };
            // Pairs with the fence of a CPU that enters the address space, or is being started: either
            // this one learns of it, or it sees the changed tables.
            fence(Ordering::SeqCst);
            let mut others = (0..cpus).filter(|&cpu| cpu != me);
            match may_cache {
                None => self.rounds.with(|it| it.add(stale, &mut others)),
                Some(is_in) => self.ask(stale, &mut others.filter(|&it| is_in(CpuId::new(it)))),
            }
        });
        self.advance(generation != Generation::PAST);
        generation
    }

    /// `cpus` calls the kernel, so it runs before the lock is taken. Not inlined, like `flush_if_asked`, so
    /// that its large local leaves the stack when it returns.
    #[inline(never)]
    fn ask(&self, stale: Stale<'_>, cpus: &mut dyn Iterator<Item = usize>) -> Generation {
        let mut asked = CpuSet::EMPTY;
        cpus.for_each(|cpu| asked.set(cpu, true));
        self.rounds.with(|it| it.add(stale, &mut asked.iter()))
    }

    /// The latest generation that every CPU has flushed for.
    pub(crate) fn done(&self) -> Generation {
        if self.interrupts() {
            self.rounds.with(|it| Generation(it.done))
        } else {
            Generation::PAST
        }
    }

    /// Serves other CPUs meanwhile, so that two that wait with interrupts masked cannot deadlock. Returns
    /// whether the generation is done.
    pub(crate) fn wait(&self, generation: Generation, patience: Patience) -> bool {
        patience.wait::<P>(|remind| {
            self.advance(remind);
            generation <= self.done()
        })
    }

    /// Does the running CPU's part. Interrupts the CPUs of each round that this begins, and if it is to
    /// `remind`, those of the round under way.
    pub(crate) fn advance(&self, mut remind: bool) {
        let Some(&route @ Route::Interrupts { cpus, interrupt }) = self.route.get() else { return };
        P::masked(|| {
            let me = Self::me(route);
            loop {
                remind |= self.flush_if_asked(me);
                if !mem::take(&mut remind) {
                    return;
                }
                remind = self.interrupt_others(me, cpus, interrupt);
            }
        });
    }

    /// Returns whether this began another round.
    #[inline(never)]
    fn flush_if_asked(&self, me: usize) -> bool {
        let mut stale = StaleSet::EMPTY;
        let asked = self.rounds.with(|rounds| {
            let (generation, round) = rounds.under_way();
            round.behind.contains(me).then(|| stale = round.stale).map(|()| generation)
        });
        asked.is_some_and(|generation| {
            stale.get().map(P::flush_here);
            self.rounds.with(|rounds| rounds.leave(generation, me))
        })
    }

    /// Returns whether this began another round.
    fn interrupt_others(&self, me: usize, cpus: usize, interrupt: fn(CpuId) -> bool) -> bool {
        let mut began = false;
        for index in 0..cpus.div_ceil(64) {
            let (generation, mut behind) = self.rounds.with(|rounds| {
                let (generation, round) = rounds.under_way();
                (generation, round.behind.words[index])
            });
            while behind != 0 {
                let cpu = index * 64 + behind.trailing_zeros() as usize;
                behind &= behind - 1;
                if cpu != me && !interrupt(CpuId::new(cpu)) {
                    began |= self.rounds.with(|it| it.leave(generation, cpu));
                }
            }
        }
        began
    }
}

// SAFETY: it returns once every CPU has flushed, and by the contract of `init` no other uses the tables.
unsafe impl<P: Tlb> Flush for &Shootdown<P> {
    fn flush(&mut self, stale: Stale<'_>) {
        self.wait(self.begin(stale), Patience::Spinning);
    }
}

impl<P: Tlb> Default for Shootdown<P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Tlb> fmt::Debug for Shootdown<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shootdown").field("rounds", &self.done().0).finish_non_exhaustive()
    }
}

impl fmt::Display for NoInterrupter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("there is no way to flush the other CPUs' TLBs: implement `Cpus::interrupter`")
    }
}

impl core::error::Error for NoInterrupter {}
