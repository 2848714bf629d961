//! The PVH and Multiboot2 entry points of one image. Both begin in 32-bit mode with paging off and
//! the loader's information in `ebx`.

use core::arch::global_asm;
use core::ffi::CStr;
use core::ptr;

use recipes::pvh::StartInfo;

use crate::boot::{Boot, linked_image};
use crate::cpu::{STACK_SIZE, STACKS};

global_asm!(
    include_str!("start_32.s"),
    stacks = sym STACKS,
    stack_size = const STACK_SIZE,
    start = sym start,
    options(att_syntax),
);

/// # Safety
///
/// Only the entry code calls this, with the first 4 GiB identity-mapped.
unsafe extern "sysv64" fn start(magic: u32, info: u32) -> ! {
    crate::arch::init();
    // SAFETY: the magic number says whose information lies at `address`, and this is the only call.
    let boot = unsafe {
        match magic {
            0 => through_pvh(info as usize),
            #[cfg(feature = "multiboot2")]
            multiboot2::MAGIC => through_multiboot2(info as usize),
            _ => panic!("this kernel knows no loader by the number {magic:#x}"),
        }
    };
    boot.run()
}

/// # Safety
///
/// PVH's start info lies at `info`, and no `Boot` has been made.
unsafe fn through_pvh(info: usize) -> Boot {
    let kernel = linked_image();
    // SAFETY: the loader's information is at that address and untouched, and QEMU always passes a command line.
    unsafe {
        let info: &StartInfo = &*ptr::with_exposed_provenance(info);
        let text = CStr::from_ptr(ptr::with_exposed_provenance(info.command_line as usize));
        let text = text.to_str().expect("the command line is text");
        Boot::new("PVH", kernel, recipes::pvh::regions(info, kernel), text)
    }
}

/// # Safety
///
/// Multiboot2's information lies at `info`, and no `Boot` has been made.
#[cfg(feature = "multiboot2")]
unsafe fn through_multiboot2(address: usize) -> Boot {
    let kernel = linked_image();
    // SAFETY: the loader's information is at that address and untouched.
    let info = unsafe { multiboot2::BootInformation::load(ptr::with_exposed_provenance(address)) };
    let info = info.expect("valid Multiboot2 information");
    let command_line = info.command_line_tag().and_then(|tag| tag.cmdline().ok());
    let regions = recipes::multiboot2::regions(&info, address as u64, kernel);
    // SAFETY: the loader's information is at that address and untouched.
    unsafe { Boot::new("Multiboot2", kernel, regions, command_line.unwrap_or_default()) }
}
