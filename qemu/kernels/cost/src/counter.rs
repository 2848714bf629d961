//! Counts instructions. Under QEMU's `-icount`, the guest's clock advances by the same amount with
//! each one, so a loop of known length gives the scale.

use core::arch::asm;
use core::hint::black_box;

#[inline(always)]
fn ticks() -> u64 {
    let ticks: u64;
    // SAFETY: reads a counter. Without `nomem`, no work moves across it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rdtsc", "shl rdx, 32", "or rax, rdx", out("rax") ticks, out("rdx") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack));
        #[cfg(target_arch = "riscv64")]
        asm!("rdtime {}", out(reg) ticks, options(nostack));
    }
    ticks
}

/// Runs two instructions `turns` times.
fn spin(turns: u64) {
    // SAFETY: only counts a register down.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("2: dec {}", "jnz 2b", inout(reg) turns => _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("2: subs {0}, {0}, 1", "b.ne 2b", inout(reg) turns => _, options(nostack));
        #[cfg(target_arch = "riscv64")]
        asm!("2: addi {0}, {0}, -1", "bnez {0}, 2b", inout(reg) turns => _, options(nostack));
    }
}

#[derive(Clone, Copy)]
pub struct Counter {
    instructions_a_tick: f64,
}

impl Counter {
    /// Panics unless the clock counts instructions.
    pub fn new() -> Self {
        const TURNS: u64 = 5_000_000;
        let ticks = Self { instructions_a_tick: 1.0 }.count(|| spin(TURNS));
        let counter = Self { instructions_a_tick: 2.0 * TURNS as f64 / ticks };

        const CALLS: u32 = 10_000;
        let each = |work: fn()| {
            let work = black_box(work);
            counter.count(|| (0..CALLS).for_each(|_| work())) / f64::from(CALLS)
        };
        // SAFETY: does nothing, a hundred times.
        let hundred = each(|| unsafe { asm!(".rept 100", "nop", ".endr") }) - each(|| {});
        assert!(
            (99.0..=103.0).contains(&hundred),
            "100 instructions count as {hundred}: no -icount?"
        );
        counter
    }

    pub fn count(self, work: impl FnOnce()) -> f64 {
        let start = ticks();
        work();
        (ticks() - start) as f64 * self.instructions_a_tick
    }
}
