//! Starts framewright from `bootloader` 0.11's map, overwrites all free RAM, and checks that the
//! ramdisk, the boot information and the page tables are intact. Then it gives the ramdisk back.

#![no_std]
#![no_main]

extern crate alloc;

#[path = "../../kernels/recipes/src/bootloader.rs"]
mod recipe;

use alloc::vec::Vec;
use core::fmt::Write;
use core::panic::PanicInfo;
use core::{fmt, iter, ptr, slice};

use bootloader_api::config::Mapping;
use bootloader_api::{BootInfo, BootloaderConfig};
use framewright::map::{Region, RegionKind};
use framewright::{Config, KIB, MIB, Memory, PhysRange};
use uart_16550::Uart16550;
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, tlb};
use x86_64::registers::control::Cr3;
use x86_64::structures::paging::{Mapper, OffsetPageTable, Page, Size4KiB, Translate};

#[global_allocator]
static MEMORY: Memory = Memory::new();

const CONFIG: BootloaderConfig = {
    let mut config = BootloaderConfig::new_default();
    config.mappings.physical_memory = Some(Mapping::Dynamic);
    config
};

bootloader_api::entry_point!(main, config = &CONFIG);

fn main(info: &'static mut BootInfo) -> ! {
    let offset = recipe::direct_map(info);
    let mut regions: Vec<_> = recipe::regions(info).collect();
    let at_first = regions.clone();
    // SAFETY: the map is the machine's own, and the loader maps all of it at that offset.
    unsafe { MEMORY.init(&mut regions, Config::at_offset(offset)) }.unwrap();
    let _start_page = MEMORY.frames().claim(PhysRange::at(0x8000, 4 * KIB)).unwrap();
    // SAFETY: this kernel reads no ACPI table.
    assert!(unsafe { MEMORY.frames().reclaim(RegionKind::AcpiReclaimable) }.get() > 0);

    let overwritten = overwrite_free_ram();
    assert!(recipe::regions(info).eq(at_first), "the boot information changed");
    let start = info.ramdisk_addr.into_option().expect("the runner passes a ramdisk");
    // SAFETY: the loader mapped the ramdisk there, and it is read before it is given back.
    let ramdisk: &[u8] = unsafe {
        slice::from_raw_parts(ptr::with_exposed_provenance(start as usize), info.ramdisk_len as _)
    };
    assert!(ramdisk.len() == 64 << 10 && ramdisk.chunks(8).all(|word| word == b"ramdisk!"));

    let before = MEMORY.frames().stats().total;
    // SAFETY: the ramdisk is not read again.
    unsafe { give_back(VirtAddr::new(start), info.ramdisk_len, offset) };
    assert!(MEMORY.frames().stats().total > before, "the ramdisk did not come back");
    overwrite_free_ram();

    let _ = writeln!(Serial, "\noverwrote {overwritten} frames\nkernel: finished");
    exit(0x10)
}

/// Returns how many frames there were.
fn overwrite_free_ram() -> usize {
    let frames = MEMORY.frames();
    let mut taken = Vec::with_capacity(frames.stats().total.get() as usize);
    taken.extend(iter::from_fn(|| frames.alloc().ok()));
    assert_eq!(frames.stats().free.get(), 0);
    for frame in &taken {
        assert!(frame.start().get() >= MIB.get(), "{} was handed out", frame.start());
        // SAFETY: the frame is owned and mapped.
        unsafe { frame.as_ptr().unwrap().cast::<u8>().write_bytes(0xcc, 4096) };
    }
    // Without this, the TLB could hide a page table that was overwritten.
    tlb::flush_all();
    MEMORY.validate().unwrap();
    taken.len()
}

/// Unmaps the ramdisk and adds its frames to the allocator.
///
/// # Safety
///
/// The ramdisk lies at `start`, nothing uses it again, and the direct map is at `offset`.
unsafe fn give_back(start: VirtAddr, length: u64, offset: usize) {
    let root =
        ptr::with_exposed_provenance_mut(offset + Cr3::read().0.start_address().as_u64() as usize);
    // SAFETY: the live tables, which nothing else changes.
    let mut mapper = unsafe { OffsetPageTable::new(&mut *root, VirtAddr::new(offset as u64)) };
    // The loader reads the file into one range of frames.
    let range = PhysRange::at(mapper.translate_addr(start).unwrap().as_u64(), length);
    let [first, last] = [start, start + (length - 1)].map(Page::<Size4KiB>::containing_address);
    for page in Page::range_inclusive(first, last) {
        mapper.unmap(page).unwrap().1.flush();
    }
    // SAFETY: the range is mapped RAM that nothing uses.
    unsafe { MEMORY.frames().add(&mut [Region::usable(range)]) }.unwrap();
}

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: COM1, which nothing else uses.
        let port = unsafe { Uart16550::new_port(0x3f8) };
        port.map(|mut port| port.send_bytes_exact(text.as_bytes())).map_err(|_| fmt::Error)
    }
}

fn exit(code: u32) -> ! {
    // SAFETY: the runner puts `isa-debug-exit` at this port.
    unsafe { Port::new(0xf4).write(code) };
    loop {
        hlt();
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let _ = writeln!(Serial, "\nthe kernel {info}");
    exit(0x11)
}
