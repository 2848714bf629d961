//! Saves every static of the kernel and puts it back, so that one boot can start an allocator many times.
//!
//! ```text
//! __state_start .. __state_end    .data and .bss, with the page tables
//! __saved_state ..                the copy
//! .bss.live                       what is in use meanwhile, and is left alone: the stacks, the CPUs' work
//! ```
//!
//! RAM outside the image keeps what was written to it.

use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use framewright::platform::Platform;

use crate::{Machine, arch, cpu, paging};

unsafe extern "C" {
    static mut __state_start: u64;
    static mut __state_end: u64;
    static mut __saved_state: u64;
}

/// The kernel's statics at one moment.
pub struct Checkpoint(());

impl Checkpoint {
    /// Paging must be on. This starts the other CPUs, which cannot be stopped again.
    pub fn save() -> Self {
        assert!(paging::is_enabled());
        // SAFETY: the linker script reserves the copy for this module.
        alone(|| unsafe { copy(&raw const __state_start, &raw mut __saved_state) });
        Self(())
    }

    /// Puts the statics back as they were at the last save, stops the timer and masks interrupts.
    ///
    /// # Safety
    ///
    /// Nothing that was made since the save is used again.
    pub unsafe fn restore(&self) {
        arch::mask_interrupts();
        arch::arm_timer(None);
        // SAFETY: no other CPU touches a static meanwhile, and whatever relied on the newer values is gone.
        alone(|| unsafe { copy(&raw const __saved_state, &raw mut __state_start) });
    }
}

/// Whole words at a time, since the MMU reads some of them.
///
/// # Safety
///
/// One pointer is the start of the state, the other that of its copy, and `to` may be overwritten.
unsafe fn copy(from: *const u64, to: *mut u64) {
    let words = ((&raw const __state_end).addr() - (&raw const __state_start).addr()) / 8;
    for word in 0..words {
        // SAFETY: the linker script makes both ranges this long, and aligns them.
        unsafe { to.wrapping_add(word).write_volatile(from.wrapping_add(word).read_volatile()) };
    }
}

/// Runs `work` on CPU 0 while the others wait with interrupts masked. Then all empty their TLBs.
fn alone(work: impl Fn() + Sync) {
    let (waiting, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    cpu::on_all(|index| {
        Machine::masked(|| {
            // Release, and the Acquire below: `work` follows each CPU's last handler.
            waiting.fetch_add(1, Release);
            if index == 0 {
                while waiting.load(Acquire) < cpu::count() {
                    spin_loop();
                }
                work();
                // Release, and the Acquire below: each CPU sees what `work` wrote.
                is_done.store(true, Release);
            }
            while !is_done.load(Acquire) {
                spin_loop();
            }
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            arch::flush_global_pages();
            arch::flush_tlb();
        })
    });
}
