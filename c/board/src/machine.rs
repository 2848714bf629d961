//! What the program may define in our place: the lock and the start. And the stop.

use core::arch::{asm, global_asm};

use framewright::arena::{Bank, Heap};

/// Defines weak functions in assembly, which Rust cannot.
macro_rules! weak {
    ($($name:literal: $code:literal),*) => {$(
        global_asm!(
            concat!(".pushsection .text.", $name, ", \"ax\""),
            concat!(".weak ", $name, "\n.type ", $name, ", %function\n.balign 2"),
            concat!($name, ": ", $code),
            ".popsection",
        );
    )*};
}

#[cfg(target_arch = "arm")]
weak!("fw_board_lock": "mrs r0, primask\ncpsid i\nbx lr", "fw_board_unlock": "msr primask, r0\nbx lr");
#[cfg(target_arch = "riscv32")]
weak!("fw_board_lock": "csrrci a0, mstatus, 8\nandi a0, a0, 8\nret", "fw_board_unlock": "csrs mstatus, a0\nret");

unsafe extern "C" {
    fn fw_board_lock() -> u32;
    fn fw_board_unlock(state: u32);
}

struct Lock;
critical_section::set_impl!(Lock);

// SAFETY: the header asks of the two what this trait does, and masking does that on one core.
unsafe impl critical_section::Impl for Lock {
    unsafe fn acquire() -> u32 {
        // SAFETY: the lock nests, so it may be taken in any context.
        unsafe { fw_board_lock() }
    }

    unsafe fn release(state: u32) {
        // SAFETY: sections end in reverse order, so `state` is what the matching lock returned.
        unsafe { fw_board_unlock(state) }
    }
}

framewright::weak_addresses!(framewright_start: Option<extern "C" fn()> = fw_board_start, fw_board_start_freertos);
#[cfg(feature = "debug")]
framewright::weak_addresses!(framewright_task: Option<extern "C" fn() -> usize> = fw_board_freertos_task);
framewright::weak_addresses!(framewright_ram: usize = __heap_start, __heap_end, end, __HeapLimit, _estack, _Min_Stack_Size);

/// The linker script's heap is ours only if the C library's `malloc` is.
pub(crate) fn start(heap: &Heap) {
    let range = match framewright_ram {
        [start @ (1..), end @ (1..), ..] | [_, _, start @ (1..), end @ (1..), ..] => start..end,
        [_, _, start @ (1..), _, top, stack @ (1..)] => start..top.saturating_sub(stack),
        _ => 0..0,
    };
    #[cfg(feature = "debug")]
    heap.name_tasks(|| {
        let name = crate::hooks::hooks().task_id.or(framewright_task[0])?;
        Some(framewright::TaskId::new(name()))
    });
    let [program, freertos] = framewright_start;
    match program {
        Some(start) => start(),
        None if cfg!(feature = "libc") => {
            // SAFETY: only `sbrk` would hand this RAM out, and no `malloc` calls that.
            _ = heap.init(unsafe {
                Bank::from_raw(core::ptr::with_exposed_provenance_mut(range.start), range.len())
            });
        }
        None => {}
    }
    if let Some(add_its_array) = freertos {
        add_its_array();
    }
}

/// A misuse with no hook leads here. The program's fault handler takes over.
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    crate::hooks::print(format_args!("framewright: {}\n", info.message()));
    // SAFETY: an undefined instruction, which only traps.
    unsafe {
        #[cfg(target_arch = "arm")]
        asm!("udf #0", options(noreturn));
        #[cfg(target_arch = "riscv32")]
        asm!("unimp", options(noreturn));
    }
}
