//! What heaps, errors and figures print.

use std::alloc::GlobalAlloc;

use framewright::Capabilities;
use framewright::arena::{BankId, Buffer, FixedPool, Heap, InitError, PoolError, PoolOffset};

use super::firmware::{bank, take};
use super::ram::{self, KIB, Ram, bytes};

#[test]
fn a_heap_and_its_parts_show_their_figures() {
    let mut ram = Ram::new(KIB);
    let mut arena = ram.arena();
    ram::take(&mut arena, 100);
    assert_eq!(format!("{arena:?}"), format!("Arena({:?})", arena.stats()));
    let chunks: Vec<_> = arena.chunks().map(|it| it.to_string()).collect();
    assert_eq!(chunks, ["104 B used at offset 0xd0", "712 B free at offset 0x138"]);

    let heap = Heap::default();
    heap.init(bank(KIB).with_capabilities(Capabilities::DMA)).unwrap();
    take(&heap, 100).unwrap();
    assert_eq!(format!("{heap:?}"), format!("Heap({:?})", heap.stats()));
    let only = heap.banks().next().unwrap();
    assert_eq!(only.to_string(), format!("bank at {:#x} [DMA]: {}", only.start, only.stats));
    assert!(only.stats.to_string().starts_with("104 B used (peak 104 B), 712 B free"));

    assert_eq!(format!("{:?}", Buffer::<256>::default()), "Buffer { size: 256 }");
    assert_eq!(BankId::new(7).get(), 7);
    assert_eq!(PoolOffset::new(255.try_into().unwrap()).to_string(), "0xff");
}

#[test]
fn a_fixed_pool_shows_its_use_and_an_owner_its_value() {
    let pool = FixedPool::<u8, 3>::default();
    let mut owner = pool.alloc(7).unwrap();
    *owner += 1;
    assert_eq!(format!("{owner:?} in {pool:?}"), "8 in FixedPool { slots: 3, used: 1 }");
}

#[test]
fn an_error_says_what_is_wrong() {
    for (error, words) in [
        (InitError::AlreadyStarted.to_string(), "already started"),
        (InitError::NotStarted.to_string(), "call `init`"),
        (InitError::InUse.to_string(), "already belongs"),
        (PoolError::Misaligned.to_string(), "multiple of"),
        (PoolError::NotAPool.to_string(), "no pool"),
    ] {
        assert!(error.contains(words), "{error}");
    }
    let refusal = Ram::new(KIB).arena().alloc(bytes(2 * KIB)).unwrap_err();
    assert_eq!(refusal.to_string(), "no free block of 2 KiB aligned to 1 B");
}

#[test]
fn zeroed_and_oversized_requests_work_through_global_alloc() {
    let heap = Heap::new();
    heap.init(bank(KIB)).unwrap();
    // SAFETY: the block is used within its layout, and the resize is refused.
    unsafe {
        let block = heap.alloc_zeroed(bytes(100));
        assert_eq!(block.cast::<[u8; 100]>().read(), [0; 100]);
        assert!(heap.realloc(block, bytes(100), usize::MAX).is_null());
    }
    assert_eq!(heap.stats().used.get(), 104);
}
