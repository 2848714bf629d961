//! What the allocators need from a machine, and ready-made answers.
//!
//! | platform | for | excludes others by |
//! |---|---|---|
//! | `X86_64`, `I686`, `AArch64`, `RiscV64` | kernels (each exists on its own architecture) | masking interrupts, then a spin lock |
//! | [`SingleCore`] | boards | `critical-section` |
//! | [`Hosted`] | tests and tools under an operating system | a spin lock |
//! | [`Local`] | a single owner: early boot, one core | the type system; no lock at all |
//!
//! [`Native`] is the architecture's own, and the default. Platforms are types only; no value of them is ever made.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "riscv64")]
mod riscv64;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
mod x86;

use core::cell::Cell;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, Ordering};

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::AArch64;
#[cfg(target_arch = "riscv64")]
pub use self::riscv64::RiscV64;
#[cfg(target_arch = "x86")]
pub use self::x86::I686;
#[cfg(target_arch = "x86_64")]
pub use self::x86::X86_64;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub(crate) use self::x86::{Pc, control_registers};
use crate::{CpuId, NodeId, TaskId};

/// The platform of the architecture that is being compiled for, and the default of every type here:
/// `X86_64`, `I686`, `AArch64` or `RiscV64`, and on any other [`SingleCore`].
///
/// The first four run privileged instructions, so a test under an operating system names [`Hosted`].
pub type Native<C = BootCpu> = Architecture<C>;

#[cfg(target_arch = "aarch64")]
use self::AArch64 as Architecture;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
use self::Pc as Architecture;
#[cfg(target_arch = "riscv64")]
use self::RiscV64 as Architecture;
#[cfg(not(any(
    target_arch = "aarch64",
    target_arch = "riscv64",
    target_arch = "x86",
    target_arch = "x86_64"
)))]
use self::SingleCore as Architecture;

/// The one type parameter of every allocator here.
///
/// The allocators call these functions from any context, so they must not allocate, block or panic.
///
/// # Safety
///
/// An allocator is `Sync` if its platform is. Such a platform must keep anything else that uses the
/// allocator from running on this CPU during [`masked`](Self::masked), or accept that it deadlocks
/// on the spin lock. If it sets [`SMP`](Self::SMP) to `false` there is no spin lock, and `masked`
/// alone must exclude every other user and order their memory accesses, as a lock would.
pub unsafe trait Platform: 'static {
    /// What the kernel knows about the running CPU; [`BootCpu`] if nothing.
    type Cpus: Cpus;

    /// Bytes in a frame: a power of two from 64 to 65,536.
    const FRAME_SIZE: usize = 4096;

    /// Whether locks must also exclude other CPUs. Needs compare-and-swap.
    const SMP: bool = true;

    /// Whether each CPU keeps a few free frames and objects of its own. By default a single core with
    /// frames under 4 KiB, which is a board, does not, and so links no code for it.
    /// Not part of the API: it is here only so that `Local` can pass it on.
    #[doc(hidden)]
    const CPU_CACHES: bool = Self::Cpus::HAVE_CACHES && (Self::SMP || Self::FRAME_SIZE >= 4096);

    /// Runs `work` with interrupts masked, then restores the earlier state. Calls nest.
    fn masked<R>(work: impl FnOnce() -> R) -> R;

    /// Whether the caller may be made to wait, for reclaimers or for purged memory. Must be `false`
    /// in an interrupt handler and while interrupts are masked.
    #[must_use]
    fn may_block() -> bool {
        false
    }

    /// Called each time a lock is taken that is not one CPU's own, for those who count contention.
    #[inline]
    fn note_shared_lock() {}

    /// Whether the kernel can read the page of `address`. `read` gives the word at a physical address, if that is in the
    /// direct map. Not part of the API: a platform of your own implements [`Cpus::stack_end`].
    #[cfg(feature = "debug")]
    #[doc(hidden)]
    fn is_mapped(_address: usize, _read: &dyn Fn(u64) -> Option<u64>) -> bool {
        false
    }
}

/// What the kernel knows about its CPUs. To the allocators the answers are hints: a stale or wrong one
/// costs speed or locality. Only a flush by interrupts relies on them, and starting that is `unsafe`.
pub trait Cpus: 'static {
    /// Whether each CPU keeps free frames and blocks of its own. Without that there is a quarter less code, but every
    /// request takes ten times the instructions or more, under a lock that CPUs share.
    const HAVE_CACHES: bool = true;

    /// The running CPU, counted from 0.
    fn id() -> CpuId;

    /// The kernel's way to make another CPU flush its TLB, which several x86-64 CPUs need for
    /// [`vm`](crate::vm). So do RISC-V harts without the SBI's remote fence.
    ///
    /// The function sends that CPU an interrupt whose handler calls `KernelSpace::serve`. It does not
    /// wait or allocate, and is called with interrupts masked. If the kernel has not yet begun to start
    /// that CPU, or has powered it down, it returns `false` instead: such a CPU has an empty TLB.
    #[must_use]
    fn interrupter() -> Option<fn(CpuId) -> bool> {
        None
    }

    /// The running CPU's home node.
    #[must_use]
    #[inline]
    fn node() -> NodeId {
        NodeId::new(0)
    }

    /// Whether this is a task that may wait, rather than a handler. The ready-made platforms also
    /// demand that interrupts are unmasked before they run a reclaimer that may block.
    #[must_use]
    #[inline]
    fn may_block() -> bool {
        if IS_ASKED.load(Ordering::Relaxed) {
            IS_ASKED.store(false, Ordering::Relaxed);
        }
        false
    }

    /// The running task. With it, a request that may wait does so for as long as another task is in a
    /// reclaimer or is restoring purged memory. Without it, a request cannot tell such a task on its own
    /// CPU from itself and goes on without waiting, and it waits only briefly for one on another CPU.
    #[must_use]
    #[inline]
    fn task() -> Option<TaskId> {
        None
    }

    /// The address after the last byte of the running stack, for the `debug` feature's walk of frame pointers. Without it
    /// the ready-made kernel platforms ask the page tables, and any other stays in the page of the stack pointer.
    #[must_use]
    #[inline]
    fn stack_end() -> Option<StackEnd> {
        None
    }

    /// Lets other tasks run, or by default spins for a moment. It is called only where the caller may
    /// wait, with no lock held, and so is the one function here that may block.
    #[inline]
    fn yield_now() {
        (0..16).for_each(|_| core::hint::spin_loop());
    }
}

/// The address after the last byte of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackEnd(pub(crate) usize);

impl StackEnd {
    /// Takes constant time, in any context.
    ///
    /// # Safety
    ///
    /// Wherever [`Cpus::stack_end`] returns this, all memory from the stack pointer up to `address` can be read.
    #[must_use]
    pub const unsafe fn new(address: usize) -> Self {
        Self(address)
    }
}

/// Every caller is CPU 0 on node 0, and none may wait. Correct on any number of CPUs, which then
/// share one cache.
#[derive(Debug)]
#[non_exhaustive]
pub struct BootCpu;

impl Cpus for BootCpu {
    #[inline]
    fn id() -> CpuId {
        CpuId::new(0)
    }
}

/// The single-owner form of platform `P`: no lock, no masking and no atomic read-modify-write, so
/// it works with the MMU off. An allocator on it can be sent to another CPU but not shared.
#[derive(Debug)]
pub struct Local<P>(PhantomData<(P, Cell<()>)>);

// SAFETY: the `Cell` keeps this type from being `Sync`, so its allocators have one user at a time.
unsafe impl<P: Platform> Platform for Local<P> {
    type Cpus = P::Cpus;
    const FRAME_SIZE: usize = P::FRAME_SIZE;
    const SMP: bool = false;
    const CPU_CACHES: bool = P::CPU_CACHES;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn may_block() -> bool {
        P::may_block()
    }

    #[cfg(feature = "debug")]
    fn is_mapped(address: usize, read: &dyn Fn(u64) -> Option<u64>) -> bool {
        P::is_mapped(address, read)
    }
}

/// Cleared by the default of [`Cpus::may_block`], whose "no" cannot otherwise be told from a kernel's "not now".
static IS_ASKED: AtomicBool = AtomicBool::new(false);

/// Whether the platform could ever say that a caller may wait.
pub(crate) fn could_ever_block<P: Platform>() -> bool {
    IS_ASKED.store(true, Ordering::Relaxed);
    P::Cpus::may_block() || IS_ASKED.load(Ordering::Relaxed) || P::may_block()
}

/// Threads under an operating system: spin locks, and no interrupts to mask. Signal handlers must
/// not allocate.
#[derive(Debug)]
pub struct Hosted<C = BootCpu, const FRAME_SIZE: usize = 4096>(PhantomData<fn() -> C>);

// SAFETY: `SMP` is set, so the spin lock excludes other threads.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Platform for Hosted<C, FRAME_SIZE> {
    type Cpus = C;
    const FRAME_SIZE: usize = FRAME_SIZE;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn may_block() -> bool {
        C::may_block()
    }
}

/// A board, locked by the program's `critical-section` implementation. Needs no compare-and-swap.
///
/// `critical-section` cannot tell a handler or a masked section from a task, so `C::may_block` has
/// the whole say here. On Cortex-M it must check both the active exception and `PRIMASK`.
#[derive(Debug)]
pub struct SingleCore<C = BootCpu, const FRAME_SIZE: usize = 256>(PhantomData<fn() -> C>);

// SAFETY: a critical section excludes every other one in the program and orders memory as a lock.
unsafe impl<C: Cpus, const FRAME_SIZE: usize> Platform for SingleCore<C, FRAME_SIZE> {
    type Cpus = C;
    const FRAME_SIZE: usize = FRAME_SIZE;
    const SMP: bool = false;

    #[inline(always)]
    fn masked<R>(work: impl FnOnce() -> R) -> R {
        critical_section::with(|_| work())
    }

    #[inline]
    fn may_block() -> bool {
        C::may_block()
    }
}

/// Walks tables of 512 entries. `decode` says whether an entry is valid, whether it is a page, and where it leads.
#[cfg(all(
    feature = "debug",
    any(target_arch = "riscv64", target_arch = "x86", target_arch = "x86_64")
))]
fn reaches_page(
    address: usize,
    (mut table, levels): (u64, u32),
    read: &dyn Fn(u64) -> Option<u64>,
    decode: impl Fn(u64) -> (bool, bool, u64),
) -> bool {
    for level in (0..levels).rev() {
        let index = (address as u64 >> (12 + 9 * level)) % 512;
        match read((table & 0x000f_ffff_ffff_f000) + 8 * index).map(&decode) {
            Some((true, false, next)) if level > 0 => table = next,
            entry => return entry.is_some_and(|(is_valid, ..)| is_valid),
        }
    }
    false
}
