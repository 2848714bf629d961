//! Starts framewright without optimisation, on 16 KiB of stack, from a map of 169 entries.
//!
//! The page below those 16 KiB is unmapped. An overflow faults with no stack to report on, which
//! resets the machine.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec;
use core::hint::black_box;
use core::mem::MaybeUninit;

use framewright::map::{self, Region, RegionKind};
use framewright::platform::Local;
use framewright::{Config, Frames, KIB, MIB, Memory, PhysRange};
use machine::{Boot, Machine, arch, cpu, paging, println};

const STACK: usize = 16 << 10;
const ENTRIES: usize = 169;
const PAINT: u8 = 0xa5;

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static mut REGIONS: [MaybeUninit<Region>; ENTRIES] = [MaybeUninit::uninit(); ENTRIES];

machine::entry!(main);

/// Cuts the machine's largest range into entries of three kinds, out of order.
fn long_map(regions: &mut [Region]) -> &'static mut [Region] {
    let ram = map::usable(regions, 4 * KIB).max_by_key(|region| region.range().size()).unwrap();
    let step = ram.range().size().get() / ENTRIES as u64;
    let table = (&raw mut REGIONS).cast::<Region>();
    for index in 0..ENTRIES {
        let place = (index * 50 % ENTRIES) as u64;
        let kind = match place {
            100.. => RegionKind::Usable,
            _ if place.is_multiple_of(2) => RegionKind::Usable,
            _ if place.is_multiple_of(5) => RegionKind::Reserved,
            _ => RegionKind::BootloaderReclaimable,
        };
        let range = PhysRange::at(ram.range().start().get() + place * step, step);
        // SAFETY: inside the table, which only this one call names.
        unsafe { table.add(index).write(Region::new(range, kind)) };
    }
    // SAFETY: every entry was just written.
    unsafe { core::slice::from_raw_parts_mut(table, ENTRIES) }
}

/// Its own frame counts against the 16 KiB, so all else is in other functions.
fn main(boot: Boot) {
    let (start, regions) = (scenario(&boot), long_map(boot.regions));
    limit_the_stack();
    start(regions);
    report_depth("by the start");
    use_every_tier();
    report_depth("after a few requests");
}

fn scenario(boot: &Boot) -> fn(&mut [Region]) {
    match boot.command_line.split(' ').next() {
        Some("small_stack_starts_the_shared_form") => start_shared,
        Some("small_stack_starts_a_single_owner_and_promotes_it") => start_and_promote,
        Some("small_stack_overflow_is_noticed") => overflow,
        name => panic!("no scenario is called {name:?}"),
    }
}

fn limit_the_stack() {
    let bottom = cpu::stack(0).end.wrapping_sub(STACK);
    // SAFETY: nothing outside the image is in use yet, nor is any of the stack but its top page.
    unsafe {
        paging::enable();
        paging::unmap(bottom.addr() as u64 - 4096);
        assert!((&raw const bottom).addr() > bottom.addr() + STACK - 2048);
        bottom.write_bytes(PAINT, STACK - 4096);
    }
    arch::flush_tlb();
}

fn use_every_tier() {
    // SAFETY: nothing uses the memory that the map calls the loader's.
    assert!(unsafe { MEMORY.frames().reclaim(RegionKind::BootloaderReclaimable) }.get() > 0);
    drop(black_box((vec![1_u8; 48], vec![2_u8; 9_000], vec![3_u8; 400_000])));
    drop(MEMORY.frames().request_page(2 * MIB).alloc().unwrap());
    MEMORY.validate().unwrap();
}

fn report_depth(when: &str) {
    let bottom = cpu::stack(0).end.wrapping_sub(STACK);
    // SAFETY: reads the stack below the frames that are in use.
    let unused = (0..STACK).take_while(|&at| unsafe { bottom.add(at).read_volatile() } == PAINT);
    println!("{} of {STACK} bytes of stack used {when}", STACK - unused.count());
}

fn start_shared(regions: &mut [Region]) {
    // SAFETY: the map is part of the machine's own, and the direct map covers it.
    unsafe { MEMORY.init(regions, Config::at_offset(paging::DIRECT_MAP as usize)) }.unwrap();
}

fn start_and_promote(regions: &mut [Region]) {
    let early = Frames::<Local<Machine>>::new();
    // SAFETY: the map is part of the machine's own, and the direct map covers it.
    unsafe { early.init(regions, Config::at_offset(paging::DIRECT_MAP as usize)) }.unwrap();
    drop(early.alloc().unwrap());
    assert!(MEMORY.adopt(early).is_ok());
}

fn overflow(_: &mut [Region]) {
    fn take_it_all() {
        black_box(&mut [0_u8; STACK]);
    }
    println!("about to fail");
    take_it_all();
}
