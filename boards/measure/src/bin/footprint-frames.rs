//! The smallest program that starts the frames, takes one, and uses a typed cache.

#![no_std]
#![no_main]

use core::hint::black_box;
use core::mem::MaybeUninit;

use framewright::map::Region;
use framewright::platform::SingleCore;
use framewright::{Cache, Config, Frames, KIB, PhysAddr, PhysRange};

static FRAMES: Frames<SingleCore> = Frames::new();
static NODES: Cache<[u32; 6], SingleCore> = Cache::new("node", &FRAMES);
static mut RAM: MaybeUninit<[u8; 8192]> = MaybeUninit::uninit();

measure::footprint!(main {
    let start = PhysAddr::from_usize((&raw mut RAM).expose_provenance());
    let mut map = [Region::usable(PhysRange::at(start, 8 * KIB))];
    // SAFETY: nothing else uses that RAM, and addresses are physical.
    black_box(unsafe { FRAMES.init(black_box(&mut map), Config::at_offset(0)) }.is_ok());
    drop(black_box(FRAMES.alloc()));
    drop(black_box(NODES.alloc(black_box([0; 6]))));
});
