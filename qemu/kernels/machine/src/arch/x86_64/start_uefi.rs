//! The UEFI entry point. It leaves boot services, and the firmware's stack and descriptor tables.

use core::arch::asm;

use framewright::PhysRange;
use uefi::proto::loaded_image::LoadedImage;
use uefi::proto::media::file::{File, FileAttribute, FileMode};
use uefi::{Status, boot, cstr16};

use crate::{Boot, cpu};

#[uefi::entry]
fn main() -> Status {
    // SAFETY: nothing else uses this stack, and `start` never returns.
    unsafe {
        asm!("mov rsp, {}", "call {}", in(reg) cpu::stack(0).end, sym start, options(noreturn));
    }
}

/// Reads the file `command` beside the `EFI` directory.
fn read_command_line(buffer: &mut [u8]) -> uefi::Result<&[u8]> {
    let mut volume = boot::get_image_file_system(boot::image_handle())?;
    let mut root = volume.open_volume()?;
    let file = root.open(cstr16!("command"), FileMode::Read, FileAttribute::empty())?;
    let length = file.into_regular_file().ok_or(Status::NOT_FOUND)?.read(buffer)?;
    Ok(&buffer[..length])
}

extern "sysv64" fn start() -> ! {
    let mut buffer = [0; 256];
    let command_line = read_command_line(&mut buffer).expect("the volume has a command line");
    let command_line = str::from_utf8(command_line).expect("the command line is text");
    let (base, size) = boot::open_protocol_exclusive::<LoadedImage>(boot::image_handle())
        .expect("an image has the protocol")
        .info();
    let kernel = PhysRange::at(base.addr() as u64, size);

    // SAFETY: every protocol is closed, and no boot service is used below.
    let map = unsafe { boot::exit_boot_services(None) };
    crate::arch::mask_interrupts();
    crate::arch::init();
    // The firmware's last line may be unfinished.
    crate::println!();
    // SAFETY: the only call.
    unsafe { Boot::new("UEFI", kernel, recipes::uefi::regions(&map, kernel), command_line) }.run()
}
