//! Accesses that may fault, to find out what the MMU really does.
//!
//! Each architecture has a load and a store function whose first instruction makes the access, or on i686 its second. A
//! fault there resumes in a function that returns `false` in their place.

use framewright::platform::Platform;

use crate::{Machine, arch};

/// The word at `address`, or `None` if reading it faults.
///
/// # Safety
///
/// If `address` is mapped, it is aligned and reading it disturbs nothing.
pub unsafe fn try_read(address: u64) -> Option<u64> {
    let mut value = 0;
    // SAFETY: the access either faults or reaches memory that the caller may touch.
    unsafe { arch::load(address, &mut value) }.then_some(value)
}

/// Writes a word, and returns `false` if that faults.
///
/// # Safety
///
/// If `address` is mapped and writable, it is aligned and the caller's to write.
#[must_use]
pub unsafe fn try_write(address: u64, value: u64) -> bool {
    // SAFETY: the access either faults or reaches memory that the caller may touch.
    unsafe { arch::store(address, value) }
}

/// Runs `work` on the stack that ends at `top`, with interrupts masked. If it faults, as when the
/// stack overflows, it is abandoned and the address of the access is returned.
///
/// # Safety
///
/// The stack is the caller's, and only CPU 0 calls this. `work` does not ask which CPU it runs on,
/// and can be abandoned at any point.
pub unsafe fn run_on_stack(top: *mut u8, work: fn()) -> Option<u64> {
    // SAFETY: `top` ends a stack that nothing else uses.
    Some(Machine::masked(|| unsafe { arch::run_on_stack(top, &work) })).filter(|&it| it != 0)
}

static ON_STRAY_READ: spin::Once<fn(usize, usize)> = spin::Once::new();

/// Sets what hears the address and the instruction of a [`stray_read!`](crate::stray_read) that faults.
pub fn on_stray_read(handler: fn(usize, usize)) {
    ON_STRAY_READ.call_once(|| handler);
}

/// Reads a byte in the caller's own code, with an instruction that a fault skips.
#[macro_export]
macro_rules! stray_read {
    ($address:expr) => {{
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        core::arch::asm!(".byte 0x8a, 0x01", in("cx") $address, out("ax") _); // mov al, [rcx]
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("ldrb wzr, [{}]", in(reg) $address);
        #[cfg(target_arch = "riscv64")]
        core::arch::asm!("lbu {0}, ({0})", inout(reg) $address => _);
    }};
}

/// Where to resume after a page fault at instruction `pc`.
pub(crate) fn resume_after(pc: usize, address: u64) -> usize {
    let expected = [arch::load as *const (), arch::store as *const ()]
        .map(|it| it.addr() + if cfg!(target_arch = "x86") { 4 } else { 0 });
    if let Some(handler) = ON_STRAY_READ.get().filter(|_| !expected.contains(&pc)) {
        handler(address as usize, pc);
        return pc + if cfg!(any(target_arch = "x86", target_arch = "x86_64")) { 2 } else { 4 };
    }
    assert!(expected.contains(&pc), "page fault on {address:#x} at instruction {pc:#x}");
    (arch::refused as *const ()).addr()
}
