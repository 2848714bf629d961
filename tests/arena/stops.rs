//! With no hook, a misuse that the call cannot return stops the program, and says what and where.

use std::alloc::GlobalAlloc;
use std::ptr::{self, NonNull};

use framewright::arena::Heap;
use framewright::{Capabilities, MisuseKind, ResizeError};

use super::firmware::{bank, give, take};
use super::ram::{self, KIB, Ram, bytes, offset, paint};
use crate::abort::assert_stops;

/// A heap with a live block of 64 bytes, and a freed one after it.
fn heap() -> (Heap, NonNull<u8>, NonNull<u8>) {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    let [live, gone] = [64; 2].map(|_| NonNull::new(heap.c_malloc(64).cast()).unwrap());
    give(&heap, gone, 64);
    (heap, live, gone)
}

#[test]
fn a_double_free() {
    let (heap, _, gone) = heap();
    assert_stops("double free", || give(&heap, gone, 64));
}

#[test]
fn a_foreign_free_through_a_demand() {
    let (heap, ..) = heap();
    let foreign = NonNull::new(ptr::without_provenance_mut(0x1238)).unwrap();
    let message = "foreign free: the memory is not from this allocator (at 0x1238)";
    assert_stops(message, || give(&heap.demanding(Capabilities::DMA), foreign, 8));
}

#[test]
fn a_realloc_of_the_wrong_size() {
    let (heap, live, _) = heap();
    // SAFETY: the call is wrong, so it is refused.
    assert_stops("wrong-size free", || _ = unsafe { heap.realloc(live.as_ptr(), bytes(8), 100) });
}

#[test]
fn an_interior_free_in_c() {
    let (heap, live, _) = heap();
    // SAFETY: the call is wrong, so it is refused.
    assert_stops("interior free", || unsafe { heap.c_free(offset(live, 8).as_ptr().cast()) });
}

#[test]
fn a_realloc_of_freed_memory_in_c() {
    let (heap, _, gone) = heap();
    // SAFETY: the call is wrong, so it is refused.
    assert_stops("double free", || _ = unsafe { heap.c_realloc(gone.as_ptr().cast(), 8) });
}

#[test]
fn an_overrun_into_a_free_chunk() {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    let [live, gone, _wall, last] = [64; 4].map(|size| take(&heap, size).unwrap());
    // The chunk that was made last may hold nothing to overwrite.
    [gone, last].into_iter().for_each(|block| give(&heap, block, 64));
    paint(gone, 1, 1);
    assert_stops("write after free", || give(&heap, live, 64));
}

#[test]
fn an_overrun_in_an_arena() {
    let mut ram = Ram::new(KIB);
    let mut arena = ram.arena();
    paint(ram::take(&mut arena, 24), 25, 1);
    assert_stops("write after free", || _ = arena.alloc(bytes(8)));
}

#[test]
#[cfg(feature = "poison")]
fn a_write_after_free_under_poison() {
    let (heap, _, gone) = heap();
    paint(offset(gone, 20), 1, 1);
    assert_stops("write after free", || _ = take(&heap, 64));
}

#[test]
fn but_a_call_that_returns_the_error_goes_on() {
    let (heap, _, gone) = heap();
    for (block, kind) in [(gone, MisuseKind::Double), (NonNull::dangling(), MisuseKind::Foreign)] {
        // SAFETY: the call is wrong, so it is refused.
        let resized = unsafe { heap.resize_in_place(block, bytes(64), 8) };
        assert!(matches!(resized, Err(ResizeError::Misuse(misuse)) if misuse.kind == kind));
    }
    assert_eq!((heap.stats().misuses, take(&heap, 64)), (2, Some(gone)));
}
