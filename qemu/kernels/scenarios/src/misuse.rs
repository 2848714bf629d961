//! Bad frees are reported by kind and address, and change nothing.

use core::alloc::{GlobalAlloc, Layout};

use framewright::{KIB, Misuse, MisuseKind};
use spin::mutex::SpinMutex;

use crate::heap::TIER_SIZES;
use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![frames_refuse_bad_frees, heap_refuses_bad_frees];

#[track_caller]
fn is_reported(kind: MisuseKind, address: u64, bad_free: impl FnOnce()) {
    static REPORTED: SpinMutex<Option<Misuse>> = SpinMutex::new(None);

    let totals = || (FRAMES.stats().free, MEMORY.stats().used());
    let before = totals();
    FRAMES.on_misuse(|misuse| *REPORTED.lock() = Some(misuse));
    bad_free();
    FRAMES.on_misuse(|misuse| panic!("{misuse}"));
    let reported = REPORTED.lock().take().map(|misuse| (misuse.kind, misuse.address));
    assert_eq!(reported, Some((kind, address)));
    assert_eq!(totals(), before);
    MEMORY.validate().unwrap();
}

fn frames_refuse_bad_frees() {
    let refuse = |kind, address: framewright::PhysAddr, frames: u64| {
        // SAFETY: the free is one that the allocator sees to be bad, so nothing is freed.
        let free = || unsafe { FRAMES.free(address, frames) };
        is_reported(kind, address.get(), || assert!(free().is_err()));
    };
    refuse(MisuseKind::Foreign, machine::kernel_image().start(), 1);
    for frames in [1, 7, 512] {
        let run = FRAMES.request(frames).alloc().unwrap();
        let start = run.start();
        if frames > 1 {
            refuse(MisuseKind::Interior, start + 4 * KIB, frames - 1);
        }
        refuse(MisuseKind::WrongSize, start, frames + 1);
        drop(run);
        refuse(MisuseKind::Double, start, frames);
    }
}

fn heap_refuses_bad_frees() {
    let layout = |size| Layout::from_size_align(size, 8).unwrap();
    let refuse = |kind, block: *mut u8, size| {
        // SAFETY: the free is one that the allocator sees to be bad, so nothing is freed.
        is_reported(kind, block.addr() as u64, || unsafe { MEMORY.dealloc(block, layout(size)) });
    };
    let mut on_the_stack = 0_u64;
    for size in TIER_SIZES {
        // SAFETY: the size is not zero.
        let [block, neighbour] = [(); 2].map(|()| unsafe { MEMORY.alloc(layout(size)) });
        refuse(MisuseKind::Foreign, (&raw mut on_the_stack).cast(), size);
        refuse(MisuseKind::Interior, block.wrapping_add(16), size);
        refuse(MisuseKind::WrongSize, block, size * 2);
        // SAFETY: allocated above with this layout.
        unsafe { MEMORY.dealloc(block, layout(size)) };
        refuse(MisuseKind::Double, block, size);
        // SAFETY: allocated above with this layout.
        unsafe { MEMORY.dealloc(neighbour, layout(size)) };
    }
}
