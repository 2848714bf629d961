//! The layers that kernels use, on frames of 256 bytes.

use alloc::vec::Vec;

use defmt::{info, unwrap};
use framewright::platform::SingleCore;
use framewright::{Cache, Object, PhysAddr, arena};

use crate::demo::{FRAMES, start_frames};
use crate::ram::Ram;

fn start(ram: Ram<'_>) {
    ram.start_heap();
    start_frames(8 * 1024);
    FRAMES.on_misuse(arena::log_misuse);
}

pub fn runs(ram: Ram<'_>) {
    start(ram);
    let total = FRAMES.stats().total.get();
    let mut held = Vec::with_capacity(total as usize);
    while let Ok(frame) = FRAMES.request(1).alloc_raw() {
        // SAFETY: the frame is ours.
        unsafe { unwrap!(FRAMES.to_virt(frame)).write_bytes(held.len() as u8 + 1, 256) };
        held.push(frame);
    }
    defmt::assert_eq!(held.len() as u64, total);
    info!("after {=u64} frames: {}", total, unwrap!(FRAMES.alloc().err()));
    for (mark, frame) in (1..).zip(held) {
        // SAFETY: the frame is ours until it is freed, and was written.
        unsafe {
            let bytes = unwrap!(FRAMES.to_virt(frame)).cast::<[u8; 256]>().as_ref();
            defmt::assert!(bytes.iter().all(|&byte| byte == mark));
            unwrap!(FRAMES.free(frame, 1));
        }
    }

    let run = unwrap!(FRAMES.request(4).align(1024).zeroed().alloc());
    // SAFETY: the run is ours, and was zeroed.
    let zeroed = unsafe { unwrap!(run.as_ptr()).as_ref() }.iter().all(|&byte| byte == 0);
    info!("a run is aligned: {}, zeroed: {}", run.start().get().is_multiple_of(1024), zeroed);
    let start = run.into_raw();
    // SAFETY: only the fourth call names a run that is held, and it is ours.
    unsafe {
        defmt::assert!(FRAMES.free(start, 3).is_err());
        defmt::assert!(FRAMES.free(PhysAddr::new(start.get() + 256), 3).is_err());
        // Cut to 32 bits, this would be the run.
        defmt::assert!(FRAMES.free(PhysAddr::new(start.get() + (1 << 32)), 4).is_err());
        unwrap!(FRAMES.free(start, 4));
        defmt::assert!(FRAMES.free(start, 4).is_err());
    }

    for (frames, align) in [(1, 0), (1, 3), (1, 1 << 63), (0, 256), (u64::MAX, 256)] {
        defmt::assert!(FRAMES.request(frames).align(align).alloc().is_err());
    }
    for frames in [usize::MAX as u64, (1 << 32) + 1] {
        defmt::assert!(FRAMES.request(frames).alloc().is_err());
    }
    unwrap!(FRAMES.validate());
    info!("silly requests failed; {}", FRAMES.stats());
}

pub fn caches(ram: Ram<'_>) {
    static PACKETS: Cache<[u32; 10], SingleCore> = Cache::new("packet", &FRAMES);

    start(ram);
    // Pointers, since the heap has little room left for a list of owners.
    let mut held = Vec::with_capacity(8 * 1024 / 40);
    while let Ok(packet) = PACKETS.alloc([held.len() as u32; 10]) {
        held.push(Object::into_raw(packet));
    }
    defmt::assert_eq!(PACKETS.stats().used, held.len() as u64);
    info!("packets in the full cache: {=usize}", held.len());

    let stale = unwrap!(held.pop());
    // SAFETY: the pointer is from `into_raw`, and the cache refuses it the second time.
    unsafe {
        drop(unwrap!(PACKETS.object_from_raw(stale)));
        defmt::assert!(PACKETS.object_from_raw(stale).is_err());
    }
    for (number, pointer) in (0..).zip(held) {
        // SAFETY: the pointer is from `into_raw`, and is used once.
        let packet = unwrap!(unsafe { PACKETS.object_from_raw(pointer) });
        defmt::assert!(*packet == [number; 10]);
    }
    FRAMES.drain();
    unwrap!(FRAMES.validate());
    info!("emptied: {}", PACKETS.stats());
}
